import numpy as np
import pytest
from PIL import Image

from findling.stages.context import pyramid
from findling.stages.context.pyramid import Place, hog_level, sample_windows
from findling.stages.context.retrieval import sample_patches
from findling.stages.context.stuff_training import diamonds
from findling.stages.kernels.context.hog import MIRRORED_CHANNELS, hog
from support import context_reference as reference
from support import planted


def noise(height, width, levels=256):
    return np.random.default_rng(0).integers(0, levels, (height, width, 3), dtype=np.uint8)


@pytest.mark.parametrize("levels", [3, 256])  # with few levels, ties are common
def test_matches_the_reference(levels):
    pixels = noise(40, 48, levels)
    for actual, expected in zip(hog(pixels), reference.hog(pixels), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)


def test_a_flat_image_of_80_pixels_gives_one_patch_of_zeros():
    features, texture = hog(np.full((80, 80, 3), 77, np.uint8))
    assert features.shape == (8, 8, 31)
    assert not features.any()
    assert not texture.any()


@pytest.mark.parametrize(("dx", "dy", "direction"), [(1, 0, 0), (-1, 0, 9), (1, 1, 2), (1, -2, 15)])
def test_a_ramp_fills_its_direction(dx, dy, direction):
    y, x = np.mgrid[:32, :32]
    features, texture = hog(np.dstack([128 + dx * x + dy * y] * 3).astype(np.uint8))
    assert np.flatnonzero(features[0, 0, :27]).tolist() == [direction, 18 + direction % 9]
    np.testing.assert_allclose(texture, dx**2 + dy**2, rtol=1e-5)


def test_mirroring_permutes_the_channels():
    pixels = noise(32, 48, levels=4)
    mirrored = hog(np.ascontiguousarray(pixels[:, ::-1]))[0]
    np.testing.assert_allclose(mirrored, hog(pixels)[0][:, ::-1, MIRRORED_CHANNELS], atol=1e-6)


def test_a_byte_keeps_features_well_within_the_models_variance_floor():
    features, texture = hog(noise(48, 48))
    level = hog_level(Image.fromarray(noise(48, 48)))
    assert np.abs(level.features - features).max() < 0.002
    np.testing.assert_allclose(level.texture, texture, rtol=0.025)


def test_levels_halve_every_eight_and_end_at_80_pixels():
    shapes = pyramid.level_shapes(500, 375)
    assert (len(shapes), shapes[0], shapes[8]) == (18, (44, 60), (21, 29))
    assert pyramid.level_shapes(160, 160)[-1] == (8, 8)
    assert pyramid.level_shapes(500, 79) == []
    image = Image.fromarray(noise(90, 101))
    assert [level.shape for level in pyramid.pyramid(image)] == pyramid.level_shapes(101, 90)


def test_a_patch_box_includes_the_dropped_ring():
    assert pyramid.patch_box(Place(0, 8, 2, 3)).tolist() == [32, 48, 192, 208]


def test_faint_noise_is_gated_out():
    faint, strong = (hog_level(Image.fromarray(100 + noise(88, 88, n))) for n in (2, 60))
    assert faint.features.max() > 0.1  # which is why there is a gate
    assert not faint.gate.any()
    assert strong.gate.all()
    assert (len(faint.corners()), len(strong.corners())) == (0, 4)


def test_sampled_patches_lie_on_texture_and_overlap_little():
    rng = np.random.default_rng(0)
    image = Image.new("RGB", (320, 160), "grey")
    image.paste(planted.clutter(rng, (120, 160)), (200, 0))
    patches = sample_patches(list(pyramid.pyramid(image)), 1000, rng)
    assert set(patches[:, 0]) == {0, 4, 8}
    assert all(pyramid.patch_box(Place(0, *patch))[2] > 200 for patch in patches)
    finest = patches[patches[:, 0] == 0, 1:]
    shared = np.maximum(10 - np.abs(finest[:, None] - finest), 0).prod(axis=-1)
    assert np.triu(shared, 1).max() <= 60


def test_sampled_windows_are_distinct_windows_or_their_mirrors():
    level = hog_level(Image.fromarray(noise(96, 104)))
    rng = np.random.default_rng(0)
    windows = sample_windows([level], 100, 9, rng, textured=True)
    cut = [level.codes[y : y + 9, x : x + 9] for y in range(2) for x in range(3)]
    np.testing.assert_array_equal(windows, cut)
    plain, mirrored = windows[:, 4, 4, :31].copy(), pyramid.mirror(windows)[:, 4, 4, :31]
    centres = diamonds(windows, np.random.default_rng(0))[:, -1]
    flipped = (centres == mirrored).all(axis=1)
    assert 0 < flipped.sum() < 6
    np.testing.assert_array_equal(centres[~flipped], plain[~flipped])
