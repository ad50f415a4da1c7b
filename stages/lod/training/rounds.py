"""Learns a head from unlabelled photographs alone, in rounds of pseudo-labels and copy-paste.

Saliency labels the photographs for the first round, and each round's head labels them for the next.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from findling.stages.backbone.output import pixels_for
from findling.stages.backbone.runtime import Backbone, grid_for
from findling.stages.lod.head.decoding import decode_proposals, matrix_nms, resized
from findling.stages.lod.head.layers import Floats
from findling.stages.lod.head.model import Head
from findling.stages.lod.head.refining import MaskRefiner
from findling.stages.lod.training.copy_paste import CopyPasteSampler
from findling.stages.lod.training.examples import PATCH, Example, FeatureScaler, Targets
from findling.stages.lod.training.pseudo_labels import LabelledImage, label_image
from findling.stages.lod.training.saliency import (
    border_contrast,
    saliency_map,
    salient_regions,
)
from findling.stages.lod.training.sample import output_tokens
from findling.stages.lod.training.training import TrainingSettings, train, untrained_head
from findling.storage_schemas.errors import UsageError

PATCHES = 480
SCENE_SHARES, EPOCHS = (0.2, 0.35, 0.5, 0.7, 1), (4, 3, 3, 2, 2)
"""Each round's new scenes, as a share of the last's, and its epochs. More epochs, or earlier
rounds' scenes, fit the labels' mistakes, and photographs come out worse.
"""
MIN_SCENES = 250
"""A smaller round is left out: its head would label worse than saliency does."""
LABELS_PER_PHOTO = 0.8
"""The best candidates of all photographs are the pseudo-labels. A fixed confidence would leave a
briefly trained head with none.
"""
POSSIBLE = 0.03
"""The confidence from which a candidate is at least ignored, and not taught as background."""
MAX_OBJECTS, MIN_PIXELS = 8, 500
"""Of one photograph's pseudo-labels."""
MAX_CONTACT = 0.6
"""The share of a border that a cut-out may have touched."""

log = logging.getLogger("findling")


@dataclass(frozen=True)
class _Proposals:
    """One photograph's candidates, best first."""

    soft_masks: Sequence[Floats]
    scores: Sequence[float]
    possible: Floats
    """(row, column): above a half where there may be an object."""


def schedule(scenes: int) -> list[tuple[int, TrainingSettings]]:
    """Return each round's number of scenes and its settings, given the last round's scenes."""
    counts = [round(share * scenes) for share in SCENE_SHARES]
    counts = [count for count in counts if count >= MIN_SCENES] or [scenes]
    return list(zip(counts, map(TrainingSettings, EPOCHS), strict=False))


def learn(
    pictures: Sequence[Image.Image], backbone: Backbone, checksum: str, scenes: int, seed: int
) -> Head:
    """Return a head for the backbone, whose weights have this checksum."""
    log.info("Looking at %d photographs.", len(pictures))
    scaler = FeatureScaler.fit(backbone.forward(each, 19, 25).layers for each in pictures[:40])
    images, packed = [], []
    for picture in pictures:
        grid = grid_for(*picture.size, PATCHES)
        images.append(Image.fromarray(pixels_for(picture, *grid, PATCH)))
        packed.append(scaler.pack(backbone.forward(images[-1], *grid).layers))
    contrast = border_contrast(output_tokens(scaler.unpack(each)) for each in packed)

    head, untrained, rounds = None, untrained_head(checksum, scaler, seed), schedule(scenes)
    photos: list[LabelledImage] = []
    for number, (count, settings) in enumerate(rounds):
        proposals = [_propose(scaler.unpack(each), contrast, head) for each in packed]
        scores = sorted((score for each in proposals for score in each.scores), reverse=True)
        threshold = min(scores[: round(LABELS_PER_PHOTO * len(images))], default=0)
        labelled = [
            _label(image, scaler.unpack(features), found, threshold)
            for image, features, found in zip(images, packed, proposals, strict=True)
        ]
        if any(photo.cut_outs for photo in labelled):  # a head that finds nothing teaches nothing
            photos = labelled
        cut_outs = sum(len(photo.cut_outs) for photo in photos)
        if not cut_outs:
            raise UsageError(
                "No photograph has an object that stands clear of its background.",
                "Give some hundreds of ordinary photographs, and more scenes.",
            )
        sampler, examples = CopyPasteSampler(photos), []
        log.info(
            "Round %d of %d: %d scenes of %d cut-outs.", number + 1, len(rounds), count, cut_outs
        )
        for index in range(count):
            scene = sampler.scene(np.random.default_rng([seed, number, index]))
            targets = Targets.of(scene.labels)
            examples.append(
                Example(scaler.pack(backbone.forward(scene.image, *targets.grid).layers), targets)
            )
        head = train(untrained, examples, scaler, settings, seed)
    assert head is not None
    return head


def _propose(features: Floats, contrast: Floats, head: Head | None) -> _Proposals:
    possible = saliency = saliency_map(output_tokens(features), contrast)
    if head is None:
        regions = salient_regions(saliency)
        return _Proposals(regions, [1] * len(regions), possible)
    scored = []
    # With caution, masks would shrink from round to round.
    for candidate in matrix_nms(decode_proposals(head.predict(features), caution=0), POSSIBLE):
        cover = resized(candidate.soft_mask, saliency.shape[::-1])
        possible = np.maximum(possible, cover)
        salience = float((cover * saliency).sum() / cover.sum())
        scored.append((candidate.soft_mask, candidate.confidence * salience**0.5))
    best = sorted(scored, key=lambda each: -each[1])[:MAX_OBJECTS]
    return _Proposals([mask for mask, _ in best], [score for _, score in best], possible)


def _label(
    image: Image.Image, features: Floats, proposals: _Proposals, threshold: float
) -> LabelledImage:
    patches = proposals.possible.size
    refiner, scored = (
        MaskRefiner(image, patches),
        zip(proposals.soft_masks, proposals.scores, strict=True),
    )
    outlines = (refiner.refine(mask) for mask, score in scored if score >= threshold)
    objects = [each for each in outlines if each and each.mask.sum() >= MIN_PIXELS]
    tokens = output_tokens(features).reshape(patches, -1)
    ignored = resized(proposals.possible, image.size) > 0.5
    return label_image(image, tokens, objects, ignored, MAX_CONTACT)
