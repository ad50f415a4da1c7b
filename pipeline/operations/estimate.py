"""Predicts a run's cost from a sample that is really run on this machine."""

import logging
import math
import random
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass

from findling.cluster.local import fitting_workers, local_client
from findling.cluster.peak_memory import peak_memory
from findling.cluster.session import Placement
from findling.pipeline.config import configure, gather, machine_settings, preset_settings
from findling.pipeline.progress import SilentObserver
from findling.pipeline.runner.launch import launch
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.sources.listing import ListedFile, Listing, list_source
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.io.locations import Location, absolute
from findling.storage_schemas.schemas.common import BLOCK_IMAGES
from findling.storage_schemas.store import Store

WARM_UP_IMAGES = 12

log = logging.getLogger("findling")


@dataclass(frozen=True)
class Estimate:
    images: int
    sampled: int
    core_hours: float
    workers: int
    wall_seconds: float
    """On that many workers as fast as this machine's cores, start-up included."""
    memory_per_worker_gb: float
    """What to allow: the method's allowance, or more if the sample needed it."""
    sample_peak_gb: float
    store_gb: float


def estimate(
    source: Location,
    *,
    method: str = "lod",
    preset: str = "default",
    config: Location | None = None,
    settings: Mapping[str, object] | None = None,
    seed: int | None = None,
    until: str | None = None,
    workers: int | None = None,
) -> Estimate:
    """Run a block of random images on one worker, in a temporary store, and scale the result."""
    values = preset_settings(method, preset) | gather(config, settings)
    configuration = configure(method, machine_settings(method, values) | values, seed)
    configuration.check_stage(until)
    if workers is not None and workers < 1:
        raise UsageError(f"There cannot be {workers} workers.", "Give 1 or more.")
    started = time.monotonic()
    where = absolute(source, "The source")
    listing = list_source(where)
    images = len(listing.files)
    sample = random.Random(seed or 0).sample(listing.files, min(images, BLOCK_IMAGES))
    log.info("Timing %d of %d images.", len(sample), images)

    with (
        local_client(1) as client,
        peak_memory(client) as peak,
        tempfile.TemporaryDirectory(prefix="findling-") as folder,
    ):

        def run(name: str, files: list[ListedFile]) -> Snapshot:
            store, part = Store.at(f"{folder}/{name}"), Listing(listing.base, sorted(files))
            where_and_how = (where, store, configuration, Placement(client=client, is_own=True))
            launch(*where_and_how, SilentObserver(), command="estimate", until=until, listing=part)
            return Snapshot(store, store.record())

        run("warm-up", sample[:WARM_UP_IMAGES])  # loads libraries, kernels and the model
        start_up = time.monotonic() - started
        timed = run("timed", sample)
        manifests = [timed.manifest(name) for name in timed.finished]

    stages, seconds, stored = configuration.stages, 0.0, 0.0
    for stage, done in zip(stages, manifests, strict=False):
        growth = stage.growth(stages, len(sample), images)
        seconds += growth.seconds * done.progress.core_seconds
        seconds += stage.superlinear_seconds(images)
        stored += growth.bytes_per_image * sum(sum(unit.sizes.values()) for unit in done.units)
    workers = workers or configuration.max_local_workers(
        fitting_workers(configuration.worker_bytes(images))
    )
    blocks = math.ceil(images / BLOCK_IMAGES)
    return Estimate(
        images=images,
        sampled=len(sample),
        core_hours=seconds / 3600,
        workers=workers,
        wall_seconds=start_up + seconds / blocks * math.ceil(blocks / workers),
        memory_per_worker_gb=max(configuration.worker_bytes(images), 1.2 * peak.bytes) / 1e9,
        sample_peak_gb=peak.bytes / 1e9,
        store_gb=images / len(sample) * stored / 1e9,
    )
