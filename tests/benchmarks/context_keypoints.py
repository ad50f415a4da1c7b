"""Keypoint transfer within one kind of PF-WILLOW, beside the store's baseline.

Each image is predicted from all the others. With tokens, the images also take turns at being the
only labelled ones, one or five at a time, and the share of right keypoints (PCK) is counted.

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
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.context.poses import PoseModel, token_maps
from findling.storage_schemas.schemas.common import GEOMETRY
from findling.storage_schemas.schemas.context import WORKING_SIZE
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


def few_examples(store, keypoints, count):
    """Return the PCK at 10% of the best pose and of the nearest token, over four labelled sets."""
    content, hits = json.loads(keypoints.read_text()), {"pck": [], "nearest_token_pck": []}
    truth = {
        image["file_name"]: np.reshape(own["keypoints"], (-1, 3))[:, :2]
        for image, own in zip(content["images"], content["annotations"], strict=True)
    }
    snapshot, keys = Snapshot.of(store), list(truth)
    ids = np.array([snapshot.image_id(key) for key in keys])
    maps = dict(token_maps(snapshot.images, ids))
    scales = snapshot.images.at(GEOMETRY, ids)[:, :2] / snapshot.images.at(WORKING_SIZE, ids)
    few, out = keypoints.with_name("few.json"), keypoints.with_name("from-few.json")
    for rows in np.random.default_rng(0).permutation(len(keys))[: 4 * count].reshape(4, count):
        few.write_text(
            json.dumps(content | {"annotations": [content["annotations"][r] for r in rows]})
        )
        findling.transfer(store, few, out, workers=0)
        found = json.loads(out.read_text())
        names = {image["id"]: image["file_name"] for image in found["images"]}
        ranked = sorted(found["annotations"], key=lambda each: sum(each["keypoint_scores"]))
        best = {names[each["image_id"]]: np.reshape(each["keypoints"], (-1, 3)) for each in ranked}
        shapes = np.array([truth[keys[row]] / scales[row] for row in rows])
        model = PoseModel.fit(shapes, [maps[ids[row]] for row in rows])
        for row in np.setdiff1d(range(len(keys)), rows):
            true = truth[keys[row]]
            ours = best.get(keys[row], np.full((len(true), 3), np.inf))[:, :2]
            nearest = model.nearest_tokens(maps[ids[row]]).points * scales[row]
            for own, points in zip(hits.values(), (ours, nearest), strict=True):
                own.append(np.linalg.norm(points - true, axis=1) < 0.1 * np.ptp(true, axis=0).max())
    return {name: round(100 * float(np.mean(own)), 1) for name, own in hits.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="To work in.")
    parser.add_argument("--kind", choices=["car", "motorbike", "winebottle"], default="car")
    parser.add_argument("--preset", default="default")
    options, further = parser.parse_known_args()
    words = "--method=context", f"--preset={options.preset}", "--set=retrieval.mirrors=false"
    folder = options.folder
    source, keypoints = convert(options.kind, folder)
    store, out = folder / "store", folder / "transferred.json"
    runs = {
        "discover": measured_findling("discover", source, store, *words, *further),
        "transfer": measured_findling("transfer", store, "--keypoints", keypoints, out),
    }
    done = findling.transfer(store, keypoints, out, plot=folder / "precision.svg")
    names = "area", "baseline_area", "recall", "baseline_recall"
    counts = (1, 5) if options.preset == "dinov2" else ()
    print_result(
        **{f"from_{count}": few_examples(store, keypoints, count) for count in counts},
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
