"""`--method context` with its defaults on the VOC images of six classes: cost, purity and coverage.

Times cover only what this run has to compute, so give a new store for the whole cost.
"""

import argparse

import findling
from findling.pipeline.methods.context.purity_coverage import purity_coverage
from findling.pipeline.snapshot.snapshot import Snapshot
from support.measure import SHARED_DATA, machine, measured_findling, print_result

VOC = SHARED_DATA / "voc"
CLASSES = ["bus", "diningtable", "horse", "motorbike", "sofa", "train"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    options, further = parser.parse_known_args()
    words = VOC / "six_classes.txt", options.store, "--method=context", "--workers=2", *further
    run = measured_findling("discover", *words)
    effort = findling.inspect(options.store, "verification")[0].rounds[-1].totals
    truth = [VOC / "truth", VOC / "more_truth"]
    scores = findling.evaluate(options.store, truth, classes=CLASSES)
    repeating = purity_coverage(Snapshot.of(options.store), truth, CLASSES, 50, repeats=True)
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
        areas_with_repeats={
            name: round(curve.area, 1) for name, curve in repeating.named_curves().items()
        },
        corloc=round(scores.corloc, 1),
    )


if __name__ == "__main__":
    main()
