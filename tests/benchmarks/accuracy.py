"""Scores the default settings on each labelled collection."""

import argparse
import tempfile
from pathlib import Path

import findling
from support.measure import SHARED_DATA, print_result

SETS = {
    "voc": ("voc/images", "voc/truth"),
    "voc-more": ("voc/more_images", "voc/more_truth"),
    "coco": ("coco/images", "coco/truth.json"),
    "aquarium": ("aquarium/images", "aquarium/truth"),
    "blood": ("blood/images", "blood/truth"),
    "caltech": ("caltech/images", "caltech/images"),
}


def score(name, data, stores):
    images, truth = (data / part for part in SETS[name])
    findling.discover(images, stores / name)
    scores = vars(findling.evaluate(stores / name, truth))
    wanted = ("corloc", "ap50", "odap50", "odap", "purity", "categories")
    return {key: round(scores[key], 1) for key in wanted if scores[key] is not None}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--data", type=Path, default=SHARED_DATA)
    parser.add_argument("--stores", type=Path, help="keep the stores here, for the next time")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        stores = options.stores or Path(scratch)
        print_result(**{name: score(name, options.data, stores) for name in options.sets})


if __name__ == "__main__":
    main()
