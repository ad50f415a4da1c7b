"""Fine-tunes a head on the user's boxes, in random windows of the labelled pictures."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from PIL import Image

from findling.stages.backbone.output import BackboneOutput
from findling.stages.backbone.runtime import grid_for
from findling.stages.boxes import areas, pairwise_intersection, pairwise_iou
from findling.stages.instances import Instances
from findling.stages.lod.detector import Detector, Picture, find_candidates
from findling.stages.lod.head.decoding import InstanceMask
from findling.stages.lod.head.model import Head
from findling.stages.lod.tiles import windows
from findling.stages.lod.training import examples
from findling.stages.lod.training.examples import IGNORE_LABEL, PATCH, Example, Targets
from findling.stages.lod.training.scenes import placed
from findling.stages.lod.training.training import TrainingSettings, train
from findling.storage_schemas.schemas.encodings import Mask
from findling.storage_schemas.schemas.spec import Array

TRAINING = TrainingSettings(epochs=5, background_weight=0.5)
ON_OBJECT = 0.7
"""The share of a fully labelled picture's windows that are placed around one of its objects."""
FLIPS = (0.5, 0.3)
"""The chances of a mirrored window, and of one that is upside down."""
SAME_OBJECT_IOU = 0.6
SURE, POSSIBLE = 0.3, 0.05
"""Where labels are partial, a candidate of this confidence is a pseudo-label, or is ignored."""
ALIKE_SHARE = 0.3
"""There, this share of the patches is ignored too: those most like the examples."""
_ROUNDED = (np.linspace(-1, 1, 32)[:, None] ** 4 + np.linspace(-1, 1, 32) ** 4) < 1.1


class Lesson(NamedTuple):
    picture: Picture
    objects: Array
    """Records with a "box", in pixels, and a "mask" or None."""
    crowds: Array
    """(crowd, 4)"""
    is_complete: bool
    views: int


def learn_boxes(
    detector: Detector, lessons: Iterable[Lesson], depth: int, seed: int
) -> Head | None:
    """Return the detector's head after training, or None if there was nothing to learn from."""
    random = np.random.default_rng(seed)
    views = [each for lesson in lessons for each in _views(detector, lesson, depth, random)]
    if not views:
        return None
    # Each view was packed by a scaler of its own, so that none is ever held as floats.
    scaler = examples.FeatureScaler.fit(own.unpack(example.features) for own, example in views)
    for own, example in views:
        example.features[:] = scaler.pack(own.unpack(example.features))
    return train(detector.loaded_head, [example for _, example in views], scaler, TRAINING, seed)


def _views(
    detector: Detector, lesson: Lesson, depth: int, random: Generator
) -> Iterator[tuple[examples.FeatureScaler, Example]]:
    frame, objects = np.array(lesson.picture.size, float), lesson.objects
    chances = 2.0 ** np.arange(depth + 1)
    for level in random.choice(depth + 1, lesson.views, p=chances / chances.sum()).tolist():
        tile = windows(lesson.picture.size, level)[0][2:]
        jitter = np.exp(random.uniform(-0.3, 0.3) + random.uniform(-0.1, 0.1, 2))
        sides = np.minimum(tile * jitter, frame)
        corner = random.random(2) * (frame - sides)
        if len(objects) and (random.random() < ON_OBJECT or not lesson.is_complete):
            centre = random.choice(objects["box"]).reshape(2, 2).mean(axis=0)
            corner = (centre - sides * random.uniform(0.1, 0.9, 2)).clip(0, frame - sides)
        rows, columns = grid_for(*tile, detector.patches)
        image = lesson.picture.region([*corner, *(corner + sides)], (columns * PATCH, rows * PATCH))
        boxes = np.vstack([objects["box"], lesson.crowds])
        boxes = (boxes - np.tile(corner, 2)) / np.tile(sides, 2)
        masks = list(objects["mask"])
        for axis in np.flatnonzero(random.random(2) < FLIPS).tolist():
            image = Image.fromarray(np.flip(np.asarray(image), 1 - axis))
            boxes[:, [axis, axis + 2]] = 1 - boxes[:, [axis + 2, axis]]
            masks = [None if mask is None else np.flip(mask, 1 - axis) for mask in masks]
        output = detector.forward(image, rows, columns)
        found = find_candidates(detector.loaded_head, image, [output])
        labels = np.zeros(image.size[::-1], np.uint8)
        if not lesson.is_complete:
            boxes, masks = _with_pseudo_labels(labels, boxes[: len(masks)], masks, found, output)
        scaler = examples.FeatureScaler.fit([output.layers])
        yield scaler, Example(scaler.pack(output.layers), _targets(labels, boxes, masks, found))


