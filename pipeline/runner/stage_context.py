"""The runner's implementation of `StageContext`. `stages/protocol.py` documents each method."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from findling.pipeline.runner import frozen
from findling.pipeline.runner.images import read_images
from findling.pipeline.runner.iterating import run_iteration
from findling.pipeline.runner.rounds import Rounds
from findling.pipeline.runner.tasks import Job, ignore_item
from findling.stages.ingest.catalog import Catalog
from findling.stages.protocol import FeatureExtractor, Iteration
from findling.stages.sources.listing import Listing
from findling.storage_schemas.records import Manifest, UnitMetadata
from findling.storage_schemas.tables import Table
from findling.storage_schemas.units import TaskOutput, Unit, write_unit

T = TypeVar("T")


@dataclass(frozen=True)
class RunningStage:
    rounds: Rounds
    input_manifests: Mapping[str, Manifest]

    @property
    def listing(self) -> Listing:
        return self.rounds.run.listing

    @property
    def images(self) -> Table:
        reader = next(name for name, one in self.input_manifests.items() if "images" in one.rounds)
        return self.table(reader, "images")

    @property
    def frozen(self) -> bool:
        return self.rounds.run.journal.record.frozen

    @property
    def label_score(self) -> float:
        return self.rounds.run.journal.record.label_score

    @property
    def next_category_id(self) -> int:
        return self.rounds.run.journal.record.next_category_id

    @property
    def last_images(self) -> Table | None:
        return self.rounds.run.last.images()

    def has_input(self, stage: str) -> bool:
        return stage in self.input_manifests

    def table(self, stage: str, round_name: str | None = None) -> Table:
        return self.rounds.run.journal.store.table(self.input_manifests[stage], round_name)

    def settings(self, stage: str) -> Mapping[str, Any]:
        return self.rounds.run.journal.record.settings[stage]

    def previous(self, round_name: str) -> Table | None:
        return self.rounds.previous(round_name)

    def map(
        self,
        round_name: str,
        compute: Callable[[T], TaskOutput],
        units: Sequence[T],
        *,
        span: int = 0,
        depends_on: Callable[[T], object] | None = None,
        scratch: bool = False,
    ) -> Table:
        rounds, lineage = self.rounds, self.rounds.lineage()
        jobs = [
            Job(i, rounds.stem(round_name, i, depends_on(unit) if depends_on else lineage), unit)
            for i, unit in enumerate(units)
        ]
        stems = [job.stem for job in jobs]
        written = rounds.complete(round_name, compute, jobs, rounds.stored.find_all(stems))
        if scratch:
            rounds.mark_scratch(stems, written)
        return rounds.close(round_name, written, span, keep=not scratch)

    def once(
        self, round_name: str, compute: Callable[[], TaskOutput], *, scratch: bool = False
    ) -> Table:
        return self.map(round_name, partial(ignore_item, compute), [None], scratch=scratch)

    def keep(self, round_name: str) -> Table:
        rounds, earlier = self.rounds, self.previous(round_name)
        if earlier is None or not all(rounds.stored.has(unit) for unit in earlier.record.units):
            raise frozen.lost_model(rounds.progress.name)
        rounds.input_digests |= frozen.MARK
        rounds.open(round_name, len(earlier))
        for metadata in earlier.record.units:
            rounds.count(metadata)
        return rounds.close(round_name, earlier.record.units, earlier.span)

    def revise(self, round_name: str, compute: Callable[[Unit | None], TaskOutput]) -> Table:
        """Each revision is stored under the next index.

        One that an interrupted run left is reused if its inputs match. Otherwise it becomes the
        parent only if the manifest, which names the published revision, is lost.
        """
        rounds, finished = self.rounds, self.previous(round_name)
        published = finished[0].metadata if finished else None
        prefix = f"{rounds.folder}/{round_name}-"
        stems = [stem for stem in rounds.stored.stems if stem.startswith(prefix)]
        newest = next(filter(None, map(rounds.stored.find, reversed(stems))), None)
        last = max((unit.index for unit in (newest, published) if unit), default=-1)
        is_done = newest and newest.path.startswith(rounds.stem(round_name, last, rounds.lineage()))
        parent = published or newest
        stem = rounds.stem(round_name, last + 1, rounds.lineage())
        jobs = [Job(0, stem, Unit(rounds.files, parent) if parent else None)]
        written = rounds.complete(round_name, compute, jobs, [newest if is_done else None])
        return rounds.close(round_name, written, 0)

    def map_images(self, extractor: FeatureExtractor) -> Table:
        return read_images(self.rounds, self.table(Catalog.name), extractor)

    def iterate(
        self, round_name: str, iteration: Iteration[Any, Any, Any], *, span: int = 0
    ) -> Table:
        return run_iteration(self.rounds, round_name, iteration, span)

    def put(self, round_name: str, outputs: Iterable[TaskOutput], *, span: int = 0) -> Table:
        rounds, written = self.rounds, list[UnitMetadata]()
        rounds.open(round_name, 0)
        for index, output in enumerate(outputs):
            stem = rounds.stem(round_name, index, None)
            written.append(write_unit(rounds.files, stem, output, time.perf_counter()))
            rounds.progress.units_total += 1
            rounds.count(written[-1])
        return rounds.close(round_name, written, span)
