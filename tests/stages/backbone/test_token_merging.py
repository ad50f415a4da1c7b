import numpy as np
import pytest
from PIL import Image
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import pdist

from findling.pipeline.operations.demo import copy_photographs
from findling.stages.backbone.runtime import load_backbone
from findling.stages.backbone.token_merging import cluster_tokens, group_means
from findling.stages.backbone.weights import DEFAULT_MODEL, find_weights
from support import samples


def together(groups):
    return groups[:, None] == groups


@pytest.mark.parametrize("count", [1, 7, 59, 60])
def test_groups_are_those_of_a_plain_cut_of_the_tree(count):
    features = np.random.default_rng(0).normal(size=(60, 8)).astype(np.float32)
    plain = fcluster(linkage(np.sqrt(pdist(features, "cosine")), "average"), count, "maxclust")
    groups = cluster_tokens(features, count)
    np.testing.assert_array_equal(together(groups), together(plain))
    means = [features[groups == group].mean(axis=0) for group in range(count)]
    np.testing.assert_allclose(group_means(features, groups), means, atol=1e-6)


def test_equal_tokens_still_make_as_many_groups_as_asked():
    assert set(cluster_tokens(np.ones((40, 4), np.float32), 9)) == set(range(9))


def test_a_tap_alone_is_that_of_the_whole_pass(tiny):
    model, images = tiny["features.model"], [samples.picture(n)[0] for n in range(3)]
    backbone = load_backbone(model, find_weights(model).checksum, "float32")
    whole = np.stack([backbone.forward(image, 5, 6).layers for image in images])
    for tap, expected in enumerate(np.split(whole, 4, axis=3)):
        np.testing.assert_allclose(backbone.tapped(images, 5, 6, tap), expected, atol=1e-4)


@pytest.mark.slow
def test_merging_leaves_the_early_tap_exact_and_the_output_close(tmp_path):
    backbone = load_backbone(DEFAULT_MODEL, find_weights(DEFAULT_MODEL).checksum, "int8")
    image = Image.open(copy_photographs(tmp_path) / "rocket.jpg").convert("RGB")
    exact, merged = (backbone.forward(image, 18, 27, merge) for merge in (False, True))
    np.testing.assert_array_equal(exact.layers[..., :384], merged.layers[..., :384])
    assert 0.88 < (exact.tokens * merged.tokens).sum(axis=1).mean() < 0.999
    assert exact.class_token @ merged.class_token > 0.9
