"""Stage: verify members of every cluster, and spend more on the clusters that do well."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import BeforeValidator, Field

from findling.stages.context import selection, sizes
from findling.stages.context.growth import Cluster, Grower
from findling.stages.context.stored import (
    Pyramids,
    as_places,
    cluster_arrays,
    cluster_rows,
    read_clusters,
    read_stuff,
    read_whitening,
)
from findling.stages.context.verification import MIN_PREDICTORS, Rules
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
        Rules.rigidity
    )
    affine_rigidity: Annotated[
        float,
        Field(ge=0, description="λ′: the warp's cost of distortion that is not locally affine."),
    ] = Rules.affine_rigidity
    sweep_depth: Annotated[
        Literal[0, 3, 4],
        BeforeValidator(int),  # `--set` gives text
        Field(description="Realign this near each ring: 3, 4, or 0 for everywhere."),
    ] = Rules.sweep_depth
    own_texture: Annotated[
        float, Field(ge=0, le=1, description="Share of the stuff model that is the query's own.")
    ] = Rules.own_texture
    allowance: Annotated[
        float, Field(ge=0, le=10, description="Of what that gains a cell, this much is excused.")
    ] = Rules.allowance
    saturation: Annotated[
        float, Field(ge=0, description="Most that a member adds to its cluster; 0 is no limit.")
    ] = 200.0
    mimic_below: Annotated[
        float, Field(ge=0, lt=1, description="Cells of no more trust score nothing.")
    ] = Rules.mimic_below
    grow_above: Annotated[
        float, Field(ge=0, lt=1, description="The region grows about cells of more trust.")
    ] = Rules.grow_above
    clip: Annotated[
        float, Field(gt=0, description="Most that one cell adds to, or takes from, a score.")
    ] = Rules.clip
    max_cells: Annotated[int, Field(ge=1, description="Stop a verification after this many.")] = (
        Rules.max_cells
    )

    @property
    def rules(self) -> Rules:
        return Rules(**{field.name: getattr(self, field.name) for field in fields(Rules)})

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
            turns = min(2 ** (number - 1), hits_left)
            hits_left -= turns
            last = number == self.rounds or not hits_left
            grow = partial(self._grow, *models, clusters, turns, spent)
            units = spans(count, max(1, _UNIT_VERIFICATIONS // turns))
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
        turns: int,
        spent: Stats,
        positions: range,
    ) -> TaskOutput:
        """The first unit's statistics take in `spent`, so each round's totals are running ones."""
        started = time.thread_time()
        pyramids, clusters = Pyramids(hog), list(source(positions))
        whitening, stuff = read_whitening(whitening_table), read_stuff(stuff_table)
        stats = dict(spent) if positions.start == 0 else dict.fromkeys(_EFFORT, 0.0)
        for cluster in clusters:
            grower = Grower(cluster, pyramids, stuff, self.rules)
            for _ in range(turns):
                done = grower.verify_next(self.predictors, whitening)
                assert done is not None  # `run` asks for no more turns than there are hits
                stats["verifications"] += 1
                stats["cells"] += done.predicted_cells
        stats["cpu_seconds"] += time.thread_time() - started
        state = cluster_arrays(clusters)
        worth = selection.worth(state[arrays.MEMBER_SCORE], self.saturation)
        return TaskOutput({**state, arrays.CLUSTER_SCORE: worth.sum(axis=1)}, stats)


def _proposed(hits: Table, seeds: range) -> Iterator[Cluster]:
    for seed, places in zip(seeds, hits[0].read(arrays.HIT_PLACE, seeds), strict=True):
        yield Cluster(seed, as_places(places), np.zeros(len(places)))


def _chosen(grown: Table, chosen: Table, positions: range) -> Iterator[Cluster]:
    return read_clusters(grown, chosen.read(arrays.CLUSTER_ROW)[positions])


def _choose(grown: Table, count: int, saturation: float) -> TaskOutput:
    clusters = []
    for unit in grown:
        images = np.take_along_axis(
            unit.read(arrays.CLUSTER_HITS)[..., 0], unit.read(arrays.MEMBER_HIT), axis=1
        )
        worth = selection.worth(unit.read(arrays.MEMBER_SCORE), saturation)
        pairs = zip(images.tolist(), worth.tolist(), strict=True)
        clusters += [dict(zip(*pair, strict=True)) for pair in pairs]
    chosen = sorted(selection.choose_greedily(clusters, count))
    return TaskOutput({arrays.CLUSTER_ROW: cluster_rows(grown)[chosen]}, {"clusters": count})
