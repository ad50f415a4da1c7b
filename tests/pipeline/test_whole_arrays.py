"""The xarray backend, the graph's matrices, and the export of ordinary arrays."""

import pickle
import time
import warnings

import dask.array
import numpy as np
import pytest
import scipy.sparse
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st

import findling
from findling.pipeline.exports import whole_arrays
from findling.pipeline.progress import Observer
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.lod.teaching.classes import Classes
from findling.storage_schemas.io.files import Files, concurrently
from findling.storage_schemas.records import RoundRecord
from findling.storage_schemas.schemas.spec import ArraySpec
from findling.storage_schemas.store import stage_folder
from findling.storage_schemas.units import TaskOutput, write_unit
from support import manual, release, samples
from support.made_store import File, Thing, write_store
from support.whole_arrays import (
    assert_declared_arrays_are_whole,
    assert_images_are_decoded,
    assert_same_as_units,
    opened,
)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = release.unpack(release.ARCHIVES[0], tmp_path_factory.mktemp("release"))
    return {method: folder / method / "store" for method in release.METHODS}


def test_every_declared_array_is_what_findling_reads(finished):
    absent = assert_declared_arrays_are_whole(finished)  # test_teaching.py has a taught store
    assert all(name.startswith("unread") for name in absent - {s.name for s in Classes.outputs})
    assert_images_are_decoded(finished)


@pytest.mark.parametrize("method", release.METHODS)
def test_every_array_of_an_old_store_opens(released, method):
    snapshot = Snapshot.of(released[method])
    assert list(xr.open_datatree(released[method], engine="findling")) == snapshot.finished
    for stage in snapshot.finished:
        for name, done in snapshot.manifest(stage).rounds.items():
            dataset = opened(released[method], f"{stage}/{name}")
            table = snapshot.table(stage, name)
            for array in done.units[0].shapes if done.units else ():
                assert_same_as_units(dataset[array], table, table[0].stored_spec(array))
    assert_images_are_decoded(released[method], 2)


def test_coordinates_name_each_row_as_the_results_do(finished):
    frame = findling.open(finished).objects(0)
    for group in ("objects", "categories"):
        dataset = pickle.loads(pickle.dumps(opened(finished, group, chunks={})))
        assert dataset.object_id.values.tolist() == frame.index.tolist()
        assert dataset.object_key.values.tolist() == frame.key.tolist()
        assert dataset.object_image.values.tolist() == frame.image_id.tolist()
    assert opened(finished, "features").sel(image=69).key.values == "0069.jpg"


def test_opening_reads_no_chunk_and_a_row_reads_one(finished, monkeypatch):
    keys, real_read = [], Files.read
    monkeypatch.setattr(Files, "read", lambda *args: keys.append(args[1]) or real_read(*args))
    tree = xr.open_datatree(finished, engine="findling", chunks={})
    assert keys
    assert all(key.endswith("zarr.json") for key in keys)
    keys.clear()
    assert tree["features"].geometry[69].values.any()
    assert [key.split("/", 3)[3] for key in keys] == ["geometry/c/0/0"]


PADDED = ArraySpec("padded", "int32", ("thing", "slot"), "Its units differ in width.")
OTHER = ArraySpec("other", "int32", ("thing",), "Another length of the same dimension.")
WHOLE = np.array([[1, 2, 0], [3, 4, 0], [5, 6, 7], [8, 0, 0], [9, 0, 0], [10, 0, 0]])


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """A store whose catalog has two more rounds."""
    store = write_store(tmp_path_factory.mktemp("awkward"), [File("a.jpg", (Thing(0),))])
    snapshot, parts = Snapshot.of(store), [WHOLE[:2, :2], WHOLE[:0], WHOLE[2:3], WHOLE[3:, :1]]
    manifest = snapshot.manifest("catalog")
    for spec, arrays in ((OTHER, [np.arange(2)]), (PADDED, parts)):
        stem = f"{stage_folder(manifest.progress)}/{spec.name}"
        units = [
            write_unit(snapshot.store.files, stem, TaskOutput({spec: each}), time.perf_counter())
            for each in arrays
        ]
        manifest.rounds[spec.name] = RoundRecord(span=0, units=units)
    snapshot.store.write_manifest(manifest)
    return opened(store, "catalog", cache=False)


ROWS = st.integers(-6, 5) | st.slices(6) | st.lists(st.integers(0, 5), min_size=1)


@given(ROWS, st.integers(0, 2) | st.slices(3))
def test_indexing_is_numpys(awkward, rows, columns):
    expected = WHOLE[rows][..., columns]
    assert awkward.padded[rows, columns].values.tolist() == expected.tolist()


