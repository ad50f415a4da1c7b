import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.mask import iou

from findling.stages.kernels.lod.regions import containment, cover_patches, group_boxes

seeds = st.integers(0, 10_000)


@given(seeds, st.integers(1, 20))
def test_groups_match_a_plain_walk(seed, most):
    random = np.random.default_rng(seed)
    sized, order = random.uniform(1, 10, (20, 4)), random.permutation(20)[:15]
    overlaps, plain = iou(sized, sized, [0] * 20), np.full(20, -1)
    for first in order:
        if plain[first] < 0 and plain.max() + 1 < most:
            plain[(plain < 0) & (overlaps[first] > 0.3)] = plain.max() + 1
    corners = np.hstack([sized[:, :2], sized[:, :2] + sized[:, 2:]]).astype(np.float32)
    assert group_boxes(corners, order, 0.3, most).tolist() == plain.tolist()


@given(seeds)
def test_cover_matches_a_histogram(seed):
    random = np.random.default_rng(seed)
    mask = random.random(random.integers(1, 12, 2)) < 0.6
    x0, y0, x1, y1 = box = np.sort(random.random((2, 2), np.float32), axis=0).ravel()
    down, across = (y1 - y0) / mask.shape[0], (x1 - x0) / mask.shape[1]
    ys, xs = np.nonzero(mask)
    centres = (y0 + (ys + 0.5) * down, x0 + (xs + 0.5) * across)
    plain = np.histogram2d(*centres, (5, 7), [(0, 1), (0, 1)])[0] * down * across * 35
    np.testing.assert_allclose(cover_patches(mask, box, 5, 7), plain, atol=1e-5)


@given(seeds, st.integers(1, 20))
def test_containment_matches_a_table_of_overlaps(seed, count):
    random = np.random.default_rng(seed)
    sized, scores = random.uniform(1, 10, (count, 4)), random.integers(0, 5, count)
    inside = iou(sized, sized, [1] * count)  # of the row's area, as against a crowd
    areas = sized[:, 2:].prod(axis=1)
    is_better, is_larger = scores > scores[:, None], areas > areas[:, None]
    plain = [inside * (is_better & is_larger), inside.T * (is_better & ~is_larger)]
    corners = np.hstack([sized[:, :2], sized[:, :2] + sized[:, 2:]]).astype(np.float32)
    found = containment(corners, scores.astype(np.float32))
    np.testing.assert_allclose(found, np.max(plain, axis=2), atol=1e-5)
