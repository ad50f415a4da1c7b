"""One very large or very long picture, against the pictures that it is made of.

The mosaic is of drone frames at their own size, packed in rows on a grey ground of 6000 x 4000
pixels. The strip is twelve photographs of 400 x 300, side by side. The whole is run as a collection
of its own, and so are its parts; with --together, they are one collection.
"""

import argparse
import tempfile
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

import findling
from benchmarks.accuracy import SETS, matched
from findling.stages.annotations.pairing import stem
from findling.stages.annotations.truth import read_truth
from support.measure import SHARED_DATA, machine, measured_findling, print_result

PHOTOGRAPH, PHOTOGRAPHS = (400, 300), (20, 32)
"""The size of a part of the strip, and which of VOC's images they are."""


class Part(NamedTuple):
    image: Image.Image
    boxes: np.ndarray
    """(object, 4): the truth, in pixels."""


def labelled(data, name):
    images, truth = (data / part for part in SETS[name][:2])
    boxes = {stem(true.key): true.boxes for true in read_truth([truth])}
    for path in sorted(images.iterdir()):
        yield Part(Image.open(path).convert("RGB"), boxes[stem(path.name)])


def packed(parts, size):
    """Return the whole, and the parts that it has room for. They go in rows, tallest first."""
    whole, boxes, used, rows = Image.new("RGB", size, "grey"), [], [], []
    for part in sorted(parts, key=lambda part: -part.image.height):
        width, height = part.image.size
        row = next((row for row in rows if row["x"] + width <= size[0]), None)
        if row is None:
            top = rows[-1]["bottom"] if rows else 0
            if top + height > size[1] or width > size[0]:
                continue
            rows.append(row := {"x": 0, "y": top, "bottom": top + height})
        whole.paste(part.image, (row["x"], row["y"]))
        boxes.append(part.boxes + [row["x"], row["y"]] * 2)
        used.append(part)
        row["x"] += width
    return Part(whole, np.concatenate(boxes)), used


def mosaic(options):
    return packed(labelled(options.data, "aerial_cars"), tuple(options.size))


def strip(options):
    parts = [
        Part(image.resize(PHOTOGRAPH), boxes * np.tile(np.divide(PHOTOGRAPH, image.size), 2))
        for image, boxes in islice(labelled(options.data, "voc"), *PHOTOGRAPHS)
    ]
    return packed(parts, (len(parts) * PHOTOGRAPH[0], PHOTOGRAPH[1]))


def discover(folder, pictures, workers):
    """Run a collection of its own, and return the run and each picture's exported boxes."""
    (folder / "source").mkdir(parents=True)
    for key, part in pictures.items():
        part.image.save(folder / "source" / key, quality=95)
    run = measured_findling("discover", folder / "source", folder / "store", f"--workers={workers}")
    results = findling.open(folder / "store")
    images = results.images(results.label_score)
    return run, {image.key: [found.box for found in image.objects] for image in images}


def counted(pictures, run, exported):
    right = (len(matched(exported[key], part.boxes)) for key, part in pictures.items())
    return {
        "exported": sum(len(exported[key]) for key in pictures),
        "right": sum(right),
        "run": run,
    }


def compare(whole, parts, options):
    one, many = {"whole.jpg": whole}, {f"part{n:02d}.jpg": part for n, part in enumerate(parts)}
    with tempfile.TemporaryDirectory() as folder:
        if options.together:
            of_one = of_many = discover(Path(folder), one | many, options.workers)
        else:
            of_one = discover(Path(folder, "whole"), one, options.workers)
            of_many = discover(Path(folder, "parts"), many, options.workers)
    joined, apart = counted(one, *of_one), counted(many, *of_many)
    return {
        "size": whole.image.size,
        "pictures": len(parts),
        "true_objects": len(whole.boxes),
        "whole": joined,
        "parts": apart,
        **{f"{n}_share": round(joined[n] / max(apart[n], 1), 3) for n in ("exported", "right")},
    }


def main():
    cases = {"mosaic": mosaic, "strip": strip}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--size", type=int, nargs=2, default=[6000, 4000], help="of the mosaic")
    parser.add_argument("--together", action="store_true")
    parser.add_argument("--data", type=Path, default=SHARED_DATA)
    parser.add_argument("--workers", type=int, default=1)
    options = parser.parse_args()
    findling.prepare()
    figures = {name: compare(*cases[name](options), options) for name in options.cases}
    print_result(**figures, machine=machine())


if __name__ == "__main__":
    main()
