"""The graph of matches as SciPy matrices, and the node that each object came from."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from findling.pipeline.registry import load_method
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.io.locations import Location
from findling.storage_schemas.schemas import graph as stored
from findling.storage_schemas.schemas.common import MASKS_OF_BOXES, OBJECT_COUNT
from findling.storage_schemas.schemas.encodings import unpack_masks
from findling.storage_schemas.schemas.spec import Array, ArraySpec, offsets
from findling.storage_schemas.tables import Table, spans

OBJECT_NODE = ArraySpec("node", "int64", ("object",), "Its row of the ranking; -1 if it has none.")
OBJECT_RANK = ArraySpec("rank", "float32", ("object",), "Its node's rank; NaN if it has none.")
ROUNDING = 1.5
"""How many pixels an object's edges may lie from its node's."""


@dataclass(frozen=True)
class Graph:
    """The weights between nodes, as a sequence of row blocks. Each is a `csr_array`."""

    table: Table
    image_starts: Array
    """Each image's first node, and lastly the number of nodes."""

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, block: int) -> Any:
        from scipy.sparse import csr_array

        unit, starts = self.table[block], self.image_starts
        first = starts[range(len(self))[block] * self.table.span]
        # The default method of release 0.1.0 had narrower arrays.
        prefix = "entry" if "entry_row" in unit.metadata.shapes else "wide_entry"
        names = (f"{prefix}_{part}" for part in ("row", "column", "weight"))
        rows, columns, weights = (unit.view(unit.stored_spec(name)) for name in names)
        counts = unit.view(stored.ENTRY_COUNT)
        rows = rows + np.repeat(starts[unit.view(stored.PAIR_IMAGE)] - first, counts)
        columns = columns + np.repeat(starts[unit.view(stored.PAIR_PARTNER)], counts)
        shape = unit.metadata.shapes[stored.DEGREE.name][0], starts[-1]
        return csr_array((weights, (rows, columns)), shape, np.float32)

    def row(self, node: int) -> Any:
        """Return one node's links, as a matrix of one row."""
        block = int(self.image_starts.searchsorted(node, "right") - 1) // self.table.span
        return self[block][[node - self.image_starts[block * self.table.span]]]


def open_graph(store: Location) -> Graph:
    """Return the graph that the `matching` stage stored. A block is read when it is indexed."""
    snapshot = Snapshot.of(store)
    if "matching" not in snapshot.record.settings:
        raise UsageError(f"--method {snapshot.record.method} has no graph.", "Open its arrays.")
    table = snapshot.table("matching")
    return Graph(table, offsets(table.read(stored.NODE_COUNT)))


def has_ranks(snapshot: Snapshot) -> bool:
    """A ranking that a frozen run has kept is of other images, or of other files."""
    stage, _ = load_method(snapshot.record.method).node_boxes
    current = {each.name for each in snapshot.record.stages if not each.kept}
    return {stage, "ranking"} <= current.intersection(snapshot.finished)


def object_ranks(snapshot: Snapshot, spec: ArraySpec, index: int) -> Array:
    """Return `OBJECT_NODE` or `OBJECT_RANK` for a unit of objects, matching by box and mask."""
    objects, ranking = snapshot.table("objects"), snapshot.table("ranking")
    stage, box_name = load_method(snapshot.record.method).node_boxes
    ids = spans(objects.rows(OBJECT_COUNT), objects.span)[index]
    first, found = ranking.first_row(stored.RANK, ids.start), []
    for (boxes, masks), (node_boxes, node_masks), ranks in zip(
        _outlines(objects, "box", ids),
        _outlines(snapshot.table(stage), box_name, ids),
        ranking.per_image(stored.RANK, ids),
        strict=True,
    ):
        for box, mask in zip(boxes, masks, strict=True):
            distances = np.abs(node_boxes - box).max(axis=1)
            near = np.flatnonzero(distances <= ROUNDING)
            same = [node for node in near if node_masks[node] == mask]
            node = min(same, key=lambda node: (distances[node], -ranks[node]), default=None)
            found.append((-1, np.nan) if node is None else (first + node, ranks[node]))
        first += len(ranks)
    return np.array([node if spec == OBJECT_NODE else rank for node, rank in found], spec.dtype)


def _outlines(table: Table, box_name: str, ids: range) -> Iterator[tuple[Array, list[bytes]]]:
    specs = [table.spec(name) for name in (box_name, *MASKS_OF_BOXES.get(box_name, ()))]
    for image in table.each_image(specs, ids):
        boxes, *packed = image.values()
        masks = unpack_masks(*packed) if packed else [None] * len(boxes)
        yield boxes, [b"" if mask is None else mask.tobytes() for mask in masks]
