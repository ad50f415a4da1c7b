import numpy as np
import pytest

from findling.stages.kernels.lod_paper.hough import (
    DEPTH,
    PAD,
    aspect_bands,
    geometry_of,
    match,
    vote,
    vote_counts,
)
from findling.stages.lod_paper.affinity import LowRankDescriptors, Regions, principal_basis
from findling.stages.lod_paper.objects import PaperObjects
from support import paper_reference as reference

SQUARE = (20, 20, 61, 61)


def scores(affinity, boxes, size, others, other_size, most=10**4):
    one = geometry_of(np.array(boxes), np.array(size))
    other = geometry_of(np.array(others), np.array(other_size))
    ordered = np.array(affinity, np.float32)[np.ix_(one.order, other.order)]
    rows, columns, weights = match(one, other, ordered, most)
    assert (weights > 0).all()
    dense = np.zeros(ordered.shape)
    dense[rows, columns] = weights
    return dense


def random_boxes(random, count, size):
    starts = random.integers(0, np.subtract(size, 2), (count, 2))
    boxes = np.hstack([starts, random.integers(starts + 2, np.add(size, 1))])
    boxes[0] = (0, 0, *size)
    return boxes


def random_regions(random, count, size):
    cells = np.maximum(random.normal(size=(size[1] // 16, size[0] // 16, 6)), 0)
    return Regions(cells.astype(np.float32), random_boxes(random, count, size))


@pytest.mark.parametrize(
    ("others", "affinity", "expected"),
    [
        ([SQUARE], [1], [110_774.55]),
        ([SQUARE, SQUARE], [1, 0.5], [69_234.10, 34_617.05]),  # a box votes once in a bin
        ([(20, 20, 61, 41)], [1], [0]),  # aspects exactly a factor of 2 apart
    ],
)
def test_scores_worked_by_hand(others, affinity, expected):
    found = scores([affinity], [SQUARE], (100, 80), others, (100, 80))
    assert found[0] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(("affinity", "votes"), [([[1, 0.5]], 1), ([[1], [0.5]], 1.5)])
def test_votes_land_in_the_bin_worked_by_hand_once_a_source_box(affinity, votes):
    affinity = np.array(affinity, np.float32)
    source, target = (
        geometry_of(np.array([SQUARE] * n), np.array((100, 80))) for n in affinity.shape
    )
    assert (target.columns, target.rows) == (40, 32)
    smooth = vote(
        affinity, np.ones(len(affinity), np.float32), source, target, aspect_bands(source, target)
    )
    smooth = smooth.reshape(-1, 32 + 2 * PAD, DEPTH)[PAD:, PAD:]
    assert np.unravel_index(smooth.argmax(), smooth.shape) == (19, 15, 10)
    assert smooth.max() == pytest.approx(votes * 0.3811858**3)


@pytest.mark.parametrize("seed", range(3))
def test_scores_match_plain_loops_from_either_side(seed):
    random = np.random.default_rng(seed)
    size, other_size = [((100, 80), (64, 90)), ((333, 251), (97, 61)), ((16, 16), (40, 300))][seed]
    boxes, others = random_boxes(random, 60, size), random_boxes(random, 45, other_size)
    # Areas in the ratios 1, 4 and 16 lie on the edges of bins.
    boxes[1:4] = others[1:4] = [(2, 1, 6, 5), (2, 1, 9, 8), (2, 1, 15, 14)]
    boxes[30:], others[25:] = boxes[:30], others[:20]  # so that votes meet
    affinity = random.uniform(-0.2, 1, (60, 45)).astype(np.float32)
    expected = reference.block(affinity, boxes, size, others, other_size)
    assert np.count_nonzero(expected) > 100
    found = scores(affinity, boxes, size, others, other_size)
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    assert np.array_equal(scores(affinity.T, others, other_size, boxes, size), found.T)
    strongest = scores(affinity, boxes, size, others, other_size, most=20)
    assert np.array_equal(strongest, found * (found >= np.sort(found, axis=None)[-20]))


def test_ties_do_not_overfill_a_block():
    found = scores(np.ones((9, 9)), [SQUARE] * 9, (100, 80), [SQUARE] * 9, (100, 80), most=7)
    assert np.flatnonzero(found).tolist() == list(range(7))


def test_pooling_and_products_match_plain_loops_at_the_borders_too():
    random = np.random.default_rng(0)
    one, other = random_regions(random, 40, (207, 175)), random_regions(random, 30, (90, 31))
    one.boxes[1:4] = [(200, 170, 207, 175), (0, 0, 2, 2), (8, 24, 207, 175)]
    ours, theirs = (reference.descriptors(r.cells, r.boxes) for r in (one, other))
    assert np.array_equal(one.descriptors(), ours)
    assert not ours[1].any()
    products = (ours / ours.max()).reshape(40, -1) @ (theirs / theirs.max()).reshape(30, -1).T
    np.testing.assert_allclose(one.normalised().affinity(other.normalised()), products, 1e-5)


def on_a_chessboard(one, other):
    """Return the products over every other bin, scaled up to all 49."""
    ours, theirs = (
        reference.descriptors(r.cells, r.boxes).reshape(-1, 49, 6) for r in (one, other)
    )
    return np.einsum("abc,dbc->ad", ours[:, ::2], theirs[:, ::2]) * 49 / 25


def test_reduced_products_approach_those_of_half_the_bins_which_are_near_exact():
    random = np.random.default_rng(0)
    both = [random_regions(random, 40, (207, 175)) for _ in range(2)]
    exact, errors = on_a_chessboard(*both), []
    assert np.linalg.norm(exact - Regions.affinity(*both)) < 0.05 * np.linalg.norm(exact)
    for components in (2, 16, 48):
        one, other = (LowRankDescriptors.of(r, principal_basis(r, components)) for r in both)
        errors.append(np.linalg.norm(one.affinity(other) - exact) / np.linalg.norm(exact))
    assert errors[0] > errors[1] > 1e-3 > errors[2]


@pytest.mark.parametrize("distinct", [1, 3, 6])
def test_landmarks_stand_for_all_regions_when_boxes_repeat(distinct):
    random = np.random.default_rng(0)
    regions = random_regions(random, distinct, (207, 175)).take(random.integers(0, distinct, 300))
    basis = principal_basis(regions, 8).astype(np.float16).astype(np.float32)  # as it is stored
    reduced = LowRankDescriptors.of(regions, basis)
    np.testing.assert_allclose(reduced.affinity(reduced), on_a_chessboard(regions, regions), 0.01)


def test_skipping_weak_rows_loses_none_of_the_strongest_matches():
    random, size = np.random.default_rng(0), (100, 80)
    boxes = random_boxes(random, 400, size)
    affinity = np.outer(*random.random((2, 400)) ** 3) * random.uniform(0.5, 1, (400, 400))
    every = scores(affinity, boxes, size, boxes, size, most=400**2)
    strongest = scores(affinity, boxes, size, boxes, size, most=200)
    assert np.array_equal(strongest, every * (every >= np.sort(every, axis=None)[-200]))


def test_drawn_voters_count_for_all_and_the_strongest_always_vote():
    strengths = np.random.default_rng(0).uniform(0.5, 1, 2000).astype(np.float32)
    strengths[:10] = 3
    counts = vote_counts(strengths, 400)
    assert 380 < np.count_nonzero(counts) <= 400
    assert (counts[:10] == 1).all()
    assert counts @ strengths == pytest.approx(strengths.sum(), rel=0.03)
    assert (vote_counts(np.float32([0, -1, 2]), np.inf) == 1).all()


def test_selection_allows_the_limit_and_uses_a_group_once():
    boxes = np.array([(0, 0, 10, 10), (0, 0, 10, 4), (0, 0, 10, 3), (50, 0, 60, 9), (70, 0, 80, 9)])
    groups, ranks = np.array([0, 1, 2, 0, 1]), np.array([5.0, 4, 3, 2, 1])
    assert PaperObjects().select(boxes, groups, ranks).tolist() == [0, 2, 4]
    assert PaperObjects(most=2).select(boxes, groups, ranks).tolist() == [0, 2]
