"""`findling search` over 100,000 objects, start-up included, against a plain loop over them.

The store is a real one whose tables are filled up with made-up objects, in units of the size that
a run would choose. The baseline only walks `Results.images()`, and its start-up is not counted.
"""

import argparse
import resource
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from skimage import data

import findling
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.instances import Instances
from findling.stages.sampling import span_for
from findling.storage_schemas.records import RoundRecord
from findling.storage_schemas.schemas import common as arrays
from findling.storage_schemas.tables import spans
from findling.storage_schemas.units import TaskOutput, write_unit
from support.command import FINDLING
from support.measure import machine, print_result


def _objects(random, images, each, channels):
    count = images * each
    corners = random.integers(0, 200, (count, 2))
    masks = [np.ones((24, 24), bool)] * count
    embeddings = random.standard_normal((count, channels), np.float32)
    boxes = np.hstack([corners, corners + 99])
    found = Instances(boxes, random.random(count), masks, embeddings).to_arrays()
    counts = {arrays.OBJECT_COUNT: each, arrays.MASK_BYTE_COUNT: each * 72}
    return {**found, **{spec: np.full(images, value) for spec, value in counts.items()}}


def inflate(store, images, each):
    snapshot, random = Snapshot.of(store), np.random.default_rng(0)
    channels = snapshot.table("objects")[0].read(arrays.EMBEDDING).shape[1]

    def replace(stage, span, make, name=None, repeat=1):
        manifest = snapshot.manifest(stage)
        folder = manifest.units[0].path.rpartition("/")[0]
        units = [
            write_unit(snapshot.store.files, f"{folder}/made-{ids.start}", TaskOutput(make(ids)), 0)
            for ids in spans(images if repeat == 1 else span, span)
        ]
        manifest.rounds[name or list(manifest.rounds)[-1]] = RoundRecord(
            span=span, units=units * repeat
        )
        snapshot.store.write_manifest(manifest)

    def catalog(ids):
        keys = np.array([f"camera {number % 7}/{number:08d}.jpg" for number in ids])
        return {arrays.KEY: keys, arrays.FILE_BYTES: random.integers(10**5, 10**6, len(ids))}

    block = snapshot.images[0]
    specs = map(block.stored_spec, block.metadata.shapes)
    rows = np.zeros(arrays.BLOCK_IMAGES, int)
    first = {spec: block.read(spec, rows) for spec in specs if spec.dims[0] == "image"}
    span, blocks = span_for(images), -(-images // arrays.BLOCK_IMAGES)
    replace("catalog", snapshot.catalog.span, catalog)
    replace(snapshot.record.image_stage, arrays.BLOCK_IMAGES, lambda _: first, "images", blocks)
    replace("objects", span, lambda ids: _objects(random, len(ids), each, channels))
    replace("categories", span, lambda ids: {arrays.CATEGORY: np.arange(len(ids) * each) % 50})


def timed(repeats, *words):
    """Return the median wall and processor seconds."""
    runs = []
    for _ in range(repeats):
        started, before = time.monotonic(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run([*FINDLING, *map(str, words)], check=True, stdout=subprocess.DEVNULL)
        spent = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
        runs.append((time.monotonic() - started, spent))
    wall, cpu = (round(statistics.median(column), 2) for column in zip(*runs, strict=True))
    return {"seconds": wall, "cpu_seconds": cpu}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--objects", type=int, default=100_000)
    parser.add_argument("--per-image", type=int, default=1, help="Fewer is slower.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--like", type=Path, help="A store to start from; by default the demo's.")
    options = parser.parse_args()
    images = -(-options.objects // options.per_image)
    with tempfile.TemporaryDirectory() as folder:
        store, outside = Path(folder, "large"), Path(folder, "outside.jpg")
        if options.like is None:
            findling.demo(Path(folder, "demo"))
        shutil.copytree(options.like or Path(folder, "demo", "store"), store)
        inflate(store, images, options.per_image)
        Image.fromarray(data.cat()).resize((4000, 3000)).save(outside)
        results = findling.open(store)
        key = results.snapshot.key(images - 1)
        query, started = results.image(key).objects[0].embedding, time.monotonic()
        best = max((f.embedding @ query, f.id) for each in results.images() for f in each.objects)
        baseline = time.monotonic() - started
        assert results.search(key)[0].id == best[1]
        assert results.search(outside)  # also fills the caches that any run would have filled
        times = {
            "help": timed(options.repeats, "--help"),
            "key": timed(options.repeats, "search", store, key),
            "outside_file": timed(options.repeats, "search", store, outside),
            "outside_box": timed(options.repeats, "search", store, outside, "--box=9,9,999,999"),
        }
    print_result(
        machine=machine(),
        objects=images * options.per_image,
        images=images,
        **times,
        plain_loop_seconds=round(baseline, 2),
        times_faster=round(baseline / times["key"]["seconds"], 1),
    )


if __name__ == "__main__":
    main()
