"""Time and memory of opening a large made-up store with xarray, and of summing all its objects.

Each image has 11 objects with masks of 100 × 100 pixels, about what photographs give.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from findling.storage_schemas.records import Manifest, RoundRecord, StageProgress
from findling.storage_schemas.schemas import common, graph, lod
from findling.storage_schemas.store import Store, stage_folder
from findling.storage_schemas.tables import spans
from findling.storage_schemas.units import TaskOutput, write_unit
from support.made_store import File, write_store
from support.measure import machine, print_result

EACH, SIDE = 11, 100
READER = """
import json, pathlib, sys, time
started = time.process_time()
import xarray
chunks = []
sys.addaudithook(lambda event, args: event == "open" and "/c/" in str(args[0]) and chunks.append(1))
imported = time.process_time()
objects = xarray.open_dataset(sys.argv[1], engine="findling", group="objects", chunks={})
figures = {
    "import_xarray_cpu_seconds": imported - started,
    "open_cpu_seconds": time.process_time() - imported,
    "chunks_read_by_opening": len(chunks),
    "objects": objects.sizes["object"],
}
for name, arrays in (("embedding", objects.embedding), ("everything", objects)):
    started = time.process_time()
    arrays.sum().compute()
    figures[f"sum_{name}_cpu_seconds"] = time.process_time() - started
    peak = pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    figures[f"sum_{name}_peak_mb"] = int(peak) * 1024 / 1e6
print(json.dumps({name: round(value, 2) for name, value in figures.items()}))
"""


def objects(ids):
    count, random = len(ids) * EACH, np.random.default_rng(0)
    corners = np.arange(count)[:, None] % EACH * 10
    return {
        common.OBJECT_COUNT: np.full(len(ids), EACH),
        common.BOX: corners + np.array([0, 0, SIDE, SIDE]),
        common.SCORE: random.random(count),
        common.EMBEDDING: random.integers(-8, 9, (count, 384), np.int8),
        common.MASK_SHAPE: np.full((count, 2), SIDE),
        common.MASK_BYTE_COUNT: np.full(len(ids), EACH * SIDE**2 // 8),
        common.MASK_BITS: np.full(count * SIDE**2 // 8, 15, np.uint8),
    }


def candidates(ids):
    found = objects(ids)
    return {
        lod.CANDIDATE_COUNT: found[common.OBJECT_COUNT],
        lod.CANDIDATE_BOX: found[common.BOX],
        lod.CANDIDATE_SHAPE: found[common.MASK_SHAPE],
        lod.CANDIDATE_BYTE_COUNT: found[common.MASK_BYTE_COUNT],
        lod.CANDIDATE_BITS: found[common.MASK_BITS],
    }


def ranks(ids):
    return {graph.NODE_COUNT: np.full(len(ids), EACH), graph.RANK: np.ones(len(ids) * EACH)}


def write_large_store(folder, images):
    store = Store.at(write_store(folder, [File("a.jpg")]))
    record = store.record()
    record.stages = []
    for stage, span, arrays in (
        ("catalog", 4096, lambda ids: {common.KEY: np.array([f"{n:07d}.jpg" for n in ids])}),
        ("candidates", 256, candidates),
        ("ranking", 8192, ranks),
        ("objects", 1024, objects),
    ):
        progress = StageProgress(name=stage, state="complete", fingerprint="1" * 12)
        stem = f"{stage_folder(progress)}/{stage}"
        units = [
            write_unit(store.files, stem, TaskOutput(arrays(ids)), time.perf_counter())
            for ids in spans(images, span)
        ]
        rounds = {stage: RoundRecord(span=span, units=units)}
        store.write_manifest(Manifest(settings={}, inputs={}, rounds=rounds, progress=progress))
        record.stages.append(progress)
    store.write_record(record)
    return store.url


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=100_000)
    images = parser.parse_args().images
    with tempfile.TemporaryDirectory() as folder:
        store = write_large_store(Path(folder), images)
        figures = json.loads(subprocess.check_output([sys.executable, "-c", READER, store]))
    print_result(machine=machine(), images=images, **figures)
    sys.exit(figures["chunks_read_by_opening"] > 0 or figures["sum_everything_peak_mb"] > 500)


if __name__ == "__main__":
    main()
