"""Stage: grow clusters by verifying one hit at a time (Doersch et al., section 3.4).

Successive halving spends more verifications on the better clusters.
"""

import heapq
import time
from bisect import insort
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from scipy.special import expit

from findling.stages.context import sizes
from findling.stages.context.alignment import HitView
from findling.stages.context.pyramid import CODES, PATCH, Place, Pyramids, as_places
from findling.stages.context.stuff import StuffModel
from findling.stages.context.verification import MIN_PREDICTORS, Verification, VerifyParams
from findling.stages.context.whitening import Whitening
from findling.stages.protocol import Growth, Stage, StageContext, Table, TaskOutput, Unit, spans
from findling.storage_schemas.schemas import context as arrays
from findling.storage_schemas.schemas.spec import Array, Arrays, split

_UNIT_VERIFICATIONS = 64
_EFFORT = ("verifications", "cells", "cpu_seconds")


@dataclass(frozen=True, eq=False)
class Member:
    """A verified hit."""

    hit: int
    score: float
    predictors: tuple[int, ...]
    """The hits that predicted it. Like `hit`, they are indices into `Cluster.hits`."""
    maps: NDArray[np.float32]
    """(row, column, 2): log ratio ℓ and support β on the hit's level, mirrored if the hit is."""


@dataclass(eq=False)
class Cluster:
    """A seed patch, its retrieved nearest neighbours (hits), and the hits verified so far."""

    seed: int
    hits: list[Place]
    """At most one per image: the seed first, then the others by falling retrieval score."""
    usage: NDArray[np.float64]
    """(hit,): each hit's `Verification.usage` as a predictor, summed over all verifications."""
    members: list[Member] = field(default_factory=list)
    """In the order of their verification."""

    def best_members(self) -> list[Member]:
        """Return the members by score; ties go to the one verified first."""
        return sorted(self.members, key=lambda member: -member.score)


def patches_at(pyramids: Pyramids, places: Sequence[Place]) -> NDArray[np.uint8]:
    """Return the (place, 8, 8, 32) HOG codes of the patches, mirrored where `flip` is set."""
    patches = np.empty((len(places), PATCH, PATCH, CODES), dtype=np.uint8)
    for row, (level, place) in enumerate(zip(pyramids.levels(places), places, strict=True)):
        patch = level.patch(place.x, place.y)
        patches[row] = (patch.mirrored() if place.flip else patch).codes
    return patches


