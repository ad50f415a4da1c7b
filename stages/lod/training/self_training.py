"""Self-training: fine-tunes a head on its own best-ranked objects in a sample of a collection.

It decides without labels whether to try, and how much of the result to keep.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageOps
from threadpoolctl import threadpool_limits

from findling.stages.backbone.output import BackboneOutput, pixels_for
from findling.stages.boxes import pairwise_iou
from findling.stages.instances import Instances
from findling.stages.lod.head.decoding import InstanceMask, decode_proposals, matrix_nms, wholeness
from findling.stages.lod.head.model import Head
from findling.stages.lod.head.network import Floats
from findling.stages.lod.training import scenes as pasting
from findling.stages.lod.training.examples import PATCH, Example, FeatureScaler, Targets
from findling.stages.lod.training.training import TrainingSettings, train

Forward = Callable[[Image.Image, int, int], BackboneOutput]
"""Runs the backbone on an image and a grid."""

SURE, POSSIBLE = 0.5, 0.08
"""Shares of the typical score, from which an object is a pseudo-label, and is ignored."""

SCENES = 64
TRAINING = TrainingSettings(epochs=2, batch_size=5, learning_rate=1e-3)
ALIKE = 8
"""A pasted crowd is drawn from this many nearest cut-outs."""

MIN_OBJECTS = 40
"""Pseudo-labels in the sample."""
STEPS = (1, 0.5)
"""Shares of the way from the first head's weights to the tuned ones, tried in this order."""
MIN_AGREEMENT, LOWEST_AGREEMENT, DRIFT = 0.775, 0.7, 0.03
"""Where the first head itself agrees little, a tuned one need only come within `DRIFT` of it."""
MIN_CONFIDENCE, SAME_BOX = 0.01, 0.5


@dataclass(frozen=True)
class ScoredTile:
    """One pass of the backbone and the head, on a tile or on a whole picture."""

    image: Image.Image
    """RGB, at any size."""
    features: Floats
    """(row, column, channel): the backbone's tapped layers."""
    found: Instances
    """All the head's candidates, weak ones too, with boxes in shares of the tile's sides.

    The scores are from ranking the sample, with no penalty for touching the tile's edge. They must
    be proportional to the ranking's own scores, and not squashed to probabilities.
    """


def typical_score(tiles: Sequence[ScoredTile]) -> float:
    """Return the mean of the scores, weighted by themselves, so that weak ones hardly count."""
    squares = sum(float(tile.found.scores @ tile.found.scores) for tile in tiles)
    return squares / max(sum(float(tile.found.scores.sum()) for tile in tiles), 1e-30)


def self_train(start: Head, tiles: Sequence[ScoredTile], forward: Forward, seed: int) -> Head:
    """Return a head for this collection, or `start` itself if tuning is impossible or drifts.

    `tiles` hold what `start` found.
    """
    with threadpool_limits(1):
        typical = typical_score(tiles)
        labelled = [label_tile(tile, typical) for tile in tiles]
        if not any(each.cut_outs for each in labelled):
            return start
        scaler = FeatureScaler.fit(tile.features for tile in tiles)
        examples = [
            Example(scaler.pack(tile.features), Targets.of(np.asarray(each.labels)))
            for tile, each in zip(tiles, labelled, strict=True)
        ]
        examples += scene_examples(collection_scenes(labelled, SCENES, seed), forward, scaler)
        tuned = train(start, examples, scaler, TRAINING, seed)
        step = safe_step(start, tuned, tiles)
    return interpolate(start, tuned, step) if step else start


def collection_scenes(
    labelled: Sequence[pasting.LabelledImage], count: int, seed: int
) -> Iterator[pasting.Scene]:
    """Yield mosaics of shrunken tiles, and tiles with crowds of the collection's cut-outs.

    Both are harder than the pictures on which the labels were found. One tile must have a cut-out.
    """
    homes = [each for each in labelled if each.cut_outs]
    cut_outs = [cut for each in homes for cut in each.cut_outs]
    embeddings = np.stack([cut.embedding for cut in cut_outs])
    for index in range(count):
        random = np.random.default_rng([seed, index])
        size = homes[random.integers(len(homes))].image.size
        if index % 3 == 0:
            scene = pasting.mosaic(random, homes, size, across=2, least=0.55)
        else:
            scene = pasting.random_crop(random, labelled, size, least=0.7)
            for _ in range(2):
                likeness = embeddings @ embeddings[random.integers(len(cut_outs))]
                alike = np.argsort(-likeness, kind="stable")[:ALIKE]
                _add_crowd(random, scene, [cut_outs[each].image for each in alike])
        if random.random() < 0.5:
            scene = pasting.Scene(ImageOps.mirror(scene.image), scene.labels[:, ::-1].copy())
        yield scene


