import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

from findling.stages.lod.head.decoding import MaskRefiner, Proposal, decode_proposals, matrix_nms
from findling.stages.lod.head.model import Prediction
from findling.stages.lod.head.network import CODE, centres

NO_BOX = np.float32([1, 1, 0, 0])  # inside out, so it widens nothing


def prediction(boxes, grid=(8, 12)):
    """Cells that know their box, and nothing more."""
    places = centres(*grid)
    own, confidence = np.hstack([places - 0.5, places + 0.5]), np.zeros(len(places), np.float32)
    for box in boxes:
        inside = ((places > box[:2]) & (places < box[2:])).all(axis=1)
        own[inside], confidence[inside] = box, 0.9
    keys = np.zeros((len(places), 4, CODE), np.float32)
    return Prediction(grid, keys[:, 0], keys, own, 0 * confidence, 0 * confidence + 20, confidence)


def candidate(box, confidence):
    soft_mask = np.zeros((20, 20), np.float32)
    soft_mask[box[1] : box[3], box[0] : box[2]] = 1
    return Proposal(np.float32(box) / 20, soft_mask, confidence)


def test_touching_objects_come_apart():
    boxes = [(1, 1, 5, 6), (5, 1, 9, 6)]
    for found, (x0, y0, x1, y1) in zip(decode_proposals(prediction(boxes)), boxes, strict=True):
        np.testing.assert_allclose(found.box * [12, 8, 12, 8], (x0, y0, x1, y1), atol=1e-4)
        mask = found.soft_mask > 0.5
        assert mask[2 * y0 : 2 * y1, 2 * x0 : 2 * x1].sum() == mask.sum() == 80


def test_unsure_cells_give_nothing():
    assert decode_proposals(prediction([])) == []


def test_parts_and_repeats_are_doubted_and_neighbours_are_not():
    whole, neighbour = candidate((0, 0, 10, 20), 0.9), candidate((10, 0, 20, 20), 0.6)
    part, repeat = candidate((2, 2, 6, 6), 0.8), candidate((0, 0, 10, 19), 0.85)
    kept = matrix_nms([part, repeat, neighbour, whole], 0.2)
    assert [each.confidence for each in kept] == pytest.approx([0.9, 0.6])


def test_a_misplaced_outline_moves_to_the_edge():
    disc = Image.new("L", (160, 160))
    ImageDraw.Draw(disc).ellipse((40, 40, 119, 119), 255)
    shifted = disc.rotate(0, translate=(4, 3)).filter(ImageFilter.GaussianBlur(6)).reduce(8)
    picture = Image.merge("RGB", (disc, disc.point(lambda _: 90), disc.point(lambda _: 40)))
    outline = MaskRefiner(picture, 100).refine(np.asarray(shifted, np.float32) / 255, NO_BOX)
    np.testing.assert_allclose(outline.box * 160, (40, 40, 120, 120), atol=1.01)
    assert outline.mask.mean() == pytest.approx(np.pi / 4, abs=0.04)


@pytest.mark.parametrize(("guess", "box"), [((0, 40, 170, 95), (24, 40, 140, 120)), (None, None)])
def test_a_second_guess_widens_the_box_and_never_cuts_the_mask(guess, box):
    picture, soft_mask = Image.new("RGB", (200, 200)), np.zeros((20, 20), np.float32)
    picture.paste("red", (40, 40, 120, 120))
    soft_mask[4:12, 4:12] = 1
    outline = MaskRefiner(picture, 400).refine(
        soft_mask, np.float32(guess) / 200 if guess else NO_BOX
    )
    x0, y0, x1, y1 = box or (40, 40, 120, 120)
    np.testing.assert_allclose(outline.box * 200, (x0, y0, x1, y1), atol=1e-3)
    assert (outline.mask == (np.asarray(picture)[y0:y1, x0:x1, 0] > 0)).mean() > 0.995


def test_a_patch_of_the_background_colour_makes_no_hole():
    picture, soft_mask = Image.new("RGB", (200, 200)), np.zeros((20, 20), np.float32)
    picture.paste("red", (60, 60, 140, 140))
    picture.paste("black", (90, 90, 110, 110))
    soft_mask[6:14, 6:14], soft_mask[9:11, 9:11] = 0.95, 0.55
    assert MaskRefiner(picture, 100).refine(soft_mask, NO_BOX).mask[10:-10, 10:-10].all()
