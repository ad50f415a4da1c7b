"""The symmetric graph of region matches, stored as row blocks of whole images."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import partial

import numpy as np
from numpy.typing import NDArray

from findling.stages.kernels.sparse import pair_block_product
from findling.stages.protocol import Work
from findling.storage_schemas import lod_arrays as stored
from findling.storage_schemas.spec import Array, Arrays, ArraySpec, offsets
from findling.storage_schemas.tables import Table, spans
from findling.storage_schemas.units import Piece, Unit

_BY_PAIR = (stored.PAIR_IMAGE, stored.PAIR_PARTNER, stored.ENTRY_COUNT)
_NARROW = (stored.ENTRY_ROW, stored.ENTRY_COLUMN, stored.ENTRY_WEIGHT)
_WIDE = (stored.WIDE_ENTRY_ROW, stored.WIDE_ENTRY_COLUMN, stored.WIDE_ENTRY_WEIGHT)
_BY_BLOCK = (stored.PAIR_FIRST_NODES, stored.NODE_COUNT, stored.DEGREE)
GRAPH_ARRAYS = (*_BY_PAIR, *_NARROW, *_BY_BLOCK)
"""For whole-number weights, and up to 256 nodes an image."""
WIDE_GRAPH_ARRAYS = (*_BY_PAIR, *_WIDE, *_BY_BLOCK)
"""For float weights, and up to 65,535 nodes an image."""


def _entry_arrays(unit: Unit) -> tuple[ArraySpec, ...]:
    return _WIDE if _WIDE[0].name in unit.receipt.shapes else _NARROW


@dataclass(frozen=True)
class Pairs:
    """Matched pairs of images. The first three arrays go by pair, the others by entry.

    They are stored in the wide arrays if the weights are floats, and otherwise in the narrow ones.
    """

    images: Array
    partners: Array
    counts: Array
    rows: Array
    columns: Array
    weights: Array

    @classmethod
    def read(cls, unit: Unit) -> "Pairs":
        return cls(*(unit.read(spec) for spec in (*_BY_PAIR, *_entry_arrays(unit))))

    @classmethod
    def join(cls, parts: Sequence["Pairs"]) -> "Pairs":
        nothing = cls(*(np.zeros(0, spec.dtype) for spec in (*_BY_PAIR, *_NARROW)))
        columns = ([getattr(part, f.name) for part in (nothing, *parts)] for f in fields(cls))
        return cls(*map(np.concatenate, columns))

    def arrays(self) -> Arrays:
        specs = (*_BY_PAIR, *(_WIDE if self.weights.dtype.kind == "f" else _NARROW))
        return dict(zip(specs, (getattr(self, f.name) for f in fields(self)), strict=True))

    def mirrored(self) -> "Pairs":
        return Pairs(self.partners, self.images, self.counts, self.columns, self.rows, self.weights)

    def take(self, pairs: Array) -> "Pairs":
        counts = self.counts[pairs]
        shifts = offsets(self.counts)[pairs] - offsets(counts)[:-1]
        entries = np.repeat(shifts, counts) + np.arange(counts.sum(dtype=np.int64))
        by_entry = (values[entries] for values in (self.rows, self.columns, self.weights))
        return Pairs(self.images[pairs], self.partners[pairs], counts, *by_entry)

    def of(self, ids: range) -> "Pairs":
        return self.take(np.flatnonzero((self.images >= ids.start) & (self.images < ids.stop)))


def build_graph(work: Work, pairs: Table, nodes: Table, block_images: int) -> Table:
    """Mirror pairs into row blocks. A pair that was matched from both sides counts once.

    Each unit of `pairs` holds `Pairs.arrays()`, and `nodes` has every image's `NODE_COUNT`.
    """
    units = spans(nodes.rows(stored.NODE_COUNT), block_images)
    return work.map("rows", partial(_row_block, pairs, nodes), units, span=block_images)


def _row_block(matched: Table, nodes: Table, ids: range) -> Piece:
    node_counts = nodes.read(stored.NODE_COUNT)
    pairs = Pairs.join(
        [side.of(ids) for part in map(Pairs.read, matched) for side in (part, part.mirrored())]
    )
    codes = pairs.images.astype(np.int64) * len(node_counts) + pairs.partners
    pairs = pairs.take(np.unique(codes, return_index=True)[1])
    starts = offsets(node_counts)
    first_nodes = np.stack([starts[pairs.images] - starts[ids.start], starts[pairs.partners]])
    degrees = np.bincount(
        np.repeat(first_nodes[0], pairs.counts) + pairs.rows,
        pairs.weights,
        minlength=starts[ids.stop] - starts[ids.start],
    )
    return Piece(
        {
            **pairs.arrays(),
            stored.PAIR_FIRST_NODES: first_nodes,
            stored.NODE_COUNT: node_counts[ids.start : ids.stop],
            stored.DEGREE: degrees,
        },
        {"entries": len(pairs.weights), "linked_nodes": int(np.count_nonzero(degrees))},
    )


@dataclass(frozen=True)
class RowBlock:
    nodes: slice
    """Its rows, among all the graph's nodes."""
    degrees: NDArray[np.float64]
    first_nodes: NDArray[np.int64]
    entries: tuple[Array, Array, Array, Array]

    @classmethod
    def read(cls, graph: Table, index: int) -> "RowBlock":
        unit = graph[index]
        counts, rows, columns, weights = map(unit.read, (stored.ENTRY_COUNT, *_entry_arrays(unit)))
        return cls(
            node_slice(graph, index),
            unit.read(stored.DEGREE),
            unit.read(stored.PAIR_FIRST_NODES),
            (counts, rows, columns, weights),
        )

    def times(self, vector: NDArray[np.float64]) -> NDArray[np.float64]:
        return pair_block_product(self.first_nodes, *self.entries, vector, len(self.degrees))


def node_slice(graph: Table, index: int) -> slice:
    sizes = [unit.shapes[stored.DEGREE.name][0] for unit in graph.record.units[: index + 1]]
    return slice(sum(sizes[:-1]), sum(sizes))


def bytes_in_memory(graph: Table) -> int:
    entry_bytes = sum(np.dtype(spec.dtype).itemsize for spec in _entry_arrays(graph[0]))
    return int(
        entry_bytes * graph.total("entries")
        + 18 * graph.rows(stored.ENTRY_COUNT)
        + 8 * graph.rows(stored.DEGREE)
    )
