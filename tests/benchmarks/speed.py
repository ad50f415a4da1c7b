"""A whole `findling discover`, start-up included, against the float32 PyTorch backbone alone.

The baseline only decodes the same images and runs the same network once on each, whole and at
the same size, in one single-threaded process per core. Its own start-up is not counted.
"""

import argparse
import multiprocessing
import tempfile
import time
from pathlib import Path

import findling
from benchmarks.accuracy import costs
from support.measure import CORES, SHARED_DATA, machine, measured_findling, print_result
from support.reference import baseline_pass


def time_reference(paths, ready):
    baseline_pass(paths[0])
    ready.wait()
    started = time.monotonic()
    for path in paths:
        baseline_pass(path)
    return time.monotonic() - started


def baseline_seconds(paths, cores):
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(cores) as pool:
        ready = manager.Barrier(cores)
        shares = [(paths[core::cores], ready) for core in range(cores)]
        return max(pool.starmap(time_reference, shares, chunksize=1))


def time_findling(source, cores):
    findling.prepare()
    with tempfile.TemporaryDirectory() as store:
        run = measured_findling("discover", source, store, f"--workers={cores}")
        stages = {stage.name: stage.core_seconds for stage in findling.status(store).stages}
        return {
            "findling": run,
            "core_seconds": {name: round(seconds, 1) for name, seconds in stages.items()},
            "share_outside_features": round(1 - stages["features"] / sum(stages.values()), 3),
            **costs(store),
            "finished_resume_seconds": measured_findling("resume", store).seconds,
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, default=SHARED_DATA / "voc/images")
    parser.add_argument("--workers", type=int, default=CORES, help="and the baseline's processes")
    parser.add_argument("--baseline-images", type=int, help="time it on so many, and scale that up")
    parser.add_argument("--baseline-only", action="store_true")
    options = parser.parse_args()
    paths, cores = sorted(options.images.iterdir()), options.workers
    count = min(options.baseline_images or len(paths), len(paths))
    if not 1 <= cores <= count:
        parser.error("there must be a worker, and an image for each")
    sample = [paths[number * len(paths) // count] for number in range(count)]
    for path in paths:
        path.read_bytes()

    figures = {} if options.baseline_only else time_findling(options.images, cores)
    an_image = baseline_seconds(sample, cores) / count
    if figures:
        figures["times_the_baseline"] = round(
            figures["findling"].seconds / an_image / len(paths), 2
        )
    print_result(
        machine=machine(),
        images=len(paths),
        pytorch_images=count,
        pytorch_seconds=round(an_image * len(paths), 1),
        pytorch_core_seconds_an_image=round(an_image * cores, 3),
        **figures,
    )


if __name__ == "__main__":
    main()
