"""How many categories the defaults find in each labelled collection, and how pure they are.

Of the confident objects: the share that have a category, and the purity of those that also match
a true box. Where the truth has no boxes, each image's best object takes the image's class.
"""

import argparse
import tempfile
from pathlib import Path, PurePosixPath

import numpy as np

import findling
from benchmarks.accuracy import SETS
from findling.pipeline.evaluation.metrics import purity
from findling.stages.annotations.truth import read_truth
from support.measure import SHARED_DATA, print_result


def true_class(found, image, truth):
    if truth.boxes is None:
        return truth.classes[0] if found is image.objects[0] else None
    boxes = truth.boxes * ((image.width, image.height) * 2 if truth.normalised else 1)
    box = np.array(found.box)
    shared = np.minimum(boxes[:, 2:], box[2:]) - np.maximum(boxes[:, :2], box[:2])
    shared = shared.clip(0).prod(axis=1)
    iou = shared / (
        (boxes[:, 2:] - boxes[:, :2]).prod(axis=1) + np.prod(box[2:] - box[:2]) - shared
    )
    return truth.classes[iou.argmax()] if iou.max(initial=0) >= 0.5 else None


def stem(key):
    return PurePosixPath(key).with_suffix("")


def score(store, truth_path):
    results, truth = findling.open(store), {stem(t.key): t for t in read_truth([truth_path])}
    labels = [
        (found.category, true_class(found, image, truth[stem(image.key)]))
        for image in results.images()
        for found in image.objects
        if found.score >= results.label_score
    ]
    grouped = [(category, name) for category, name in labels if category >= 0]
    matched = [(category, name) for category, name in grouped if name]
    return {
        "confident_objects": len(labels),
        "categories": len({category for category, _ in grouped}),
        "categorised": round(100 * len(grouped) / len(labels)),
        "matched": len(matched),
        "purity": round(purity(matched)) if matched else None,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--data", type=Path, default=SHARED_DATA)
    parser.add_argument("--stores", type=Path, help="keep the stores here, for the next time")
    parser.add_argument("--workers", type=int)
    options, figures = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.sets:
            images, truth, *_ = (options.data / part for part in SETS[name])
            store = (options.stores or Path(scratch)) / name
            findling.discover(images, store, workers=options.workers)
            figures[name] = score(store, truth)
    print_result(**figures)


if __name__ == "__main__":
    main()
