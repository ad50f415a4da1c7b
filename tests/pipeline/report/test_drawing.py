import re

import numpy as np
import pytest
from PIL import Image
from skimage.measure import points_in_poly

from findling.pipeline.snapshot.drawing import category_colour, cut_out, outline, overlay
from findling.pipeline.snapshot.objects import UNCATEGORISED, FoundImage, FoundObject

GREY, RED = (90, 90, 90), (255, 0, 0)
IMAGE = FoundImage(0, "a.jpg", 800, 400, ())
LEFT_HALF = np.array([[True, False]])


def thing(box=(400, 100, 600, 300), mask=LEFT_HALF):
    return FoundObject(0, box, 1.0, 3, np.ones(1, np.float32), mask)


@pytest.mark.parametrize("size", [(800, 400), (400, 200), (101, 51)])
def test_overlay_is_placed_by_full_size_coordinates(size):
    picture = Image.new("RGB", size, GREY)
    drawn = overlay(picture, IMAGE, [thing()], 400)
    assert drawn.size == (400, 200)
    assert drawn.getpixel((200, 100)) == drawn.getpixel((299, 100)) == category_colour(3)
    assert drawn.getpixel((225, 100)) not in (GREY, category_colour(3))
    assert drawn.getpixel((275, 100)) == drawn.getpixel((190, 100)) == GREY
    assert picture.getcolors() == [(size[0] * size[1], GREY)]


def test_cut_out_shows_the_object_and_fades_the_rest():
    picture = Image.new("RGB", (400, 200), GREY)
    picture.paste(RED, (200, 50, 250, 150))
    piece = cut_out(picture, IMAGE, thing(), 100)
    assert piece.size == (100, 100)
    assert piece.getpixel((25, 50)) == (*RED, 255)
    *colour, alpha = piece.getpixel((75, 50))
    assert (tuple(colour), alpha < 64) == (GREY, True)
    assert cut_out(picture, IMAGE, thing(mask=None), 100).getpixel((75, 50)) == (*GREY, 255)


@pytest.mark.parametrize("box", [(0, 0, 800, 400), (799.6, 399.6, 800, 400), (0, 7, 800, 7.1)])
def test_extreme_boxes_are_drawn(box):
    picture = Image.new("RGB", (101, 51), GREY)
    assert len(overlay(picture, IMAGE, [thing(box)], 64).getcolors(4096)) > 1
    assert max(cut_out(picture, IMAGE, thing(box), 64).size) == 64


def test_categories_differ_in_colour():
    assert len({category_colour(category) for category in [UNCATEGORISED, *range(60)]}) == 61


def test_an_outline_encloses_the_mask_with_its_holes_and_parts():
    mask = np.zeros((20, 40), bool)
    mask[:15, :20] = mask[16:, 30:] = True
    mask[5:9, 4:12] = False
    cells = (np.argwhere(np.ones_like(mask))[:, ::-1] + 0.5) / (40, 20) * 200
    inside = np.zeros(mask.size, bool)
    for ring in outline(mask).split("z")[:-1]:
        steps = np.array(re.findall(r"-?\d+", ring), int).reshape(-1, 2)
        inside ^= points_in_poly(cells, steps.cumsum(axis=0))
    assert (inside.reshape(mask.shape) == mask).all()
    assert outline(None) == outline(np.zeros((3, 3), bool)) == ""
