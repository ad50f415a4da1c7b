import numpy as np
import pytest
from PIL import Image, ImageOps

from findling.stages.context.pyramid import cut_windows, decode, hog_level, mirror, pyramid
from findling.stages.context.retrieval import best_windows, keep_top
from findling.stages.context.whitening import Whitening, fold
from support import context_reference as reference
from support import planted


@pytest.fixture(scope="module")
def training():
    return hog_level(planted.clutter(np.random.default_rng(1), (168, 168)))


def fit(level, metric):
    windows = cut_windows(level.codes, *level.corners().T, 8, 8)
    parts = fold(decode(windows), decode(mirror(windows)), metric).astype(float)
    return Whitening.fit(metric, parts[0].mean(axis=0), parts.mT @ parts / len(windows), 1e-3)


@pytest.fixture(scope="module")
def whitening(training):
    return fit(training, "cosine")


def both_ways(level):
    """Yield x, y, flip and the raw window."""
    for x, y in level.corners():
        for flip, patch in enumerate([level.patch(x, y), level.patch(x, y).mirrored()]):
            yield x, y, flip, patch.features.ravel().astype(float)


@pytest.mark.parametrize("metric", ["cosine", "lda"])
def test_matches_a_search_with_the_full_symmetric_whitening(training, metric):
    phi = reference.whitener([window for *_, window in both_ways(training)], 1e-3, metric)
    levels = list(pyramid(planted.clutter(np.random.default_rng(2), (112, 96))))
    seeds = [training.patch(x, x) for x in (0, 4, 9)]
    places, windows = [], []
    for index, level in enumerate(levels):
        for x, y, flip, window in both_ways(level):
            places.append((index, x, y, flip))
            windows.append(phi(window))
    expected = np.array(
        [phi(seed.features.ravel().astype(float)) for seed in seeds]
    ) @ np.transpose(windows)

    model = fit(training, metric)
    detectors = model.detectors(np.stack([seed.codes for seed in seeds]))
    scores, found = best_windows(levels, model, detectors, mirrors=True)
    np.testing.assert_allclose(scores, expected.max(axis=1), rtol=2e-3)
    assert found.tolist() == np.array(places)[expected.argmax(axis=1)].tolist()


def search(whitening, image, *, mirrors=True):
    source = planted.clutter(np.random.default_rng(3), (104, 96))
    detectors = whitening.detectors(hog_level(source).patch(1, 2).codes[None])
    scores, places = best_windows(
        list(pyramid(image(source))), whitening, detectors, mirrors=mirrors
    )
    return scores[0], places[0].tolist()


def test_a_seed_finds_itself(whitening):
    assert search(whitening, lambda image: image) == (pytest.approx(1, abs=1e-4), [0, 1, 2, 0])


def test_a_seed_finds_its_mirror_image_only_if_allowed(whitening):
    assert search(whitening, ImageOps.mirror) == (pytest.approx(1, abs=1e-3), [0, 2, 2, 1])
    score, place = search(whitening, ImageOps.mirror, mirrors=False)
    assert (score < 0.5, place[3]) == (True, 0)


def test_a_seed_finds_an_enlarged_copy_eight_levels_up(whitening):
    score, place = search(
        whitening, lambda image: image.resize((208, 192), Image.Resampling.BICUBIC)
    )
    assert (score > 0.9, place) == (True, [8, 1, 2, 0])


def test_a_blank_image_has_no_hit(whitening):
    assert search(whitening, lambda image: Image.new("RGB", image.size))[0] == -np.inf


def test_merging_in_parts_equals_merging_at_once_even_with_ties():
    rng = np.random.default_rng(0)
    scores = rng.integers(0, 4, (5, 30)).astype(np.float32)
    places = rng.integers(0, 1000, (5, 30, 5), dtype=np.int32)
    singles = [(scores[:, [k]], places[:, [k]]) for k in range(30)]
    merged = keep_top([keep_top(singles[k : k + 10], 6) for k in (0, 10, 20)], 6)
    order = np.argsort(-scores, stable=True)[:, :6]
    np.testing.assert_array_equal(merged[0], -np.sort(-scores)[:, :6])
    np.testing.assert_array_equal(merged[1], np.take_along_axis(places, order[..., None], 1))
