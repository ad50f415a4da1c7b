import numpy as np
from scipy import ndimage, optimize

from findling.stages.duplicates import candidates
from findling.stages.duplicates.comparison import refine_crops


def test_neighbours_in_a_full_window_are_the_closest_of_all(monkeypatch):
    random, count = np.random.default_rng(0), 20
    views = random.integers(0, 2**64, (count, 3, 2), np.uint64)
    groups = np.arange(count) // 2
    for name, value in {"WINDOW": count, "MAX_DIFFERING_BITS": 128, "QUERY_BATCH": 7}.items():
        monkeypatch.setattr(candidates, name, value)
    found = candidates.nearest_candidates(views, np.arange(count), groups)
    distances = np.bitwise_count(views[:, None] ^ views[None, :, :1]).sum(axis=3)
    either_way = np.minimum(distances.min(axis=2), distances.min(axis=2).T)
    either_way[groups[:, None] == groups] = 129
    assert np.array_equal(found, np.argsort(either_way, kind="stable")[:, :3])


def test_a_short_window_finds_the_image_with_the_same_hash(monkeypatch):
    views, images = np.random.default_rng(1).integers(0, 2**64, (50, 2, 2), "u8"), np.arange(50)
    views[:, 1] = np.roll(views[:, 0], 1, axis=0)
    monkeypatch.setattr(candidates, "WINDOW", 1)
    found = candidates.nearest_candidates(views, images, images)
    assert np.array_equal(found[:, :2], np.sort((images[:, None] + (-1, 1)) % 50))
    assert (found[:, 2] == -1).all()


def _crop(picture, crop):
    centres = (np.arange(32) + 0.5) / 32 - 0.5
    x, y = ((crop[at] * centres + crop[at + 1] + 0.5) * 32 - 0.5 for at in (0, 2))
    return ndimage.map_coordinates(picture, np.meshgrid(y, x, indexing="ij"), order=1)


def test_a_crop_is_recovered_as_a_general_solver_recovers_it():
    noise = np.random.default_rng(0).normal(size=(2, 32, 32))
    original, other = np.rint(128 + 200 * ndimage.gaussian_filter(noise, (0, 1.5, 1.5))).clip(
        0, 255
    )
    copy = np.rint(0.7 * _crop(original, (0.93, 0.02, 0.88, -0.03)) + 20)
    guess = [0.9, 0, 0.9, 0]
    solved = optimize.least_squares(
        lambda p: (p[4] * _crop(original, p) + p[5] - copy).ravel(), [*guess, 1, 0]
    )
    crops = np.array([guess, guess], float)
    pictures = np.array([original, copy, other], np.uint8)
    unexplained = refine_crops(pictures[[0, 0]], pictures[1:], crops)
    np.testing.assert_allclose(crops[0], solved.x[:4], atol=2e-3)
    assert unexplained[0] < 0.01 < 0.4 < unexplained[1]
