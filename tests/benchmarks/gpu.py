"""Checks the PyTorch path against float32 on the CPU, and times it. It fails if they disagree.

It needs no data but the demo's photographs. Without a GPU it runs the same code on the CPU.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import findling
from benchmarks.accuracy import matched
from findling.pipeline.operations.demo import copy_photographs, cut_views
from findling.stages.backbone.accelerated import load_torch_backbone
from findling.stages.backbone.devices import own_device
from findling.stages.backbone.runtime import load_backbone
from findling.stages.backbone.weights import DEFAULT_MODEL, find_weights
from support.measure import machine, measured_findling, print_result

MIN_COSINE, MIN_SHARED = 0.99, 0.85


def exported_boxes(store):
    results = findling.open(store)
    return {i.key: [each.box for each in i.objects] for i in results.images(results.label_score)}


def backbone_figures(paths, passes):
    network = DEFAULT_MODEL, find_weights(DEFAULT_MODEL).checksum
    ours, exact = load_torch_backbone(*network, "int8"), load_backbone(*network, "float32")
    images = [Image.open(path).convert("RGB") for path in paths[:4]]
    pairs = [(ours.request(image, 19, 25)(), exact.forward(image, 19, 25)) for image in images]
    cosine = min(float((a.tokens * b.tokens).sum(axis=1).mean()) for a, b in pairs)
    small, started = images[0].resize((350, 266)), time.monotonic()
    for wait in [ours.request(small, 19, 25) for _ in range(passes)]:
        wait()
    return cosine, passes / (time.monotonic() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passes", type=int, default=200, help="to time the backbone on")
    parser.add_argument("--depth", type=int, default=1, help="of the tiles")
    options, runs, boxes = parser.parse_args(), {}, {}
    with tempfile.TemporaryDirectory() as name:
        source = copy_photographs(Path(name, "images"))
        cosine, rate = backbone_figures(sorted(source.iterdir()), options.passes)
        if own_device() != "cpu":
            cut_views(source)
        common = [f"scale.depth={options.depth}", "tuning.tiles=0"]
        for backend, precision in (("torch", "int8"), ("onnx", "float32")):
            settings = [*common, f"features.backend={backend}", f"features.precision={precision}"]
            store, words = Path(name, backend), [f"--set={each}" for each in settings]
            runs[backend] = measured_findling("discover", source, store, *words)
            boxes[backend] = exported_boxes(store)
    shared = sum(len(matched(own, boxes["torch"][key])) for key, own in boxes["onnx"].items())
    share = shared / np.mean([sum(map(len, each.values())) for each in boxes.values()])
    print_result(
        machine=machine(),
        device=own_device(),
        token_cosine=round(cosine, 4),
        passes_a_second=round(rate, 1),
        images=len(boxes["onnx"]),
        shared_objects=round(share, 3),
        **runs,
    )
    if not (cosine > MIN_COSINE and share > MIN_SHARED):
        raise SystemExit("The PyTorch path disagrees with float32.")


if __name__ == "__main__":
    main()
