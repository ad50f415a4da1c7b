"""Three copies of a cut-out on a plain floor, apart and overlapping: are they three objects?

The cut-outs are VOC's first true instances that are of some size, clear of the border and in one
piece. Each picture is run as a collection of its own.
"""

import argparse
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

import findling
from findling.stages.average_precision import MIN_IOU
from findling.stages.boxes import pairwise_iou
from support.measure import SHARED_DATA, print_result

FLOOR, SIDE = (640, 480), 160
STEPS = {"apart": 1.25, "overlapping": 0.9}
"""From one copy to the next, in widths."""


def cut_outs(voc):
    for path in sorted((voc / "masks").iterdir()):
        numbers = np.asarray(Image.open(path))
        mask = numbers == np.bincount(numbers.ravel(), minlength=256)[1:255].argmax() + 1
        rim = np.concatenate(
            [mask[:3].ravel(), mask[-3:].ravel(), mask.T[:3].ravel(), mask.T[-3:].ravel()]
        )
        if mask.sum() > 4000 and not rim.any() and ndimage.label(mask)[1] == 1:
            image = Image.open(voc / "images" / f"{path.stem}.jpg").convert("RGB")
            image.putalpha(Image.fromarray(mask).convert("L"))
            cut = image.crop(image.getbbox())
            yield cut.resize([round(side * SIDE / max(cut.size)) for side in cut.size])


def scene(cut, step):
    floor, boxes = Image.new("RGB", FLOOR, (190, 184, 172)), []
    for place in (-1, 0, 1):
        x = round((FLOOR[0] - cut.width) / 2 + place * step * cut.width)
        y = (FLOOR[1] - cut.height) // 2
        floor.paste(cut, (x, y), cut)
        boxes.append((x, y, x + cut.width, y + cut.height))
    return floor, np.array(boxes, float)


def is_three(picture, boxes):
    with tempfile.TemporaryDirectory() as folder:
        picture.save(f"{folder}/scene.png")
        findling.discover(f"{folder}/scene.png", f"{folder}/store", workers=0)
        results = findling.open(f"{folder}/store")
        (image,) = results.images(results.label_score)
    found = np.reshape([each.box for each in image.objects], (-1, 4))
    return len(found) == 3 and bool((pairwise_iou(found, boxes).max(axis=0) >= MIN_IOU).all())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=SHARED_DATA)
    parser.add_argument("--count", type=int, default=10)
    options = parser.parse_args()
    cuts = list(islice(cut_outs(options.data / "voc"), options.count))
    right = {name: sum(is_three(*scene(c, step)) for c in cuts) for name, step in STEPS.items()}
    print_result(cut_outs=len(cuts), **right)


if __name__ == "__main__":
    main()