def test_a_dimension_with_two_lengths_is_renamed(awkward):
    assert (awkward.padded.dims, awkward.other.dims) == (PADDED.dims, ("other_thing",))


def test_a_store_without_objects_opens_and_exports(tmp_path):
    store = write_store(tmp_path, [File("a.jpg")])
    assert opened(store, chunks={}).score.sum().values == 0
    assert opened(store, image="a.jpg").mask.values.shape[0] == 0
    assert findling.export(store, tmp_path / "out.zarr") == 0
    assert zarr.open_array(tmp_path / "out.zarr/objects/box").shape == (0, 4)


def test_damage_and_a_later_run_are_errors(store):
    objects = opened(store, chunks={})
    chunk = next(store.glob("objects/*/*/score/c/0"))
    sound = chunk.read_bytes()
    chunk.write_bytes(sound[:9] + bytes([sound[9] ^ 1]) + sound[10:])
    with pytest.raises(findling.DamagedError, match="score is corrupt"):
        objects.score.sum().compute()
    chunk.write_bytes(sound)
    findling.resume(store, settings={"objects.least_score": 0.3}, workers=0)
    findling.clean(store)
    with pytest.raises(findling.FindlingError, match="has changed since it was opened"):
        objects.box.sum().compute()


def test_finished_stages_open_during_a_run(store):
    seen = []

    class Onlooker(Observer):
        def advance(self, stage, round_name, done, total):
            if stage.name == "objects" and not seen:
                seen.append(xr.open_datatree(store, engine="findling").load())
                with pytest.raises(findling.FindlingError, match="not finished its objects"):
                    opened(store)

    findling.resume(store, settings={"objects.least_score": 0.3}, workers=0, observer=Onlooker())
    assert (seen[0].attrs["state"], "objects" in seen[0]) == ("running", False)
    assert seen[0]["ranking"]["rank"].size > 0


@pytest.mark.slow
def test_a_store_and_an_export_on_s3(finished, bucket):
    local, remote = Files(str(finished)), Files(f"{bucket}/store")
    concurrently(lambda key: remote.write(key, local.read(key)), local.sizes(""))
    xr.testing.assert_identical(opened(remote.url, chunks={}), opened(finished))
    findling.export(remote.url, f"{bucket}/out.zarr")
    options = {"mode": "r", "storage_options": {"skip_instance_cache": True}}
    exported = zarr.open_array(f"{bucket}/out.zarr/objects/box", **options)
    np.testing.assert_array_equal(exported, opened(finished).box)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group": "rankin"}, "mean ranking"),
        ({"group": "matching/row"}, "mean rows"),
        ({"image": "0007.png"}, "mean 0007.jpg"),
        ({"group": "scale", "image": "0007.jpg"}, "no rows for"),
    ],
)
def test_wrong_names_are_explained(finished, options, message):
    with pytest.raises(findling.UsageError, match=message):
        opened(finished, **options)


def test_each_object_has_its_own_nodes_rank(finished, released):
    objects, candidates = opened(finished), opened(finished, "candidates")
    nodes = objects.node.values
    assert len(set(nodes) - {-1}) == len(nodes)
    np.testing.assert_array_equal(objects["rank"], opened(finished, "ranking")["rank"][nodes])
    np.testing.assert_array_equal(objects.object_image, candidates.candidate_image[nodes])
    np.testing.assert_allclose(objects.box, candidates.candidate_box[nodes], atol=1.5)
    np.testing.assert_array_equal(objects.mask_shape, candidates.candidate_shape[nodes])

    paper = opened(released["lod-paper"])  # whose score is rank / (rank + a constant)
    constants = (paper["rank"] / paper.score - paper["rank"]).values[paper.score > 0]
    np.testing.assert_allclose(constants, constants[0], rtol=1e-4)
    assert "rank" not in opened(released["lod"])  # its objects were not nodes


def test_a_frozen_store_that_has_grown_gives_no_stale_rank(store, source):
    samples.write_pictures(source, [100])
    findling.discover(source, store, frozen=True, workers=0)
    assert ("rank" in opened(store), opened(store, "ranking").sizes["image"]) == (False, 70)
    with pytest.raises(findling.UsageError, match="no rows for"):
        opened(store, "ranking", image="0100.jpg")


