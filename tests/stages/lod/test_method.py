import json

import numpy as np
import pytest
from PIL import Image
from sklearn.linear_model import LogisticRegression

import findling
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.graph import neighbours
from findling.stages.lod import descriptors, matching
from findling.stages.lod.foreground import fit_logistic, probability
from findling.stages.lod.trees import read_trees
from findling.storage_schemas.io import shards
from findling.storage_schemas.schemas.backbone import CLASS_TOKEN
from findling.storage_schemas.schemas.encodings import l2_normalise
from findling.storage_schemas.schemas.graph import NEIGHBOURS
from support import samples


def overlap(a, b):
    shared = np.clip(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0, None).prod()
    return shared / (sum(np.subtract(box[2:], box[:2]).prod() for box in (a, b)) - shared)


def test_planted_objects_are_found_and_grouped(finished):
    colours = {}
    for image in findling.open(finished).images():
        number, best = int(image.key[:4]), image.objects[0]
        assert overlap(best.box, samples.picture(number)[1]) > 0.5
        assert best.mask(image.width, image.height).any()
        assert [found.score for found in image.objects] == sorted(
            (found.score for found in image.objects), reverse=True
        )
        assert 0 < best.score <= 1
        colours.setdefault(best.category, set()).add(number % len(samples.COLOURS))
    assert {tuple(group) for group in colours.values()} == {(0,), (1,), (2,)}
    assert len(colours) <= 5


def test_descriptors_follow_their_formula(finished):
    snapshot = Snapshot.of(finished)
    tree = next(read_trees(snapshot.table("features"), snapshot.table("proposals"), range(1)))
    plain = [
        (tree.tokens[mask].mean(axis=0) - tree.tokens[~mask].mean(axis=0))
        * (mask.mean() * (1 - mask.mean())) ** 0.25
        for mask in tree.masks
    ]
    np.testing.assert_allclose(descriptors.Descriptors().describe(tree), plain, atol=1e-4)


def test_small_units_and_reads_by_row_change_nothing(
    pictures, tmp_path, tiny, expected, monkeypatch
):
    monkeypatch.setattr(neighbours, "SPAN", 16)
    monkeypatch.setattr(descriptors, "span_for", lambda _: 64)
    monkeypatch.setattr(matching, "MIN_SPAN", 64)
    monkeypatch.setattr(matching, "UNITS_PER_DIRECTORY", 1)
    monkeypatch.setattr(matching, "ROWS_AT_ONCE", 5)
    monkeypatch.setattr(shards, "GAP_BYTES", 0)
    findling.discover(pictures, tmp_path, settings=tiny, workers=0)
    assert samples.objects_by_key(tmp_path) == expected


def test_neighbours_are_the_most_similar(finished):
    snapshot = Snapshot.of(finished)
    tokens = l2_normalise(snapshot.table("features").read(CLASS_TOKEN))
    cosines = tokens @ tokens.T - 9 * np.eye(len(tokens))
    found = np.take_along_axis(cosines, snapshot.table("neighbours").read(NEIGHBOURS), 1)
    np.testing.assert_allclose(found, -np.sort(-cosines)[:, :40], atol=1e-5)


def regression(rows):
    random = np.random.default_rng(0)
    tokens = l2_normalise(random.standard_normal((rows, 8)))
    return tokens, tokens[:, 0] + random.normal(0, 0.2, rows) > 0.1


def test_the_fit_agrees_with_scikit_learn():
    tokens, labels = regression(2000)
    design = np.column_stack([tokens, np.ones(2000)])
    plain = LogisticRegression(C=1 / 5, fit_intercept=False, tol=1e-9).fit(design, labels)
    model = fit_logistic(tokens, labels, np.zeros(9), 5, np.zeros(9))
    np.testing.assert_allclose(model, plain.coef_[0], atol=0.01)


@pytest.mark.parametrize(("rows", "prior_wins"), [(0, True), (100, True), (20_000, False)])
def test_the_prior_carries_a_few_images_and_many_overrule_it(rows, prior_wins):
    prior = -6 * np.eye(9)[0]
    model = fit_logistic(*regression(rows), prior, 15, prior)
    assert (probability(np.eye(8, dtype=np.float32)[:1], model)[0] < 0.5) == prior_wins


def test_a_learnt_prior_finds_the_object_in_a_single_image(pictures, tmp_path, tiny):
    prior = tmp_path / "prior.json"
    findling.learn_prior(pictures, prior, settings=tiny, workers=0)
    source, settings = samples.write_pictures(tmp_path / "one", [500]), {"foreground.prior": prior}
    findling.discover(source, tmp_path / "store", settings=tiny | settings, workers=0)
    (image,) = findling.open(tmp_path / "store").images()
    assert overlap(image.objects[0].box, samples.picture(500)[1]) > 0.5
    assert image.objects[0].category == -1

    prior.write_text(json.dumps(json.loads(prior.read_text()) | {"backbone": "other"}))
    with pytest.raises(findling.UsageError, match="other weights"):
        findling.resume(tmp_path / "store", workers=0)


def test_blank_images_have_no_objects(tmp_path, tiny):
    (tmp_path / "source").mkdir()
    for shade in (0, 255):
        Image.new("L", (64, 64), shade).save(tmp_path / "source" / f"{shade}.png")
    outcome = findling.discover(tmp_path / "source", tmp_path / "store", settings=tiny, workers=0)
    assert (outcome.state, outcome.images.ok) == ("complete", 2)
    assert samples.objects_by_key(tmp_path / "store") == {"0.png": [], "255.png": []}
