"""Self-training: fine-tunes a head on its own best-ranked objects in a sample of a collection."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageOps
from threadpoolctl import threadpool_limits

from findling.stages.backbone.output import BackboneOutput, pixels_for
from findling.stages.lod.head.model import Head
from findling.stages.lod.training.examples import PATCH, Example, FeatureScaler, Targets
from findling.stages.lod.training.guard import interpolate, safe_step
from findling.stages.lod.training.pseudo_labels import LabelledImage, label_image, placed
from findling.stages.lod.training.sample import (
    POSSIBLE,
    SURE,
    ScoredTile,
    output_tokens,
    typical_score,
)
from findling.stages.lod.training.scenes import Scene, mosaic, random_crop
from findling.stages.lod.training.shapes import log_uniform
from findling.stages.lod.training.training import TrainingSettings, train

SCENES = 96
TRAINING = TrainingSettings(epochs=2, learning_rate=1e-3)
ALIKE = 8
"""A pasted crowd is drawn from this many nearest cut-outs."""


def self_train(
    start: Head,
    tiles: Sequence[ScoredTile],
    forward: Callable[[Image.Image, int, int], BackboneOutput],
    seed: int,
) -> Head:
    """Return a head for this collection, or `start` itself if tuning is impossible or drifts.

    `tiles` hold what `start` found. `forward` runs the backbone on an image and a grid.
    """
    with threadpool_limits(1):
        typical = typical_score(tiles)
        labelled = [_label(tile, typical) for tile in tiles]
        if not any(each.cut_outs for each in labelled):
            return start
        scaler = FeatureScaler.fit(tile.features for tile in tiles)
        examples = [
            Example(scaler.pack(tile.features), Targets.of(np.asarray(each.labels)))
            for tile, each in zip(tiles, labelled, strict=True)
        ]
        for scene in collection_scenes(labelled, SCENES, seed):
            targets = Targets.of(scene.labels)
            features = forward(scene.image, *targets.grid).layers
            examples.append(Example(scaler.pack(features), targets))
        tuned = train(start, examples, scaler, TRAINING, seed)
        step, agreement = safe_step(start, tuned, tiles)
    if not step:
        return start
    provenance = {
        "method": "self-training",
        "start": start.checksum,
        "tiles": len(tiles),
        "scenes": SCENES,
        "seed": seed,
        "training": asdict(TRAINING),
        "step": step,
        "agreement": round(agreement, 3),
    }
    return replace(interpolate(start, tuned, step), provenance=provenance)


def collection_scenes(labelled: Sequence[LabelledImage], count: int, seed: int) -> Iterator[Scene]:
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
            scene = mosaic(random, homes, size, across=2, least=0.55)
        else:
            scene = random_crop(
                random, labelled[int(random.integers(len(labelled)))], size, least=0.7
            )
            for _ in range(2):
                likeness = embeddings @ embeddings[random.integers(len(cut_outs))]
                alike = np.argsort(-likeness, kind="stable")[:ALIKE]
                _add_crowd(random, scene, [cut_outs[each].image for each in alike])
        if random.random() < 0.5:
            scene = Scene(ImageOps.mirror(scene.image), scene.labels[:, ::-1].copy())
        yield scene


def _add_crowd(random: Generator, scene: Scene, objects: Sequence[Image.Image]) -> None:
    """Paste up to ten, at about the first one's own size or smaller."""
    side = (objects[0].width * objects[0].height) ** 0.5 * log_uniform(random, 0.6, 1.3)
    count = np.clip(random.uniform(0.03, 0.25) * scene.labels.size / side**2, 1, 10)
    scene.add_crowd(random, objects, int(count), side)


def _label(tile: ScoredTile, typical: float) -> LabelledImage:
    rows, columns, _ = tile.features.shape
    image = Image.fromarray(pixels_for(tile.image, rows, columns, PATCH))
    sure, ignored = [], np.zeros(image.size[::-1], bool)
    for index in np.argsort(-tile.scores, kind="stable").tolist():
        if tile.scores[index] > SURE * typical:
            sure.append(tile.objects[index])
        elif tile.scores[index] > POSSIBLE * typical:
            window, mask = placed(tile.objects[index], image.size)
            ignored[window] |= mask
    tokens = output_tokens(tile.features).reshape(rows * columns, -1)
    return label_image(image, tokens, sure, ignored, max_contact=0)
