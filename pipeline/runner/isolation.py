"""Finds the poison images of a block: those that kill the worker that reads them."""

from dataclasses import replace
from functools import partial

from findling.cluster.executor import Executor, Tick, WorkerDiedError
from findling.pipeline.progress import log
from findling.pipeline.runner.tasks import compute_and_discard
from findling.stages.ingest.reading import BlockReader, ImageBlock
from findling.storage_schemas.errors import FindlingError

MAX_POISON_IMAGES = 4
"""With more than this in one block, the fault is taken to lie with the workers."""


def isolate_poison(
    executor: Executor, reader: BlockReader, block: ImageBlock, tick: Tick
) -> ImageBlock:
    """Read each image in a task of its own, and return the block with its poison images marked."""
    log.warning("Block %d keeps killing its worker; trying its images one by one.", block.index)
    probe = partial(compute_and_discard, reader)
    singles = [ImageBlock(block.index, (f,)) for f in block.files if f.key not in block.poison]
    suspects = []
    for single, outcome in executor.map(probe, singles, tick):
        if isinstance(outcome, WorkerDiedError):
            suspects.append(single)
        if len(suspects) > MAX_POISON_IMAGES:
            keys = ", ".join(suspect.files[0].key for suspect in suspects)
            raise FindlingError(
                f"Workers die on many images, such as {keys}.",
                "Give each worker more memory, or lower catalog.max_pixels, and resume.",
            )
    if len(suspects) > 1:  # one may only have shared a worker with a poison image
        suspects = [
            single
            for suspect in suspects
            for single, outcome in executor.map(probe, [suspect], tick)
            if isinstance(outcome, WorkerDiedError)
        ]
    return replace(block, poison=block.poison | {single.files[0].key for single in suspects})
