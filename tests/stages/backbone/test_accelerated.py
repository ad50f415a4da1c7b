"""The GPU's code, on the CPU."""

import numpy as np
import pytest
from PIL import Image

import findling
from findling.pipeline.operations.demo import copy_photographs
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.backbone import devices
from findling.stages.backbone.runtime import load_backbone
from findling.stages.backbone.weights import DEFAULT_MODEL, find_weights
from findling.stages.boxes import pairwise_iou
from support import samples

pytestmark = pytest.mark.slow


@pytest.fixture
def accelerated(monkeypatch):
    for package in ("torch", "transformers"):
        pytest.importorskip(package, reason="needs the `gpu` extra")
    from findling.stages.backbone import accelerated

    monkeypatch.setattr(accelerated, "CPU_BATCH", 2)
    return accelerated


@pytest.mark.parametrize(("precision", "least"), [("float32", 0.9999), ("int8", 0.98)])
def test_batches_agree_with_onnx_in_every_layer(accelerated, precision, least):
    weights = find_weights(DEFAULT_MODEL)
    backbone = accelerated.TorchBackbone(weights, precision)
    asked = [(samples.picture(n)[0], 4 + n % 2, 5) for n in range(3)]
    for wait, request in zip([backbone.request(*each) for each in asked], asked, strict=True):
        exact = load_backbone(DEFAULT_MODEL, weights.checksum, "float32").forward(*request)
        assert np.corrcoef(wait().layers.ravel(), exact.layers.ravel())[0, 1] > least


def test_a_new_store_takes_the_gpu_and_keeps_it(accelerated, tmp_path, monkeypatch):
    photographs, source = copy_photographs(tmp_path / "all"), tmp_path / "source"
    source.mkdir()
    for name in ("chelsea.png", "flower.jpg", "motorcycle_left.png"):
        Image.open(photographs / name).resize((400, 300)).save(source / name)
    (source / "damaged.jpg").write_bytes(b"\xff\xd8")

    def run(store, gpus):
        monkeypatch.setattr(devices, "gpu_workers", lambda: gpus)
        settings = {"features.precision": "float32", "features.cells": 200}
        findling.discover(source, tmp_path / store, settings=settings, workers=0)
        best = {i.key: i.objects[0].box for i in findling.open(tmp_path / store).images()}
        return Snapshot.of(tmp_path / store).record.settings["features"]["backend"], best

    (on_gpu, boxes), (on_cpu, expected) = run("gpu", 4), run("cpu", 0)
    assert (on_gpu, on_cpu, len(boxes)) == ("torch", "onnx", 3)
    assert (
        pairwise_iou(*(np.array([*b.values()]) for b in (boxes, expected))).diagonal().min() > 0.95
    )
    assert (run("gpu", 0)[0], run("cpu", 4)[0]) == ("torch", "onnx")
