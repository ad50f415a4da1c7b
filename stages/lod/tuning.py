"""Stage: self-training, which fine-tunes the instance head on the collection's own best objects."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from findling.stages.ingest.reading import SourceImages
from findling.stages.instances import Instances
from findling.stages.lod import scale as probing
from findling.stages.lod.calibration import Scorer, usual_strength
from findling.stages.lod.detector import Detector, Picture
from findling.stages.lod.features import Features
from findling.stages.lod.links import LINKS, LinkSearch, nodes_of, targets_of
from findling.stages.lod.ranking import DAMPING, ITERATIONS
from findling.stages.lod.stored import pack_candidates
from findling.stages.protocol import Array, Stage, StageContext, Table, TaskOutput, Unit
from findling.storage_schemas.fingerprint import fingerprint
from findling.storage_schemas.schemas import lod as stored
from findling.storage_schemas.schemas.common import GEOMETRY

MIN_LIKENESS = 0.5
"""The length of the candidates' mean token. Mixed photographs have about 0.35."""
MIN_MASS = 20
"""The sum of their squared confidences: that of some forty photographs."""
LABEL_SHARE = 0.4
"""Of the sample's usual strength. Self-training counts strengths in this unit."""


class Tuning(Stage):
    """Fine-tune the head on a sample of tiles, and keep it only if it has not drifted.

    Mixed photographs that need no tiles are what the built-in head knows, and are left alone. A
    tuned head stands for as long as the choice of scale does.
    """

    name = "tuning"
    version = 1
    fixed_cost = True
    inputs = ("catalog", "features", "scale")
    backed_up = ("head",)
    outputs = (stored.TUNED_HEAD,)

    tiles: Annotated[
        int, Field(ge=0, le=256, description="Tiles to learn from; 0 leaves the head as it is.")
    ] = 64
    seed: Annotated[int, Field(ge=0, description="Follows --seed.")] = 0

    def summary(self, result: Table) -> str:
        return "the head is tuned to this collection" if tuned_head(result) else ""

    def run(self, ctx: StageContext) -> Table:
        scale = ctx.table("scale")
        choice = int(fingerprint([scale.record.digest, scale[0].metadata.stats]), 16)
        if (earlier := ctx.previous("head")) and earlier.total("choice") == choice:
            return ctx.keep("head")
        if not self.tiles:
            return ctx.put("head", [_stored(b"", choice)])
        depth = probing.read_scale(scale).depth
        drawn, sample = probing.sample_images(ctx, self.seed)
        if not depth and not _is_narrow(drawn):
            return ctx.put("head", [_stored(b"", choice)])
        probes = probing.choose_tiles(sample, range(depth + 1), self.tiles, self.seed)
        detector = ctx.stage(Features).detector()
        pictures = partial(probing.probed_pictures, SourceImages.of(ctx), detector, depth, probes)
        return ctx.once("head", partial(_tune, pictures, detector, self.seed, choice))


def tuned_head(result: Table) -> Unit | None:
    return result[0] if result.rows(stored.TUNED_HEAD) else None


def _is_narrow(drawn: Table) -> bool:
    """Tell whether a sample's confident candidates are many, and much alike."""
    mass = drawn.read(stored.PROBE_SUMS).reshape(-1, 3)[:, 1].sum()
    token_sum = drawn.read(stored.TOKEN_SUM).reshape(len(drawn), -1).sum(axis=0)
    return bool(mass >= MIN_MASS and np.linalg.norm(token_sum) >= MIN_LIKENESS * mass)


def _stored(head: bytes, choice: int) -> TaskOutput:
    return TaskOutput({stored.TUNED_HEAD: np.frombuffer(head, np.uint8)}, {"choice": choice})


def _tune(
    pictures: "partial[Iterator[tuple[Picture, probing.Probe]]]",
    detector: Detector,
    seed: int,
    choice: int,
) -> TaskOutput:
    from findling.stages.lod.training import self_training

    seen, homes = [], []
    for picture, (image_id, _, tiles) in pictures():
        seen += [detector.training_view(picture, tile) for tile in tiles]
        homes += [image_id] * len(tiles)
    if not seen:
        raise probing.unreadable_sample()
    strengths = _rank_sample([found for _, _, found in seen], homes)
    sample = [
        self_training.ScoredTile(image, features, replace(found, scores=scores))
        for (image, features, found), scores in zip(seen, strengths, strict=True)
    ]
    tuned = start = detector.loaded_head
    if self_training.has_enough_objects(sample):
        tuned = self_training.self_train(start, sample, detector.forward, seed)
    return _stored(b"" if tuned is start else tuned.to_bytes(), choice)


def _rank_sample(tiles: Sequence[Instances], homes: Sequence[int]) -> Iterator[Array]:
    """Yield the strengths of each tile's candidates, ranked in memory as a run would rank them.

    `homes` are the tiles' image ids. Two tiles of one image may show the same object, so they are
    not linked. Boxes are in shares of their tile.
    """
    unit_tile = {GEOMETRY: np.array([1, 1, 1]), stored.IMAGE_DEPTH: np.array(0)}
    nodes = [nodes_of({**pack_candidates(found), **unit_tile}) for found in tiles]
    starts = np.cumsum([0, *map(len, nodes)])
    if not starts[-1]:
        yield from (np.zeros(0, np.float32) for _ in tiles)
        return
    every, links = np.concatenate(nodes), []
    for own, home in enumerate(homes):
        search = LinkSearch(nodes[own], LINKS)
        for other, first in enumerate(starts[:-1].tolist()):
            if other == own or homes[other] != home:
                search.offer(targets_of(nodes[other]), first, own_image=other == own)
        links.append(search.links(every["confidence"], every["log_side"]))
    targets, weights, affinity = map(np.concatenate, zip(*links, strict=True))
    ranks = support = every["confidence"]
    for _ in range(ITERATIONS):
        support = (weights * ranks[targets]).sum(axis=1)
        ranks = (1 - DAMPING) * every["confidence"] + DAMPING * support
    scorer = Scorer.fit(every, ranks, support, affinity, len(every), trust=1)
    strengths = scorer.strengths(every, support, affinity)
    # Weighted by themselves, since only the clearest are fit to learn from.
    strengths /= LABEL_SHARE * usual_strength(strengths, strengths)
    yield from np.split(strengths.astype(np.float32), starts[1:-1])
