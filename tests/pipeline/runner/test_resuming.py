import itertools
import os
import shutil

import pytest

import findling
from findling.cluster.executor import Executor
from findling.cluster.session import Session
from findling.pipeline.runner import iterating
from findling.stages.lod.detector import Detector
from findling.stages.lod.ranking import PageRank
from findling.storage_schemas.errors import UnreachableError
from findling.storage_schemas.io.files import Files
from support import samples
from support.cutting import Killed, dying_write


def rewritten(store, before):
    """Return the stages with a file that is new or was written again."""
    changed = {p for p, time in samples.files_below(store).items() if before.get(p) != time}
    return {path.relative_to(store).parts[0] for path in changed} - {"zarr.json", "findling-backup"}


def ids(store):
    return {image.key: image.id for image in findling.open(store).images()}


@pytest.mark.slow
def test_a_run_cut_short_again_and_again_ends_the_same(
    pictures, tmp_path, tiny, expected, monkeypatch
):
    """Every run dies after a few more files, so that each stage is cut in several places."""
    cut_in = set()
    monkeypatch.setattr(iterating, "CHECKPOINT_SECONDS", 1e-9)
    settings = tiny | {"ranking.pagerank_rounds": 6}
    for allowance in [7, 26, 10, 13] * 25:
        write = dying_write(allowance, cut_in)
        with monkeypatch.context() as patched:
            patched.setattr(Files, "write", write)
            try:
                outcome = findling.discover(
                    pictures, tmp_path / "cut", settings=settings, workers=0
                )
                break
            except Killed:
                assert findling.status(tmp_path / "cut").state == "interrupted"
    else:
        pytest.fail("some unit has more files than any run may write")
    assert len(cut_in & {stage.name for stage in outcome.stages}) >= 9
    findling.discover(pictures, tmp_path / "whole", settings=settings, workers=0)
    assert samples.objects_by_key(tmp_path / "cut") == samples.objects_by_key(tmp_path / "whole")
    assert findling.verify(tmp_path / "cut").damaged == []


@pytest.mark.parametrize("whole", [True, False])
def test_an_iteration_resumes_from_its_last_whole_checkpoint(store, monkeypatch, whole):
    real_apply, real_iterate = PageRank.update, Executor.iterate
    blocks, applied = 3, itertools.count(1)
    settings = {"ranking.tolerance": 0, "ranking.pagerank_rounds": 100, "matching.block_images": 30}

    def ten_iterations(executor, name, loop, leg, tick):
        shorter = leg._replace(iterations=min(leg.iterations, 10))
        return real_iterate(executor, name, loop, shorter, tick)

    def apply(*arguments):
        if next(applied) == 25 * blocks:
            raise Killed
        return real_apply(*arguments)

    monkeypatch.setattr(Executor, "iterate", ten_iterations)
    monkeypatch.setattr(PageRank, "update", apply)
    with pytest.raises(Killed):
        findling.resume(store, settings=settings, workers=0)
    if not whole:
        next(store.glob("ranking/*/pagerank_20-000001-*/zarr.json")).unlink()
    findling.resume(store, workers=0, until="ranking")
    assert next(applied) - 1 == (25 + (80 if whole else 100)) * blocks
    assert not list(store.glob("ranking/*/pagerank_*"))


def test_a_finished_store_is_left_alone_and_needs_no_cluster(store, monkeypatch):
    monkeypatch.setattr(Session, "executor", property(lambda _: pytest.fail("a cluster")))
    before = samples.files_below(store)
    assert findling.resume(store).state == "complete"
    assert samples.files_below(store) == before


def test_a_changed_setting_redoes_only_what_follows_from_it(store, tiny, expected):
    before = samples.files_below(store)
    findling.resume(store, settings={"calibration.recurrence": 0.4}, workers=0)
    assert rewritten(store, before) == {"calibration", "objects", "categories"}
    assert samples.objects_by_key(store) != expected
    assert findling.status(store).settings["calibration"]["recurrence"] == 0.4
    findling.resume(store, settings=tiny, workers=0)
    assert samples.renumbered(samples.objects_by_key(store)) == samples.renumbered(expected)


def test_other_weights_redo_the_features(store, tmp_path):
    before, other = samples.files_below(store), samples.write_tiny_model(tmp_path / "other", seed=1)
    findling.resume(store, settings=samples.tiny_settings(other), until="features", workers=0)
    assert rewritten(store, before) == {"features"}
    with pytest.raises(findling.FindlingError, match="has not finished its scale"):
        findling.open(store)


