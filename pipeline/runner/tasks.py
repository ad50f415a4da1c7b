"""What runs on the workers: a stage's function, then the writing of its result."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from findling.storage_schemas.io.files import Files
from findling.storage_schemas.records import UnitMetadata
from findling.storage_schemas.units import TaskOutput, write_unit

T = TypeVar("T")


@dataclass(frozen=True)
class Job(Generic[T]):
    """One task of a round: `item` is its argument, and `stem` begins the path of its unit."""

    index: int
    stem: str
    item: T


def compute_and_store(
    files: Files, compute: Callable[[T], TaskOutput], job: Job[T]
) -> UnitMetadata:
    started = time.perf_counter()
    return write_unit(files, job.stem, compute(job.item), started)


def compute_and_discard(compute: Callable[[T], TaskOutput], item: T) -> None:
    compute(item)


def ignore_item(compute: Callable[[], TaskOutput], _: None) -> TaskOutput:
    return compute()
