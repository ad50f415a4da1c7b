"""The stages that propose clusters: random seed patches, and their best match in each image."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Annotated, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from pydantic import Field

from findling.stages.context import sizes
from findling.stages.context.duplicates import Collection, Purpose
from findling.stages.context.pyramid import CODES, PATCH, Level, Place, Pyramids, cut_windows
from findling.stages.context.verification import MIN_PREDICTORS
from findling.stages.context.whitening import HALF, Whitening, fold, lengths
from findling.stages.protocol import Growth, Stage, StageContext, Table, TaskOutput, spans
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.schemas import context as arrays
from findling.storage_schemas.schemas.context import SEED_PATCH, SEED_PLACE
from findling.storage_schemas.schemas.spec import Bytes, Floats, Integers

_SEED_UNIT_IMAGES = 256
_LEVEL_STEP = 4
_BOX = PATCH + 2
_MAX_COVER = 0.6
_TAPS = np.exp(-0.5 * ((np.arange(PATCH) - (PATCH - 1) / 2) / (_BOX / 3)) ** 2)
_UNIT_IMAGES = 32
_MERGED_AT_ONCE = 32
_FOUND = (arrays.FOUND_SCORE, arrays.FOUND_PLACE)
_WINDOWS_AT_ONCE = 1024
NO_HIT = np.finfo(np.float32).min
Hits: TypeAlias = tuple[Floats, NDArray[np.int32]]
"""Scores (seed, hit) and places (seed, hit, 5)."""


class Seeds(Stage):
    """Sample patches at several scales, favouring strong edges."""

    name = "seeds"
    version = 1
    inputs = ("hog", "duplicates")
    outputs = (SEED_PLACE, SEED_PATCH)

    count: Annotated[
        int | None, Field(ge=1, description="By default 1,000 to 11,000, at most 8 an image.")
    ] = None
    seed: Annotated[int, Field(ge=0, description="Follows --seed.")] = 0

    def run(self, ctx: StageContext) -> Table:
        collection = Collection(ctx)
        count = self.count or sizes.seeds(len(collection))
        units = spans(min(count, len(collection)), _SEED_UNIT_IMAGES)
        seeds = ctx.map("patches", partial(self._sample, collection, count), units)
        if not seeds.rows(SEED_PLACE):
            raise UsageError(
                "No image has a patch with enough texture to start a cluster from.",
                "Use `--method lod`, or raise `seeds.count` so that more images are tried.",
            )
        return seeds

    def _sample(self, collection: Collection, count: int, positions: range) -> TaskOutput:
        each, extra = divmod(count, len(collection))
        places, patches = [], []
        drawn = collection.draw(positions, self.seed, Purpose.SEEDS)
        for position, (image, levels, rng) in zip(positions, drawn, strict=True):
            for level, x, y in sample_patches(levels, each + (position < extra), rng).tolist():
                places.append(Place(image, level, x, y))
                patches.append(levels[level].patch(x, y).codes.copy())
        return TaskOutput(
            {
                SEED_PLACE: np.array(places, dtype=np.int32).reshape(-1, len(Place._fields)),
                SEED_PATCH: np.array(patches, dtype=np.uint8).reshape(-1, PATCH, PATCH, CODES),
            },
            {"seeds": len(places)},
        )


def sample_patches(levels: Sequence[Level], count: int, rng: np.random.Generator) -> Integers:
    """Return up to `count` patches as (patch, 3): level, x and y.

    On every fourth level, eight candidates are drawn per patch-sized area, with probability
    proportional to the squared gradient near their centre. A candidate is dropped if an earlier one
    covers more than 0.6 of it. The result is a uniform sample of the remaining candidates.
    """
    candidates = [
        (index, x, y)
        for index in range(0, len(levels), _LEVEL_STEP)
        for x, y in _draw(levels[index], rng)
    ]
    chosen = rng.permutation(len(candidates))[:count]
    return np.array(candidates, dtype=np.int64).reshape(-1, 3)[chosen]


def _draw(level: Level, rng: np.random.Generator) -> Integers:
    corners = level.corners()
    if not len(corners):
        return corners
    windows = sliding_window_view(level.texture, (PATCH, PATCH))[corners[:, 1], corners[:, 0]]
    energy = windows @ _TAPS @ _TAPS
    rows, columns = level.shape
    draws = 8 * (rows + 2) * (columns + 2) // _BOX**2
    drawn = corners[rng.choice(len(corners), draws, p=energy / energy.sum())]
    shared = np.maximum(_BOX - np.abs(drawn[:, None] - drawn), 0).prod(axis=-1)
    covers = shared > _MAX_COVER * _BOX**2
    kept = np.ones(draws, dtype=bool)
    for draw in range(draws):
        if kept[draw]:
            kept[draw + 1 :] &= ~covers[draw, draw + 1 :]
    return np.asarray(drawn[kept])


class Retrieval(Stage):
    """Search every position, scale and mirror of every image for every seed."""

    name = "retrieval"
    version = 1
    inputs = ("hog", "duplicates", "whitening", "seeds")
    outputs = (arrays.HIT_SCORE, arrays.HIT_PLACE)

    hits: Annotated[
        int | None, Field(gt=MIN_PREDICTORS, description="Images a seed; by default 64 to 200.")
    ] = None
    mirrors: Annotated[bool, Field(description="Whether a patch may match a mirror image.")] = True

    def growth(self, stages: Sequence[Stage], sample: int, images: int) -> Growth:
        # Whitening a window costs as much as scoring it against HALF / 2 seeds.
        whole, sampled = (sizes.seeds(size) + HALF / 2 for size in (images, sample))
        return Growth(images / sample * whole / sampled)

    def run(self, ctx: StageContext) -> Table:
        collection = Collection(ctx)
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
        patches, own = seeds.read(SEED_PATCH), seeds.read(SEED_PLACE)[:, 0]
        whitening, images = Whitening.read(model), collection.images(positions)
        found = search(patches, own, Pyramids(collection.hog), images, whitening, self.mirrors)
        return TaskOutput(dict(zip(_FOUND, keep_top(found, len(images)), strict=True)))


def _merge(found: Table, count: int, units: range) -> TaskOutput:
    parts = ((found[k].read(arrays.FOUND_SCORE), found[k].read(arrays.FOUND_PLACE)) for k in units)
    return TaskOutput(dict(zip(_FOUND, keep_top(parts, count), strict=True)))


def _finish(found: Table, count: int, seeds: Table, whitening: Table) -> TaskOutput:
    scores, places = _merge(found, count, range(len(found))).arrays.values()
    embedded = Whitening.read(whitening).embed(seeds.read(SEED_PATCH))
    scores = np.column_stack([np.vecdot(embedded, embedded), scores])
    places = np.hstack([seeds.read(SEED_PLACE)[:, None], places])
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
    patches: Bytes,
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
    levels: Sequence[Level], whitening: Whitening, detectors: Floats, *, mirrors: bool
) -> tuple[Floats, NDArray[np.int32]]:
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


def _batches(levels: Sequence[Level], whitening: Whitening) -> Iterator[tuple[Integers, Floats]]:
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
