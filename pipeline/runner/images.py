"""Implements `ctx.map_images`, which reads the source with one task for each block."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from findling.cluster.executor import WorkerDiedError
from findling.pipeline.progress import log
from findling.pipeline.runner.rounds import Rounds
from findling.pipeline.snapshot.file_statuses import troubled_images
from findling.stages.ingest.catalog import Catalog, catalog_rows, is_same_file, warn_of_kept
from findling.stages.ingest.reading import STRETCH_VERSION, BlockReader, ImageBlock, may_be_deep
from findling.stages.protocol import FeatureExtractor
from findling.stages.sources.rows import ListedFile
from findling.storage_schemas.errors import DamagedError, FindlingError, UsageError
from findling.storage_schemas.schemas.common import BLOCK_IMAGES, KEY
from findling.storage_schemas.tables import Table
from findling.storage_schemas.units import TaskOutput, Unit

PART_IMAGES = 8
MAX_SPLIT_BLOCKS = 8
"""Up to this many blocks are read in parts, so that a few images still keep every worker busy."""
MAX_POISON_IMAGES = 4
"""With more than this in one block, the fault is taken to lie with the workers."""


def read_images(rounds: Rounds, catalog: Table, extractor: FeatureExtractor) -> Table:
    run, limits = rounds.run, rounds.run.configuration.stage(Catalog)
    files_of = lru_cache(1)(lambda unit: catalog_rows(catalog[unit]))
    previous = rounds.previous("images") or ()

    @lru_cache(1)
    def last_files_of(unit: int) -> list[ListedFile]:
        with contextlib.suppress(DamagedError):
            if run.last_catalog and unit < len(run.last_catalog):
                return catalog_rows(run.last_catalog[unit])
        return []

    def files_in(block: int, rows_of: Callable[[int], list[ListedFile]]) -> tuple[ListedFile, ...]:
        unit, row = divmod(block * BLOCK_IMAGES, catalog.span)
        return tuple(rows_of(unit)[row : row + BLOCK_IMAGES])

    def block_at(index: int) -> ImageBlock:
        files, last = files_in(index, files_of), files_in(index, last_files_of)
        pairs = zip(last, files, strict=False)
        unchanged = frozenset(now.key for before, now in pairs if is_same_file(before, now))
        earlier = previous[index] if index < len(previous) else None
        if provisional := rounds.stored.find(stems[index]):
            earlier = Unit(rounds.files, provisional)
        # A unit's path tells which listing it has read. Files that it only kept do not count.
        made = earlier.metadata if earlier else None
        path = made.path if made and "kept_unread" not in made.stats else ""
        read = next((rows for rows in (files, last) if path.startswith(stem(index, rows))), ())
        current = frozenset(file.key for file in set(files).intersection(read))
        return ImageBlock(index, files, earlier, unchanged=unchanged, current=current)

    def stem(index: int, files: tuple[ListedFile, ...]) -> str:
        stretch = [STRETCH_VERSION] if may_be_deep(files) else []
        return rounds.stem("images", index, [files, limits.size_limits, *stretch])

    blocks = range(-(-catalog.rows(KEY) // BLOCK_IMAGES))
    stems = [stem(i, files_in(i, files_of)) for i in blocks]
    reader = BlockReader(extractor, run.listing.base, limits, run.configuration.run.read_seconds)
    opened, parts = rounds.open("images", stems), {}
    if run.session.placement.is_parallel and 0 < len(opened.missing) <= MAX_SPLIT_BLOCKS:
        parts = _read_parts(rounds, reader, {stems[i]: block_at(i) for i in opened.missing})
    read = partial(_join, reader, parts) if parts else reader
    units = rounds.complete(opened, read, block_at, partial(_mark_poison, rounds, reader))
    images = rounds.close("images", units, BLOCK_IMAGES)
    _refuse_mass_failure(catalog, images)
    if kept := int(images.total("kept_unread")):
        warn_of_kept(kept)
    return images


def _read_parts(
    rounds: Rounds, reader: BlockReader, blocks: Mapping[str, ImageBlock]
) -> dict[int, list[Unit]]:
    """Read blocks, given by their stems, in smaller tasks. Return those tasks' units by block."""
    stems, parts = [], []
    for stem, block in blocks.items():
        for row in range(0, len(block.files), PART_IMAGES):
            stems.append(rounds.stem("parts", block.index * BLOCK_IMAGES + row, stem))
            parts.append(replace(block, files=block.files[row : row + PART_IMAGES]))
    opened, units = rounds.open("parts", stems, scratch=True), defaultdict(list)
    read = rounds.complete(opened, reader, parts.__getitem__, partial(_mark_poison, rounds, reader))
    for part, metadata in zip(parts, read, strict=True):
        units[part.index].append(Unit(rounds.files, metadata))
    return units


def _join(
    reader: BlockReader, parts: Mapping[int, Sequence[Unit]], block: ImageBlock
) -> TaskOutput:
    """Return from a block's stored parts the same arrays as reading all of it would."""
    units, totals = parts[block.index], Counter[str]()
    for unit in units:
        totals.update(unit.metadata.stats)
    return TaskOutput(
        {spec: np.concatenate([unit.read(spec) for unit in units]) for spec in reader.specs},
        totals,
        provisional=any(unit.metadata.provisional for unit in units),
    )


def _mark_poison(rounds: Rounds, reader: BlockReader, block: ImageBlock) -> ImageBlock:
    """Read each image in a task of its own, and mark those that kill the worker."""
    log.warning("Block %d keeps killing its worker; trying its images one by one.", block.index)
    name, probe = f"{rounds.progress.name}-isolation", partial(_try, reader, block.index)

    def killers(files: list[ListedFile]) -> list[ListedFile]:
        found, run = [], rounds.run
        for file, outcome in run.session.executor.map(name, probe, files, run.tick, backlog=False):
            if isinstance(outcome, WorkerDiedError):
                found.append(file)
            if len(found) > MAX_POISON_IMAGES:
                raise FindlingError(
                    f"Workers die on many images, such as {', '.join(f.key for f in found)}.",
                    "Give each worker more memory, or lower catalog.max_pixels, and resume.",
                )
        return found

    suspects = killers([file for file in block.files if file.key not in block.poison])
    if len(suspects) > 1:  # one may only have shared a worker with a poison image
        suspects = [suspect for suspect in suspects if killers([suspect])]
    return replace(block, poison=block.poison | {file.key for file in suspects})


def _try(reader: BlockReader, block: int, file: ListedFile) -> None:
    reader(ImageBlock(block, (file,)))


def _refuse_mass_failure(catalog: Table, images: Table) -> None:
    """Stop if no image was read, or if transient failures outnumber the images that were."""
    read, transient = int(images.total("ok")), int(images.total("passing_failures"))
    if read and transient <= read:
        return
    first = next(troubled_images(catalog, images), None)
    example = f" For one, {first.key}: {first.reason}." if first else ""
    if transient:
        raise FindlingError(
            f"{transient} files could not be read, and only {read} could.{example}",
            "Check the source and its permissions, then run `findling resume`.",
        )
    raise UsageError(f"No file in the source is a usable image.{example}", "Check the source.")
