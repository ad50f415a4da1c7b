import shutil

import numpy as np
import pytest
from PIL import Image

import findling
from findling.pipeline.operations.demo import copy_photographs
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.lod.scale import read_scale

pytestmark = pytest.mark.slow


# Floors of CorLoc, AP50 and F1, each within 3 points of the figures in its comment.
SUBSETS = {
    "voc": ("voc/more_images", "voc/more_truth", 40, (90, 49.5, 53.5)),  # 92.5, 52.1, 56.3
    "aquarium": ("aquarium/images", "aquarium/truth", 16, (97, 48, 57)),  # 100, 50.6, 59.6
    **{
        name: (f"domains/{name}/images", f"domains/{name}/truth.json", count, floors)
        for name, count, floors in [
            ("nuclei", 4, (97, 90, 87)),  # 100, 92.6, 89.6
            ("aerial_cars", 2, (97, 75.5, 63.5)),  # 100, 78.3, 66.3
        ]
    },
}
UNTUNED = {"aerial_cars": {"tuning.tiles": 0}}
"""Tuning the head takes most of a minute, so of the two dense sets only one has it."""


@pytest.mark.parametrize("name", SUBSETS)
def test_objects_are_found(shared_data, tmp_path, name):
    images, truth, count, floors = SUBSETS[name]
    source, store = tmp_path / "source", tmp_path / "store"
    source.mkdir()
    for path in sorted((shared_data / images).iterdir())[:count]:
        shutil.copy(path, source)  # samples are drawn by key, which must not hold a machine's path
    findling.discover(source, store, settings=UNTUNED.get(name), workers=0)
    scores = findling.evaluate(store, shared_data / truth)
    assert scores.images.scored == count
    assert (read_scale(Snapshot.of(store).table("scale")).depth > 0) == images.startswith("domains")
    for measure, floor in zip(("corloc", "ap50", "f1"), floors, strict=True):
        assert getattr(scores, measure) >= floor, measure


def test_featureless_pictures_have_no_labels(tmp_path):
    (tmp_path / "source").mkdir()
    random = np.random.default_rng(0)
    ramp = np.linspace(60, 200, 400) + np.zeros((300, 1))
    for name, pixels in {"ramp": ramp, "grain": random.normal(128, 8, (300, 400))}.items():
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / "source" / f"{name}.png")
    findling.discover(tmp_path / "source", tmp_path / "store", workers=0)
    assert [image.objects for image in findling.open(tmp_path / "store").images()] == [(), ()]


def test_boxes_and_masks_fit_images_of_any_shape(tmp_path):
    cup = Image.open(copy_photographs(tmp_path / "all") / "coffee.png")
    (tmp_path / "source").mkdir()
    for size in [(16, 16), (16, 3000), (5000, 17), (33, 47), (4000, 3000)]:
        cup.resize(size).save(tmp_path / "source" / f"{size}.jpg")
    outcome = findling.discover(tmp_path / "source", tmp_path / "store", workers=0)
    assert outcome.images.ok == 5
    results = findling.open(tmp_path / "store")
    assert results.image("(4000, 3000).jpg").objects[0].score > results.label_score
    for image in results.images():
        for found in image.objects:
            x0, y0, x1, y1 = found.box
            assert 0 <= x0 < x1 <= image.width
            assert 0 <= y0 < y1 <= image.height
            assert found.box_mask.any()
