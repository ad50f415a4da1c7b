"""Predicts a run's cost from a sample that is really run on this machine."""

import math
import random
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from findling.cluster.local import fitting_workers, local_client
from findling.cluster.nanny import start_nanny
from findling.cluster.session import Placement
from findling.pipeline import config
from findling.pipeline.options import EstimateOptions, takes_options
from findling.pipeline.progress import Observer, log
from findling.pipeline.registry import DEFAULT_METHOD
from findling.pipeline.runner.launch import launch
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.ingest.catalog import Catalog
from findling.stages.sources.listing import Listing, list_source
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.io.locations import Location, absolute
from findling.storage_schemas.records import Manifest
from findling.storage_schemas.schemas.common import BLOCK_IMAGES
from findling.storage_schemas.store import Store

WARM_UP_IMAGES = 12
LIKE_IMAGES = 16
"""With --like there is no scale to choose, so fewer images will do."""
TIMED_TILES = 128
"""Where images are cut into tiles, only as many are timed as have about this many."""


@dataclass(frozen=True)
class Estimate:
    images: int
    sampled: int
    core_hours: float
    workers: int
    wall_seconds: float
    """On that many workers as fast as this machine's cores, start-up included."""
    memory_per_worker_gb: float
    """The method's usual allowance, or more if the sample needed it."""
    sample_peak_gb: float
    store_gb: float
    summaries: dict[str, str]
    """What stages chose for the sample, such as the scale. The whole run may choose otherwise."""


@takes_options
def estimate(source: Location, **options: Unpack[EstimateOptions]) -> Estimate:
    """Run a block of random images on one worker, in a temporary store, and scale the result.

    The whole block chooses the scale. If that calls for tiles, fewer images go on from there.
    """
    like = Snapshot.of(options["like"]) if options["like"] else None
    method = options["method"] or (like.record.method if like else DEFAULT_METHOD)
    seed, until, workers = options["seed"], options["until"], options["workers"]
    values = config.kept_settings(method, like.record if like else None, reset=False)
    values |= config.preset_settings(method, options["preset"])
    values |= config.user_settings(options["config"], options["settings"])
    values = config.machine_settings(method, values) | values
    configuration = config.configure(method, values, seed)
    configuration.check_stage(until)
    if workers is not None and workers < 1:
        raise UsageError(f"There cannot be {workers} workers.", "Give 1 or more.")
    started = time.monotonic()
    source_url = absolute(source, "The source")
    listing = list_source(source_url, settings=configuration.stage(Catalog))
    images = len(listing.files)
    sample = random.Random(seed or 0).sample(
        listing.files, min(images, LIKE_IMAGES if like else BLOCK_IMAGES)
    )
    log.info("Timing %d of %d images.", len(sample), images)
    stages = configuration.stages
    names = [stage.name for stage in stages]
    has_scale = not like and "scale" in names[: names.index(until) + 1 if until else None]

    with start_nanny() as nanny, local_client(1, nanny) as client:
        folder, placement = nanny.folder / "stores", Placement(1, client=client, is_own=True)

        def run(
            name: str, count: int, last: str | None, depth: int | None = None
        ) -> list[tuple[Manifest, int]]:
            """Return each finished stage's manifest, with the `count` of images that it had."""
            store, part = Store.at(f"{folder}/{name}"), sorted(sample[:count])
            scale = {} if depth is None else {"scale.depth": depth}
            fixed = config.configure(method, values | scale, seed)
            listed, how = Listing(listing.base, part), {"until": last, "observer": Observer()}
            launch(source_url, store, fixed, placement, "estimate", how, like=like, listing=listed)
            done = Snapshot(store, store.record())
            return [(done.manifest(stage), len(part)) for stage in done.finished]

        # This loads libraries, kernels and the model.
        run("warm-up", 2 if like else WARM_UP_IMAGES, until, 0 if has_scale else None)
        start_up = time.monotonic() - started
        timed = run("timed", len(sample), "scale" if has_scale else until)
        depth = int(timed[-1][0].rounds["scale"].units[0].stats["depth"]) if has_scale else 0
        if has_scale and not depth:
            timed = run("timed", len(sample), until)
        # Metadata and second copies count in a small store, and hardly grow with it.
        files = (path for path in Path(folder, "timed").rglob("*") if path.is_file())
        stored_bytes: float = sum(path.stat().st_size for path in files)
        stored_bytes -= sum(_array_bytes(manifest) for manifest, _ in timed)
        if depth:
            count = max(2, TIMED_TILES // sum(4**level for level in range(depth + 1)))
            timed += run("tiled", count, until, depth)[len(timed) :]
        peak = nanny.peak_bytes

    workers = workers or configuration.max_local_workers(
        fitting_workers(configuration.worker_bytes(images))
    )
    seconds, wall_seconds = 0.0, start_up
    for manifest, count in timed:
        stage = stages[names.index(manifest.progress.name)]
        growth, done = stage.growth(stages, count, images), manifest.progress
        cost = growth.seconds * done.core_seconds + stage.superlinear_seconds(images)
        # Most rounds have one task. The rest of the stage's tasks grow in number with its cost.
        tasks = math.ceil(max(done.units_total - done.rounds + 1, 1) * growth.seconds)
        seconds += cost
        wall_seconds += cost / tasks * math.ceil(tasks / workers)
        stored_bytes += growth.bytes_per_image * _array_bytes(manifest) * images / count
    return Estimate(
        images=images,
        sampled=timed[-1][1],
        core_hours=seconds / 3600,
        workers=workers,
        wall_seconds=wall_seconds,
        memory_per_worker_gb=max(configuration.worker_bytes(images), 1.2 * peak) / 1e9,
        sample_peak_gb=peak / 1e9,
        store_gb=stored_bytes / 1e9,
        summaries={m.progress.name: m.progress.summary for m, _ in timed if m.progress.summary},
    )


def _array_bytes(manifest: Manifest) -> int:
    return sum(sum(unit.sizes.values()) for unit in manifest.units)
