"""Implements `ctx.map_images`, which reads the source with one task for each block."""

import contextlib
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import lru_cache, partial

from findling.pipeline.runner.isolation import isolate_poison
from findling.pipeline.runner.parts import MAX_SPLIT_BLOCKS, PART_IMAGES, read_or_join
from findling.pipeline.runner.rounds import Rounds
from findling.pipeline.runner.tasks import Job
from findling.pipeline.snapshot.file_statuses import troubled_images
from findling.stages.ingest.catalog import Catalog, catalog_rows, is_same_file, warn_of_kept
from findling.stages.ingest.reading import STRETCH_VERSION, BlockReader, ImageBlock, may_be_deep
from findling.stages.protocol import FeatureExtractor
from findling.stages.sources.listing import ListedFile
from findling.storage_schemas.errors import DamagedError, FindlingError, UsageError
from findling.storage_schemas.schemas.common import BLOCK_IMAGES, KEY
from findling.storage_schemas.tables import Table, spans
from findling.storage_schemas.units import Unit


def read_images(rounds: Rounds, catalog: Table, extractor: FeatureExtractor) -> Table:
    run, limits = rounds.run, rounds.run.configuration.limits
    files_of = lru_cache(1)(lambda unit: catalog_rows(catalog[unit]))

    @lru_cache(1)
    def last_files_of(unit: int) -> list[ListedFile]:
        with contextlib.suppress(DamagedError):
            if run.last.catalog and unit < len(run.last.catalog):
                return catalog_rows(run.last.catalog[unit])
        return []

    def files_in(block: int) -> tuple[ListedFile, ...]:
        unit, row = divmod(block * BLOCK_IMAGES, catalog.span)
        return tuple(files_of(unit)[row : row + BLOCK_IMAGES])

    blocks = range(-(-catalog.rows(KEY) // BLOCK_IMAGES))
    stems = [rounds.stem("images", i, _block_inputs(files_in(i), limits)) for i in blocks]
    stored = rounds.stored.find_all(stems)
    previous = rounds.previous("images") or ()
    earlier = dict(enumerate(previous)) | {
        i: Unit(rounds.files, metadata) for i, metadata in enumerate(stored) if metadata
    }
    jobs = [Job(i, stem, ImageBlock(i, (), earlier.get(i))) for i, stem in enumerate(stems)]
    reader = BlockReader(extractor, run.listing.base, limits, run.configuration.run.read_seconds)

    def with_files(job: Job[ImageBlock]) -> Job[ImageBlock]:
        files = files_in(job.index)
        unit, row = divmod(job.index * BLOCK_IMAGES, catalog.span)
        pairs = zip(last_files_of(unit)[row:], files, strict=False)
        unchanged = frozenset(now.key for before, now in pairs if is_same_file(before, now))
        return replace(job, item=replace(job.item, files=files, unchanged=unchanged))

    def mark_poison(job: Job[ImageBlock]) -> Job[ImageBlock]:
        block = isolate_poison(run.session.executor, reader, job.item, run.journal.tick)
        return replace(job, item=block)

    missing = [job for job, metadata in zip(jobs, stored, strict=True) if metadata is None]
    parts: dict[int, list[Unit]] = {}
    if previous and 0 < len(missing) <= MAX_SPLIT_BLOCKS:
        parts = _read_parts(rounds, reader, [with_files(job) for job in missing], mark_poison)
    read = partial(read_or_join, reader, parts)
    units = rounds.complete(
        "images", read, jobs, stored, after_death=mark_poison, fill_in=with_files
    )
    images = rounds.close("images", units, BLOCK_IMAGES)
    _refuse_mass_failure(catalog, images)
    if kept := int(images.total("kept_unread")):
        warn_of_kept(kept)
    return images


def _block_inputs(files: tuple[ListedFile, ...], limits: Catalog) -> list[object]:
    return [files, asdict(limits), *([STRETCH_VERSION] if may_be_deep(files) else [])]


def _read_parts(
    rounds: Rounds,
    reader: BlockReader,
    blocks: list[Job[ImageBlock]],
    after_death: Callable[[Job[ImageBlock]], Job[ImageBlock]],
) -> dict[int, list[Unit]]:
    """Read a few blocks in smaller tasks, and return those tasks' units by block."""
    jobs: list[Job[ImageBlock]] = []
    for block in blocks:
        for rows in spans(len(block.item.files), PART_IMAGES):
            stem = rounds.stem("parts", block.index * BLOCK_IMAGES + rows.start, block.stem)
            part = replace(block.item, files=block.item.files[rows.start : rows.stop])
            jobs.append(Job(len(jobs), stem, part))
    record, stems = rounds.run.journal.record, [job.stem for job in jobs]
    counts, stored = record.images.model_copy(), rounds.stored.find_all(stems)
    units = rounds.complete("parts", reader, jobs, stored, after_death=after_death)
    record.images = counts  # the whole blocks count their files
    rounds.mark_scratch(stems, units)
    parts: dict[int, list[Unit]] = {}
    for job, metadata in zip(jobs, units, strict=True):
        parts.setdefault(job.item.index, []).append(Unit(rounds.files, metadata))
    return parts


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
