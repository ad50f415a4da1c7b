"""Finds a picture's objects level by level, in those tiles where a closer view is likely to pay."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress, islice
from typing import NamedTuple

import numpy as np

from findling.stages.instances import Instances
from findling.stages.lod import tiles as tiling
from findling.stages.lod.detector import Detector, Picture, View
from findling.stages.lod.merging import merge, without_cut
from findling.stages.lod.tiles import Size, Window, sides_in_patches, tile_side, windows
from findling.storage_schemas.schemas.encodings import l2_normalise
from findling.storage_schemas.schemas.spec import Array

MAX_DEPTH = 5
SMALL_PATCHES = 2.0
"""The head finds objects best from this size up."""
SMALL_SHARES = (0.2, 0.25, 0.5)
"""Of the squared confidences, the share on small objects that calls for a level below 0, below 1,
and below any deeper one."""
MIN_TILE_SIDES = (56, 56, 300)
"""File pixels across a tile of level 1, of level 2, and of any deeper one."""
PROBED_TILES = 128
BLIND_SIDE = 1200
"""A tile of more file pixels across can hide objects altogether."""
BLIND_MASS = 0.25
"""Nothing is clear in views whose squared confidences sum to less than this each."""
HINT_PATCHES, HINT_MASS = 2.5, 0.02
"""A tile of the last level is seen only if the level above has candidates so small there, whose
squared confidences sum to this."""
GIANT = 8
"""A picture with this many times the usual pixels has its depth chosen from itself."""
TILES_AT_ONCE = 16


class Scale(NamedTuple):
    depth: int
    usual_pixels: int

    def is_giant(self, size: Size) -> bool:
        return tile_side(size, 0) ** 2 > GIANT * self.usual_pixels > 0

    def depth_of(self, size: Size) -> int:
        """Return the collection's depth, or less if the picture has too few pixels for it.

        Where objects are tiny, as under a microscope, a giant's are tinier still within its frame.
        """
        if self.depth >= 2 and self.is_giant(size):
            return min(self.depth + 1, MAX_DEPTH)
        return next((n for n in range(self.depth) if not can_deepen(size, n)), self.depth)


def can_deepen(size: Size, level: int) -> bool:
    return level < MAX_DEPTH and tile_side(size, level + 1) >= MIN_TILE_SIDES[min(level, 2)]


def begin_whole(detector: Detector, picture: Picture) -> Callable[[], View]:
    """Start level 0: one view, or for a strip the views of its panes, merged."""
    panes = windows(picture.size, 0)
    begun = [detector.begin_view(picture, pane) for pane in panes]

    def merged() -> View:
        class_tokens, found = zip(*(wait() for wait in begun), strict=True)
        uncut = [without_cut(*view, picture.size, 0) for view in zip(found, panes, strict=True)]
        class_token = l2_normalise(np.sum(class_tokens, axis=0))
        return View(class_token, merge([Instances.concatenate(uncut)], picture.size))

    return begun[0] if len(panes) == 1 else merged


def small_side(detector: Detector) -> float:
    """Return the side, in patches, below which objects call for tiles. A finer pass lowers it."""
    return SMALL_PATCHES * math.sqrt(tiling.PATCHES / max(tiling.PATCHES, detector.close_patches))


def probe(found: Instances, views: Sequence[Window], small: float) -> Array:
    """Return the `PROBE_SUMS` of the candidates of some views that have one size."""
    mass = found.scores.astype(np.float64) ** 2
    is_small = sides_in_patches(found.boxes, tiling.window_side(views[0])) < small
    return np.array([len(views), mass.sum(), mass @ is_small])


def choose_depth(sizes: Sequence[Size], probe_level: Callable[[int], Array]) -> int:
    """Go deeper while much of the head's confidence lies on things that are too small for it.

    `probe_level` returns the `PROBE_SUMS` of some tiles of a level, in pictures of these sizes.
    """
    level = 0
    while 2 * sum(can_deepen(size, level) for size in sizes) >= len(sizes) > 0:
        views, mass, small_mass = probe_level(level)
        is_wide = np.median([tile_side(size, level) for size in sizes]) > BLIND_SIDE
        is_blind = is_wide and mass < BLIND_MASS * views
        if not is_blind and small_mass <= SMALL_SHARES[min(level, 2)] * mass:
            break
        level += 1
    return level


@dataclass(frozen=True)
class Pyramid:
    """One picture's tiles, each of which is seen at most once."""

    detector: Detector
    picture: Picture
    _seen: dict[Window, Instances] = field(default_factory=dict)

    def views(self, tiles: Iterable[Window]) -> Iterator[tuple[Window, Instances]]:
        waiting = iter(tiles)
        while batch := list(islice(waiting, TILES_AT_ONCE)):
            unseen = [tile for tile in batch if tile not in self._seen]
            begun = [self.detector.begin_view(self.picture, tile) for tile in unseen]
            self._seen.update(zip(unseen, [wait().candidates for wait in begun], strict=True))
            yield from ((tile, self._seen[tile]) for tile in batch)

    def probe(self, tiles: Iterable[Window]) -> Array:
        small, size = small_side(self.detector), self.picture.size
        sums = [
            probe(f[~tiling.is_cut(f.boxes, tile, size)], [tile], small)
            for tile, f in self.views(tiles)
        ]
        return np.asarray(np.sum(sums, axis=0))

    def own_depth(self, whole: Instances) -> int:
        """Choose a depth from this picture alone, given its candidates of level 0."""
        size = self.picture.size

        def probe_level(level: int) -> Array:
            if not level:
                return probe(whole, windows(size, 0), small_side(self.detector))
            tiles = windows(size, level)
            chosen = np.random.default_rng(level).permutation(len(tiles))[:PROBED_TILES]
            return self.probe(tiles[i] for i in chosen)

        return choose_depth([size], probe_level)

    def find(self, whole: Instances, depth: int) -> Instances:
        """Return the candidates of all levels down to `depth`, merged, given those of level 0."""
        size, levels, above = self.picture.size, [whole], whole
        for level in range(1, depth + 1):
            tiles, side = windows(size, level), tile_side(size, level - 1)
            # Further up, the objects are too small to leave even a hint.
            if level == depth and side <= BLIND_SIDE:
                mass = above.scores**2 * (sides_in_patches(above.boxes, side) < HINT_PATCHES)
                tiles = list(
                    compress(tiles, tiling.by_tile(above.boxes, mass, size, level) >= HINT_MASS)
                )
            views = list(self.views(tiles))
            above = Instances.concatenate([whole[:0], *(found for _, found in views)])
            uncut = [without_cut(found, tile, size, level) for tile, found in views]
            levels.append(Instances.concatenate([whole[:0], *uncut]))
        return merge(levels, size) if depth else whole
