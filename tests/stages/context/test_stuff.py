from collections import Counter

import numpy as np
import pytest
from scipy.special import logsumexp, softmax
from scipy.stats import norm

from findling.stages.context import stuff, stuff_training
from findling.stages.context.pyramid import hog_level
from findling.stages.context.stuff_training import Mixture
from findling.stages.kernels.context.gaussians import log_densities, own_texture, predict_mixtures
from findling.stages.kernels.context.hog import MIRRORED_CHANNELS
from support import context_reference as reference
from support import planted


def gaussians(moments):
    means = moments[:, -1, :-1].astype(float)
    return means, moments[:, :-1, :-1] - means[:, :, None] * means[:, None]


def as_moments(means, covariances):
    means = np.pad(means, ((0, 0), (0, 1)), constant_values=1)
    padded = np.pad(covariances, ((0, 0), (0, 1), (0, 1)))
    return (padded + means[:, :, None] * means[:, None]).astype(np.float32)


def test_there_are_sixteen_distinct_half_diamonds():
    assert len({tuple(shape) for shape in stuff.SHAPES}) == 16
    assert Counter(map(len, stuff.SHAPES)) == {21: 8, 22: 4, 24: 4}


@pytest.mark.parametrize(("share_known", "own"), [(0.2, 0.0), (1.0, 0.0), (0.6, 0.7)])
def test_masking_equals_deleting_dimensions(stuff_model, share_known, own):
    rng = np.random.default_rng(4)
    features = hog_level(planted.clutter(rng, (120, 120))).features
    known = rng.random((13, 13)) < share_known
    given = stuff.with_one(features.reshape(-1, 31)) * known.reshape(-1, 1)
    cells = [(x, y) for x in range(4, 9) for y in (4, 6, 8)]
    flat = np.array([13 * y + x for x, y in cells])
    nearby = own_texture(given, 13, flat)
    means, covariances = gaussians((1 - own) * stuff_model.predict(given, 13, flat) + own * nearby)
    seen = {(x, y) for y, x in np.argwhere(known)}
    for cell, mean, covariance in zip(cells, means, covariances, strict=True):
        expected = reference.stuff_prediction(stuff_model, features, seen, cell, own)
        np.testing.assert_allclose(mean, expected[0], atol=2e-4)
        np.testing.assert_allclose(covariance + 1e-3 * np.eye(31), expected[1], atol=5e-5)


def test_merged_moments_match_samples_from_the_mixture():
    rng = np.random.default_rng(0)
    means, roots = rng.normal(0, 2, (3, 4)), rng.normal(0, 0.5, (3, 4, 4))
    weights = np.array([0.7, 0.0, 0.3])
    picks = rng.choice(3, 200_000, p=weights)
    samples = means[picks] + np.einsum("sij,sj->si", roots[picks], rng.normal(size=(len(picks), 4)))
    logs = np.zeros((1, 3, 32), np.float32)
    logs[0, :, 0] = np.log(weights + 1e-20)
    components = as_moments(means, roots @ roots.mT)[None]
    moments = predict_mixtures(np.ones((1, 32), np.float32), np.zeros(1, int), logs, components)
    mean, covariance = gaussians(moments)
    np.testing.assert_allclose(mean[0], samples.mean(axis=0), atol=0.02)
    np.testing.assert_allclose(covariance[0], np.cov(samples.T), atol=0.05)


def test_log_densities_match_the_formula():
    rng = np.random.default_rng(0)
    roots, points = rng.normal(size=(2, 31, 40)), rng.normal(size=(2, 3, 31)).astype(np.float32)
    moments = as_moments(rng.normal(size=(2, 31)), roots @ roots.mT)
    expected = [
        [reference.log_gaussian(x, mean, covariance + 1e-3 * np.eye(31)) for x in some]
        for some, mean, covariance in zip(points, *gaussians(moments), strict=True)
    ]
    np.testing.assert_allclose(log_densities(moments, points), expected, rtol=1e-10)


def powers(samples):
    return np.hstack([samples, samples**2])


def blobs():
    rng = np.random.default_rng(0)
    samples = rng.uniform(0, 0.4, (5, 6))[rng.integers(5, size=600)] + rng.normal(0, 0.1, (600, 6))
    samples = samples.astype(np.float32)
    return samples, Mixture(samples[:4], np.tile(samples.var(axis=0), (4, 1)))


def test_a_round_of_em_in_two_blocks_matches_the_formulas():
    samples, mixture = blobs()
    logs = norm.logpdf(samples[:, None], mixture.means, np.sqrt(mixture.variances)).sum(axis=2)
    shares = softmax(logs, axis=1)
    means = shares.T @ samples / shares.sum(axis=0)[:, None]
    variances = [np.average((samples - m) ** 2, 0, s) for m, s in zip(means, shares.T, strict=True)]
    after, mass = mixture.refit(np.split(powers(samples), 2))
    np.testing.assert_allclose([after.means, after.variances], [means, variances], atol=1e-5)
    np.testing.assert_allclose(mass, shares.sum(axis=0), atol=0.01)


def test_without_restarts_em_never_lowers_the_likelihood():
    samples, mixture = blobs()
    likelihoods = []
    for _ in range(15):
        logs = norm.logpdf(samples[:, None], mixture.means, np.sqrt(mixture.variances)).sum(axis=2)
        likelihoods.append(logsumexp(logs, axis=1).sum())
        mixture, _ = mixture.refit([powers(samples)])
    assert np.diff(likelihoods).min() > -1e-3
    assert likelihoods[-1] > likelihoods[0] + 100


def test_a_starved_component_restarts_beside_the_heaviest():
    samples, mixture = blobs()
    restarted = mixture.restart_starved(np.array([30.0, 1, 60, 9]), samples[10:14])
    np.testing.assert_allclose(restarted.means[1], 0.999 * samples[2] + 0.001 * samples[11])
    np.testing.assert_array_equal(restarted.means[[0, 2, 3]], mixture.means[[0, 2, 3]])


def test_a_mirrored_dictionary_predicts_the_mirror_image():
    model, side = planted.small_stuff_model(), 2 * stuff.RADIUS + 1
    swap, middle = np.append(MIRRORED_CHANNELS, 31), np.array([side * side // 2])
    cells = stuff.with_one(hog_level(planted.clutter(np.random.default_rng(5))).features)
    for shape in stuff.SHAPES[stuff_training.TRAINED_SHAPES :]:
        seen, (x, y) = np.zeros((side, side, 32), np.float32), stuff.DIAMOND[shape].T + stuff.RADIUS
        seen[y, x] = cells[y, x]
        own, mirrored = (
            model.predict(grid.reshape(-1, 32).copy(), side, middle)[0]
            for grid in (seen, seen[:, ::-1][..., swap])
        )
        np.testing.assert_allclose(own, mirrored[swap[:, None], swap], atol=2e-3)
