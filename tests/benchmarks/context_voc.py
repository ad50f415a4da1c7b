"""`--method context` on the VOC images of six classes: cost, purity and coverage.

Times cover only what this run has to compute, so give a new store for the whole cost.
"""

import argparse
from pathlib import Path
from statistics import fmean

import findling
from benchmarks.accuracy import matched
from findling.stages.annotations.truth import read_truth
from support.measure import SHARED_DATA, machine, measured_findling, print_result

VOC = SHARED_DATA / "voc"
CLASSES = ["bus", "diningtable", "horse", "motorbike", "sofa", "train"]


def best_boxes(store, truth):
    """Count the images that have an object, and how often its best box is on one of any class."""
    boxes = {Path(image.key).stem: image.boxes for image in read_truth(truth)}
    hits = [
        bool(matched([image.objects[0].box], boxes[Path(image.key).stem]))
        for image in findling.open(store).images()
        if image.objects
    ]
    return {"images_with_objects": len(hits), "best_box_right": round(100 * fmean(hits), 1)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    options, further = parser.parse_known_args()
    words = VOC / "six_classes.txt", options.store, "--method=context", "--workers=2", *further
    run = measured_findling("discover", *words)
    effort = findling.inspect(options.store, "verification")[0].rounds[-1].totals
    truth = [VOC / "truth", VOC / "more_truth"]
    scores = findling.evaluate(options.store, truth, classes=CLASSES)
    curves = scores.purity_coverage
    print_result(
        machine=machine(),
        run=run,
        verifications=effort["verifications"],
        cpu_seconds_each=round(effort["cpu_seconds"] / effort["verifications"], 3),
        cells_each=round(effort["cells"] / effort["verifications"]),
        clusters=curves.clusters,
        curves={
            name: {
                "area": round(curve.area, 1),
                "area_to_half": round(curve.area_to_half, 1),
                "mean_purity": round(curve.purity[-1], 1),
                "coverage": round(curve.coverage[-1], 1),
            }
            for name, curve in curves.named_curves().items()
        },
        shuffled_area=round(curves.shuffled_area, 1),
        times_shuffled=round(curves.verified.area / curves.shuffled_area, 2),
        corloc=round(scores.corloc, 1),
        **best_boxes(options.store, truth),
    )


if __name__ == "__main__":
    main()
