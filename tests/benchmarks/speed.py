"""A whole `findling discover`, start-up included, against the float32 PyTorch backbone alone.

The baseline only decodes the same images and runs the same network at the same size, in one
single-threaded process per core. Its own start-up is not counted.
"""

import argparse
import multiprocessing
import tempfile
import time
from pathlib import Path

from PIL import Image

import findling
from findling.stages.backbone.runtime import grid_for
from findling.stages.lod.features import Features
from support.measure import CORES, SHARED_DATA, machine, measured_findling, print_result
from support.reference import reference_backbone


def time_reference(paths, ready):
    tokens = reference_backbone(Features().model)

    def describe(path):
        image = Image.open(path).convert("RGB")
        tokens(image, *grid_for(*image.size, Features().cells))

    describe(paths[0])
    ready.wait()
    started = time.monotonic()
    for path in paths:
        describe(path)
    return time.monotonic() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, default=SHARED_DATA / "voc/images")
    source = parser.parse_args().images
    paths = sorted(source.iterdir())
    findling.prepare()
    for path in paths:
        path.read_bytes()

    with tempfile.TemporaryDirectory() as store:
        run = measured_findling("discover", source, store)
        stages = {stage.name: stage.core_seconds for stage in findling.status(store).stages}
        backbone = findling.inspect(store, "features/grid")[0].rounds[0].totals["describe_seconds"]
        size = sum(path.stat().st_size for path in Path(store).rglob("*") if path.is_file())
        idle = measured_findling("resume", store)

    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(CORES) as pool:
        ready = manager.Barrier(CORES)
        shares = [(paths[core::CORES], ready) for core in range(CORES)]
        baseline = max(pool.starmap(time_reference, shares, chunksize=1))

    print_result(
        machine=machine(),
        images=len(paths),
        findling=run,
        pytorch_seconds=round(baseline, 1),
        times_faster=round(baseline / run.seconds, 2),
        core_seconds={name: round(seconds, 1) for name, seconds in stages.items()},
        backbone_core_seconds=round(backbone, 1),
        other_stages_share=round(sum(stages.values()) / backbone - 1, 3),
        kilobytes_per_image=round(size / len(paths) / 1000, 1),
        finished_resume_seconds=idle.seconds,
    )


if __name__ == "__main__":
    main()
