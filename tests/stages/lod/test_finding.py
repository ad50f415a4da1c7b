"""The head's whole path, from the network's layers to scored masks, on planted ellipses."""

import itertools
import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw

import findling
from findling.stages.boxes import pairwise_iou
from support import samples

LEFT, RIGHT = (12, 40, 76, 100), (74, 52, 136, 114)
PAIRS = list(itertools.product(range(len(samples.COLOURS)), repeat=2))
SLIVER = (-40, 10, 20, 80)


def agreement(image, found, box):
    """Return the lesser IoU, of the box and of the mask, with the ellipse in `box`."""
    drawn = Image.new("1", (image.width, image.height))
    ImageDraw.Draw(drawn).ellipse(box, 1)
    mask, truth = found.mask(*drawn.size), np.asarray(drawn)
    by_box = pairwise_iou(np.array([found.box], float), np.array([drawn.getbbox()], float))[0, 0]
    return min(by_box, (mask & truth).sum() / (mask | truth).sum())


def on(image, box):
    found = max(image.objects, key=lambda found: agreement(image, found, box))
    assert agreement(image, found, box) > 0.8
    return found


@pytest.fixture(scope="module")
def scenes(finished, pictures, tmp_path_factory):
    """Harder pictures, labelled with what `finished` has learnt."""
    folder = tmp_path_factory.mktemp("scenes")
    source, store = (shutil.copytree(each, folder / each.name) for each in (pictures, finished))
    colours = samples.COLOURS
    planted = {f"{a}{b}": {LEFT: colours[a], RIGHT: colours[b]} for a, b in PAIRS}
    planted["decoy"] = {LEFT: colours[0], RIGHT: samples.DECOY}
    planted["sliver"] = {SLIVER: colours[0], RIGHT: colours[0]}
    for name, ellipses in planted.items():
        image = samples.ground(np.random.default_rng(0), 150, 150)
        for box, colour in ellipses.items():
            ImageDraw.Draw(image).ellipse(box, colour)
        image.save(source / f"{name}.png")
    findling.resume(store, source=source, frozen=True, workers=0)
    return findling.open(store)


def test_each_ellipse_is_outlined_and_is_its_image_s_only_label(finished):
    results = findling.open(finished)
    for image in results.images():
        (label,) = [found for found in image.objects if found.score >= results.label_score]
        assert agreement(image, label, samples.picture(int(image.key[:4]))[1]) > 0.85
        assert 0.64 < label.score < 0.8


@pytest.mark.parametrize(("left", "right"), PAIRS)
def test_touching_ellipses_come_apart(scenes, left, right):
    image = scenes.image(f"{left}{right}.png")
    assert min(on(image, box).score for box in (LEFT, RIGHT)) > scenes.label_score
    assert sum(found.score >= scenes.label_score for found in image.objects) == 2


def test_a_clear_shape_unlike_the_collection_s_is_no_label(scenes):
    image = scenes.image("decoy.png")
    assert on(image, RIGHT).score < scenes.label_score < on(image, LEFT).score


def test_a_sliver_at_the_border_is_doubted(scenes):
    image = scenes.image("sliver.png")
    assert on(image, SLIVER).score < on(image, RIGHT).score - 0.15
