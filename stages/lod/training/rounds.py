"""The foreground model labels the photographs first; then each head labels them for the next."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from findling.stages.backbone.output import TAPS, pixels_for
from findling.stages.backbone.runtime import Backbone, grid_for
from findling.stages.lod.blobs import blobs
from findling.stages.lod.foreground import Model, foreground_map
from findling.stages.lod.head.decoding import gather, matrix_nms, resized
from findling.stages.lod.head.network import Head
from findling.stages.lod.training.photos import CELL, Photo, label_photo
from findling.stages.lod.training.studio import CopyPasteSampler
from findling.stages.lod.training.training import Example, FeatureScaler, example, train
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.schemas.encodings import l2_normalise

CELLS = 480
ROUNDS = ((0.2, 4), (0.35, 3), (0.5, 3), (0.7, 2), (1, 2))
"""Each round's new scenes, as a share of the last's, and its passes over them. More passes, or
earlier rounds' scenes, fit the labels' mistakes, and photographs come out worse.
"""
STEADY = 0.56
SURE, POSSIBLE = 0.19, 0.03
"""Confidences of the head."""

log = logging.getLogger("findling")


@dataclass(frozen=True)
class _Seen:
    image: Image.Image
    packed: NDArray[np.int8]


def learn(
    pictures: Sequence[Image.Image],
    backbone: Backbone,
    checksum: str,
    prior: Model,
    scenes: int,
    seed: int,
) -> Head:
    """Return a head for the backbone, whose weights have this checksum and this prior."""
    sample = np.concatenate([backbone.forward(each, 19, 25).layers for each in pictures[:40]])
    standard = FeatureScaler(sample.mean(axis=(0, 1)), sample.std(axis=(0, 1)) + 1e-3)
    log.info("Looking at %d photographs.", len(pictures))
    seen = []
    for picture in pictures:
        grid = grid_for(*picture.size, CELLS)
        image = Image.fromarray(pixels_for(picture, *grid, CELL))
        seen.append(_Seen(image, standard.pack(backbone.forward(image, *grid).layers)))

    head = None
    for number, (share, epochs) in enumerate(ROUNDS):
        photos = [_label(each, standard, prior, head) for each in seen]
        cut_outs = sum(len(photo.cut_outs) for photo in photos)
        if not cut_outs:
            raise UsageError(
                "No photograph has an object that stands clear of its background.",
                "Give some hundreds of ordinary photographs, and more scenes.",
            )
        studio, count, examples = CopyPasteSampler(photos), round(share * scenes), list[Example]()
        log.info(
            "Round %d of %d: %d scenes of %d cut-outs.", number + 1, len(ROUNDS), count, cut_outs
        )
        for index in range(count):
            scene = studio.scene(np.random.default_rng([seed, number, index]))
            sight = backbone.forward(scene.image, *(side // CELL for side in scene.labels.shape))
            examples.append(example(standard.pack(sight.layers), scene.labels))
        head = train(examples, standard, checksum, epochs, seed)
    assert head is not None
    return head


def _label(seen: _Seen, standard: FeatureScaler, prior: Model, head: Head | None) -> Photo:
    layers = standard.unpack(seen.packed)
    rows, columns, channels = layers.shape
    tokens = l2_normalise(layers.reshape(rows * columns, -1)[:, -channels // TAPS :])
    foreground = foreground_map(tokens, prior).reshape(rows, columns)
    doubt = foreground / max(0.9 * foreground.max(), 0.55)
    if head is None:
        soft_masks = [blob.soft_mask for blob in blobs(foreground) if blob.steadiness > STEADY]
        return label_photo(seen.image, tokens, soft_masks, doubt)
    soft_masks = []
    # With caution, masks would shrink from round to round.
    for candidate in matrix_nms(gather(head.predict(layers), caution=0), POSSIBLE):
        cover = resized(candidate.soft_mask, (columns, rows))
        doubt = np.maximum(doubt, cover)
        standing = (cover * foreground).sum() / cover.sum() / foreground.max()
        if candidate.confidence * standing**0.5 > SURE:
            soft_masks.append(candidate.soft_mask)
    return label_photo(seen.image, tokens, soft_masks, doubt)
