"""The graph of matches, as a sparse matrix stored in row blocks.

A row block holds the rows of some consecutive images. Its entries are grouped by pair of images,
so that their row and column indices count within an image, and need only two bytes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Self

import numpy as np

from findling.stages.graph.shuffle import Records, ShufflePartition, shuffle
from findling.stages.kernels.graph import add_pair_products
from findling.stages.protocol import StageContext, Table, TaskOutput, Unit, spans
from findling.storage_schemas.schemas import graph as stored
from findling.storage_schemas.schemas.spec import Array, Arrays, Doubles, Integers, offsets

MAX_NODES = 1 << 16
"""In one image."""
_PAIR_ARRAYS = (
    *(stored.PAIR_IMAGE, stored.PAIR_PARTNER, stored.ENTRY_COUNT),
    *(stored.WIDE_ENTRY_ROW, stored.WIDE_ENTRY_COLUMN, stored.WIDE_ENTRY_WEIGHT),
)
WIDE_GRAPH_ARRAYS = (*_PAIR_ARRAYS, stored.NODE_COUNT, stored.DEGREE)


def pair_bytes(unit: Unit) -> int:
    """Return the memory that a unit's pairs take."""
    shapes = unit.metadata.shapes
    return sum(shapes[spec.name][0] * np.dtype(spec.dtype).itemsize for spec in _PAIR_ARRAYS)


@dataclass(frozen=True)
class Pairs(Records):
    """Matched pairs of images. The first three arrays go by pair, the others by entry."""

    images: Array
    partners: Array
    counts: Array
    rows: Array
    columns: Array
    weights: Array

    @classmethod
    def read(cls, unit: Unit) -> Self:
        return cls(*map(unit.view, _PAIR_ARRAYS))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        nothing = cls(*(np.zeros(0, spec.dtype) for spec in _PAIR_ARRAYS))
        return super().join([nothing, *parts])

    def arrays(self) -> Arrays:
        return dict(zip(_PAIR_ARRAYS, vars(self).values(), strict=True))

    def take(self, records: Array) -> Self:
        counts = self.counts[records]
        entries = np.repeat(offsets(self.counts)[records] - offsets(counts)[:-1], counts)
        entries += np.arange(len(entries))
        by_entry = (values[entries] for values in (self.rows, self.columns, self.weights))
        return type(self)(self.images[records], self.partners[records], counts, *by_entry)


def build_graph(
    ctx: StageContext, pairs: Table, nodes: Table, block_images: int, *, mirror: bool = True
) -> Table:
    """Store `pairs` as row blocks. With `mirror`, each pair also gives its transpose.

    Each unit of `pairs` holds `Pairs.arrays()`, and `nodes` has every image's `NODE_COUNT`.
    """
    read = _both_ways if mirror else Pairs.read
    sources = [(partial(read, unit), (1 + mirror) * pair_bytes(unit)) for unit in pairs]
    blocks = spans(nodes.rows(stored.NODE_COUNT), block_images)
    partitions = shuffle(ctx, "mirror", Pairs, sources, blocks)
    return ctx.map("rows", partial(_row_block, nodes), partitions, span=block_images)


def _both_ways(unit: Unit) -> Pairs:
    own = Pairs.read(unit)
    mirrored = Pairs(own.partners, own.images, own.counts, own.columns, own.rows, own.weights)
    return Pairs.join([own, mirrored])


def _row_block(nodes: Table, partition: ShufflePartition[Pairs]) -> TaskOutput:
    """Sort by partner, so that a product goes through the vector once, from end to end."""
    ids, pairs = partition.keys, partition.read()
    pairs = pairs.take(np.lexsort((pairs.images, pairs.partners)))
    counts = np.array(nodes.per_image(stored.NODE_COUNT, ids))
    starts = offsets(counts)
    # Row sums are a product with ones, for which the first image can stand for every partner.
    local = replace(pairs, images=pairs.images - ids.start, partners=np.zeros_like(pairs.partners))
    degrees = RowBlock(range(starts[-1]), local, starts).times(np.ones(MAX_NODES))
    return TaskOutput(
        {**pairs.arrays(), stored.NODE_COUNT: counts, stored.DEGREE: degrees},
        {"entries": len(pairs.weights), "linked_nodes": int(np.count_nonzero(degrees))},
    )


def node_starts(graph: Table) -> Integers:
    """Return each image's first node, and lastly the number of nodes."""
    return offsets(graph.read(stored.NODE_COUNT))


@dataclass(frozen=True)
class RowBlock:
    nodes: range
    """Its rows, among all the graph's nodes."""
    pairs: Pairs
    starts: Integers

    @classmethod
    def read(cls, graph: Table, index: int, starts: Integers) -> "RowBlock":
        """`starts` is the graph's `node_starts`."""
        ends = np.minimum([index * graph.span, (index + 1) * graph.span], len(starts) - 1)
        return cls(range(*starts[ends]), Pairs.read(graph[index]), starts)

    def times(self, *parts: Doubles, into: Doubles | None = None) -> Doubles:
        """Return this block's rows of the matrix-vector product, added to `into` if that is given.

        The vector may come in slices that are cut between images; the result is the same.
        """
        product = np.zeros(len(self.nodes)) if into is None else into
        pairs, cuts = self.pairs, offsets(np.array([len(part) for part in parts]))
        first_images = np.searchsorted(self.starts, cuts).astype(pairs.partners.dtype)
        runs = pairwise(np.searchsorted(pairs.partners, first_images))
        entry = 0
        for part, cut, (start, stop) in zip(parts, cuts, runs, strict=False):
            entry += add_pair_products(
                pairs.images[start:stop],
                pairs.partners[start:stop],
                pairs.counts[start:stop],
                pairs.rows[entry:],
                pairs.columns[entry:],
                pairs.weights[entry:],
                self.starts,
                part,
                int(cut),
                product,
                self.nodes.start,
            )
        return product
