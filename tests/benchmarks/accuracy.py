"""Scores one set of settings on each labelled collection."""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean

import numpy as np

import findling
from findling.pipeline.evaluation import metrics
from findling.stages.annotations.pairing import pair_names
from findling.stages.annotations.truth import read_truth
from findling.stages.boxes import pairwise_iou
from support.measure import SHARED_DATA, print_result

SETS = {
    "voc": ("voc/images", "voc/truth", "voc/masks"),
    "voc-more": ("voc/more_images", "voc/more_truth"),
    "coco": ("coco/images", "coco/truth.json"),
    "aquarium": ("aquarium/images", "aquarium/truth"),
    "blood": ("blood/images", "blood/truth"),
    "caltech": ("caltech/images", "caltech/images"),
}
IN_TENS = "voc-more-in-tens"
MEASURES = (
    *("corloc", "ap50", "odap50", "odap", "mask_ap50", "ap50_where_masks", "purity", "categories"),
)


def score(name, data, stores, preset):
    images, *truth = (data / part for part in SETS[name])
    findling.discover(images, stores / name, preset=preset)
    scores = vars(findling.evaluate(stores / name, truth))
    if scores["corloc"] is not None:
        scores |= first_draft(stores / name, truth)
    wanted = (*MEASURES, "exported_right", "true_exported")
    return {key: round(scores[key], 1) for key in wanted if scores.get(key) is not None}


def first_draft(store, truth):
    """Return how many of the objects exported by default are right, and of the true are there."""
    results, true = findling.open(store), read_truth(truth)
    images, right = list(results.images(results.label_score)), 0
    for index, other in pair_names([i.key for i in images], [t.key for t in true]).items():
        image, boxes = images[index], true[other].boxes
        scale = (image.width, image.height) * 2 if true[other].normalised else 1
        found = np.reshape([each.box for each in image.objects], (-1, 4))
        free = pairwise_iou(found, boxes * scale)
        for row in free:
            if row.max(initial=0) >= metrics.MIN_IOU:
                right += 1
                free[:, row.argmax()] = 0
    return {
        "exported_right": 100 * right / sum(len(image.objects) for image in images),
        "true_exported": 100 * right / sum(len(image.boxes) for image in true),
    }


def in_tens(data, stores, preset):
    images, truth = (data / part for part in SETS["voc-more"])
    paths, corlocs = sorted(images.iterdir()), []
    stores.mkdir(parents=True, exist_ok=True)
    for start in range(0, len(paths), 10):
        keys, store = stores / f"{start}.txt", stores / str(start)
        keys.write_text("\n".join(map(str, paths[start : start + 10])))
        findling.discover(keys, store, preset=preset, workers=0)
        corlocs.append(findling.evaluate(store, truth).corloc)
    return {"corloc": round(fmean(corlocs), 1)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=[*SETS, IN_TENS], default=[*SETS, IN_TENS])
    parser.add_argument("--preset", default="default")
    parser.add_argument("--data", type=Path, default=SHARED_DATA)
    parser.add_argument("--stores", type=Path, help="keep the stores here, for the next time")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data, stores, preset = options.data, options.stores or Path(scratch), options.preset
        print_result(
            **{
                name: in_tens(data, stores / name, preset)
                if name == IN_TENS
                else score(name, data, stores, preset)
                for name in options.sets
            }
        )


if __name__ == "__main__":
    main()
