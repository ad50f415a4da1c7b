"""Sliding-window search for each seed's nearest neighbours, one per image."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from findling.stages.context import sizes
from findling.stages.context.duplicates import Collection
from findling.stages.context.hog import Pyramids
from findling.stages.context.pyramid import PATCH, Level, cut_windows
from findling.stages.context.verification import MIN_PREDICTORS
from findling.stages.context.whitening import HALF, Whitening, fold, lengths
from findling.stages.protocol import Growth, Stage, StageContext
from findling.storage_schemas.schemas import context as arrays
from findling.storage_schemas.schemas.spec import ArraySpec
from findling.storage_schemas.tables import Table, spans
from findling.storage_schemas.units import TaskOutput

_UNIT_IMAGES = 32
_MERGED_AT_ONCE = 32
_FOUND = (arrays.FOUND_SCORE, arrays.FOUND_PLACE)
_WINDOWS_AT_ONCE = 1024
NO_HIT = np.finfo(np.float32).min
Hits: TypeAlias = tuple[NDArray[np.float32], NDArray[np.int32]]
"""Scores (seed, hit) and places (seed, hit, 5)."""


@dataclass(frozen=True)
class Retrieval(Stage):
    """Search every position, scale and mirror of every image for every seed."""

    name: ClassVar[str] = "retrieval"
    version: ClassVar[int] = 1
    inputs: ClassVar[tuple[str, ...]] = ("hog", "duplicates", "whitening", "seeds")
    outputs: ClassVar[tuple[ArraySpec, ...]] = (arrays.HIT_SCORE, arrays.HIT_PLACE)

    hits: Annotated[
        int | None, Field(gt=MIN_PREDICTORS, description="Images a seed; by default 64 to 200.")
    ] = None
    mirrors: Annotated[bool, Field(description="Whether a patch may match a mirror image.")] = True

    def growth(self, stages: Sequence[Stage], sample: int, images: int) -> Growth:
        # Whitening a window costs as much as scoring it against HALF / 2 seeds.
        return Growth(
            images / sample * (sizes.seeds(images) + HALF / 2) / (sizes.seeds(sample) + HALF / 2)
        )

    def run(self, ctx: StageContext) -> Table:
        collection = Collection.of(ctx)
        seeds, whitening = ctx.table("seeds"), ctx.table("whitening")
        others = min(self.hits or sizes.hits(len(collection)), len(collection)) - 1
        in_images = partial(self._search, collection, seeds, whitening)
        found = ctx.map("search", in_images, spans(len(collection), _UNIT_IMAGES), scratch=True)
        depth = 0
        while len(found) > _MERGED_AT_ONCE:
            depth += 1
            groups = spans(len(found), _MERGED_AT_ONCE)
            found = ctx.map(f"merge{depth}", partial(_merge, found, others), groups, scratch=True)
        return ctx.once("hits", partial(_finish, found, others, seeds, whitening))

    def _search(
        self, collection: Collection, seeds: Table, model: Table, positions: range
    ) -> TaskOutput:
        patches, own = seeds.read(arrays.SEED_PATCH), seeds.read(arrays.SEED_PLACE)[:, 0]
        whitening, images = Whitening.read(model), collection.images(positions)
        found = search(patches, own, Pyramids(collection.hog), images, whitening, self.mirrors)
        return TaskOutput(dict(zip(_FOUND, keep_top(found, len(images)), strict=True)))


def _merge(found: Table, count: int, units: range) -> TaskOutput:
    parts = ((found[k].read(arrays.FOUND_SCORE), found[k].read(arrays.FOUND_PLACE)) for k in units)
    return TaskOutput(dict(zip(_FOUND, keep_top(parts, count), strict=True)))


def _finish(found: Table, count: int, seeds: Table, whitening: Table) -> TaskOutput:
    scores, places = _merge(found, count, range(len(found))).arrays.values()
    embedded = Whitening.read(whitening).embed(seeds.read(arrays.SEED_PATCH))
    scores = np.column_stack([np.vecdot(embedded, embedded), scores])
    places = np.hstack([seeds.read(arrays.SEED_PLACE)[:, None], places])
    return TaskOutput({arrays.HIT_SCORE: scores, arrays.HIT_PLACE: places})


def keep_top(parts: Iterable[Hits], count: int) -> Hits:
    """Keep each seed's `count` best hits. Each part must be best first; ties keep their order."""
    remaining = iter(parts)
    scores, places = next(remaining)
    for more_scores, more_places in remaining:
        scores, places = np.hstack([scores, more_scores]), np.hstack([places, more_places])
        order = np.arange(len(scores))[:, None], np.argsort(-scores, stable=True)[:, :count]
        scores, places = scores[order], places[order]
    return scores[:, :count], places[:, :count]


def search(
    patches: NDArray[np.uint8],
    own_images: NDArray[np.integer],
    pyramids: Pyramids,
    images: Iterable[int],
    whitening: Whitening,
    mirrors: bool,
) -> Iterator[Hits]:
    """Yield each image's best match of every patch. A patch scores `NO_HIT` in its own image."""
    detectors = whitening.detectors(patches)
    for image in images:
        scores, places = best_windows(pyramids.whole(image), whitening, detectors, mirrors=mirrors)
        scores[own_images == image] = NO_HIT
        yield scores[:, None], np.insert(places, 0, image, axis=1)[:, None]


def best_windows(
    levels: Sequence[Level], whitening: Whitening, detectors: NDArray[np.float32], *, mirrors: bool
) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
    """Search one image's textured windows with `Whitening.detectors`.

    Returns scores (seed,), which are -inf if there is no such window, and (seed, 4): level, x, y
    and flip. Ties go to the finest level, then reading order, then the unmirrored window.
    """
    seeds = np.arange(detectors.shape[1])
    best, places = np.full(len(seeds), -np.inf, np.float32), np.zeros((len(seeds), 4), np.int32)
    for windows, parts in _batches(levels, whitening):
        scores, odd = detectors @ parts.mT
        scores += np.abs(odd) if mirrors else odd
        if whitening.metric == "cosine":
            whitening.whiten_in_place(parts)
            scores /= lengths(parts)
        chosen = scores.argmax(axis=1)
        better = scores[seeds, chosen] > best
        best[better] = scores[seeds, chosen][better]
        flips = mirrors & (odd[seeds, chosen] < 0)
        places[better] = np.column_stack([windows[chosen], flips])[better]
    return best, places


def _batches(
    levels: Sequence[Level], whitening: Whitening
) -> Iterator[tuple[NDArray[np.int64], NDArray[np.float32]]]:
    """Yield windows as (level, x, y), and folded and centred. Small levels share a batch."""
    windows = np.vstack([np.insert(one.corners(), 0, k, axis=1) for k, one in enumerate(levels)])
    mirrored = [level.mirrored() for level in levels]
    for start in range(0, len(windows), _WINDOWS_AT_ONCE):
        batch, parts = windows[start : start + _WINDOWS_AT_ONCE], []
        for k in np.unique(batch[:, 0]):
            x, y = batch[batch[:, 0] == k, 1:].T
            # `fold` reads only the left halves.
            opposite = levels[k].shape[1] - PATCH - x
            plain = cut_windows(levels[k].features, x, y, PATCH, PATCH // 2)
            flipped = cut_windows(mirrored[k].features, opposite, y, PATCH, PATCH // 2)
            parts.append(fold(plain, flipped, whitening.metric))
        joined = np.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]
        joined[0] -= whitening.centre
        yield batch, joined
