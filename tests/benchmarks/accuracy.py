"""Scores one set of settings on each labelled collection, and again without LOD's ranking.

An ablation resumes a copy of the store with one setting changed, so it reads no image again.
"""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import numpy as np

import findling
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.average_precision import MIN_IOU
from findling.stages.boxes import pairwise_iou
from findling.stages.lod.scale import read_scale
from support.measure import SHARED_DATA, machine, print_result
from support.reference import baseline_cpu_seconds

DOMAINS = ("aerial_cars", "aerial_nwpu", "chess", "groceries", "nuclei", "pears", "thermal_drone")
SETS = {
    "voc": ("voc/images", "voc/truth", "voc/masks"),
    "voc-more": ("voc/more_images", "voc/more_truth"),
    "coco": ("coco/images", "coco/truth.json"),
    "aquarium": ("aquarium/images", "aquarium/truth"),
    "blood": ("blood/images", "blood/truth"),
    "caltech": ("caltech/images", "caltech/images"),
    **{name: (f"domains/{name}/images", f"domains/{name}/truth.json") for name in DOMAINS},
}
IN_TENS = "voc-more-in-tens"
ABLATED = ("corloc", "ap50", "f1", "named_f1")
MEASURES = (
    *ABLATED,
    *("precision", "overall_recall", "best_f1", "odap50", "odap", "mask_ap50", "ap50_where_masks"),
    *("purity", "categories"),
)
ABLATIONS = {
    "random_ranks": {"ranking.ranker": "none"},
    "head_alone": {"calibration.recurrence": 0},
}


def matched(boxes, others):
    """Return pairs of indices. Each box in turn takes its best hit among the `others` left."""
    free, pairs = pairwise_iou(np.reshape(boxes, (-1, 4)), np.reshape(others, (-1, 4))), []
    for row, overlaps in enumerate(free):
        if overlaps.max(initial=0) >= MIN_IOU:
            pairs.append((row, overlaps.argmax()))
            free[:, overlaps.argmax()] = 0
    return pairs


def stored_bytes(store):
    return sum(path.stat().st_size for path in Path(store).rglob("*") if path.is_file())


def evaluated(store, truth, measures):
    scores = findling.evaluate(store, truth)
    figures = {name: getattr(scores, name) for name in measures}
    return {name: round(value, 1) for name, value in figures.items() if value is not None}


def costs(store):
    """Core time is the tasks' elapsed time as the store records it, so a busy machine raises it."""
    status = findling.status(store)
    core_seconds = sum(stage.core_seconds for stage in status.stages)
    return {
        "depth": read_scale(Snapshot.of(store).table("scale")).depth,
        "core_seconds_an_image": round(core_seconds / status.images.ok, 3),
        "kilobytes_an_image": round(stored_bytes(store) / status.images.ok / 1000, 1),
    }


def ablated(store, truth, settings, workers):
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(store, Path(scratch, "store"))
        findling.resume(copy, settings=settings, workers=workers)
        return evaluated(copy, truth, ABLATED)


def score(name, store, options):
    images, *truth = (options.data / part for part in SETS[name])
    is_timed = options.workers == 0 and not store.exists()  # workers' time is not this process's
    paths = sorted(path for path in images.rglob("*") if path.is_file())
    before, started = baseline_cpu_seconds(paths) if is_timed else 0, time.process_time()
    findling.discover(images, store, preset=options.preset, workers=options.workers)
    an_image = (time.process_time() - started) / len(paths)
    findling.clean(store)  # what an earlier run left would count in its size
    figures = evaluated(store, truth, MEASURES) | costs(store)
    if is_timed:
        baseline = (before + baseline_cpu_seconds(paths)) / 2
        figures["cpu_seconds_an_image"] = round(an_image, 2)
        figures["baseline_passes_an_image"] = round(an_image / baseline, 2)
    for ablation in options.ablations if "ap50" in figures else ():
        without = ablated(store, truth, ABLATIONS[ablation], options.workers)
        figures |= {f"{ablation}_{measure}": value for measure, value in without.items()}
    return figures


def in_tens(stores, options):
    images, truth = (options.data / part for part in SETS["voc-more"])
    paths, corlocs = sorted(images.iterdir()), []
    stores.mkdir(parents=True, exist_ok=True)
    for start in range(0, len(paths), 10):
        keys, store = stores / f"{start}.txt", stores / str(start)
        keys.write_text("\n".join(map(str, paths[start : start + 10])))
        findling.discover(keys, store, preset=options.preset, workers=0)
        corlocs.append(findling.evaluate(store, truth).corloc)
    return {"corloc": round(fmean(corlocs), 1)}


def means(sets):
    """Return the mean of each figure that all the sets have."""
    shared = [name for name in sets[0] if all(name in figures for figures in sets)]
    return {"sets": len(sets)} | {name: round(fmean(f[name] for f in sets), 2) for name in shared}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    everything = [*SETS, IN_TENS]
    parser.add_argument("--sets", nargs="+", choices=[*everything, "domains"], default=everything)
    parser.add_argument("--ablations", nargs="*", choices=ABLATIONS, default=list(ABLATIONS))
    parser.add_argument("--preset", default="default")
    parser.add_argument("--data", type=Path, default=SHARED_DATA)
    parser.add_argument("--stores", type=Path, help="keep each store here, and reuse it next time")
    parser.add_argument("--workers", type=int)
    options, figures = parser.parse_args(), {}
    names = [name for each in options.sets for name in (DOMAINS if each == "domains" else [each])]
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            at = (options.stores or Path(scratch)) / name
            figures[name] = in_tens(at, options) if name == IN_TENS else score(name, at, options)
            print(name, figures[name], file=sys.stderr)
    if domains := [figures[name] for name in DOMAINS if name in figures]:
        figures["domains"] = means(domains)
    print_result(**figures, machine=machine())


if __name__ == "__main__":
    main()
