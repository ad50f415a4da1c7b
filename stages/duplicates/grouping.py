"""Groups of images that are copies of each other."""

import numpy as np
from numpy.typing import NDArray

from findling.storage_schemas.arrays import HASHES, STATUS, Status
from findling.storage_schemas.tables import Table


def duplicate_groups(images: Table) -> NDArray[np.int64]:
    """Return, by image id, the lowest id in its group."""
    statuses = images.read(STATUS)
    groups, read = np.arange(len(statuses)), np.flatnonzero(statuses == Status.OK)
    contents = images.read(HASHES)[read, 1]
    _, first, same = np.unique(contents, return_index=True, return_inverse=True)
    groups[read] = read[first[same]]
    return groups
