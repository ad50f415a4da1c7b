"""Labels of the made-up pictures."""

import json

from support import samples

CLASSES = ("red", "green", "yellow")


def true_label(number, names=CLASSES):
    """Return the box and the class of `samples.picture(number)`, off the pixel grid."""
    return [edge + 0.25 for edge in samples.picture(number)[1]], names[number % len(names)]


def write_coco(path, labels):
    """`labels` maps a picture's number, or a key, to its (box, class) pairs."""
    names = sorted({name for own in labels.values() for _, name in own})
    keys = [f"{each:04d}.jpg" if isinstance(each, int) else each for each in labels]
    annotations = [
        {"image_id": image, "category_id": names.index(name), "bbox": [x0, y0, x1 - x0, y1 - y0]}
        for image, own in enumerate(labels.values())
        for (x0, y0, x1, y1), name in own
    ]
    coco = {
        "images": [{"id": image, "file_name": key} for image, key in enumerate(keys)],
        "categories": [{"id": index, "name": name} for index, name in enumerate(names)],
        "annotations": annotations,
    }
    path.write_text(json.dumps(coco))
    return path


def write_labels(path, numbers, names=CLASSES):
    return write_coco(path, {number: [true_label(number, names)] for number in numbers})
