"""Pictures of each stage's output, after Doersch et al., for `findling inspect` and the report.

The functions that draw on a `picture` take the image at pyramid level 0, not mirrored.
"""

from collections.abc import Iterator
from functools import cache, cached_property

import numpy as np
from PIL import Image, ImageDraw, ImageOps
from scipy import ndimage

from findling.pipeline.output.sheet import COLUMNS, SIDE, Panel, Row, draw_sheet, fitted
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.context import growth, masks
from findling.stages.context.alignment import Alignment, HitView, generate
from findling.stages.context.growth import Cluster, ClusterGrower, Member, Verify, read_clusters
from findling.stages.context.keypoints import to_pixels
from findling.stages.context.pyramid import Place, Pyramids, as_places, cell_side, patch_box
from findling.stages.context.stuff import StuffModel
from findling.stages.context.verification import Verification
from findling.stages.kernels.context.hog import CELL
from findling.storage_schemas.errors import DamagedError, FindlingError
from findling.storage_schemas.schemas import context as arrays
from findling.storage_schemas.schemas.categories import GROUP_CATEGORY
from findling.storage_schemas.schemas.spec import Doubles, Floats

_SHOWN_CLUSTERS = 12
_GENERATED_CLUSTERS = 4
_SHOWN_RINGS = (1, 2, 12)
_SHOWN_PREDICTORS = 3
_GENERATED_RINGS = 10
_LARGEST_SHOWN_WEIGHT = 0.3
HEAT_LIMIT = 20.0
_GLYPH = 15


def context_rows(snapshot: Snapshot, image_id: int, picture: Image.Image) -> Iterator[Row]:
    drawer = _FigureDrawer(snapshot)
    levels = drawer.pyramids.whole(image_id)
    if not levels:
        yield Row("hog: too small or too plain to have a patch", [Panel(picture, "")])
        return
    gate = grey_map(levels[0].gate.astype(np.float64))
    panels = [Panel(picture, ""), Panel(fitted(gate), "cells with texture, in black")]
    for index in range(0, len(levels), 8):
        panels.append(Panel(fitted(drawer.cells(levels[index].features)), f"level {index}"))
    yield Row(f"hog: {len(levels)} levels", panels)
    if "duplicates" in snapshot.finished:
        copies = snapshot.table("duplicates", "copies")
        original = int(copies.per_image(arrays.COPY_OF, range(image_id, image_id + 1))[0])
        if original >= 0:
            panel = Panel(fitted(drawer.picture(original)), snapshot.key(original))
            yield Row("duplicates: set aside as a copy of", [panel])
            return
    if "seeds" in snapshot.finished:
        yield from _seed_rows(drawer, image_id)
    if "verification" in snapshot.finished:
        yield from _verification_rows(drawer, image_id)


def context_figures(snapshot: Snapshot) -> Iterator[tuple[str, Image.Image]]:
    """Yield titled sheets for the report: the best clusters, a verification, generative mode."""
    drawer, ranking = _FigureDrawer(snapshot), snapshot.table("clusters")
    rows = ranking.read(arrays.CLUSTER_ROW)[ranking.read(arrays.CLUSTER_CATEGORY) >= 0]
    clusters = list(read_clusters(snapshot.table("verification"), rows[:_SHOWN_CLUSTERS]))
    if not clusters:
        return
    ids = snapshot.table("categories", "ledger").read(GROUP_CATEGORY)
    named = [(cluster, f"category {each}") for cluster, each in zip(clusters, ids, strict=False)]
    yield "The best clusters, as masked members", draw_sheet([drawer.members(*n) for n in named])
    progress = list(drawer.progress(clusters[0], clusters[0].best_members()[0]))
    yield "One verification, ring by ring", draw_sheet(progress)
    generated = [drawer.generated(*pair) for pair in named[:_GENERATED_CLUSTERS]]
    yield "Generative mode: what a cluster expects, with no query", draw_sheet(generated)


def _seed_rows(drawer: "_FigureDrawer", image_id: int) -> Iterator[Row]:
    snapshot = drawer.snapshot
    places = snapshot.table("seeds").read(arrays.SEED_PLACE)
    own = np.flatnonzero(places[:, 0] == image_id)
    boxes = boxed(drawer.picture(image_id), as_places(places[own]))
    yield Row(f"seeds: {len(own)}", [Panel(fitted(boxes), "")])
    if len(own) and "retrieval" in snapshot.finished:
        unit = snapshot.table("retrieval")[0]
        hits = as_places(unit.read(arrays.HIT_PLACE, own[:1])[0, :COLUMNS])
        scores = unit.read(arrays.HIT_SCORE)[own[0], :COLUMNS]
        panels = [Panel(drawer.hit(hit), f"{s:.2f}") for hit, s in zip(hits, scores, strict=True)]
        yield Row("retrieval: the first seed and its best hits", panels)


