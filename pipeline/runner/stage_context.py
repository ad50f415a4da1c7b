"""The runner's implementation of `StageContext`. `stages/protocol.py` documents each method."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from findling.pipeline.runner import frozen
from findling.pipeline.runner.images import read_images
from findling.pipeline.runner.rounds import Rounds
from findling.stages.ingest.catalog import Catalog
from findling.stages.protocol import FeatureExtractor, PowerIteration
from findling.storage_schemas.records import UnitMetadata
from findling.storage_schemas.tables import Table
from findling.storage_schemas.units import TaskOutput, Unit, write_unit

T = TypeVar("T")


@dataclass
class RunningStage(Rounds):
    def __post_init__(self) -> None:
        record = self.run.record
        self.listing, self.given = self.run.listing, self.run.given.get(self.progress.name)
        self.frozen, self.label_score = record.frozen, record.label_score
        self.next_category_id = record.next_category_id
        self.read_seconds = self.run.configuration.run.read_seconds

    @property
    def images(self) -> Table:
        reader = next(name for name, one in self.input_manifests.items() if "images" in one.rounds)
        return self.table(reader, "images")

    @property
    def last_images(self) -> Table | None:
        last, store = self.run.last_record, self.run.store
        for stage in last.stages if last else ():
            if last and stage.name == last.image_stage and (manifest := store.find_manifest(stage)):
                return store.table(manifest, "images")
        return None

    def has_input(self, stage: str) -> bool:
        return stage in self.input_manifests

    def table(self, stage: str, round_name: str | None = None) -> Table:
        return self.run.store.table(self.input_manifests[stage], round_name)

    def stage(self, kind: type[T]) -> T:
        return self.run.configuration.stage(kind)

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
        inputs = map(depends_on, units) if depends_on else [self.lineage()] * len(units)
        stems = [self.stem(round_name, index, each) for index, each in enumerate(inputs)]
        opened = self.open(round_name, stems, scratch=scratch)
        written = self.complete(opened, compute, units.__getitem__)
        return self.close(round_name, written, span, keep=not scratch)

    def once(
        self, round_name: str, compute: Callable[[], TaskOutput], *, scratch: bool = False
    ) -> Table:
        return self.map(round_name, lambda _: compute(), [None], scratch=scratch)

    def keep(self, round_name: str) -> Table:
        earlier = self.previous(round_name)
        if earlier is None or not all(map(self.stored.has, earlier.record.units)):
            raise frozen.lost_model(self.progress.name)
        self.input_digests |= frozen.MARK if self.frozen else {}
        self.begin(round_name, len(earlier))
        for metadata in earlier.record.units:
            self.count(metadata)
        return self.close(round_name, earlier.record.units, earlier.span)

    def revise(self, round_name: str, compute: Callable[[Unit | None], TaskOutput]) -> Table:
        """Each revision is stored under the next index.

        One that an interrupted run left is reused if its inputs match. Otherwise it becomes the
        parent only if the manifest, which names the published revision, is lost.
        """
        finished = self.previous(round_name)
        published = finished[0].metadata if finished else None
        stems = [s for s in self.stored.stems if s.startswith(f"{self.folder}/{round_name}-")]
        newest = next(filter(None, map(self.stored.find, reversed(stems))), None)
        last = max((unit.index for unit in (newest, published) if unit), default=-1)
        stem, parent = self.stem(round_name, last, self.lineage()), published or newest
        if not (newest and newest.path.startswith(stem)):
            stem = self.stem(round_name, last + 1, self.lineage())
        earlier = Unit(self.files, parent) if parent else None
        written = self.complete(self.open(round_name, [stem]), compute, lambda _: earlier)
        return self.close(round_name, written, 0)

    def map_images(self, extractor: FeatureExtractor) -> Table:
        return read_images(self, self.table(Catalog.name), extractor)

    def iterate(self, round_name: str, iteration: PowerIteration, *, span: int = 0) -> Table:
        from findling.pipeline.runner.iterating import run_iteration  # it loads numba

        return run_iteration(self, round_name, iteration, span)

    def put(self, round_name: str, outputs: Iterable[TaskOutput], *, span: int = 0) -> Table:
        written = list[UnitMetadata]()
        self.begin(round_name, 0)
        for index, output in enumerate(outputs):
            stem = self.stem(round_name, index, None)
            written.append(write_unit(self.files, stem, output, time.perf_counter()))
            self.progress.units_total += 1
            self.count(written[-1])
        return self.close(round_name, written, span)
