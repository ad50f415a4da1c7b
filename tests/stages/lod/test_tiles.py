"""Tiles and their merging, with a stand-in detector that sees exactly what is planted."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from findling.stages.boxes import pairwise_iou
from findling.stages.instances import Instances
from findling.stages.lod.detector import Picture, View
from findling.stages.lod.merging import merge
from findling.stages.lod.pyramid import Pyramid, Scale, begin_whole
from findling.stages.lod.tiles import MAX_PANES, is_cut, sides_in_patches, window_side, windows

sides = st.integers(200, 30_000)
DOT = np.ones((1, 1), bool)


def candidates(boxes, scores):
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    scores = np.full(len(boxes), scores, np.float32)
    return Instances(boxes, scores, [DOT] * len(boxes), np.ones((len(boxes), 1), np.float32))


class Planted:
    """Sees whatever part of a box lies in the window, if that is a patch wide or more."""

    def __init__(self, boxes):
        self.boxes, self.asked = np.array(boxes, float), []

    def begin_view(self, _picture, window):
        self.asked.append(window)
        parts = self.boxes.clip(window[:2] * 2, window[2:] * 2)
        seen = parts[sides_in_patches(parts, window_side(window)) >= 1]
        return lambda: View(np.ones(1), candidates(seen, 0.8))

    def find(self, size, depth):
        picture = Picture(None, size)
        return Pyramid(self, picture).find(begin_whole(self, picture)().candidates, depth)


def assert_each_once(found, boxes):
    matches = pairwise_iou(np.array(boxes, float), found.boxes) > 0.85
    assert matches.sum(axis=1).tolist() == [1] * len(boxes)
    assert matches.any(axis=0).all()


@given(sides, sides, st.integers(0, 3))
def test_tiles_cover_the_picture_and_overlap(width, height, level):
    tiles = np.array(windows((width, height), level))
    across, down = (np.unique(tiles[:, axis::2], axis=0) for axis in (0, 1))
    assert len(tiles) == len(across) * len(down) >= 4**level
    for intervals, length in ((across, width), (down, height)):
        assert (intervals[0, 0], intervals[-1, 1]) == (0, length)
        assert (intervals[:-1, 1] - intervals[1:, 0] >= 0.2 * np.ptp(intervals[0]) - 2).all()


def test_a_strip_is_seen_in_panes_and_a_panorama_whole():
    assert windows((1200, 300), 0) == [(0, 0, 1200, 300)]
    assert windows((1500, 300), 0) == [(x, 0, x + 600, 300) for x in (0, 300, 600, 900)]
    assert windows((300, 1500), 0) == [(0, y, 300, y + 600) for y in (0, 300, 600, 900)]
    assert len(windows((60_000, 20), 0)) <= 2 * MAX_PANES


def test_only_an_inner_edge_cuts():
    boxes = np.array([(0, 0, 50, 50), (50, 50, 100, 80), (50, 50, 80, 99), (40, 40, 60, 60)])
    assert is_cut(boxes, (0, 0, 100, 100), (180, 180)).tolist() == [False, True, True, False]


def test_a_picture_with_few_pixels_gets_fewer_levels():
    depths = [Scale(3, 0).depth_of((side, side)) for side in (64, 128, 640, 4000)]
    assert depths == [0, 1, 2, 3]


@pytest.mark.parametrize("seed", range(3))
def test_seams_leave_no_halves_and_no_doubles(seed):
    """The small boxes are seen only in tiles, and the large one whole only at level 0."""
    corners = np.mgrid[0:960:64, 0:960:64].reshape(2, -1).T
    corners = corners + np.random.default_rng(seed).uniform(0, 28, corners.shape)
    large = (350, 350, 650, 650)
    small = np.hstack([corners, corners + 32])
    boxes = [large, *small[pairwise_iou(small, np.array([large]))[:, 0] == 0]]
    assert len(Planted(boxes).find((1000, 1000), 0)) == 1
    assert_each_once(Planted(boxes).find((1000, 1000), 2), boxes)


def test_panes_leave_no_halves():
    boxes = [(x, 40, x + 110, 160) for x in range(10, 2850, 170)]
    assert_each_once(Planted(boxes).find((3000, 200), 0), boxes)


def test_what_is_longer_than_a_pane_is_kept_in_doubt():
    found = Planted([(20, 500, 180, 1000)]).find((200, 3000), 0)
    assert 0.1 < found.scores[0] < 0.4
    assert found.boxes[0, 3] - found.boxes[0, 1] > 300


def test_deep_tiles_are_seen_only_where_something_is_small():
    detector = Planted([(20, 20, 50, 50), (600, 600, 900, 900)])
    assert_each_once(detector.find((1000, 1000), 2), detector.boxes)
    assert detector.asked[5:] == windows((1000, 1000), 2)[:1]


def test_a_hint_in_an_overlap_calls_for_the_one_tile_that_holds_it_best():
    detector = Planted([(880, 500, 940, 560)])
    assert_each_once(detector.find((1000, 1200), 1), detector.boxes)
    assert detector.asked[1:] == [windows((1000, 1200), 1)[1]]


def test_a_part_falls_far_below_its_whole_and_a_neighbour_does_not():
    whole, part, neighbour = (100, 100, 300, 300), (120, 120, 180, 180), (310, 100, 370, 160)
    found = merge([candidates([whole], 0.8), candidates([part, neighbour], 0.7)], (500, 500))
    assert pairwise_iou(found.boxes, np.array([whole, neighbour, part])).diagonal().min() > 0.9
    assert found.scores[:2] == pytest.approx([0.8, 0.7])
    assert found.scores[2] < 0.2


def test_levels_that_agree_add_confidence_and_tiles_of_one_level_do_not():
    box = (100, 100, 200, 200)
    assert merge([candidates([box, box], [0.3, 0.4])], (500, 500)).scores == pytest.approx([0.4])
    levels = [candidates([box], 0.3), candidates([box], 0.4)]
    assert merge(levels, (500, 500)).scores == pytest.approx([0.5])
