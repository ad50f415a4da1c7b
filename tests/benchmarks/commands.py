"""Every command of the default method, and its Python function, each beside a plain baseline.

The runs use an everyday and a dense collection. The readers also get a large made-up store. A
function is timed in this process, whose libraries are loaded, and a command with its start-up.
"""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

import findling
from benchmarks.accuracy import SETS
from support.made_store import crowd, write_store
from support.measure import CORES, SHARED_DATA, machine, measured_findling, print_result
from support.reference import baseline_cpu_seconds

COLLECTIONS = {"everyday": "voc", "dense": "pears"}


def seconds(function, *arguments, **options):
    started = time.monotonic()
    function(*arguments, **options)
    return time.monotonic() - started


class Timer:
    """Arguments are formatted with `who`, so that the two runs of a command write apart."""

    def __init__(self):
        self.figures = {}

    def both(self, label, baseline, *arguments, **options):
        name, (baseline_name, baseline_seconds) = label.split()[0], baseline

        def given(who):
            named = {key: str(value).format(who=who) for key, value in options.items()}
            return [str(each).format(who=who) for each in arguments], named

        words, named = given("command")
        run = measured_findling(name, *words, *(f"--{key}={value}" for key, value in named.items()))
        words, named = given("python")
        python = seconds(getattr(findling, name), *words, **named)
        self.figures[label] = {
            "command": run.seconds,
            "python": round(python, 2),
            baseline_name: round(baseline_seconds, 3),
        }
        print(label, self.figures[label], file=sys.stderr)


def readers(timer, store, source, folder):
    results, paths = findling.open(store), [p for p in source.rglob("*") if p.is_file()]
    key = next(image.key for image in results.images() if image.objects)
    files = [path for path in store.rglob("*") if path.is_file()]
    walk = "walking_the_objects", seconds(list, (len(image.objects) for image in results.images()))
    read = "reading_the_files", seconds(list, (len(path.read_bytes()) for path in files))
    copy = "copying_the_images", seconds(shutil.copytree, source, folder / "copy")
    decoded = (Image.open(path).convert("RGB").size for path in paths[:2000])
    timer.both("status", read, store)
    timer.both("inspect", read, store)
    timer.both("search", walk, store, key)
    timer.both("duplicates", walk, store)
    for format in ("csv", "coco", "parquet", "zarr"):
        timer.both(f"export {format}", walk, store, folder / f"{{who}}.{format}", format=format)
    timer.both("export yolo", copy, store, folder / "{who}-yolo", format="yolo")
    timer.both("report", ("decoding_the_images", seconds(list, decoded)), store, folder / "{who}")
    return walk, read


def real(name, count, folder):
    images, truth = (SHARED_DATA / part for part in SETS[name][:2])
    paths, source, timer = sorted(images.iterdir())[:count], folder / "source", Timer()
    source.mkdir()
    for path in paths:
        shutil.copy(path, source)
    network = "pytorch_backbone", baseline_cpu_seconds(paths) * len(paths) / CORES
    store = folder / "python.zarr-store"
    timer.both("discover", network, source, folder / "{who}.zarr-store")
    walk, read = readers(timer, store, source, folder)
    timer.both("verify", read, store)  # a made-up store is not whole enough to pass
    timer.both("resume", read, store)
    timer.both("evaluate", walk, store, truth=truth)
    timer.both("clean", read, store)
    if name != "voc" and count >= len(list(images.iterdir())):  # so that it has the labelled ones
        timer.both(
            "teach", network, folder / "{who}.zarr-store", labels=truth.with_name("teach.json")
        )
    return {"images": len(paths), **timer.figures}


def made_up(count, folder):
    timer, store = Timer(), write_store(folder, crowd(count, 3, 50), channels=384)
    readers(timer, Path(store), folder / "source", folder)
    return {"images": count, **timer.figures}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--everyday", type=int, nargs="*", default=[10, 1000], help="images")
    parser.add_argument("--dense", type=int, nargs="*", default=[10, 80])
    parser.add_argument("--made-up", type=int, nargs="*", default=[100_000])
    options = vars(parser.parse_args())
    findling.prepare()
    for kind, counts in options.items():
        for count in counts:
            with tempfile.TemporaryDirectory() as name:
                if kind in COLLECTIONS:
                    figures = real(COLLECTIONS[kind], count, Path(name))
                else:
                    figures = made_up(count, Path(name))
            print_result(collection=kind, **figures, machine=machine())


if __name__ == "__main__":
    main()
