"""Reads a block in parts, so that a few added images still keep every worker busy."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from findling.stages.ingest.reading import BlockReader, ImageBlock
from findling.storage_schemas.units import TaskOutput, Unit

PART_IMAGES = 8
MAX_SPLIT_BLOCKS = 8
"""With more blocks than this to read, whole ones spread well enough."""


def read_or_join(
    reader: BlockReader, parts: Mapping[int, Sequence[Unit]], block: ImageBlock
) -> TaskOutput:
    """Read a block, or join its stored `parts` if it has some. The arrays are the same."""
    if block.index not in parts:
        return reader(block)
    units, totals = parts[block.index], Counter[str]()
    for unit in units:
        totals.update(unit.metadata.stats)
    return TaskOutput(
        {spec: np.concatenate([unit.read(spec) for unit in units]) for spec in reader.specs},
        totals,
        provisional=any(unit.metadata.provisional for unit in units),
    )