def choose_predictors(
    cluster: Cluster, query: int, count: int, embeddings: Callable[[], NDArray[np.float32]]
) -> list[int]:
    """Choose up to `count` hits to predict `query`.

    Up to half are the best members with scores of 0 or more. The rest are unverified hits, ranked
    by retrieval score or, once two members score above 0, by similarity to those members. Only then
    is `embeddings` called. If the unverified hits run out, the remaining members fill in.
    """
    members = cluster.best_members()
    trusted = [member.hit for member in members if member.score >= 0][: count // 2]
    taken = {query, *(member.hit for member in members)}
    unverified = [hit for hit in range(len(cluster.hits)) if hit not in taken]
    positive = [member.hit for member in members if member.score > 0]
    if len(positive) >= 2 and len(trusted) + len(unverified) > count:
        similarity = embeddings() @ embeddings()[positive].mean(axis=0)
        unverified.sort(key=lambda hit: -similarity[hit])
    spare = [member.hit for member in members if member.hit not in trusted]
    return (trusted + unverified + spare)[:count]


class ClusterGrower:
    """Verifies the hits of one cluster, caching each hit's `HitView` between verifications."""

    def __init__(
        self, cluster: Cluster, pyramids: Pyramids, stuff: StuffModel, params: VerifyParams
    ) -> None:
        self.cluster = cluster
        self._pyramids, self._stuff, self._params = pyramids, stuff, params
        self._views: dict[int, HitView] = {}
        self._embeddings: NDArray[np.float32] | None = None

    def start(self, query: int, predictors: Sequence[int], known: Sequence[Member]) -> Verification:
        """Set up a hit's verification, using the maps of the predictors among `known`."""
        places = self.cluster.hits
        missing = [hit for hit in (query, *predictors) if hit not in self._views]
        levels = self._pyramids.levels([places[hit] for hit in missing])
        for hit, level in zip(missing, levels, strict=True):
            self._views[hit] = HitView(level, places[hit], self._stuff)
        by_hit = {one.hit: expit(one.maps[..., 0]) for one in known if one.hit in predictors}
        views = [self._views[hit] for hit in predictors]
        given = [by_hit.get(hit) for hit in predictors]
        return Verification(self._views[query], views, given, self._stuff, self._params)

    def verify_next(self, predictor_count: int, whitening: Whitening) -> Verification:
        """Verify the hit with the highest usage, and make it a member. Ties go to the first."""
        cluster, usage = self.cluster, self.cluster.usage.copy()
        usage[[member.hit for member in cluster.members]] = -np.inf
        query = int(usage.argmax())

        def embeddings() -> NDArray[np.float32]:
            if self._embeddings is None:
                self._embeddings = whitening.embed(patches_at(self._pyramids, cluster.hits))
            return self._embeddings

        predictors = choose_predictors(cluster, query, predictor_count, embeddings)
        done = self.start(query, predictors, cluster.members).run()
        cluster.usage[predictors] += done.usage
        cluster.members.append(Member(query, done.score, tuple(predictors), done.maps()))
        return done


def cluster_arrays(clusters: Sequence[Cluster]) -> Arrays:
    """Convert clusters, which must have equally many hits and members, to stored arrays."""
    members = [cluster.members for cluster in clusters]
    return {
        arrays.CLUSTER_SEED: np.array([cluster.seed for cluster in clusters]),
        arrays.CLUSTER_HITS: np.array([cluster.hits for cluster in clusters]),
        arrays.USAGE: np.array([cluster.usage for cluster in clusters]),
        arrays.MEMBER_HIT: np.array([[one.hit for one in row] for row in members]),
        arrays.MEMBER_SCORE: np.array([[one.score for one in row] for row in members]),
        arrays.MEMBER_PREDICTORS: np.array([[one.predictors for one in row] for row in members]),
        arrays.MAP_SHAPE: np.array([[one.maps.shape[:2] for one in row] for row in members]),
        arrays.MAPS: np.concatenate([one.maps.reshape(-1, 2) for row in members for one in row]),
    }


def read_unit_clusters(unit: Unit) -> list[Cluster]:
    seeds, hits, usage, *of_members, shapes, cells = map(unit.read, arrays.CLUSTER_STATE)
    maps = iter(split(cells, shapes.prod(axis=2).ravel()))
    clusters = []
    for row, seed in enumerate(seeds.tolist()):
        columns = (values[row].tolist() for values in (*of_members, shapes))
        members = [
            Member(hit, score, tuple(predictors), next(maps).reshape(*shape, 2))
            for hit, score, predictors, shape in zip(*columns, strict=True)
        ]
        clusters.append(Cluster(seed, as_places(hits[row]), usage[row].copy(), members))
    return clusters


def read_clusters(table: Table, rows: Array) -> Iterator[Cluster]:
    """Yield the clusters at `rows` (cluster, 2), each a unit of `table` and a row in it."""
    current, clusters = -1, []
    for unit, row in rows.tolist():
        if unit != current:
            current, clusters = unit, read_unit_clusters(table[unit])
        yield clusters[row]


def member_images(clusters: Table | Unit) -> Array:
    """Return (cluster, member): the image id of every verified member."""
    hit_images = clusters.read(arrays.CLUSTER_HITS)[..., 0]
    return np.take_along_axis(hit_images, clusters.read(arrays.MEMBER_HIT), axis=1)


def cluster_rows(table: Table) -> NDArray[np.int64]:
    """Return the unit and row of every cluster in a round of verification."""
    counts = table.shapes(arrays.CLUSTER_SEED.name)[:, 0]
    return np.array([(unit, row) for unit, count in enumerate(counts) for row in range(count)])


class Verify(VerifyParams, Stage):
    """Predict each member's surroundings from the other members, halving the clusters by rounds."""

    name = "verification"
    version = 1
    inputs = ("hog", "duplicates", "whitening", "retrieval", "stuff")
    outputs = (*arrays.CLUSTER_STATE, arrays.CLUSTER_SCORE)

    rounds: Annotated[
        int, Field(ge=1, le=8, description="Each doubles the verifications: 1, 2, 4, ...")
    ] = 5
    survivors: Annotated[
        int | None, Field(ge=1, description="Where halving stops; by default 80 to 1,000.")
    ] = None
    predictors: Annotated[
        int, Field(ge=MIN_PREDICTORS, description="Members that predict each query.")
    ] = 20
    saturation: Annotated[
        float, Field(ge=0, description="Most that a member adds to its cluster; 0 is no limit.")
    ] = 200.0

    def growth(self, stages: Sequence[Stage], sample: int, images: int) -> Growth:
        def verifications(size: int) -> int:
            count, total = sizes.seeds(size), 0
            for number in range(self.rounds):
                total += count * 2**number
                count = survivors(count, self.survivors or sizes.survivors(size))
            return total

        return Growth(verifications(images) / verifications(sample))

    def run(self, ctx: StageContext) -> Table:
        tables = {name: ctx.table(name) for name in self.inputs}
        floor = self.survivors or sizes.survivors(tables["duplicates"].rows(arrays.ROSTER))
        count, hits_left = tables["retrieval"][0].metadata.shapes[arrays.HIT_SCORE.name]
        for number in range(1, self.rounds + 1):
            per_cluster = min(2 ** (number - 1), hits_left)
            hits_left -= per_cluster
            last = number == self.rounds or not hits_left
            grow = partial(self._grow, tables, per_cluster)
            units = spans(count, max(1, _UNIT_VERIFICATIONS // per_cluster))
            grown = ctx.map(f"grow{number}", grow, units, scratch=not last)
            if last:
                break
            count = survivors(count, floor)
            choose = partial(_choose, grown, count, self.saturation)
            chosen = ctx.once(f"choose{number}", choose, scratch=True)
            tables = {**tables, "grown": grown, "chosen": chosen}
        return grown

    def _grow(self, tables: Mapping[str, Table], per_cluster: int, positions: range) -> TaskOutput:
        """Grow some clusters. `tables` has the inputs, and any last round: "grown" and "chosen"."""
        started, stats = time.thread_time(), dict.fromkeys(_EFFORT, 0.0)
        pyramids, stuff = Pyramids(tables["hog"]), StuffModel.read(tables["stuff"])
        whitening = Whitening.read(tables["whitening"])
        if "grown" in tables:
            rows = tables["chosen"].read(arrays.CLUSTER_ROW)[positions]
            clusters = list(read_clusters(tables["grown"], rows))
            if positions.start == 0:  # one task carries the running totals
                stats = {name: tables["grown"].total(name) for name in _EFFORT}
        else:
            places = tables["retrieval"][0].read(arrays.HIT_PLACE, positions)
            hits = zip(positions, places, strict=True)
            clusters = [Cluster(seed, as_places(own), np.zeros(len(own))) for seed, own in hits]
        for cluster in clusters:
            grower = ClusterGrower(cluster, pyramids, stuff, self)
            for _ in range(per_cluster):
                done = grower.verify_next(self.predictors, whitening)
                stats["verifications"] += 1
                stats["cells"] += done.predicted_cells
        stats["cpu_seconds"] += time.thread_time() - started
        state = cluster_arrays(clusters)
        scores = saturate(state[arrays.MEMBER_SCORE], self.saturation)
        return TaskOutput({**state, arrays.CLUSTER_SCORE: scores.sum(axis=1)}, stats)


def _choose(grown: Table, count: int, saturation: float) -> TaskOutput:
    clusters = []
    for unit in grown:
        scores = saturate(unit.read(arrays.MEMBER_SCORE), saturation)
        pairs = zip(member_images(unit).tolist(), scores.tolist(), strict=True)
        clusters += [dict(zip(*pair, strict=True)) for pair in pairs]
    chosen = sorted(choose_greedily(clusters, count))
    return TaskOutput({arrays.CLUSTER_ROW: cluster_rows(grown)[chosen]}, {"clusters": count})


def saturate(scores: NDArray[np.float64], saturation: float) -> NDArray[np.float64]:
    """Clip negative verification scores to 0, and squash the others to stay below `saturation`.

    The paper sums plain scores, as a `saturation` of 0 does. Three photographs of one scene then
    outweigh thirty of a kind of object, because they predict each other to the frame's edge.
    """
    positive = scores.clip(0)
    return np.asarray(positive / (1 + positive / saturation) if saturation else positive)


def survivors(count: int, floor: int) -> int:
    """Return how many of `count` clusters survive a halving: half, but not fewer than `floor`."""
    return min(count, max(floor, (count + 1) // 2))


def choose_greedily(clusters: Sequence[Mapping[int, float]], count: int) -> list[int]:
    """Choose `count` clusters, each given as its members' scores by image, by lazy greedy search.

    The objective is Σ 2⁻ʲ s_ij, where s_ij is the j-th best positive score of the chosen clusters
    in image i. It is submodular, so most gains need no recomputing. Ties go to the earlier cluster.
    """
    chosen: list[int] = []
    taken: defaultdict[int, list[float]] = defaultdict(list)  # descending
    queue = [(-_gain(scores, taken), index, 0) for index, scores in enumerate(clusters)]
    heapq.heapify(queue)
    while queue and len(chosen) < count:
        _, index, chosen_when_scored = heapq.heappop(queue)
        if chosen_when_scored < len(chosen):
            heapq.heappush(queue, (-_gain(clusters[index], taken), index, len(chosen)))
            continue
        chosen.append(index)
        for image, score in clusters[index].items():
            if score > 0:
                insort(taken[image], score, key=lambda other: -other)
    return chosen


def _gain(scores: Mapping[int, float], taken: Mapping[int, list[float]]) -> float:
    gain = 0.0
    for image, score in scores.items():
        # Each weaker score moves down a place, and so loses half its worth.
        above = sum(other >= score for other in taken.get(image, ()))
        below = enumerate(taken.get(image, [])[above:], above + 2)
        gain += max(score, 0) * 0.5 ** (above + 1) - sum(s * 0.5**place for place, s in below)
    return gain
