"""Pictures of each context prediction stage's output, for `findling inspect` and the report."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from PIL import Image

from findling.pipeline.methods.context import drawing
from findling.pipeline.output.sheet import COLUMNS, SIDE, Panel, Row, draw_sheet, fitted
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.context import masks
from findling.stages.context.alignment import HitView, generate
from findling.stages.context.growth import (
    Cluster,
    ClusterGrower,
    Member,
    cluster_rows,
    member_images,
    read_clusters,
)
from findling.stages.context.halving import Verify
from findling.stages.context.hog import Pyramids
from findling.stages.context.pyramid import Place, as_places
from findling.stages.context.stuff import StuffModel
from findling.stages.context.verification import Verification
from findling.storage_schemas.errors import DamagedError, FindlingError
from findling.storage_schemas.schemas import context as arrays
from findling.storage_schemas.schemas.categories import GROUP_CATEGORY

_SHOWN_CLUSTERS = 12
_GENERATED_CLUSTERS = 4
_SHOWN_RINGS = (1, 2, 12)
_SHOWN_PREDICTORS = 3
_GENERATED_RINGS = 10
_LARGEST_SHOWN_WEIGHT = 0.3


def context_rows(snapshot: Snapshot, image_id: int, picture: Image.Image) -> Iterator[Row]:
    drawer = _FigureDrawer(snapshot)
    levels = drawer.pyramids.whole(image_id)
    if not levels:
        yield Row("hog: too small or too plain to have a patch", [Panel(picture, "")])
        return
    gate = drawing.grey_map(levels[0].gate.astype(np.float64))
    panels = [Panel(picture, ""), Panel(fitted(gate), "cells with texture, in black")]
    for index in range(0, len(levels), 8):
        panels.append(Panel(fitted(drawing.glyphs(levels[index].features)), f"level {index}"))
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
    boxes = drawing.boxed(drawer.picture(image_id), as_places(places[own]))
    yield Row(f"seeds: {len(own)}", [Panel(fitted(boxes), "")])
    if len(own) and "retrieval" in snapshot.finished:
        unit = snapshot.table("retrieval")[0]
        hits = as_places(unit.read(arrays.HIT_PLACE, own[:1])[0, :COLUMNS])
        scores = unit.read(arrays.HIT_SCORE)[own[0], :COLUMNS]
        panels = [Panel(drawer.hit(hit), f"{s:.2f}") for hit, s in zip(hits, scores, strict=True)]
        yield Row("retrieval: the first seed and its best hits", panels)


def _verification_rows(drawer: "_FigureDrawer", image_id: int) -> Iterator[Row]:
    grown = drawer.snapshot.table("verification")
    own = member_images(grown) == image_id
    if not own.any():
        yield Row("verification: no surviving cluster has verified a patch of this image", [])
        return
    scores = np.where(own, grown.read(arrays.MEMBER_SCORE), -np.inf)
    row, index = divmod(int(scores.argmax()), scores.shape[1])
    cluster = next(read_clusters(grown, cluster_rows(grown)[[row]]))
    yield from drawer.progress(cluster, cluster.members[index])
    yield drawer.members(cluster, "its cluster")
    yield drawer.generated(cluster, "generative mode")


class _FigureDrawer:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.pyramids = Pyramids(snapshot.images)
        self._settings = Verify(**snapshot.record.settings[Verify.name])
        self._pictures: dict[int, Image.Image] = {}

    @cached_property
    def _stuff(self) -> StuffModel:
        return StuffModel.read(self.snapshot.table("stuff"))

    def picture(self, image: int) -> Image.Image:
        """Return the image at pyramid level 0, or a grey one if its file can no longer be read."""
        if image not in self._pictures:
            size = self.pyramids.working_size(image)
            try:
                read = self.snapshot.picture(image, self.snapshot.key(image), min(size))
            except DamagedError:
                raise
            except FindlingError:
                read = Image.new("RGB", size, "grey")
            self._pictures[image] = read.resize(size, Image.Resampling.BILINEAR)
        return self._pictures[image]

    def hit(self, place: Place) -> Image.Image:
        boxed = drawing.boxed(self.picture(place.image), [place])
        return fitted(drawing.oriented(boxed, place))

    def members(self, cluster: Cluster, title: str) -> Row:
        panels = []
        for member in cluster.best_members()[:COLUMNS]:
            place = cluster.hits[member.hit]
            mask = masks.member_mask(place, member.maps)
            shown = drawing.masked_member(self.picture(place.image), place, mask, SIDE)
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
        heat = drawing.heat_map(state.alignment.as_grid(state.log_ratio))
        panels = [Panel(fitted(heat), "log ratio: red thing, blue stuff")]
        for index, place in shown.items():
            layer = drawing.warped(self.picture(place.image), place, state.alignment, index)
            panels.append(Panel(fitted(drawing.average([layer])), "warped to the query"))
        return Row(f"after ring {state.rings}: score {state.score:.0f}", panels)

    def generated(self, cluster: Cluster, title: str) -> Row:
        best = cluster.best_members()[: self._settings.predictors]
        places = [cluster.hits[member.hit] for member in best]
        levels = self.pyramids.levels(places)
        views = [HitView.of(*pair, self._stuff) for pair in zip(levels, places, strict=True)]
        features, alignment = generate(views, self._stuff, _GENERATED_RINGS)
        layers = [
            drawing.warped(self.picture(place.image), place, alignment, index)
            for index, place in enumerate(places)
        ]
        panels = [Panel(self.hit(place), "predictor") for place in places[: COLUMNS - 2]]
        panels.append(Panel(fitted(drawing.glyphs(features)), "generated HOG"))
        panels.append(Panel(fitted(drawing.average(layers)), f"mean of {len(places)} warped"))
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
        panels.append(Panel(fitted(drawing.grey_map(alignment.as_grid(flat))), caption))
    return Row("at the end, from 0 (white) to 1 (black)", panels)
