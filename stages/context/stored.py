"""Read and write the method's stored data: HOG pyramids, the fitted models, and clusters."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from findling.stages.context.growth import Cluster, Member
from findling.stages.context.pyramid import CODES, Level, Place, level_shapes
from findling.stages.context.stuff import StuffModel
from findling.stages.context.whitening import Whitening
from findling.storage_schemas.schemas import context as arrays
from findling.storage_schemas.schemas.context import PAGE_CELLS
from findling.storage_schemas.schemas.spec import Array, Arrays, offsets, split
from findling.storage_schemas.tables import Table
from findling.storage_schemas.units import Unit

_MAX_PAGES = 1024  # 64 MB


def as_pages(levels: Iterable[Level]) -> NDArray[np.uint8]:
    cells = np.concatenate([level.codes.reshape(-1, CODES) for level in levels])
    return np.pad(cells, ((0, -len(cells) % PAGE_CELLS), (0, 0))).reshape(-1, PAGE_CELLS, CODES)


class Pyramids:
    """Reads pyramid levels from the `hog` stage's table, caching pages for the span of one task."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._layouts: dict[int, tuple[Array, Array]] = {}
        self._pages: dict[tuple[int, int], NDArray[np.uint8]] = {}

    def working_size(self, image: int) -> tuple[int, int]:
        block, row = divmod(image, self._table.span)
        if block not in self._layouts:
            unit = self._table[block]
            starts = offsets(unit.read(arrays.PAGE_COUNT))
            self._layouts[block] = unit.read(arrays.WORKING_SIZE), starts
        width, height = self._layouts[block][0][row].tolist()
        return width, height

    def levels(self, places: Sequence[Place]) -> list[Level]:
        """Return the level of each place, as stored."""
        extents = [self._extent(place) for place in places]
        if len(self._pages) > _MAX_PAGES:
            self._pages.clear()
        missing: defaultdict[int, set[int]] = defaultdict(set)
        for block, pages, _, _ in extents:
            missing[block].update(page for page in pages if (block, page) not in self._pages)
        for block, wanted in missing.items():
            if rows := sorted(wanted):
                shard = self._table[block].shard(arrays.PAGES)
                for row, page in zip(rows, shard.rows(rows), strict=True):
                    self._pages[block, row] = page
        levels = []
        for block, pages, skip, (rows_of_cells, columns) in extents:
            cells = np.concatenate([self._pages[block, page] for page in pages])
            codes = cells[skip : skip + rows_of_cells * columns].copy()
            levels.append(Level(codes.reshape(rows_of_cells, columns, CODES)))
        return levels

    def whole(self, image: int) -> list[Level]:
        count = len(level_shapes(*self.working_size(image)))
        levels = self.levels([Place(image, level, 0, 0) for level in range(count)])
        self._pages.clear()
        return levels

    def _extent(self, place: Place) -> tuple[int, range, int, tuple[int, int]]:
        """Return a level's block, its pages, its offset in cells on the first, and its shape."""
        shapes = level_shapes(*self.working_size(place.image))[: place.level + 1]
        block, row = divmod(place.image, self._table.span)
        stop = int(self._layouts[block][1][row]) * PAGE_CELLS + sum(r * c for r, c in shapes)
        first, skip = divmod(stop - shapes[-1][0] * shapes[-1][1], PAGE_CELLS)
        return block, range(first, -(-stop // PAGE_CELLS)), skip, shapes[-1]


class Purpose(IntEnum):
    """Part of the random seed, so that each kind of sampling has an independent stream."""

    WHITENING = 0
    SEEDS = 1
    DICTIONARIES = 2
    CENTRES = 3
    BASELINE = 4


@dataclass(frozen=True)
class Collection:
    """The images in use (not blank, not copies), ordered by the hashes of their keys.

    This order is effectively random and independent of image ids. So any prefix is a random sample,
    and sums and ties come out the same in whatever order images were added to the store.
    """

    hog: Table
    duplicates: Table

    def __len__(self) -> int:
        return self.duplicates.rows(arrays.ROSTER)

    def images(self, positions: range) -> list[int]:
        return [int(image) for image in self.duplicates.read(arrays.ROSTER)[positions]]

    def draw(
        self, positions: range, seed: int, purpose: Purpose
    ) -> Iterator[tuple[int, list[Level], np.random.Generator]]:
        """Yield the id, the pyramid and a seeded generator for each image at `positions`."""
        pyramids = Pyramids(self.hog)
        hashes = self.duplicates.read(arrays.ROSTER_HASH)[positions]
        for image, key_hash in zip(self.images(positions), hashes, strict=True):
            yield image, pyramids.whole(image), np.random.default_rng([seed, purpose, key_hash])


def read_whitening(table: Table) -> Whitening:
    return Whitening(
        "cosine" if table.total("normalised") else "lda",
        table[0].read(arrays.WINDOW_CENTRE),
        table[0].read(arrays.WHITENING_ROOTS),
    )


def read_stuff(table: Table) -> StuffModel:
    return StuffModel(*(table[0].read(spec) for spec in arrays.STUFF_MODEL))


def as_places(rows: Array) -> list[Place]:
    return [Place(*row) for row in rows.tolist()]


def cluster_arrays(clusters: Sequence[Cluster]) -> Arrays:
    """Convert clusters, which must have equally many hits and members, to stored arrays."""
    members = [cluster.members for cluster in clusters]
    return {
        arrays.CLUSTER_SEED: np.array([cluster.seed for cluster in clusters]),
        arrays.CLUSTER_HITS: np.array([cluster.hits for cluster in clusters]),
        arrays.USAGE: np.array([cluster.usage for cluster in clusters]),
        arrays.MEMBER_HIT: np.array([[one.hit for one in row] for row in members]),
        arrays.MEMBER_SCORE: np.array([[one.score for one in row] for row in members]),
        arrays.MEMBER_PREDICTORS: np.array([[one.predictors for one in row] for row in members]),
        arrays.MAP_SHAPE: np.array([[one.maps.shape[:2] for one in row] for row in members]),
        arrays.MAPS: np.concatenate([one.maps.reshape(-1, 2) for row in members for one in row]),
    }


def read_unit_clusters(unit: Unit) -> list[Cluster]:
    seeds, hits, usage, member_hits, scores, predictors, shapes, cells = (
        unit.read(spec) for spec in arrays.CLUSTER_STATE
    )
    maps = iter(split(cells, shapes.prod(axis=2).ravel()))
    clusters = []
    for row, seed in enumerate(seeds.tolist()):
        members = [
            Member(int(hit), float(score), tuple(used.tolist()), next(maps).reshape(*shape, 2))
            for hit, score, used, shape in zip(
                member_hits[row], scores[row], predictors[row], shapes[row], strict=True
            )
        ]
        clusters.append(Cluster(seed, as_places(hits[row]), usage[row].copy(), members))
    return clusters


def read_clusters(table: Table, rows: Array) -> Iterator[Cluster]:
    """Yield the clusters at `rows` (cluster, 2), each a unit of `table` and a row in it."""
    current, clusters = -1, []
    for unit, row in rows.tolist():
        if unit != current:
            current, clusters = unit, read_unit_clusters(table[unit])
        yield clusters[row]


def member_images(clusters: Table | Unit) -> Array:
    """Return (cluster, member): the image id of every verified member."""
    hit_images = clusters.read(arrays.CLUSTER_HITS)[..., 0]
    return np.take_along_axis(hit_images, clusters.read(arrays.MEMBER_HIT), axis=1)


def cluster_rows(table: Table) -> NDArray[np.int64]:
    """Return the unit and row of every cluster in a round of verification."""
    counts = [unit.metadata.shapes[arrays.CLUSTER_SEED.name][0] for unit in table]
    rows = [(unit, row) for unit, count in enumerate(counts) for row in range(count)]
    return np.array(rows, dtype=np.int64)
