import numpy as np
from scipy import ndimage, optimize

from findling.stages.kernels import copies


def test_neighbours_in_a_full_window_are_the_closest_of_all():
    random, count = np.random.default_rng(0), 20
    views = random.integers(0, 2**64, (count, 3, 2), np.uint64)
    keys = random.integers(0, 2**32, (count, 3), np.uint32)
    order, groups = np.argsort(keys[:, 0]), np.arange(count) // 2
    slots = np.full((count, 2, 2), (129, -1), np.int32)
    copies.update_candidates(
        np.arange(count), keys, views, order, keys[order, 0], groups, count, 129, slots
    )
    distances = np.bitwise_count(views[:, None] ^ views[None, :, :1]).sum(axis=3)
    either_way = np.minimum(distances.min(axis=2), distances.min(axis=2).T)
    either_way[groups[:, None] == groups] = 129
    assert np.array_equal(np.sort(slots[..., 0]), np.sort(either_way)[:, :2])
    assert np.array_equal(np.take_along_axis(either_way, slots[..., 1], axis=1), slots[..., 0])


def test_a_short_window_finds_the_image_with_the_same_key():
    random, count = np.random.default_rng(1), 50
    views = random.integers(0, 2**64, (count, 2, 2), np.uint64)
    keys = random.permutation(count).astype(np.uint32)[:, None].repeat(2, axis=1) << 10
    views[:, 1], keys[:, 1] = np.roll(views[:, 0], 1, axis=0), np.roll(keys[:, 0], 1)
    order, images = np.argsort(keys[:, 0]), np.arange(count)
    slots = np.full((count, 2, 2), (1, -1), np.int32)
    copies.update_candidates(images, keys, views, order, keys[order, 0], images, 1, 1, slots)
    assert np.array_equal(np.sort(slots[..., 1]), np.sort((images[:, None] + (-1, 1)) % count))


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
    unexplained = copies.refine_crops(pictures, np.array([[0, 1], [0, 2]]), crops)
    np.testing.assert_allclose(crops[0], solved.x[:4], atol=2e-3)
    assert unexplained[0] < 0.01 < 0.4 < unexplained[1]
