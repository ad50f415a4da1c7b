"""Runs the whole default method on made-up pictures, with only the network replaced.

The instance head is a tiny one; `support.synthetic_backbone` has the details.
Prints each stage's time, memory, reads, bytes and files, and JSON last. Wall time
follows whatever else the machine is doing; CPU time, of all processes together, much less so.
"""

import argparse
import logging
import os
import tempfile
from dataclasses import asdict
from pathlib import Path

import numpy as np

import findling
from findling.pipeline.progress import LogObserver
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.lod.scale import read_scale
from findling.storage_schemas.schemas.common import BOX
from findling.storage_schemas.schemas.graph import NODE_COUNT
from findling.storage_schemas.schemas.lod import CANDIDATE_CROP
from support import synthetic_backbone
from support.command import TESTS
from support.measure import machine, print_result
from support.watch import Watch

SUFFIXES = {"coco": "json", "csv": "csv"}


class Laps(LogObserver):
    def __init__(self, watch, counters):
        super().__init__()
        self.watch, self.counters, self.stages, self._read = watch, counters, {}, np.zeros(2, int)

    def finish(self, stage, *, reused):
        super().finish(stage, reused=reused)
        self.note(stage.name)

    def note(self, name):
        read = sum(
            (np.fromfile(path, np.int64) for path in self.counters.iterdir()), 0 * self._read
        )
        requests, size = (read - self._read).tolist()
        self._read = read
        self.stages[name] = asdict(self.watch.lap()) | {"reads": requests, "read_bytes": size}
        logging.getLogger("findling").info("%s: %s", name, self.stages[name])


def write_pictures(folder, images):
    for number in range(images):
        path = folder / f"{number // 1000:04d}" / f"{number:07d}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        synthetic_backbone.picture(number).save(path, quality=90)


def stored(folder):
    sizes = [path.stat().st_size for path in folder.rglob("*") if path.is_file()]
    return {"files": len(sizes), "bytes": sum(sizes)}


def figures(folder, options):
    images, workers, head_every = options.images, options.workers, options.head_every
    source, store, counters = folder / "source", folder / "store", folder / "counters"
    write_pictures(source, images)
    counters.mkdir()
    settings = synthetic_backbone.write_model(folder / "model")
    os.environ |= {
        "PYTHONPATH": os.pathsep.join(filter(None, [TESTS, os.getenv("PYTHONPATH")])),
        "DASK_DISTRIBUTED__WORKER__PRELOAD": str([synthetic_backbone.__name__]),
        "FINDLING_CACHE": str(folder / "cache"),
        synthetic_backbone.COUNTERS_VARIABLE: str(counters),
        synthetic_backbone.MODELS_VARIABLE: str(folder / "model"),
        synthetic_backbone.HEAD_EVERY_VARIABLE: str(head_every),
    }
    synthetic_backbone.count_reads(counters)
    with Watch() as watch:
        laps = Laps(watch, counters)
        findling.discover(source, store, settings=settings, workers=workers, observer=laps)
        laps.note("closing")
        findling.status(store)
        laps.note("status")
        exported = None
        if options.export != "none":
            labels = folder / f"labels.{SUFFIXES[options.export]}"
            exported = findling.export(store, labels, format=options.export)
            laps.note("export")
    snapshot = Snapshot.of(store)
    candidates = snapshot.table("candidates")
    stages = {name: lap | stored(store / name) for name, lap in laps.stages.items()}
    total = {
        name: round((max if name.endswith("_gb") else sum)(lap[name] for lap in stages.values()), 3)
        for name in stages["catalog"]
    }
    return {
        "images": images,
        "head_every": head_every,
        "depth": read_scale(snapshot.table("scale")).depth,
        "crops": sum(int(unit.read(CANDIDATE_CROP).any(axis=1).sum()) for unit in candidates),
        "cpu_ms_an_image": round(1000 * total["cpu_seconds"] / images, 2),
        "nodes": int(snapshot.table("matching").read(NODE_COUNT).sum()),
        "entries": int(snapshot.table("matching").total("entries")),
        "objects": snapshot.table("objects").rows(BOX),
        "exported": exported,
        "stages": stages,
        "total": total | stored(store),
    }


def print_table(result):
    images = result["images"]
    print(
        "stage         wall s    CPU s  client GB  worker GB    files  an image: kB  reads  kB read"
    )
    for name, lap in (*result["stages"].items(), ("total", result["total"])):
        print(
            f"{name:12}{lap['seconds']:8.1f}{lap['cpu_seconds']:9.1f}{lap['client_gb']:11.2f}"
            f"{lap['largest_worker_gb']:11.2f}{lap['files']:9}{lap['bytes'] / images / 1e3:14.2f}"
            f"{lap['reads'] / images:7.2f}{lap['read_bytes'] / images / 1e3:9.1f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=10_000)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument(
        "--head-every", type=int, default=1, help="the others borrow the last picture's outlines"
    )
    parser.add_argument("--export", choices=[*SUFFIXES, "none"], default="coco")
    options = parser.parse_args()
    if options.workers < 1:
        parser.error("the network is replaced in the workers, so there must be one")
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("findling").setLevel(logging.INFO)
    with tempfile.TemporaryDirectory(prefix="findling-") as folder:
        result = figures(Path(folder), options)
    print_table(result)
    print_result(**result, machine=machine())


if __name__ == "__main__":
    main()
