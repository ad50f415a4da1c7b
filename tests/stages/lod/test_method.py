import numpy as np
import pytest
from PIL import Image

import findling
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.graph import neighbours
from findling.stages.lod import calibration, matching, objects
from findling.storage_schemas.io import chunks
from findling.storage_schemas.schemas.common import CLASS_TOKEN
from findling.storage_schemas.schemas.encodings import l2_normalise
from findling.storage_schemas.schemas.graph import NEIGHBOURS
from support import samples


def overlap(a, b):
    shared = np.clip(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0, None).prod()
    return shared / (sum(np.subtract(box[2:], box[:2]).prod() for box in (a, b)) - shared)


def test_planted_objects_are_found_and_grouped(finished):
    colours = {}
    for image in findling.open(finished).images():
        number, best = int(image.key[:4]), image.objects[0]
        assert overlap(best.box, samples.picture(number)[1]) > 0.5
        assert best.mask(image.width, image.height).any()
        assert [found.score for found in image.objects] == sorted(
            (found.score for found in image.objects), reverse=True
        )
        assert 0 < best.score <= 1
        colours.setdefault(best.category, set()).add(number % len(samples.COLOURS))
    assert {tuple(group) for group in colours.values()} == {(0,), (1,), (2,)}
    assert len(colours) == 3


def test_small_units_and_reads_by_row_change_nothing(
    pictures, tmp_path, tiny, expected, monkeypatch
):
    monkeypatch.setattr(neighbours, "SPAN", 16)
    for stage in (calibration, objects):
        monkeypatch.setattr(stage, "span_for", lambda _: 64)
    monkeypatch.setattr(matching, "MIN_SPAN", 64)
    monkeypatch.setattr(matching, "UNITS_PER_DIRECTORY", 1)
    monkeypatch.setattr(matching, "IMAGES_AT_ONCE", 5)
    monkeypatch.setattr(chunks, "GAP_BYTES", 0)
    findling.discover(pictures, tmp_path, settings=tiny, workers=0)
    assert samples.objects_by_key(tmp_path) == expected


def test_neighbours_are_the_most_similar(finished):
    snapshot = Snapshot.of(finished)
    tokens = l2_normalise(snapshot.table("features").read(CLASS_TOKEN))
    cosines = tokens @ tokens.T - 9 * np.eye(len(tokens))
    found = np.take_along_axis(cosines, snapshot.table("neighbours").read(NEIGHBOURS), 1)
    np.testing.assert_allclose(found, -np.sort(-cosines)[:, :40], atol=1e-5)


def test_a_single_image_has_its_object(tmp_path, tiny):
    source = samples.write_pictures(tmp_path / "one", [500])
    findling.discover(source, tmp_path / "store", settings=tiny, workers=0)
    results = findling.open(tmp_path / "store")
    (image,) = results.images()
    assert overlap(image.objects[0].box, samples.picture(500)[1]) > 0.8
    assert image.objects[0].score > results.label_score
    assert image.objects[0].category == -1


@pytest.mark.parametrize("depth", [0, 1])
def test_a_collection_without_candidates_still_labels_a_new_image(tmp_path, tiny, depth):
    source, store = tmp_path / "source", tmp_path / "store"
    source.mkdir()
    for side in (130, 150):  # slopes, which are not blank
        Image.linear_gradient("L").resize((side, side)).save(source / f"{side}.png")
    findling.discover(source, store, settings=tiny | {"scale.depth": depth}, workers=0)
    assert samples.objects_by_key(store) == {"130.png": [], "150.png": []}
    findling.resume(store, source=samples.write_pictures(source, [1]), frozen=True, workers=0)
    best = findling.open(store).image("0001.jpg").objects[0]
    assert overlap(best.box, samples.picture(1)[1]) > 0.8


def test_random_ranks_give_the_same_boxes_other_scores(store, expected):
    def scores(**settings):
        named = {f"ranking.{name}": value for name, value in settings.items()}
        findling.resume(store, settings=named, workers=0)
        found = samples.objects_by_key(store)
        assert all(found[key][0][0] == expected[key][0][0] for key in expected)
        return np.array([found[key][0][1] for key in expected])

    by_lod = np.array([found[0][1] for found in expected.values()])
    first, second = scores(ranker="none"), scores(seed=1)
    assert np.abs(first - by_lod).max() > 0.01 < np.abs(first - second).max()


def test_blank_images_have_no_objects(tmp_path, tiny):
    (tmp_path / "source").mkdir()
    for shade in (0, 255):
        Image.new("L", (64, 64), shade).save(tmp_path / "source" / f"{shade}.png")
    outcome = findling.discover(tmp_path / "source", tmp_path / "store", settings=tiny, workers=0)
    assert (outcome.state, outcome.images.ok) == ("complete", 2)
    assert samples.objects_by_key(tmp_path / "store") == {"0.png": [], "255.png": []}
