"""Stage: turns ranks into scores that compare across images, with 0.5 as the export threshold."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from findling.stages.lod.links import LINKS, LinkSearch, as_bytes, from_bytes, targets_of
from findling.stages.lod.matching import read_nodes
from findling.stages.protocol import Array, Stage, StageContext, Table, TaskOutput, Unit, spans
from findling.stages.sampling import generator, key_hashes, span_for
from findling.storage_schemas.schemas import lod as stored
from findling.storage_schemas.schemas.encodings import l2_normalise
from findling.storage_schemas.schemas.graph import NODE_COUNT, RANK

SAMPLE_NODES = 100_000
EXEMPLARS = 4096
SUPPORT_POWER = 2.0
TYPICALITY = 2.0
"""The log of a candidate's evidence falls by this times its cosine distance from the typical."""
HALF_TRUST_IMAGES = 2
"""The graph's evidence counts half in a collection of this size, which shows little recurrence."""
THRESHOLD_SHARE = 0.37
"""Of the usual strength of the images' most confident candidates."""
SURE_CONFIDENCE, SURE_AFFINITY = 0.5, 0.5
"""A candidate with both is exported, so that a kind that recurs strongly cannot hide the others."""
MIN_EXPORTED_CONFIDENCE = 0.04
"""The threshold is relative, so without this a collection with no objects would export clutter."""


@dataclass(frozen=True)
class Scorer:
    """All that is needed to score candidates, those of a new image too."""

    exemplars: Array
    """Nodes, as records."""
    exemplar_ranks: Array
    typical: Array
    trust: float
    threshold: float = 1.0

    @classmethod
    def read(cls, unit: Unit) -> "Scorer":
        nodes, ranks, typical, calibration = map(unit.read, stored.SCORER_ARRAYS)
        return cls(from_bytes(nodes), ranks, typical, *calibration.tolist())

    @classmethod
    def fit(
        cls, nodes: Array, ranks: Array, support: Array, affinity: Array, targets: int, trust: float
    ) -> "Scorer":
        """The first `targets` of the nodes are those that can be linked to, in a random order."""
        weights = (nodes["confidence"] * support) ** 2 / nodes["length"]
        typical = l2_normalise(weights[:targets] @ nodes["token"][:targets])
        exemplars = slice(min(targets, EXEMPLARS))
        return cls(nodes[exemplars], ranks[exemplars], typical, trust)

    def strengths(self, nodes: Array, support: Array, affinity: Array) -> Array:
        """Return the head's confidence, times the graph's evidence to the power of `trust`."""
        # In float64, so that a node's strength does not turn on which others come with it.
        cosines = nodes["token"].astype(np.float64) @ self.typical / nodes["length"]
        evidence = support**SUPPORT_POWER * affinity * np.exp(TYPICALITY * (cosines - 1))
        return np.asarray(nodes["confidence"] * evidence**self.trust)

    def scores(self, nodes: Array, support: Array, affinity: Array) -> Array:
        odds = self.strengths(nodes, support, affinity) / self.threshold
        sureness = nodes["confidence"] / SURE_CONFIDENCE * np.minimum(affinity / SURE_AFFINITY, 1)
        odds = np.maximum(odds, sureness**2)
        ceiling = 1 - 0.5 ** (nodes["confidence"] / MIN_EXPORTED_CONFIDENCE)
        return np.asarray(np.minimum(odds / (odds + 1), ceiling))

    def scores_of_new(self, nodes: Array) -> Array:
        """Score the nodes of an image that is not in the graph, by linking it to the exemplars."""
        if not len(self.exemplars):
            return np.asarray(nodes["confidence"].clip(0, 1))
        search = LinkSearch(nodes, LINKS)
        search.offer(self.exemplars, 0)
        links = search.links(self.exemplars["confidence"], self.exemplars["log_side"])
        support = (links.weights * self.exemplar_ranks[links.targets]).sum(axis=1)
        return self.scores(nodes, support, links.affinity)


