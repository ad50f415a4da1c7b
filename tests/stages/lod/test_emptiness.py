import numpy as np
import pytest
from PIL import Image

from findling.stages.decoding.blank import is_featureless


def floor(noise, slope=0, shape=(300, 400)):
    pixels = np.random.default_rng(0).normal(100, noise, (*shape, 3))
    return pixels + np.linspace(0, [slope, -slope / 2, 0], shape[1])


def picture(pixels):
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


@pytest.mark.parametrize("shape", [(300, 400), (16, 16), (17, 3000)])
@pytest.mark.parametrize(("noise", "slope"), [(0, 120), (1, 0), (8, 60), (30, 0)])
def test_slopes_and_noise_are_featureless(noise, slope, shape):
    assert is_featureless(picture(floor(noise, slope, shape)))


@pytest.mark.parametrize(("noise", "side", "contrast"), [(0, 60, 4), (2, 4, 30), (30, 100, 10)])
def test_a_faint_or_small_object_is_a_feature(noise, side, contrast):
    pixels = floor(noise)
    pixels[100 : 100 + side, 150 : 150 + side] += contrast
    assert not is_featureless(picture(pixels))
