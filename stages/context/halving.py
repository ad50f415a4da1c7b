"""Stage: verify the clusters' hits, spending more on good clusters by successive halving."""

import heapq
import time
from bisect import insort
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from findling.stages.context import growth, sizes
from findling.stages.context.growth import Cluster, ClusterGrower
from findling.stages.context.hog import Pyramids
from findling.stages.context.pyramid import as_places
from findling.stages.context.stuff import StuffModel
from findling.stages.context.verification import MIN_PREDICTORS, VerifyParams
from findling.stages.context.whitening import Whitening
from findling.stages.protocol import Growth, Stage, StageContext
from findling.storage_schemas.records import Stats
from findling.storage_schemas.schemas import context as arrays
from findling.storage_schemas.schemas.spec import ArraySpec
from findling.storage_schemas.tables import Table, spans
from findling.storage_schemas.units import TaskOutput

_UNIT_VERIFICATIONS = 64
_EFFORT = ("verifications", "cells", "cpu_seconds")


@dataclass(frozen=True)
class Verify(VerifyParams, Stage):
    """Predict each member's surroundings from the other members, halving the clusters by rounds."""

    name: ClassVar[str] = "verification"
    version: ClassVar[int] = 1
    inputs: ClassVar[tuple[str, ...]] = ("hog", "duplicates", "whitening", "retrieval", "stuff")
    outputs: ClassVar[tuple[ArraySpec, ...]] = (*arrays.CLUSTER_STATE, arrays.CLUSTER_SCORE)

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
        hits = ctx.table("retrieval")
        models = ctx.table("hog"), ctx.table("whitening"), ctx.table("stuff")
        floor = self.survivors or sizes.survivors(ctx.table("duplicates").rows(arrays.ROSTER))
        count, hits_left = hits[0].metadata.shapes[arrays.HIT_SCORE.name]
        clusters: Callable[[range], Iterable[Cluster]] = partial(_proposed, hits)
        spent = dict.fromkeys(_EFFORT, 0.0)
        for number in range(1, self.rounds + 1):
            per_cluster = min(2 ** (number - 1), hits_left)
            hits_left -= per_cluster
            last = number == self.rounds or not hits_left
            grow = partial(self._grow, *models, clusters, per_cluster, spent)
            units = spans(count, max(1, _UNIT_VERIFICATIONS // per_cluster))
            grown = ctx.map(f"grow{number}", grow, units, scratch=not last)
            if last:
                break
            spent = {name: grown.total(name) for name in _EFFORT}
            count = survivors(count, floor)
            chosen = ctx.once(
                f"choose{number}", partial(_choose, grown, count, self.saturation), scratch=True
            )
            clusters = partial(_chosen, grown, chosen)
        return grown

    def _grow(
        self,
        hog: Table,
        whitening_table: Table,
        stuff_table: Table,
        source: Callable[[range], Iterable[Cluster]],
        per_cluster: int,
        spent: Stats,
        positions: range,
    ) -> TaskOutput:
        """Grow some clusters. The first task adds `spent` to its statistics, for running totals."""
        started = time.thread_time()
        pyramids, clusters = Pyramids(hog), list(source(positions))
        whitening, stuff = Whitening.read(whitening_table), StuffModel.read(stuff_table)
        stats = dict(spent) if positions.start == 0 else dict.fromkeys(_EFFORT, 0.0)
        for cluster in clusters:
            grower = ClusterGrower(cluster, pyramids, stuff, self)
            for _ in range(per_cluster):
                done = grower.verify_next(self.predictors, whitening)
                stats["verifications"] += 1
                stats["cells"] += done.predicted_cells
        stats["cpu_seconds"] += time.thread_time() - started
        state = growth.cluster_arrays(clusters)
        scores = saturate(state[arrays.MEMBER_SCORE], self.saturation)
        return TaskOutput({**state, arrays.CLUSTER_SCORE: scores.sum(axis=1)}, stats)


def _proposed(hits: Table, seeds: range) -> Iterator[Cluster]:
    for seed, places in zip(seeds, hits[0].read(arrays.HIT_PLACE, seeds), strict=True):
        yield Cluster(seed, as_places(places), np.zeros(len(places)))


def _chosen(grown: Table, chosen: Table, positions: range) -> Iterator[Cluster]:
    return growth.read_clusters(grown, chosen.read(arrays.CLUSTER_ROW)[positions])


def _choose(grown: Table, count: int, saturation: float) -> TaskOutput:
    clusters = []
    for unit in grown:
        scores = saturate(unit.read(arrays.MEMBER_SCORE), saturation)
        pairs = zip(growth.member_images(unit).tolist(), scores.tolist(), strict=True)
        clusters += [dict(zip(*pair, strict=True)) for pair in pairs]
    chosen = sorted(choose_greedily(clusters, count))
    return TaskOutput({arrays.CLUSTER_ROW: growth.cluster_rows(grown)[chosen]}, {"clusters": count})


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
