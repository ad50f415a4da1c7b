"""Keypoint transfer within one kind of PF-WILLOW, each image from the others, beside exemplar LDA.

The set has no boxes, so the tolerance comes from the keypoints' bounding box. It does not say
which keypoints swap in a mirror, so none is used.
"""

import argparse
import hashlib
import json
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.io import loadmat

import findling
from support.measure import SHARED_DATA, machine, measured_findling, print_result


def convert(kind, folder):
    """Write a folder of the distinct images, and their COCO keypoints. Return the two paths."""
    distinct = {}
    for path in sorted((SHARED_DATA / "willow").glob(f"{kind}*/*.png")):
        with Image.open(path) as image:
            distinct.setdefault(hashlib.sha256(image.convert("RGB").tobytes()).digest(), path)
    images, annotations = [], []
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for number, path in enumerate(distinct.values(), 1):
        if not (folder / "images" / path.name).exists():
            (folder / "images" / path.name).write_bytes(path.read_bytes())
        # MATLAB's first pixel has its centre at 1, and ours at ½.
        points = loadmat(path.with_suffix(".mat"))["pts_coord"].T - 0.5
        triples = np.column_stack([points, np.full(len(points), 2)]).ravel().tolist()
        images.append({"id": number, "file_name": path.name})
        annotations.append({"id": number, "image_id": number, "keypoints": triples})
    categories = [{"id": 1, "name": kind, "keypoints": [f"part {k}" for k in range(1, 11)]}]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "keypoints.json").write_text(json.dumps(content))
    return folder / "images", folder / "keypoints.json"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="To work in.")
    parser.add_argument("--kind", choices=["car", "motorbike", "winebottle"], default="car")
    options = parser.parse_args()
    folder = options.folder
    source, keypoints = convert(options.kind, folder)
    store, out = folder / "store", folder / "transferred.json"
    runs = {
        "discover": measured_findling(
            "discover", source, store, "--method=context", "--set=retrieval.mirrors=false"
        ),
        "transfer": measured_findling("transfer", store, "--keypoints", keypoints, out),
    }
    done = findling.transfer(store, keypoints, out, plot=folder / "precision.svg")
    names = "area", "baseline_area", "recall", "baseline_recall"
    print_result(
        machine=machine(),
        **runs,
        images=done.labelled_images,
        scores={
            score.tolerance: {name: round(getattr(score, name), 1) for name in names}
            for score in done.scores
        },
    )


if __name__ == "__main__":
    main()