def _verification_rows(drawer: "_FigureDrawer", image_id: int) -> Iterator[Row]:
    grown = drawer.snapshot.table("verification")
    own = growth.member_images(grown) == image_id
    if not own.any():
        yield Row("verification: no surviving cluster has verified a patch of this image", [])
        return
    scores = np.where(own, grown.read(arrays.MEMBER_SCORE), -np.inf)
    row, index = divmod(int(scores.argmax()), scores.shape[1])
    cluster = next(read_clusters(grown, growth.cluster_rows(grown)[[row]]))
    yield from drawer.progress(cluster, cluster.members[index])
    yield drawer.members(cluster, "its cluster")
    yield drawer.generated(cluster, "generative mode")


class _FigureDrawer:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.pyramids = Pyramids(snapshot.table("hog"))
        self._settings = Verify(**snapshot.record.settings[Verify.name])
        self.cells = colours if "projection" in snapshot.manifest("hog").rounds else glyphs
        self.picture = cache(self._picture)

    @cached_property
    def _stuff(self) -> StuffModel:
        return StuffModel.read(self.snapshot.table("stuff"))

    def _picture(self, image: int) -> Image.Image:
        """Return the image at pyramid level 0, or a grey one if its file can no longer be read."""
        size = self.pyramids.working_size(image)
        try:
            read = self.snapshot.picture(image, min(size))
        except DamagedError:
            raise
        except FindlingError:
            read = Image.new("RGB", size, "grey")
        return read.resize(size, Image.Resampling.BILINEAR)

    def hit(self, place: Place) -> Image.Image:
        return fitted(oriented(boxed(self.picture(place.image), [place]), place))

    def members(self, cluster: Cluster, title: str) -> Row:
        panels = []
        for member in cluster.best_members()[:COLUMNS]:
            place = cluster.hits[member.hit]
            mask = masks.member_mask(place, member.maps)
            shown = masked_member(self.picture(place.image), place, mask)
            panels.append(Panel(shown, f"{self.snapshot.key(place.image)}: {member.score:.0f}"))
        positives = sum(member.score > 0 for member in cluster.members)
        return Row(f"{title}: {positives} of {len(cluster.members)} members score above 0", panels)

    def progress(self, cluster: Cluster, member: Member) -> Iterator[Row]:
        """Rerun a verification to find its most used predictors, then again to draw its rings."""
        grower = ClusterGrower(cluster, self.pyramids, self._stuff, self._settings)
        earlier = cluster.members[: cluster.members.index(member)]
        done = grower.start(member.hit, member.predictors, earlier).run()
        most_used = np.argsort(-done.usage, kind="stable")[:_SHOWN_PREDICTORS].tolist()
        shown = {index: cluster.hits[member.predictors[index]] for index in most_used}
        panels = [Panel(self.hit(cluster.hits[member.hit]), "query")]
        panels += [Panel(self.hit(at), f"usage {done.usage[k]:.0f}") for k, at in shown.items()]
        yield Row(f"verification: score {done.score:.0f}, and the most used predictors", panels)

        replay = grower.start(member.hit, member.predictors, earlier)
        while replay.step():
            if replay.rings in (*_SHOWN_RINGS, done.rings):
                yield self._ring(replay, shown)
        yield _final_maps(done, most_used)

    def _ring(self, state: Verification, shown: dict[int, Place]) -> Row:
        heat = heat_map(state.alignment.as_grid(state.log_ratio))
        panels = [Panel(fitted(heat), "log ratio: red thing, blue stuff")]
        for index, place in shown.items():
            layer = warped(self.picture(place.image), place, state.alignment, index)
            panels.append(Panel(fitted(average([layer])), "warped to the query"))
        return Row(f"after ring {state.rings}: score {state.score:.0f}", panels)

    def generated(self, cluster: Cluster, title: str) -> Row:
        best = cluster.best_members()[: self._settings.predictors]
        places = [cluster.hits[member.hit] for member in best]
        levels = self.pyramids.levels(places)
        views = [HitView(*pair, self._stuff) for pair in zip(levels, places, strict=True)]
        features, alignment = generate(views, self._stuff, _GENERATED_RINGS)
        layers = [
            warped(self.picture(place.image), place, alignment, index)
            for index, place in enumerate(places)
        ]
        panels = [Panel(self.hit(place), "predictor") for place in places[: COLUMNS - 2]]
        panels.append(Panel(fitted(self.cells(features)), "generated cells"))
        panels.append(Panel(fitted(average(layers)), f"mean of {len(places)} warped"))
        return Row(title, panels)


def _final_maps(done: Verification, predictors: list[int]) -> Row:
    alignment = done.alignment
    cells = alignment.cells
    weights = done.expert_weights(cells)[:, predictors].T / _LARGEST_SHOWN_WEIGHT
    maps = [("support of other members", done.support[cells]), ("belief", done.confidence(cells))]
    maps += [(f"weight of predictor {k}, to 0.3", values) for k, values in enumerate(weights, 1)]
    panels = []
    for caption, values in maps:
        flat = np.zeros(len(alignment.known))
        flat[cells] = values
        panels.append(Panel(fitted(grey_map(alignment.as_grid(flat))), caption))
    return Row("at the end, from 0 (white) to 1 (black)", panels)


def oriented(picture: Image.Image, place: Place) -> Image.Image:
    return ImageOps.mirror(picture) if place.flip else picture