def test_until_stops_and_resume_carries_on(pictures, tmp_path, tiny, expected):
    outcome = findling.discover(pictures, tmp_path, settings=tiny, until="scale", workers=0)
    assert [stage.state for stage in outcome.stages[3:5]] == ["complete", "pending"]
    assert findling.resume(tmp_path, workers=0).state == "complete"
    assert findling.resume(tmp_path, until="catalog").state == "complete"
    assert samples.objects_by_key(tmp_path) == expected


def test_a_new_file_that_sorts_first_redoes_one_block(store, source, tmp_path, tiny):
    before, old_ids = samples.files_below(store), ids(store)
    samples.picture(900)[0].save(source / "!first.jpg")
    findling.resume(store, workers=0)
    for stage in ("features", "candidates"):
        new = set(samples.files_below(store / stage)) - set(before)
        assert len({path.relative_to(store).parts[2] for path in new}) == 1
    assert ids(store) == old_ids | {"!first.jpg": 70}

    findling.discover(source, tmp_path / "fresh", settings=tiny, workers=0)
    grown, fresh = samples.objects_by_key(store), samples.objects_by_key(tmp_path / "fresh")
    assert {key: grown[key][0][0] for key in grown} == {key: fresh[key][0][0] for key in fresh}


def test_changed_and_removed_files_keep_their_ids(store, source, expected):
    old_ids, times = ids(store), (source / "0001.jpg").stat()
    (source / "0001.jpg").write_bytes((source / "0002.jpg").read_bytes())
    os.utime(source / "0001.jpg", ns=(times.st_atime_ns, times.st_mtime_ns))
    shutil.move(source / "0005.jpg", source.parent)
    assert findling.resume(store, workers=0).images.listed == 69
    objects = samples.objects_by_key(store)
    assert objects["0001.jpg"] == objects["0002.jpg"]
    assert "0005.jpg" not in objects
    shutil.move(source.parent / "0005.jpg", source)
    findling.resume(store, workers=0)
    assert ids(store) == old_ids


def test_a_moved_source_is_not_described_again(store, pictures, tmp_path, expected, monkeypatch):
    monkeypatch.setattr(Detector, "begin_view", lambda *_: pytest.fail("a view"))
    before = samples.files_below(store)
    findling.resume(store, source=shutil.copytree(pictures, tmp_path / "moved"), workers=0)
    readers = {"features", "scale", "tuning", "teaching", "candidates"}
    assert rewritten(store, before) == {"catalog", *readers}
    assert findling.inspect(store, "features/class_token")[0].rounds[0].totals["reused"] == 70
    assert samples.objects_by_key(store) == expected


@pytest.mark.parametrize("left", [0, 30])
def test_a_source_that_has_shrunk_is_refused(store, source, left):
    for path in sorted(source.iterdir())[left:]:
        path.unlink()
    before = samples.files_below(store)
    with pytest.raises(findling.UsageError, match="mount"):
        findling.resume(store, workers=0)
    assert samples.files_below(store) == before
    if left:
        assert findling.resume(store, allow_removals=True, workers=0).images.ok == left


def test_a_damaged_catalog_does_not_hide_a_shrunken_source(store, source):
    for chunk in store.glob("catalog/*/files-*/key/c/0"):
        chunk.unlink()
    for path in sorted(source.iterdir())[3:]:
        path.unlink()
    with pytest.raises(findling.UsageError, match="only 3 of the 70"):
        findling.resume(store, workers=0)


def test_images_in_a_locked_folder_are_not_taken_for_deleted(store, source, monkeypatch):
    samples.write_pictures(source / "locked", [100])
    findling.resume(store, until="catalog")
    real_scandir = os.scandir

    def scandir(path):
        if str(path).endswith("locked/"):
            raise PermissionError(13, "Permission denied")
        return real_scandir(path)

    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(findling.UsageError, match=r"such as locked/0100\.jpg"):
        findling.resume(store, workers=0)


@pytest.mark.parametrize(("outages", "state"), [(2, "complete"), (3, "failed")])
def test_a_unit_is_retried_while_storage_is_away(store, monkeypatch, outages, state):
    real_write, left = Files.write, iter(range(outages))

    def write(files, key, data, **options):
        if key.endswith("score/zarr.json") and next(left, None) is not None:
            raise UnreachableError("Storage is away.", "Wait.")
        real_write(files, key, data, **options)

    monkeypatch.setattr(Files, "write", write)
    try:
        findling.resume(store, settings={"calibration.recurrence": 0.6}, workers=0)
    except UnreachableError:
        (failure,) = findling.status(store).failures
        assert (failure.stage, failure.unit, failure.remedy) == (
            "objects",
            "objects-000000",
            "Wait.",
        )
    assert findling.status(store).state == state