def _with_pseudo_labels(
    labels: Array, boxes: Array, masks: list[Mask | None], found: Instances, output: BackboneOutput
) -> tuple[Array, list[Mask | None]]:
    """Add the head's own clear objects, and mark in `labels` what may be further examples."""
    rows, columns = output.grid
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    x, y = (centres[((centres >= 0) & (centres < 1)).all(axis=1)] * [columns, rows]).astype(int).T
    likeness = (output.tokens @ output.tokens[y * columns + x].T).max(axis=1, initial=-1)
    is_alike = (likeness >= np.quantile(likeness, 1 - ALIKE_SHARE)).reshape(rows, columns)
    labels[is_alike.repeat(PATCH, axis=0).repeat(PATCH, axis=1)] = IGNORE_LABEL
    for box in found.boxes[found.scores >= POSSIBLE]:
        labels[placed(InstanceMask(box, _ROUNDED), labels.shape[::-1])[0]] = IGNORE_LABEL
    is_apart = ~pairwise_intersection(found.boxes, boxes).any(axis=1)
    sure = found[(found.scores >= SURE) & is_apart]
    return np.vstack([boxes, sure.boxes]), [*masks, *sure.masks]


def _targets(labels: Array, boxes: Array, masks: list[Mask | None], found: Instances) -> Targets:
    """Draw the objects on `labels`. `boxes` are in shares of its sides, and end with the crowds.

    An object that has no mask takes the head's own, so that boxes do not blunt the outlines.
    """
    size, seen, drawn = labels.shape[::-1], boxes.clip(0, 1), list[Array]()
    iou, seen_areas = pairwise_iou(seen, found.boxes), areas(seen)
    is_sliver = seen_areas < np.minimum(0.3 * areas(boxes), 0.1)
    is_unclear = is_sliver | (seen_areas * labels.size < (PATCH / 2) ** 2)
    for row in np.argsort(-seen_areas)[: np.count_nonzero(seen_areas)].tolist():
        if row >= len(masks) or is_unclear[row] or len(drawn) + 1 == IGNORE_LABEL:
            window = labels[placed(InstanceMask(seen[row], _ROUNDED), size)[0]]
            window[window == 0] = IGNORE_LABEL
            continue
        mask = masks[row] if (seen[row] == boxes[row]).all() else None
        if mask is None and iou[row].max(initial=0) > SAME_OBJECT_IOU:
            mask = found.masks[iou[row].argmax()]
        place, pixels = placed(InstanceMask(seen[row], _ROUNDED if mask is None else mask), size)
        drawn.append(seen[row] * (size * 2))
        labels[place][pixels] = len(drawn)
        if len(drawn) not in labels[PATCH // 2 :: PATCH, PATCH // 2 :: PATCH]:
            # It lies between the patches' centres, so give it the nearest.
            x, y = (drawn[-1].reshape(2, 2).mean(axis=0) // PATCH).astype(int) * PATCH + PATCH // 2
            labels[y, x] = len(drawn)
    return Targets.of(labels, np.array(drawn, np.float32).reshape(-1, 4))
