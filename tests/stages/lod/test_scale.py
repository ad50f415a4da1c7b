"""Whole runs on pictures whose objects are small and many."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import ImageDraw

import findling
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.boxes import pairwise_iou
from findling.stages.decoding import images
from findling.stages.ingest import reading
from findling.stages.lod import features
from findling.stages.lod.detector import Detector
from findling.stages.lod.pyramid import Scale
from findling.storage_schemas.errors import StorageError
from findling.storage_schemas.schemas.lod import IMAGE_DEPTH
from support import samples

DENSE = {"across": 11, "side": 640, "share": 0.055}
"""More ellipses than one view can report, each too small for it."""
PLANTED = DENSE["across"] ** 2
SPARSE = {"across": 4, "side": 220, "share": 0.14}


@pytest.fixture(scope="module")
def settings(tiny):
    return tiny | {"features.cells": 480}


@pytest.fixture(scope="module")
def crowded(tmp_path_factory, settings):
    """A folder with a source and its store, which no test may change."""
    folder = tmp_path_factory.mktemp("crowded")
    source = samples.write_crowds(folder / "source", range(3), **DENSE)
    findling.discover(source, folder / "store", settings=settings, workers=0)
    return folder


@pytest.fixture
def store(crowded, tmp_path):
    return Path(shutil.copytree(crowded / "store", tmp_path / "store"))


@pytest.fixture
def source(crowded, tmp_path):
    return Path(shutil.copytree(crowded / "source", tmp_path / "source"))


@pytest.fixture
def views(monkeypatch):
    """Gathers the windows that the network sees."""
    seen, begin = [], Detector.begin_view
    monkeypatch.setattr(Detector, "begin_view", lambda *a: seen.append(a[2]) or begin(*a))
    return seen


def summary(store):
    return next(stage.summary for stage in findling.status(store).stages if stage.name == "scale")


def hits(store, key, boxes):
    """Return how many of the boxes are exported, and how many objects are."""
    results = findling.open(store)
    found = [each.box for each in results.image(key).objects if each.score >= results.label_score]
    overlaps = pairwise_iou(np.array(boxes, float), np.reshape(found, (-1, 4)))
    return int((overlaps > 0.5).any(axis=1).sum()), len(found)


def unreadable(monkeypatch, ending):
    """Fail the second reading, and only that, of the files whose names end so."""
    fetch = reading.fetch

    def failing(base, files, *others, **options):
        for file, data in zip(files, fetch(base, files, *others, **options), strict=True):
            fails = "patient" in options and file.key.endswith(ending)
            yield StorageError("Cannot read it.") if fails else data

    monkeypatch.setattr(reading, "fetch", failing)


def test_large_objects_get_no_tiles(finished):
    assert summary(finished) == "depth 0 (chosen): no tiles"


def test_small_objects_get_tiles_and_are_then_found_once_each(crowded):
    assert summary(crowded / "store") == "depth 1 (chosen): tiles down to 1.8 times the size"
    for number in range(3):
        boxes = samples.crowd(number, **DENSE)[1]
        assert hits(crowded / "store", f"{number:04d}.jpg", boxes) == (PLANTED, PLANTED)


def test_the_depth_can_be_set(store):
    findling.resume(store, settings={"scale.depth": 0}, workers=0)
    assert summary(store) == "depth 0 (set): no tiles"
    assert hits(store, "0000.jpg", samples.crowd(0, **DENSE)[1])[0] < 0.8 * PLANTED


def test_the_choice_stands_until_most_images_are_new(store, source, views):
    samples.write_crowds(source, range(10, 13), **SPARSE)
    findling.resume(store, source=source, until="scale", workers=0)
    assert summary(store).startswith("depth 1")
    assert len(views) == 3  # the new images, whole, and no tile to probe
    for path in sorted(source.iterdir())[:3]:
        path.unlink()
    findling.resume(store, until="scale", allow_removals=True, workers=0)
    assert summary(store).startswith("depth 0")


def test_a_giant_among_small_pictures_gets_tiles_of_its_own(tmp_path, settings):
    source = samples.write_crowds(tmp_path / "source", range(4), **SPARSE)
    giant, boxes = samples.crowd(0, **DENSE)
    giant.save(source / "giant.jpg", quality=90)
    findling.discover(source, tmp_path / "store", settings=settings, workers=0)
    depths = Snapshot.of(tmp_path / "store").table("candidates").read(IMAGE_DEPTH)
    assert depths.tolist() == [0, 0, 0, 0, 1]
    assert hits(tmp_path / "store", "giant.jpg", boxes)[0] > 0.95 * PLANTED


def test_a_strip_s_objects_are_found_once_each(tmp_path, tiny):
    strip = samples.ground(np.random.default_rng(0), 1500, 120)
    boxes = [(x, 30, x + 60, 90) for x in range(20, 1440, 130)]
    for box in boxes:
        ImageDraw.Draw(strip).ellipse(box, samples.COLOURS[0])
    (tmp_path / "source").mkdir()
    strip.save(tmp_path / "source/strip.png")
    findling.discover(tmp_path / "source", tmp_path / "store", settings=tiny, workers=0)
    assert hits(tmp_path / "store", "strip.png", boxes) == (len(boxes), len(boxes))


def test_objects_past_the_hundredth_have_ids_that_work(crowded):
    results = findling.open(crowded / "store")
    assert results.objects(0).index.is_unique
    image = results.image("0001.jpg")
    assert [found.id for found in image.objects[:100]] == list(range(100, 200))
    late = image.objects[PLANTED - 1]
    assert results.objects().loc[late.id, "key"] == "0001.jpg"
    assert np.array_equal(results.mask(late.id), late.mask(image.width, image.height))
    assert np.array_equal(results.embeddings([late.id])[0], late.embedding)
    assert findling.search(crowded / "store", "0001.jpg", box=late.box)[0].id == late.id


def test_an_image_keeps_no_more_than_max_objects(store):
    findling.resume(store, settings={"candidates.max_objects": 7}, workers=0)
    assert [len(found) for found in samples.objects_by_key(store).values()] == [7] * 3


def test_a_small_thing_is_searched_for_from_a_close_view(crowded, tmp_path):
    image, boxes = samples.crowd(30, **DENSE)
    image.save(tmp_path / "query.png")
    kinds = {}
    for box, colour in zip(samples.crowd(0, **DENSE)[1], range(3), strict=False):
        own = findling.open(crowded / "store").image("0000.jpg").objects
        overlaps = pairwise_iou(box[None], np.array([found.box for found in own]))
        kinds[colour] = own[overlaps.argmax()].category
    assert len(set(kinds.values())) == 3
    for colour, category in kinds.items():
        matches = findling.search(crowded / "store", tmp_path / "query.png", box=boxes[colour])
        assert {match.category for match in matches} == {category}
        assert matches[0].similarity > 0.95


def test_growth_looks_only_at_the_new_image(store, source, views):
    findling.resume(store, source=samples.write_crowds(source, [3], **DENSE), workers=0)
    assert len(views) == len(set(views)) == 1 + 4
    assert hits(store, "0003.jpg", samples.crowd(3, **DENSE)[1]) == (PLANTED, PLANTED)


def test_a_frozen_run_keeps_the_old_objects_and_scores_a_twin_alike(store, source):
    before = samples.objects_by_key(store)
    shutil.copy(source / "0001.jpg", source / "twin.jpg")
    findling.resume(store, source=source, frozen=True, workers=0)
    after = samples.objects_by_key(store)
    twin, first = sorted(after.pop("twin.jpg")[:PLANTED]), sorted(before["0001.jpg"][:PLANTED])
    assert after == before
    assert [(box, *rest) for box, _, *rest in twin] == [(box, *rest) for box, _, *rest in first]
    assert [found[1] for found in twin] == pytest.approx([found[1] for found in first], abs=0.05)


def test_a_file_that_cannot_be_read_again_is_finished_later(
    crowded, tmp_path, settings, monkeypatch, caplog, views
):
    with monkeypatch.context() as patched:
        unreadable(patched, "0001.jpg")
        findling.discover(crowded / "source", tmp_path, settings=settings, workers=0)
    assert "1 images could not be read for a closer look" in caplog.text
    assert Snapshot.of(tmp_path).table("candidates").read(IMAGE_DEPTH).tolist() == [1, 0, 1]
    views.clear()
    findling.resume(tmp_path, workers=0)
    assert len(views) == 4
    found, whole = (samples.objects_by_key(each) for each in (tmp_path, crowded / "store"))
    without_categories = [
        {key: [(box, score, rest) for box, score, _, rest in own] for key, own in each.items()}
        for each in (found, whole)
    ]
    assert without_categories[0] == without_categories[1]


@pytest.mark.parametrize("stage", [{}, {"scale.depth": 1, "tuning.tiles": 4}], ids=len)
def test_nothing_is_decided_from_a_sample_that_cannot_be_read(
    crowded, tmp_path, settings, monkeypatch, stage
):
    with monkeypatch.context() as patched:
        unreadable(patched, ".jpg")
        with pytest.raises(findling.FindlingError, match="None of the sampled images"):
            findling.discover(crowded / "source", tmp_path, settings=settings | stage, workers=0)
    findling.resume(tmp_path, until="scale", workers=0)
    assert summary(tmp_path).startswith("depth 1")


def test_a_picture_too_large_for_memory_is_tiled_at_a_size_that_fits(
    tmp_path, settings, monkeypatch
):
    shape = {"across": 3, "side": 1000, "share": 0.1}
    source = samples.write_crowds(tmp_path / "source", [0], **shape)
    monkeypatch.setattr(images, "_MAX_MEMORY", 2_000_000)  # enough at half the side
    findling.discover(source, tmp_path / "store", settings=settings | {"scale.depth": 1}, workers=0)
    assert hits(tmp_path / "store", "0000.jpg", samples.crowd(0, **shape)[1])[0] == 9


@pytest.mark.slow
def test_two_workers_find_the_same(crowded, tmp_path, settings):
    findling.discover(crowded / "source", tmp_path, settings=settings, workers=2)
    assert samples.objects_by_key(tmp_path) == samples.objects_by_key(crowded / "store")


def test_a_giant_among_pictures_of_tiny_objects_goes_one_level_deeper():
    giant, usual = (1272, 603), (256, 256)
    assert [Scale(2, 256**2).depth_of(size) for size in (usual, giant)] == [2, 3]
    assert Scale(1, 256**2).depth_of(giant) == 1


def test_later_stages_do_not_hash_the_weights_again(store, monkeypatch):
    found, find = [], features.find_weights
    monkeypatch.setattr(features, "find_weights", lambda name: found.append(name) or find(name))
    findling.resume(store, redo="scale", workers=0)
    assert len(found) == 1
