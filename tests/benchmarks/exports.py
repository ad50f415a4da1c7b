"""Time and memory of `findling export` as a made-up collection grows.

Each image has three objects with masks. The baseline for formats that include the images is a
plain copy of the source folder.
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

from support.made_store import crowd, write_store
from support.measure import machine, measured_findling, print_result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[1000, 10_000])
    formats = ["coco", "coco --shapes masks", "parquet", "csv", "yolo"]
    parser.add_argument("--formats", nargs="+", default=formats)
    options = parser.parse_args()
    for images in options.images:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            store = write_store(folder, crowd(images, 3, 50), channels=384)
            started = time.process_time()
            shutil.copytree(folder / "source", folder / "copy")
            copying = round(time.process_time() - started, 2)
            figures = {
                format: measured_findling(
                    "export", store, folder / format, "--format", *format.split()
                )
                for format in options.formats
            }
        if "yolo" in figures:
            figures["yolo_to_copy"] = round(figures["yolo"].cpu_seconds / copying, 1)
        print_result(machine=machine(), images=images, copy_cpu_seconds=copying, **figures)


if __name__ == "__main__":
    main()
