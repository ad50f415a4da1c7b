"""Whole verifications on planted scenes."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from findling.stages.context import masks
from findling.stages.context.alignment import generate
from findling.stages.context.growth import Cluster, ClusterGrower, Member, choose_predictors
from findling.stages.context.pyramid import Level, Place
from findling.stages.context.verification import Verification, VerifyParams
from findling.stages.context.whitening import Whitening
from support import context_reference as reference
from support import planted
from support.planted import CENTRE, drawing, scene, view

UNWHITENED = Whitening(
    "cosine", np.zeros(992, np.float32), np.stack([np.eye(992, dtype=np.float32)] * 2)
)


def scenes(thing, count, seed):
    return [scene(np.random.default_rng([seed, k]), thing)[0] for k in range(count)]


@pytest.fixture(scope="module")
def predictors(stuff_model):
    return [view(image, stuff_model) for image in scenes(drawing(0), 8, seed=1)]


@pytest.fixture(scope="module")
def verify(stuff_model, predictors):
    def run(image, place=CENTRE, others=predictors, params=VerifyParams()):  # noqa: B008
        query = view(image, stuff_model, place)
        return Verification(query, others, [None] * len(others), stuff_model, params).run()

    return run


@pytest.fixture(scope="module")
def genuine(verify):
    return verify(scenes(drawing(0), 1, seed=2)[0])


def only_the_patch(surroundings):
    surroundings.paste(drawing(0).crop((24, 24, 104, 104)), (88, 88))
    return surroundings


def compare_with_reference(stuff_model, query_place, params):
    rng = np.random.default_rng(0)
    images = scenes(drawing(0), 5, seed=3)
    images[1].paste("grey", (0, 0, 96, 256))  # a gate, and below, an edge and a mirror
    images[2] = images[2].crop((0, 0, 176, 256))
    images[3] = ImageOps.mirror(images[3])
    query = view(images[0], stuff_model, query_place)
    others = [
        view(image, stuff_model, CENTRE._replace(flip=int(k == 2)))
        for k, image in enumerate(images[1:])
    ]
    thing_probs = [
        rng.uniform(0.5, 1, other.level.shape).astype(np.float32) for other in others[:2]
    ]
    thing_probs += [None, None]
    fast = Verification(query, others, thing_probs, stuff_model, params).run()
    plain = reference.verify(query, others, thing_probs, stuff_model, params)
    cells = [tuple(cell) for cell in fast.alignment.coordinates(fast.alignment.cells).tolist()]
    assert cells == reference.reading_order(plain.log_ratio)
    for actual, expected, tolerance in (
        (fast.log_ratio, plain.log_ratio, 0.1),
        (fast.trust, plain.trust, 0.005),
    ):
        np.testing.assert_allclose(
            actual[fast.alignment.cells], [expected[p] for p in cells], atol=tolerance
        )
    assert plain.score > 50
    assert fast.score == pytest.approx(plain.score, rel=0.005)
    np.testing.assert_allclose(fast.usage, plain.usage, rtol=0.01)


def test_two_rings_match_the_reference(stuff_model):
    compare_with_reference(stuff_model, CENTRE, VerifyParams(max_cells=40))


@pytest.mark.parametrize(("sweep_depth", "cells"), [(0, 50), (3, 130)])
def test_more_rings_match_the_reference(stuff_model, sweep_depth, cells):
    compare_with_reference(
        stuff_model, CENTRE, VerifyParams(max_cells=cells, sweep_depth=sweep_depth)
    )


def test_unseen_cells_do_not_leak_into_a_forecast(stuff_model, predictors):
    def third_forecast(query):
        under_way = Verification(query, predictors, [None] * 8, stuff_model, VerifyParams())
        assert under_way.step()
        assert under_way.step()
        return under_way, under_way.forecast(under_way.next_ring())

    query = view(scenes(drawing(0), 1, seed=2)[0], stuff_model)
    honest, expected = third_forecast(query)
    unseen = honest.alignment.as_grid(honest.alignment.unseen)
    codes = query.level.codes.copy()
    codes[unseen, :31] = np.random.default_rng(0).integers(0, 256, (unseen.sum(), 31))
    _, actual = third_forecast(type(query)(Level(codes), CENTRE, stuff_model))
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_a_planted_object_scores_high_and_its_mask_covers_it(genuine):
    assert genuine.score > 500
    mask = masks.member_mask(CENTRE, genuine.maps())
    assert mask[8:22, 8:22].mean() > 0.9
    box, _ = masks.box_and_mask(CENTRE, mask)
    # The object is at 64..192. Where it ends is predictable too, so the box is wider.
    assert all(16 <= edge <= 64 for edge in (*box[:2], *(256 - box[2:])))
    assert mask[[0, -1]].mean() < 0.3


def test_the_same_patch_in_other_surroundings_scores_low_and_stops_early(verify, genuine):
    impostor = verify(only_the_patch(planted.noise(np.random.default_rng(7))))
    assert impostor.score < 0.1 * genuine.score
    assert impostor.predicted_cells < 0.6 * genuine.predicted_cells


def test_a_texture_that_the_stuff_model_knows_scores_far_below_an_object(
    verify, genuine, stuff_model
):
    query, *others = (planted.stripes(np.random.default_rng(k)) for k in range(9))
    done = verify(query, others=[view(image, stuff_model) for image in others])
    assert done.score < 0.1 * genuine.score


def test_a_blank_surround_scores_nothing(verify):
    image = Image.new("RGB", (256, 256), "grey")
    image.paste(drawing(0).crop((48, 48, 80, 80)), (112, 112))
    done = verify(image)
    assert (done.score, done.predicted_cells) == (0, 10 * 10 - 8 * 8)
    assert not done.usage.any()


def test_copies_predict_each_other_far_better_than_anything_else(verify, stuff_model):
    images = [planted.clutter(np.random.default_rng(k)) for k in range(4)]
    copies = verify(images[0], others=[view(images[0], stuff_model)] * 3)
    strangers = verify(images[0], others=[view(image, stuff_model) for image in images[1:]])
    assert copies.score > 500 > 50 > strangers.score


@pytest.mark.parametrize(("side", "corner"), [(80, 0), (88, 1), (256, 0), (256, 22)])
def test_corners_and_tiny_images_give_defined_results(verify, stuff_model, side, corner):
    place = Place(0, 0, corner, corner)
    images = [planted.clutter(np.random.default_rng(k), (80, 80)) for k in range(3)]
    tiny = [view(image, stuff_model, Place(0, 0, 0, 0)) for image in images]
    done = verify(planted.clutter(np.random.default_rng(9), (side, side)), place, tiny)
    assert (done.predicted_cells > 0) == (side > 80)
    for values in (done.score, done.usage, done.maps(), masks.member_mask(place, done.maps())):
        assert np.isfinite(values).all()


def grower_of(images, stuff_model):
    hits = [CENTRE._replace(image=k) for k in range(len(images))]
    return ClusterGrower(
        Cluster(0, hits, np.zeros(len(hits))), planted.Levels(images), stuff_model, VerifyParams()
    )


def test_growth_keeps_to_the_seeds_kind(stuff_model):
    own, other = scenes(drawing(0), 6, seed=4), scenes(drawing(1, core=0), 6, seed=5)
    grower = grower_of(
        [image for pair in zip(own, other, strict=True) for image in pair], stuff_model
    )
    for _ in range(6):
        grower.verify_next(20, UNWHITENED)
    assert sorted(member.hit for member in grower.cluster.members) == [0, 2, 4, 6, 8, 10]
    assert grower.cluster.usage[1::2].max() < 0.75 * grower.cluster.usage[::2].min()


def test_a_cluster_with_under_three_predictors_is_left_unverified(stuff_model):
    grower = grower_of(scenes(drawing(0), 3, seed=4), stuff_model)
    with pytest.raises(ValueError, match="3 predictors"):
        grower.verify_next(20, UNWHITENED)
    assert not grower.cluster.members


def test_predictors_are_the_best_members_then_the_unverified_most_like_them():
    def cluster(*scores):
        members = [Member(hit, score, (), np.zeros(0)) for hit, score in enumerate(scores)]
        return Cluster(0, [CENTRE] * 9, np.zeros(9), members)

    def embeddings():
        return np.array([[1.0, 1, 1, -9, 0, 0.1, 0.2, 0.9, 0.5]]).T

    assert choose_predictors(cluster(), 0, 4, embeddings) == [1, 2, 3, 4]
    assert choose_predictors(cluster(5, -1), 3, 4, embeddings) == [0, 2, 4, 5]
    assert choose_predictors(cluster(5, 9, 7, -1), 4, 4, embeddings) == [1, 2, 7, 8]
    assert choose_predictors(cluster(5, 9, 7, -1, 0, 3, -2), 7, 6, embeddings) == [1, 2, 0, 8, 5, 4]


def test_generative_mode_draws_the_object_without_seeing_it(stuff_model, predictors):
    generated, alignment = generate(predictors, stuff_model, ring_count=3)
    reached = alignment.as_grid(alignment.known)
    assert reached.sum() == 14 * 14 - 4 * 6

    def likeness(image):
        truth = view(image, stuff_model).level.features[8:22, 8:22][reached]
        ours = generated[reached]
        return np.corrcoef((ours - ours.mean(0)).ravel(), (truth - truth.mean(0)).ravel())[0, 1]

    assert likeness(scenes(drawing(0), 1, 2)[0]) > 0.5 > 0.2 > likeness(scenes(drawing(1), 1, 2)[0])