def test_row_blocks_make_the_matrix_that_was_ranked(store):
    findling.resume(store, settings={"matching.block_images": 32}, workers=0)
    graph, ranking = findling.open_graph(store), opened(store, "ranking")
    matrix = scipy.sparse.vstack(list(graph), format="csr")
    assert (len(graph), matrix.shape) == (3, (ranking.sizes["node"],) * 2)
    np.testing.assert_allclose(matrix @ ranking["rank"].values, ranking.support, atol=5e-3)
    for node in (0, graph.image_starts[32], matrix.shape[0] - 1):
        assert (graph.row(node) != matrix[[node]]).nnz == 0
    objects = opened(store)
    np.testing.assert_array_equal(objects["rank"], ranking["rank"][objects.node.values])


def test_the_graphs_of_old_stores(released):
    for method in ("lod", "lod-paper"):
        (block,) = findling.open_graph(released[method])
        degrees = opened(released[method], "matching").degree
        np.testing.assert_allclose(block.sum(axis=1), degrees, rtol=1e-5)
    with pytest.raises(findling.UsageError, match="has no graph"):
        findling.open_graph(released["context"])


def test_features_come_as_maps(released):
    old = opened(released["lod"], "features", image="04.jpg")
    assert old.tokens.shape == (*old.grid.values, 384)
    np.testing.assert_allclose(np.linalg.norm(old.tokens, axis=2), 1, rtol=1e-5)
    packed = opened(released["lod"], "features")
    first = packed.tokens.values[packed.cell_key == "04.jpg"][0].astype(int)
    signs = np.sign(np.r_[first % 16, first // 16] - 8)
    assert np.sign(old.tokens.values[0, 0]).tolist() == signs.tolist()
    assert old.mask.values.any(axis=(1, 2)).all()

    paper = opened(released["lod-paper"], "features", image="0001.jpg")
    assert paper.saliency.shape == paper.activations.shape[:2] == (*paper.seen_size[::-1] // 16,)


@pytest.mark.slow
def test_hog_levels_are_those_of_the_image(released):
    from findling.stages.context.pyramid import Level

    whole = opened(released["context"], "hog")
    codes = whole.pages.values[whole.page_key == "01.jpg"].reshape(1, -1, 32)
    decoded = opened(released["context"], "hog", image="01.jpg")
    levels = [array.values for name, array in decoded.items() if name.startswith("hog_")]
    assert levels[0].shape == (*(decoded.working_size.values[::-1] // 8 - 2), 31)
    cells = np.concatenate([level.reshape(-1, 31) for level in levels])
    np.testing.assert_array_equal(cells, Level(codes).features[0, : len(cells)])
    assert not codes[0, len(cells) :].any()  # only the last page's padding is left


def test_the_export_is_ordinary_zarr(finished, tmp_path, monkeypatch):
    monkeypatch.setattr(whole_arrays, "CHUNK_BYTES", 20_000)
    out, objects = tmp_path / "out", opened(finished)
    assert findling.export(finished, out, format="zarr") == objects.sizes["object"]
    with warnings.catch_warnings(action="error"):
        tree = xr.open_datatree(out, engine="zarr")
    assert set(tree) == {"objects", "categories", "images"}
    xr.testing.assert_equal(tree["objects"].to_dataset(), objects)
    xr.testing.assert_equal(tree["categories"].to_dataset(), opened(finished, "categories"))
    bits = dask.array.from_zarr(out / "objects/mask_bits")
    assert (bits.npartitions > 1, bits.sum().compute()) == (True, objects.mask_bits.sum())

    findling.export(finished, out, format="zarr", stage="ranking")
    assert sorted(path.name for path in out.glob("[a-z]*")) == ["ranking", "zarr.json"]
    xr.testing.assert_equal(xr.open_zarr(out, group="ranking"), opened(finished, "ranking"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "zarr", "min_score": 0.5}, "--min-score does not apply"),
        ({"format": "zarr", "names": "names.json"}, "--names does not apply"),
        ({"format": "zarr", "stage": "object"}, "mean objects"),
        ({"format": "csv", "stage": "objects"}, "--stage does not apply"),
    ],
)
def test_the_export_refuses_what_it_would_ignore(finished, tmp_path, options, message):
    with pytest.raises(findling.UsageError, match=message):
        findling.export(finished, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_the_export_never_goes_over_a_store(store):
    with pytest.raises(findling.UsageError, match="not empty"):
        findling.export(store, store, format="zarr")


def test_the_manuals_examples_run(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    findling.export(finished, "results.zarr")
    names = {}
    for code in manual.blocks("whole-arrays", "python"):
        code = code.replace("findling-demo/store", str(finished))
        exec(code.replace("chelsea.png", "0001.jpg"), names)
    weighted = np.average(names["links"]["rank"], weights=names["links"].weight)
    assert weighted == pytest.approx(names["evidence"].support.item(), abs=5e-3)