def scene_examples(
    scenes: Iterable[pasting.Scene], forward: Forward, scaler: FeatureScaler
) -> Iterator[Example]:
    for scene in scenes:
        targets = Targets.of(scene.labels)
        yield Example(scaler.pack(forward(scene.image, *targets.grid).layers), targets)


def _add_crowd(random: Generator, scene: pasting.Scene, objects: Sequence[Image.Image]) -> None:
    """Paste up to ten, at about the first one's own size or smaller."""
    side = np.prod(objects[0].size) ** 0.5 * np.exp(random.uniform(*np.log([0.6, 1.3])))
    count = np.clip(random.uniform(0.03, 0.25) * scene.labels.size / side**2, 1, 10)
    scene.add_crowd(random, objects, int(count), side)


def label_tile(tile: ScoredTile, typical: float) -> pasting.LabelledImage:
    rows, columns, _ = tile.features.shape
    image = Image.fromarray(pixels_for(tile.image, rows, columns, PATCH))
    sure, ignored = [], np.zeros(image.size[::-1], bool)
    found = tile.found.best_first()
    for box, score, own in zip(found.boxes, found.scores, found.masks, strict=True):
        assert own is not None
        if score > SURE * typical:
            sure.append(InstanceMask(box, own))
        elif score > POSSIBLE * typical:
            window, mask = pasting.placed(InstanceMask(box, own), image.size)
            ignored[window] |= mask
    return pasting.label_image(image, tile.features, sure, ignored)


def has_enough_objects(tiles: Sequence[ScoredTile]) -> bool:
    threshold = SURE * typical_score(tiles)
    return sum(int((tile.found.scores > threshold).sum()) for tile in tiles) >= MIN_OBJECTS


def safe_step(start: Head, tuned: Head, tiles: Sequence[ScoredTile]) -> float:
    """Return the first of `STEPS` whose head agrees with the sample, or else 0.

    Where the pseudo-labels are of one clear kind, tuning sharpens the same detections. Where they
    hold clutter it finds more clutter, and its detections no longer match those it was taught.
    """
    least = np.clip(agreement(start, tiles) - DRIFT, LOWEST_AGREEMENT, MIN_AGREEMENT)
    agreements = ((step, agreement(interpolate(start, tuned, step), tiles)) for step in STEPS)
    return next((step for step, value in agreements if value >= least), 0)


def interpolate(start: Head, tuned: Head, step: float) -> Head:
    """Mix two heads' weights, as in WiSE-FT (Wortsman et al., 2022).

    The result is rounded to float16, so that it predicts the same before and after it is saved.
    """
    tensors = {
        name: ((1 - step) * values + step * tuned.tensors[name]).astype(np.float16)
        for name, values in start.tensors.items()
    }
    return Head(start.backbone, {name: each.astype(np.float32) for name, each in tensors.items()})


def agreement(head: Head, tiles: Sequence[ScoredTile]) -> float:
    """Return the cosine of the sample's scores and the head's confidences, from 0 to 1.

    Boxes are paired if each is the other's best match. One with no partner counts against 0.
    """
    product = own_squares = sample_squares = 0.0
    for tile in tiles:
        found = matrix_nms(decode_proposals(head.predict(tile.features)), MIN_CONFIDENCE)
        confidence = np.array([each.confidence * wholeness(each.soft_mask) for each in found])
        own_squares += float(confidence @ confidence)
        sample_squares += float(tile.found.scores @ tile.found.scores)
        if found and tile.found:
            iou = pairwise_iou(tile.found.boxes, np.stack([each.box for each in found]))
            best = iou.argmax(axis=1)
            paired = (iou.max(axis=1) > SAME_BOX) & (iou.argmax(axis=0)[best] == range(len(best)))
            product += float(tile.found.scores[paired] @ confidence[best[paired]])
    return float(product / max(np.sqrt(own_squares * sample_squares), 1e-30))
