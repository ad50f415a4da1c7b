"""Made-up token maps, in which each part of an object has a token of its own."""

import numpy as np
import pytest

from findling.stages.context.poses import Pose, PoseModel, TokenMap
from findling.storage_schemas.schemas.encodings import l2_normalise

PARTS = np.random.default_rng(0).normal(size=(6, 48))
SHAPE = np.array([[0, 0], [10, 0], [0, 6], [10, 6], [5, 3], [5, -3]])
SIDE, STEP = 32, 8


def picture(seed, *objects):
    """Each object is its parts' cells."""
    grid = np.random.default_rng(seed).normal(np.eye(48)[0] * 7, 0.2, (SIDE, SIDE, 48))
    parts = [(0.8 * PARTS[part], cell) for cells in objects for part, cell in enumerate(cells)]
    y, x = np.mgrid[:SIDE, :SIDE, :1][:2]
    for token, cell in parts:
        grid += 0.5 * token * np.exp(-0.5 * ((x - cell[0]) ** 2 + (y - cell[1]) ** 2))
    return TokenMap.of(grid, np.array([SIDE * STEP] * 2))


def pixels(cells):
    return (cells + 0.5) * STEP


@pytest.fixture(scope="module")
def model():
    places = [SHAPE + corner for corner in ((3, 5), (15, 20), (9, 9))]
    return PoseModel.fit(pixels(np.array(places)), list(map(picture, range(3), places)))


def test_the_other_parts_overrule_a_decoy_that_misleads_the_nearest_token(model):
    cells = SHAPE + 12
    image = picture(9, cells)
    image.tokens[29 * SIDE + 2] = l2_normalise(model.prototypes[1])
    (pose,) = model.poses(image, [])
    np.testing.assert_allclose(pose.points, pixels(cells), atol=2)
    assert model.nearest_tokens(image).points[1].tolist() == pixels(np.array([2, 29])).tolist()


def test_each_guess_becomes_a_whole_pose_and_repeats_are_dropped(model):
    first, second = SHAPE + np.array([2, 4]), SHAPE + np.array([18, 22])
    guesses = [Pose(np.arange(3), pixels(cells[:3]) + 5, np.ones(3)) for cells in (first, second)]
    poses = sorted(
        model.poses(picture(9, first, second), guesses * 2), key=lambda p: p.points[0, 0]
    )
    np.testing.assert_allclose([p.points for p in poses], pixels(np.array([first, second])), atol=2)


def test_a_picture_without_the_object_has_no_pose(model):
    assert list(model.poses(picture(9), [])) == []


def test_examples_may_lack_keypoints_or_have_only_one():
    places = [SHAPE + 4, SHAPE + 14]
    maps, target = list(map(picture, range(2), places)), picture(9, SHAPE + 9)
    shapes = pixels(np.array(places))
    shapes[0, :2] = shapes[1, 5] = np.nan
    (pose,) = PoseModel.fit(shapes, maps).poses(target, [])
    np.testing.assert_allclose(pose.points, pixels(SHAPE + 9), atol=2)
    shapes[:, np.arange(6) != 2] = np.nan
    (pose,) = PoseModel.fit(shapes, maps).poses(target, [])
    assert pose.labels.tolist() == [2]
    np.testing.assert_allclose(pose.points, pixels(SHAPE[2:3] + 9), atol=2)


def test_self_training_mends_a_part_that_looks_otherwise_than_in_the_examples(model):
    def restyled(seed, cells):
        image = picture(seed, cells[:4])
        for token, cell in ((np.roll(PARTS[4], 7), cells[4]), (PARTS[5], cells[5])):
            near = np.exp(-0.5 * image.squares(pixels(cell)[None]) / STEP**2)
            image.tokens[:] += 0.055 * near * token
        return image

    others = [restyled(seed, SHAPE + seed) for seed in range(10, 18)]
    examples = [picture(seed, cells / STEP - 0.5) for seed, cells in enumerate(model.shapes)]
    adapted = model.adapted(examples, [(own, next(model.poses(own, []))) for own in others])
    cells = SHAPE + 12
    cells[4] += 2
    (first,) = model.poses(restyled(9, cells), [])
    moved = adapted.moved(restyled(9, cells), first)
    errors = [np.linalg.norm(pose.points[4] - pixels(cells[4])) for pose in (first, moved)]
    assert errors[1] < STEP < errors[0]
    assert moved.scores.tolist() == first.scores.tolist()
