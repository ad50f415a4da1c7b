"""Stage: verify the clusters' hits, spending more on good clusters by successive halving."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import BeforeValidator, Field

from findling.stages.context import selection, sizes
from findling.stages.context.growth import Cluster, ClusterGrower
from findling.stages.context.stored import (
    Pyramids,
    as_places,
    cluster_arrays,
    cluster_rows,
    member_images,
    read_clusters,
    read_stuff,
    read_whitening,
)
from findling.stages.context.verification import MIN_PREDICTORS, VerifyParams
from findling.stages.protocol import Growth, Stage, StageContext
from findling.storage_schemas.records import Stats
from findling.storage_schemas.schemas import context as arrays
from findling.storage_schemas.schemas.spec import ArraySpec
from findling.storage_schemas.tables import Table, spans
from findling.storage_schemas.units import TaskOutput

_UNIT_VERIFICATIONS = 64
_EFFORT = ("verifications", "cells", "cpu_seconds")


@dataclass(frozen=True)
class Verify(Stage):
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
    rigidity: Annotated[float, Field(gt=0, description="λ: the warp's cost of any distortion.")] = (
        VerifyParams.rigidity
    )
    affine_rigidity: Annotated[
        float,
        Field(ge=0, description="λ′: the warp's cost of distortion that is not locally affine."),
    ] = VerifyParams.affine_rigidity
    sweep_depth: Annotated[
        Literal[0, 3, 4],
        BeforeValidator(int),  # `--set` gives text
        Field(description="Realign this near each ring: 3, 4, or 0 for everywhere."),
    ] = VerifyParams.sweep_depth
    own_texture: Annotated[
        float, Field(ge=0, le=1, description="Share of the stuff model that is the query's own.")
    ] = VerifyParams.own_texture
    allowance: Annotated[
        float, Field(ge=0, le=10, description="Of what that gains a cell, this much is excused.")
    ] = VerifyParams.allowance
    saturation: Annotated[
        float, Field(ge=0, description="Most that a member adds to its cluster; 0 is no limit.")
    ] = 200.0
    mimic_below: Annotated[
        float, Field(ge=0, lt=1, description="Cells of no more trust score nothing.")
    ] = VerifyParams.mimic_below
    grow_above: Annotated[
        float, Field(ge=0, lt=1, description="The region grows about cells of more trust.")
    ] = VerifyParams.grow_above
    clip: Annotated[
        float, Field(gt=0, description="Most that one cell adds to, or takes from, a score.")
    ] = VerifyParams.clip
    max_cells: Annotated[int, Field(ge=1, description="Stop a verification after this many.")] = (
        VerifyParams.max_cells
    )

    @property
    def params(self) -> VerifyParams:
        return VerifyParams(**{f.name: getattr(self, f.name) for f in fields(VerifyParams)})

    def growth(self, stages: Sequence[Stage], sample: int, images: int) -> Growth:
        def verifications(size: int) -> int:
            count, total = sizes.seeds(size), 0
            for number in range(self.rounds):
                total += count * 2**number
                count = selection.survivors(count, self.survivors or sizes.survivors(size))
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
            count = selection.survivors(count, floor)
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
        whitening, stuff = read_whitening(whitening_table), read_stuff(stuff_table)
        stats = dict(spent) if positions.start == 0 else dict.fromkeys(_EFFORT, 0.0)
        for cluster in clusters:
            grower = ClusterGrower(cluster, pyramids, stuff, self.params)
            for _ in range(per_cluster):
                done = grower.verify_next(self.predictors, whitening)
                assert done is not None  # `run` asks for no more verifications than there are hits
                stats["verifications"] += 1
                stats["cells"] += done.predicted_cells
        stats["cpu_seconds"] += time.thread_time() - started
        state = cluster_arrays(clusters)
        scores = selection.saturate(state[arrays.MEMBER_SCORE], self.saturation)
        return TaskOutput({**state, arrays.CLUSTER_SCORE: scores.sum(axis=1)}, stats)


def _proposed(hits: Table, seeds: range) -> Iterator[Cluster]:
    for seed, places in zip(seeds, hits[0].read(arrays.HIT_PLACE, seeds), strict=True):
        yield Cluster(seed, as_places(places), np.zeros(len(places)))


def _chosen(grown: Table, chosen: Table, positions: range) -> Iterator[Cluster]:
    return read_clusters(grown, chosen.read(arrays.CLUSTER_ROW)[positions])


def _choose(grown: Table, count: int, saturation: float) -> TaskOutput:
    clusters = []
    for unit in grown:
        scores = selection.saturate(unit.read(arrays.MEMBER_SCORE), saturation)
        pairs = zip(member_images(unit).tolist(), scores.tolist(), strict=True)
        clusters += [dict(zip(*pair, strict=True)) for pair in pairs]
    chosen = sorted(selection.choose_greedily(clusters, count))
    return TaskOutput({arrays.CLUSTER_ROW: cluster_rows(grown)[chosen]}, {"clusters": count})
