"""Learns a head from unlabelled photographs alone, in rounds of pseudo-labels and copy-paste.

Saliency labels the photographs for the first round, and each round's head labels them for the next.
Saliency needs no model: objects are seldom at a photograph's border, so the mean of inner minus
border tokens, over a collection, points from background to objects.
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy import ndimage

from findling.stages.backbone.output import pixels_for
from findling.stages.backbone.runtime import Backbone, grid_for
from findling.stages.lod.head.decoding import MaskRefiner, decode_proposals, matrix_nms, resized
from findling.stages.lod.head.model import Head
from findling.stages.lod.head.network import Floats, sigmoid
from findling.stages.lod.training.copy_paste import CopyPasteSampler
from findling.stages.lod.training.examples import PATCH, Example, FeatureScaler, Targets
from findling.stages.lod.training.scenes import LabelledImage, label_image, output_tokens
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

TEMPERATURE = 0.1
"""Of the softmax over cosines by which alike patches share their saliency."""
ZOOM = 4
LOW_THRESHOLD, THRESHOLD, HIGH_THRESHOLD = 0.45, 0.65, 0.75
SHARPNESS = 12
MIN_STABILITY = 0.56
"""A region's area at the high threshold, over that at the low: near 1 for a distinct object."""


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
        cuts = sum(len(photo.cut_outs) for photo in photos)
        if not cuts:
            raise UsageError(
                "No photograph has an object that stands clear of its background.",
                "Give some hundreds of ordinary photographs, and more scenes.",
            )
        sampler, examples = CopyPasteSampler(photos), []
        log.info("Round %d of %d: %d scenes of %d cut-outs.", number + 1, len(rounds), count, cuts)
        for index in range(count):
            scene = sampler.scene(np.random.default_rng([seed, number, index]))
            targets = Targets.of(scene.labels)
            features = backbone.forward(scene.image, *targets.grid).layers
            examples.append(Example(scaler.pack(features), targets))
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
    refiner = MaskRefiner(image, proposals.possible.size)
    scored = zip(proposals.soft_masks, proposals.scores, strict=True)
    outlines = (refiner.refine(mask) for mask, score in scored if score >= threshold)
    objects = [each for each in outlines if each and each.mask.sum() >= MIN_PIXELS]
    ignored = resized(proposals.possible, image.size) > 0.5
    return label_image(image, features, objects, ignored, MAX_CONTACT)


def border_contrast(pictures: Iterable[Floats]) -> Floats:
    """Return (channel,), from each picture's tokens as (row, column, channel)."""
    contrasts = []
    for tokens in pictures:
        inner = np.zeros(tokens.shape[:2], bool)
        inner[1:-1, 1:-1] = True
        contrasts.append(tokens[inner].mean(axis=0) - tokens[~inner].mean(axis=0))
    return np.asarray(np.mean(contrasts, axis=0))


def saliency_map(tokens: Floats, contrast: Floats) -> Floats:
    """Return (row, column), from 0 to 1, for unit tokens as (row, column, channel)."""
    flat = tokens.reshape(-1, len(contrast))
    affinity = np.exp((flat @ flat.T - 1) / TEMPERATURE)
    values = affinity @ (flat @ contrast) / affinity.sum(axis=1)
    low, high = np.percentile(values, [2, 98])
    scaled = ((values - low) / max(high - low, 1e-6)).clip(0, 1)
    return np.asarray(scaled.reshape(tokens.shape[:2]), np.float32)


def salient_regions(saliency: Floats) -> list[Floats]:
    """Return the stable connected regions, as soft masks at `ZOOM` times the grid."""
    fine = resized(saliency, (saliency.shape[1] * ZOOM, saliency.shape[0] * ZOOM))
    wide = ndimage.label(fine > LOW_THRESHOLD)[0]
    labels, count = ndimage.label(fine > THRESHOLD)
    soft, regions = sigmoid(SHARPNESS * (fine - THRESHOLD)), []
    for label in range(1, count + 1):
        region = labels == label
        around = wide == wide[region][0]
        if np.count_nonzero(fine[region] > HIGH_THRESHOLD) > MIN_STABILITY * around.sum():
            regions.append(soft * (region | (around & (labels == 0))))
    return regions
