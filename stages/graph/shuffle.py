"""An out-of-core shuffle: regroups any number of records by key, through the store.

As in a radix sort, each pass splits every range of keys into a few narrower *buckets*. A task
holds about `GROUP_BYTES` at most, and each record is read once in each pass.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Generic, Self, TypeVar

import numpy as np
import safetensors.numpy

from findling.stages.protocol import StageContext, TaskOutput, Unit
from findling.storage_schemas.io.files import concurrently
from findling.storage_schemas.schemas.spec import QUICK, Array, ArraySpec

GROUP_BYTES = 48 << 20
MAX_FAN_OUT = 32
"""The most buckets that one task splits its records into."""


@dataclass(frozen=True)
class Records:
    """Each field is an array with a row for each record. The first holds their keys."""

    @property
    def keys(self) -> Array:
        return np.asarray(next(iter(vars(self).values())))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))

    def take(self, records: Array) -> Self:
        return type(self)(*(values[records] for values in vars(self).values()))

    def sorted(self) -> Self:
        return self.take(np.argsort(self.keys, kind="stable"))

    def of(self, keys: range) -> Self:
        is_wanted = (self.keys >= keys.start) & (self.keys < keys.stop)
        return self if is_wanted.all() else self.take(np.flatnonzero(is_wanted))


R = TypeVar("R", bound=Records)
Source = tuple[Callable[[], R], int]
"""A function that reads some records, and about how many bytes they take in memory."""


@dataclass(frozen=True)
class ShufflePartition(Generic[R]):
    """Where to find the records of a range of keys."""

    keys: range
    kind: type[R]
    sources: Sequence[Callable[[], R]]

    def read(self) -> R:
        """Return them in the order that they had before the shuffle."""
        return self.kind.join(concurrently(lambda source: source().of(self.keys), self.sources))


def shuffle(
    ctx: StageContext,
    name: str,
    kind: type[R],
    sources: Sequence[Source[R]],
    targets: Sequence[range],
) -> list[ShufflePartition[R]]:
    """Return a partition for each of `targets`, which are consecutive ranges of keys.

    The scratch rounds' names begin with `name`. If the records are few, no round is run.
    """
    if len(targets) == 1 or sum(size for _, size in sources) <= GROUP_BYTES:
        return [ShufflePartition(keys, kind, [read for read, _ in sources]) for keys in targets]
    passes = math.ceil(math.log2(len(targets)) / math.log2(MAX_FAN_OUT))
    fan_out = math.ceil(len(targets) ** (1 / passes))
    # By its first target, each bucket's sources. A bucket covers `width` targets.
    buckets, width = {0: list(sources)}, fan_out**passes
    for number in range(1, passes + 1):
        width //= fan_out
        jobs, children = [], []
        for first, held in buckets.items():
            starts = range(first, len(targets), width)[:fan_out]
            ranges = [_covering(targets[start : start + width]) for start in starts]
            for group in _grouped(held):
                jobs.append((ShufflePartition(_covering(ranges), kind, group), ranges))
                children.append(starts)
        units = ctx.map(f"{name}_pass{number}", _split, jobs, scratch=True)
        buckets = {}
        for starts, unit in zip(children, units, strict=True):
            for child, start in enumerate(starts):
                buckets.setdefault(start, []).append(_source(kind, unit, _bucket_spec(child)))
    return [
        ShufflePartition(keys, kind, [read for read, _ in buckets[index]])
        for index, keys in enumerate(targets)
    ]


def _covering(targets: Sequence[range]) -> range:
    return range(targets[0].start, targets[-1].stop)


def _grouped(sources: Sequence[Source[R]]) -> Iterator[list[Callable[[], R]]]:
    group: list[Callable[[], R]] = []
    held = 0
    for read, size in sources:
        if group and held + size > GROUP_BYTES:
            yield group
            group, held = [], 0
        group.append(read)
        held += size
    yield group


def _bucket_spec(number: int) -> ArraySpec:
    return ArraySpec(
        f"parcel{number}", "uint8", (f"byte{number}",), "Records, as safetensors.", zstd_level=QUICK
    )


def _split(job: tuple[ShufflePartition[R], list[range]]) -> TaskOutput:
    partition, ranges = job
    records = partition.read()
    buckets = np.searchsorted([keys.stop for keys in ranges], records.keys, side="right")
    order = np.argsort(buckets.astype(np.uint8), kind="stable")
    bounds = np.searchsorted(buckets[order], range(len(ranges) + 1))
    packed = (
        safetensors.numpy.save(vars(records.take(order[start:stop])))
        for start, stop in pairwise(bounds)
    )
    return TaskOutput(
        {_bucket_spec(n): np.frombuffer(data, np.uint8) for n, data in enumerate(packed)}
    )


def _source(kind: type[R], unit: Unit, spec: ArraySpec) -> Source[R]:
    shape = unit.metadata.shapes[spec.name]
    # Without the other buckets, which would travel with every task that wants this one.
    metadata = unit.metadata.model_copy(update={"shapes": {spec.name: shape}, "sizes": {}})
    return partial(_unpack, kind, Unit(unit.files, metadata), spec), shape[0]


def _unpack(kind: type[R], unit: Unit, spec: ArraySpec) -> R:
    return kind(**safetensors.numpy.load(unit.view(spec).tobytes()))
