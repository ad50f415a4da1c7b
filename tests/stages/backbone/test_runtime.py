import shutil

import numpy as np
import pytest
from PIL import Image

import findling
from findling.pipeline.operations.demo import copy_photographs
from findling.stages.backbone import conversion, graph, runtime
from findling.stages.backbone.weights import DEFAULT_MODEL, find_weights
from support import samples
from support.reference import reference_backbone


def load(model, precision):
    return runtime.load_backbone(str(model), find_weights(str(model)).checksum, precision)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["facebook/dinov2-with-registers-small", "facebook/dinov2-small"])
def test_the_graph_agrees_with_pytorch(model, tmp_path):
    for package in ("torch", "transformers"):
        pytest.importorskip(package, reason="needs the `reference` extra")
    image = Image.open(copy_photographs(tmp_path) / "chelsea.png").convert("RGB")
    class_token, tokens = reference_backbone(model)(image, 18, 27)
    for precision, least in {"float32": 0.9999, "int8": 0.985}.items():
        ours = load(model, precision).forward(image, 18, 27)
        assert ours.class_token @ class_token > least
        assert (ours.tokens * tokens).sum(axis=1).mean() > least


def test_int8_stays_close_to_float32(tiny):
    image = samples.picture(1)[0]
    exact, fast = (
        load(tiny["features.model"], p).forward(image, 9, 11) for p in ("float32", "int8")
    )
    assert 0.99 < (exact.tokens * fast.tokens).sum(axis=1).min() < 1


def test_a_tap_alone_is_that_of_the_whole_pass(tiny):
    backbone, images = load(tiny["features.model"], "float32"), [samples.picture(0)[0]] * 2
    images.append(samples.picture(1)[0])
    whole = np.stack([backbone.forward(image, 5, 6).layers for image in images])
    for tap, expected in enumerate(np.split(whole, 4, axis=3)):
        np.testing.assert_allclose(backbone.tapped(images, 5, 6, tap), expected, atol=1e-3)


def test_a_backbone_that_computes_nonsense_is_refused(tmp_path, monkeypatch):
    def saturated(weights):
        levels, steps = graph.weight_levels(weights)
        return levels.clip(0), 1000 * steps

    monkeypatch.setattr(conversion, "weight_levels", saturated)
    with pytest.raises(findling.FindlingError, match="wrong results here"):
        load(samples.write_tiny_model(tmp_path, seed=7), "int8")


def test_a_worker_refuses_other_weights(tiny):
    with pytest.raises(findling.FindlingError, match="not those of this run"):
        runtime.load_backbone(tiny["features.model"], "0" * 16, "int8")


def test_weights_are_known_by_content_not_by_place(tiny, tmp_path, monkeypatch):
    checksum = find_weights(tiny["features.model"]).checksum
    monkeypatch.setenv("FINDLING_WEIGHTS", shutil.copytree(tiny["features.model"], f"{tmp_path}/w"))
    assert find_weights(DEFAULT_MODEL).checksum == checksum
    assert find_weights(str(samples.write_tiny_model(tmp_path / "other", 1))).checksum != checksum


@pytest.mark.parametrize(("size", "grid"), [((500, 375), (19, 25)), ((16, 90_000), (160, 3))])
def test_grids_keep_the_aspect_within_bounds(size, grid):
    assert runtime.grid_for(*size, 480) == grid
    assert np.prod(grid) <= 500