def usual_strength(strengths: Array, weights: Array) -> float:
    """Return the weighted geometric mean; 1 if nothing has weight."""
    if not weights.any():
        return 1.0
    return float(np.exp(np.average(np.log(strengths + 1e-30), weights=weights)))


def say_in_threshold(confidences: Array) -> Array:
    """Weigh an image's candidates. A crowded image counts as a sparse one, an empty one hardly."""
    cubes = confidences.astype(np.float64) ** 3
    return np.asarray(cubes / (cubes.sum() or 1) * confidences.max(initial=0) ** 2)


class Calibration(Stage):
    """Find the collection's export threshold, and keep exemplars by which to score new images."""

    name = "calibration"
    version = 3
    inputs = ("features", "candidates", "ranking")
    backed_up = ("scorer",)
    outputs = stored.SCORER_ARRAYS

    recurrence: Annotated[
        float,
        Field(ge=0, le=4, description="Higher favours what recurs; 0 ranks by the head alone."),
    ] = 1.0
    seed: Annotated[int, Field(ge=0, description="Follows --seed.")] = 0

    def run(self, ctx: StageContext) -> Table:
        ranking, images = ctx.table("ranking"), ctx.images
        share, ids = SAMPLE_NODES / max(ranking.rows(RANK), 1), ranking.rows(NODE_COUNT)
        draw = partial(_sample, images, ctx.table("candidates"), ranking, share, self.seed)
        sample = ctx.map("sample", draw, spans(ids, span_for(ids)), scratch=True)
        trust = self.recurrence * images.total("ok") / (images.total("ok") + HALF_TRUST_IMAGES)
        return ctx.once("scorer", partial(_fit, sample, trust))


def _sample(
    images: Table, candidates: Table, ranking: Table, share: float, seed: int, ids: range
) -> TaskOutput:
    """Draw nodes by their images' keys. A node that cannot be linked to gets a draw of over 1."""
    all_nodes = read_nodes(images, candidates, ids)
    draws, is_drawn = [], []
    for key, nodes in zip(key_hashes(images, ids), all_nodes, strict=True):
        draw = generator(key, seed).random(len(nodes))
        is_drawn.append(draw < share)
        draws.append(draw + (np.arange(len(nodes)) >= len(targets_of(nodes))))
    rows, specs = np.concatenate(is_drawn), (RANK, stored.SUPPORT, stored.AFFINITY)
    columns = [ranking.per_image(spec, ids) for spec in specs]
    columns.append([say_in_threshold(nodes["confidence"]) for nodes in all_nodes])
    evidence = np.column_stack([np.concatenate(column) for column in columns])
    return TaskOutput(
        {
            stored.SAMPLE_NODE: as_bytes(np.concatenate(all_nodes)[rows]),
            stored.SAMPLE_EVIDENCE: evidence[rows],
            stored.SAMPLE_DRAW: np.concatenate(draws)[rows],
        }
    )


def _fit(sample: Table, trust: float) -> TaskOutput:
    draws = sample.read(stored.SAMPLE_DRAW)
    order, targets = np.argsort(draws), np.count_nonzero(draws < 1)
    nodes = from_bytes(sample.read(stored.SAMPLE_NODE))[order]
    ranks, support, affinity, say = sample.read(stored.SAMPLE_EVIDENCE)[order].T
    scorer = Scorer.fit(nodes, ranks, support, affinity, int(targets), trust)
    threshold = THRESHOLD_SHARE * usual_strength(scorer.strengths(nodes, support, affinity), say)
    exemplars = as_bytes(scorer.exemplars), scorer.exemplar_ranks
    arrays = (*exemplars, scorer.typical, np.array([trust, threshold]))
    return TaskOutput(dict(zip(stored.SCORER_ARRAYS, arrays, strict=True)))
