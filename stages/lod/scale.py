"""Stage: how many levels of tiles the collection's objects need."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from findling.stages.ingest.reading import SourceImages
from findling.stages.lod import pyramid
from findling.stages.lod.detector import Detector, Picture
from findling.stages.lod.features import Features
from findling.stages.lod.stored import unpack_candidates
from findling.stages.lod.tiles import Size, Window, tile_side, windows, zoom
from findling.stages.protocol import Array, Stage, StageContext, Table, TaskOutput, spans
from findling.stages.sampling import generator, span_for
from findling.storage_schemas.errors import SourceFileError
from findling.storage_schemas.fingerprint import hash64
from findling.storage_schemas.schemas import lod as stored
from findling.storage_schemas.schemas.common import GEOMETRY, HASHES, STATUS, Status

SAMPLE_IMAGES = 512
"""About this many decide, or all if there are fewer."""
PROBE_TASKS = 8
MIN_PROBED_TILES = 40


class ChooseScale(Stage):
    """Choose, from a sample, how many levels of tiles the collection's objects need.

    A choice stands until most of the images are new, since another one redoes every tile.
    """

    name = "scale"
    version = 1
    fixed_cost = True
    inputs = ("catalog", "features")
    backed_up = ("scale",)
    outputs = (stored.SCALE,)

    depth: Annotated[
        int,
        Field(
            ge=-1,
            le=pyramid.MAX_DEPTH,
            description="Levels of tiles; 0 is none, and -1 finds that out.",
        ),
    ] = -1
    seed: Annotated[int, Field(ge=0, description="Follows --seed.")] = 0

    def summary(self, result: Table) -> str:
        depth, how = int(result.total("depth")), "chosen" if self.depth < 0 else "set"
        tiles = f"tiles down to {zoom(depth):.1f} times the size" if depth else "no tiles"
        return f"depth {depth} ({how}): {tiles}"

    def run(self, ctx: StageContext) -> Table:
        images, ids = ctx.images, ctx.images.rows(STATUS)
        # Below 2^53, so that a statistic can hold it.
        network = hash64(ctx.table("features", "backbone")[0].metadata.path.encode()) >> 12
        if (earlier := ctx.previous("scale")) and _still_holds(earlier, images, network):
            return ctx.keep("scale")
        scale = pyramid.Scale(self.depth, 0) if self.depth >= 0 else self._choose(ctx)
        stats = {"depth": scale.depth, "images": images.total("ok"), "ids": ids, "network": network}
        return ctx.put("scale", [TaskOutput({stored.SCALE: np.array(scale)}, stats)])

    def _choose(self, ctx: StageContext) -> pyramid.Scale:
        drawn, sample = sample_images(ctx, self.seed)
        pixels = [tile_side((width, height), 0) ** 2 for _, width, height in sample.tolist()]
        usual = pyramid.Scale(0, round(np.median(pixels)))

        def is_usual(rows: Array) -> list[bool]:
            """A giant chooses for itself, and its many objects would outvote all the others."""
            return [not usual.is_giant((width, height)) for _, width, height in rows.tolist()]

        sample = sample[is_usual(sample)]
        sizes = [(width, height) for _, width, height in sample.tolist()]
        source, detector = SourceImages.of(ctx), ctx.stage(Features).detector()

        def probe_level(level: int) -> Array:
            if level:
                count = min(max(len(sample) // 2, MIN_PROBED_TILES), pyramid.PROBED_TILES)
                probes = choose_tiles(sample, [level], count, self.seed)
                tasks = [probes[first::PROBE_TASKS] for first in range(PROBE_TASKS)][: len(probes)]
                probe = partial(_probe, source, detector, level)
                sums = ctx.map(f"probe{level}", probe, tasks, scratch=True).read(stored.PROBE_SUMS)
            else:
                by_image = drawn.read(stored.PROBE_SUMS).reshape(-1, 3)
                sums = by_image[is_usual(drawn.read(stored.SAMPLE_IMAGE))]
            if not sums.any():
                raise unreadable_sample()
            return np.asarray(sums.reshape(-1, 3).sum(axis=0))

        return pyramid.Scale(pyramid.choose_depth(sizes, probe_level), usual.usual_pixels)


def read_scale(table: Table) -> pyramid.Scale:
    return pyramid.Scale(*table[0].read(stored.SCALE).tolist())


def unreadable_sample() -> SourceFileError:
    """A choice that was made from nothing would stand for good."""
    return SourceFileError(
        "None of the sampled images could be read a second time.",
        "When the source is back, run `findling resume`.",
    )


def sample_images(ctx: StageContext, seed: int) -> tuple[Table, Array]:
    """Run the round "sample". Return it, and its `SAMPLE_IMAGE` rows in a random order."""
    images, ids = ctx.images, ctx.images.rows(STATUS)
    small = pyramid.small_side(ctx.stage(Features).detector())
    draw = partial(_sample, images, SAMPLE_IMAGES / images.total("ok"), small, seed)
    drawn = ctx.map("sample", draw, spans(ids, span_for(ids)), scratch=True)
    return drawn, drawn.read(stored.SAMPLE_IMAGE)[np.argsort(drawn.read(stored.SAMPLE_DRAW))]


def _still_holds(earlier: Table, images: Table, network: int) -> bool:
    """Tell whether half the images, then and now, are the same ones."""
    blocks, rest = divmod(int(earlier.total("ids")), images.span)
    kept = sum(unit.stats.get("ok", 0) for unit in images.record.units[:blocks])
    if rest and blocks < len(images):
        kept += int(np.count_nonzero(images[blocks].read(STATUS)[:rest] == Status.OK))
    is_same = earlier.total("network") == network
    return is_same and 2 * kept >= max(images.total("ok"), earlier.total("images"))


def _sample(images: Table, share: float, small: float, seed: int, ids: range) -> TaskOutput:
    """Draw images by their keys, and probe level 0 with the candidates that they already have."""
    rows, draws, sums = [], [], []
    token_sum = np.zeros(images[0].metadata.shapes[stored.CANDIDATE_TOKEN.name][1])
    specs = (STATUS, HASHES, GEOMETRY, *stored.CANDIDATE_ARRAYS)
    for image_id, image in zip(ids, images.each_image(specs, ids), strict=True):
        draw = generator(image[HASHES][0], seed).random()
        if image[STATUS] == Status.OK and draw < share:
            width, height, _ = image[GEOMETRY].tolist()
            rows.append((image_id, width, height))
            draws.append(draw)
            found = unpack_candidates(image)
            sums.append(pyramid.probe(found, windows((width, height), 0), small))
            token_sum += found.scores**2 @ found.embeddings
    return TaskOutput(
        {
            stored.SAMPLE_IMAGE: np.reshape(rows, (-1, 3)),
            stored.SAMPLE_DRAW: np.array(draws),
            stored.PROBE_SUMS: np.ravel(sums),
            stored.TOKEN_SUM: token_sum,
        }
    )


class Probe(NamedTuple):
    image_id: int
    size: Size
    tiles: list[Window]


def choose_tiles(sample: Array, levels: Sequence[int], count: int, seed: int) -> list[Probe]:
    """Return `count` random tiles of these levels, spread evenly over the sample's first images."""
    random, probes = np.random.default_rng([seed, *levels]), []
    for row, (image_id, width, height) in enumerate(sample[:count].tolist()):
        tiles = [tile for level in levels for tile in windows((width, height), level)]
        chosen = random.permutation(len(tiles))[: len(range(row, count, len(sample)))]
        probes.append(Probe(image_id, (width, height), [tiles[index] for index in chosen]))
    return probes


def probed_pictures(
    source: SourceImages, detector: Detector, level: int, probes: Sequence[Probe]
) -> Iterator[tuple[Picture, Probe]]:
    """Yield those that can be read, since the others will do."""
    ids = np.array([probe.image_id for probe in probes])
    images = source.read(ids, np.full(len(ids), detector.shorter_side * zoom(level)))
    for image, probe in zip(images, probes, strict=True):
        if not isinstance(image, SourceFileError):
            yield Picture(image, probe.size), probe


def _probe(source: SourceImages, detector: Detector, level: int, probes: list[Probe]) -> TaskOutput:
    seen = probed_pictures(source, detector, level, probes)
    sums = sum(
        (pyramid.Pyramid(detector, each).probe(probe.tiles) for each, probe in seen), np.zeros(3)
    )
    return TaskOutput({stored.PROBE_SUMS: sums}, provisional=not sums[0])
