"""Predicts a run's cost from a sample that is really run on this machine."""

import logging
import math
import random
import tempfile
import time
from dataclasses import dataclass
from typing import Unpack

from findling.cluster.local import fitting_workers, local_client
from findling.cluster.peak_memory import peak_memory
from findling.cluster.session import Placement
from findling.pipeline.config import configure, machine_settings, preset_settings, user_settings
from findling.pipeline.options import EstimateOptions, takes_options
from findling.pipeline.progress import SilentObserver
from findling.pipeline.registry import DEFAULT_METHOD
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
    """The method's usual allowance, or more if the sample needed it."""
    sample_peak_gb: float
    store_gb: float


@takes_options
def estimate(source: Location, **options: Unpack[EstimateOptions]) -> Estimate:
    """Run a block of random images on one worker, in a temporary store, and scale the result."""
    method = options["method"] or DEFAULT_METHOD
    seed, until, workers = options["seed"], options["until"], options["workers"]
    values = preset_settings(method, options["preset"])
    values |= user_settings(options["config"], options["settings"])
    configuration = configure(method, machine_settings(method, values) | values, seed)
    configuration.check_stage(until)
    if workers is not None and workers < 1:
        raise UsageError(f"There cannot be {workers} workers.", "Give 1 or more.")
    started = time.monotonic()
    source_url = absolute(source, "The source")
    listing = list_source(source_url)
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
            arguments = (source_url, store, configuration, Placement(client=client, is_own=True))
            launch(*arguments, SilentObserver(), command="estimate", until=until, listing=part)
            return Snapshot(store, store.record())

        run("warm-up", sample[:WARM_UP_IMAGES])  # loads libraries, kernels and the model
        start_up = time.monotonic() - started
        timed = run("timed", sample)
        manifests = [timed.manifest(name) for name in timed.finished]

    stages, seconds, stored_bytes = configuration.stages, 0.0, 0.0
    for stage, manifest in zip(stages, manifests, strict=False):
        growth = stage.growth(stages, len(sample), images)
        seconds += growth.seconds * manifest.progress.core_seconds
        seconds += stage.superlinear_seconds(images)
        stored_bytes += growth.bytes_per_image * sum(
            sum(unit.sizes.values()) for unit in manifest.units
        )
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
        store_gb=images / len(sample) * stored_bytes / 1e9,
    )
