import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.mask import iou
from scipy import ndimage

from findling.stages.kernels.regions import measure_regions, suppress_overlaps

seeds = st.integers(0, 10_000)


@given(seeds)
def test_measures_match_a_dilation(seed):
    random = np.random.default_rng(seed)
    values = random.random((5, 7), np.float32)
    masks = random.random((5, 5, 7)) < np.array([0, 0.05, 0.2, 0.6, 1])[:, None, None]
    for mask, inside, ring, box in zip(masks, *measure_regions(masks, values), strict=True):
        around = ndimage.binary_dilation(mask, np.ones((3, 3))) & ~mask
        assert inside == pytest.approx(values[mask].mean() if mask.any() else 0, abs=1e-6)
        assert ring == pytest.approx(values[around].mean() if around.any() else 0, abs=1e-6)
        ys, xs = np.nonzero(mask)
        plain = [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1] if mask.any() else [0] * 4
        assert box.tolist() == plain


@given(seeds, st.integers(1, 20))
def test_suppression_matches_a_plain_walk(seed, most):
    sized = np.random.default_rng(seed).uniform(1, 10, (20, 4))
    overlaps, kept = iou(sized, sized, [0] * 20), []
    for box in range(20):
        if (overlaps[box, kept] <= 0.3).all():
            kept.append(box)
    corners = np.hstack([sized[:, :2], sized[:, :2] + sized[:, 2:]])
    assert suppress_overlaps(corners, 0.3, most).tolist() == kept[:most]
