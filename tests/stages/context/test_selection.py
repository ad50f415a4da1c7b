import numpy as np
import pytest

from findling.stages.context import growth, masks, sizes
from findling.stages.context.masks import HitRegion
from findling.stages.context.pyramid import Place
from findling.stages.kernels.context import rings
from support import context_reference as reference


@pytest.mark.parametrize("seed", range(5))
def test_lazy_greedy_equals_naive_greedy(seed):
    rng = np.random.default_rng(seed)
    clusters = [
        dict(
            zip(
                rng.choice(8, 4, replace=False).tolist(),
                rng.integers(-4, 9, 4).tolist(),
                strict=True,
            )
        )
        for _ in range(25)
    ]
    chosen = []
    for _ in range(15):
        left = [k for k in range(25) if k not in chosen]
        chosen.append(
            max(left, key=lambda k: reference.coverage([clusters[i] for i in [*chosen, k]]))
        )
    assert growth.choose_greedily(clusters, 15) == chosen


def test_halving_stops_at_the_floor():
    assert [growth.survivors(count, 1000) for count in (11_500, 1438, 700)] == [5750, 1000, 700]


def test_sizes_reach_the_papers_at_11000_images_and_stay_there():
    for images in (11_000, 1_000_000):
        every = (
            sizes.seeds,
            sizes.hits,
            sizes.components,
            sizes.samples_per_component,
            sizes.survivors,
        )
        assert [size(images) for size in every] == [11_000, 200, 2000, 500, 1000]
    assert sizes.seeds(558) >= 500
    assert sizes.components(558) >= 200
    assert sizes.survivors(558) >= 50


def test_both_blurs_match_the_reference_and_keep_a_constant():
    rng = np.random.default_rng(0)
    present, values = np.pad(rng.random((6, 7)) < 0.5, 6), rng.normal(size=(18, 19))
    cells, sums = np.flatnonzero(present), np.zeros((18 * 19, 2))
    rings.spread(sums, 19, cells, np.column_stack([np.ones(len(cells)), values[present]]))
    blurred, by_cell = (
        masks.blur(values, present),
        {(x, y): values[y, x] for y, x in np.argwhere(present)},
    )
    for x, y in by_cell:
        assert blurred[y, x] == pytest.approx(reference.blur(by_cell, (x, y)))
        assert blurred[y, x] == pytest.approx(sums[19 * y + x, 1] / sums[19 * y + x, 0])
    np.testing.assert_allclose(masks.blur(np.full((18, 19), 3.0), present)[present], 3)
    assert np.isnan(blurred[0, 0])


def test_a_mirrored_members_mask_is_turned_back():
    maps = np.zeros((12, 30, 2), np.float32)
    maps[2:10, 10:20] = 5, 0.8  # right of the patch, which is at 2..10 in the mirror
    maps[2:10, 20:] = -20, 0.8
    place = Place(0, 0, 20, 2, flip=1)
    box, _ = masks.box_and_mask(place, masks.member_mask(place, maps))
    assert 88 <= box[0] <= 112
    assert box[2] == 248


def block(place, columns):
    mask = np.zeros((20, 40), np.float32)
    mask[2:12, columns] = 1
    return HitRegion(place, mask)


def test_overlap_of_boxes_and_masks():
    box, shifted = HitRegion(Place(0, 0, 3, 3), None), HitRegion(Place(0, 0, 8, 3), None)
    assert masks.overlap(box, shifted) == pytest.approx(1 / 3)
    mask = block(box.place, slice(2, 12))
    assert masks.overlap(shifted, mask) == masks.overlap(mask, shifted) == pytest.approx(0.5)
    assert masks.overlap(mask, block(box.place, slice(7, 17))) == pytest.approx(1 / 3)
    coarse = np.zeros((9, 19), np.float32)
    coarse[1:5, 1:5] = 1  # pixels 32..96, within the mask's 24..104
    assert masks.overlap(HitRegion(Place(0, 8, 0, 0), coarse), mask) == pytest.approx(0.64)


def test_a_cluster_repeats_only_one_that_was_kept():
    def cluster(images, x=0):
        return [HitRegion(Place(image, 0, x, 0), None) for image in images]

    clusters = [
        cluster(range(6)),
        cluster(range(3, 9)),
        cluster(range(6, 12)),
        cluster(range(4, 8)),
    ]
    originals = masks.find_originals([*clusters, cluster(range(6), x=9)], 0.2, 2)
    assert list(originals) == [0, 0, 2, 3, 4]