def boxed(picture: Image.Image, places: list[Place]) -> Image.Image:
    drawn = picture.copy()
    for place in places:
        ImageDraw.Draw(drawn).rectangle(patch_box(place).tolist(), outline="red", width=4)
    return drawn


def masked_member(picture: Image.Image, place: Place, mask: Floats) -> Image.Image:
    """Show three times the patch's box, faded to white by `mask`, and black beyond the image."""
    padded = Image.fromarray(np.rint(255 * np.pad(mask, (1, 2), mode="edge")).astype(np.uint8))
    shrink = 1 / cell_side(place.level)
    alpha = padded.transform(
        picture.size, Image.Transform.AFFINE, (shrink, 0, 0, 0, shrink, 0), Image.Resampling.BICUBIC
    )
    faded = Image.composite(picture, Image.new("RGB", picture.size, "white"), alpha)
    box = patch_box(place)
    margins = (box[2] - box[0]) * np.array([-1, -1, 1, 1])
    x0, y0, x1, y1 = np.rint(box + margins).astype(int).tolist()
    crop = faded.crop((x0, y0, x1, y1)).resize((SIDE - 2, SIDE - 2), Image.Resampling.BICUBIC)
    return ImageOps.expand(oriented(crop, place), 1, "black")


def heat_map(log_ratio: Doubles) -> Image.Image:
    """Show a grid from -20 (blue) through white to 20 (red)."""
    stops = [(30, 255, 200), (70, 255, 0), (200, 255, 20)]
    bands = [np.interp(log_ratio, (-HEAT_LIMIT, 0, HEAT_LIMIT), band) for band in stops]
    return _enlarged(Image.fromarray(np.stack(bands, axis=-1).astype(np.uint8)))


def grey_map(values: Doubles) -> Image.Image:
    """Show a grid from 0 (white) to 1 (black)."""
    return _enlarged(Image.fromarray((255 * (1 - values.clip(0, 1))).astype(np.uint8)))


def _enlarged(grid: Image.Image) -> Image.Image:
    size = grid.width * CELL, grid.height * CELL
    return ImageOps.expand(grid.convert("RGB").resize(size, Image.Resampling.NEAREST), 1, "grey")


def colours(features: Floats) -> Image.Image:
    """Draw (row, column, 31) projected tokens by their three leading components."""
    return _enlarged(Image.fromarray((features[..., :3] * 640).clip(0, 255).astype(np.uint8)))


def glyphs(features: Floats) -> Image.Image:
    """Draw (row, column, 31) HOG features as the usual glyphs: a stroke per edge orientation."""
    y, x = np.mgrid[:_GLYPH, :_GLYPH] - _GLYPH // 2
    angles = np.radians(20 * np.arange(9))[:, None, None]
    strokes = np.clip(1 - np.abs(x * np.cos(angles) + y * np.sin(angles)), 0, 1)
    unsigned = features[..., 18:27]
    strength = np.maximum(unsigned - unsigned.mean(axis=-1, keepdims=True), 0)
    drawn = np.einsum("rco,oyx->rycx", strength, strokes).reshape(len(features) * _GLYPH, -1)
    scaled = drawn / max(float(np.percentile(drawn, 99.5)), 1e-6)
    return Image.fromarray((255 * scaled.clip(0, 1)).astype(np.uint8)).convert("RGB")


def warped(picture: Image.Image, place: Place, alignment: Alignment, index: int) -> Doubles:
    """Warp predictor `index` into the query's frame, as (height, width, 3) at 8 pixels per cell.

    The cells' means are interpolated. Pixels of unknown cells, or beyond the predictor, are NaN.
    """
    known = alignment.as_grid(alignment.known)
    inside = known.repeat(CELL, axis=0).repeat(CELL, axis=1)
    wanted = (np.argwhere(inside).T + 0.5) / CELL - 0.5
    # Shifts are interpolated, not positions, so that the map holds out to the rim.
    shifts = alignment.as_grid(alignment.fields[index]).T[:2] - np.indices(known.T.shape)
    *sums, weights = (
        ndimage.map_coordinates(plane.T * known, wanted, order=1, mode="nearest")
        for plane in (*shifts, np.ones(known.T.shape))
    )
    cells = (wanted[::-1] + np.array(sums) / weights).T
    x, y = to_pixels(cells, place, alignment.predictor_shapes[index][1]).T - 0.5
    result = np.full((*inside.shape, 3), np.nan)
    for band, values in enumerate(picture.split()):
        plane = np.asarray(values, dtype=np.float64)
        result[inside, band] = ndimage.map_coordinates(plane, [y, x], order=1, cval=np.nan)
    return result


def average(layers: list[Doubles]) -> Image.Image:
    """Average `warped` predictors where they have pixels; white where none has."""
    counts = np.isfinite(layers).sum(axis=0)
    mean = np.where(counts > 0, np.nansum(layers, axis=0) / np.maximum(counts, 1), 255)
    return ImageOps.expand(Image.fromarray(np.rint(mean).astype(np.uint8)), 1, "grey")
