"""Stage: learns the scale and the boxes of the user's objects, by fine-tuning the head."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from findling.stages.ingest.reading import SourceImages
from findling.stages.lod.candidates import Candidates, CloserLook
from findling.stages.lod.detector import Detector, Picture
from findling.stages.lod.features import Features
from findling.stages.lod.pyramid import MAX_DEPTH, Scale
from findling.stages.lod.scale import read_scale
from findling.stages.lod.stored import no_candidates
from findling.stages.lod.teaching.classifier import IMAGE_SPECS, examples_of, no_examples, to_arrays
from findling.stages.lod.teaching.labels import Kind, Labels, wanted
from findling.stages.lod.tiles import sides_in_patches, tile_side, zoom
from findling.stages.lod.tuning import tuned_head
from findling.stages.protocol import Stage, StageContext, Table, TaskOutput, Unit, spans
from findling.stages.sampling import span_for
from findling.storage_schemas.errors import SourceFileError
from findling.storage_schemas.fingerprint import hash64
from findling.storage_schemas.schemas import lod as stored
from findling.storage_schemas.schemas.common import GEOMETRY, HASHES, STATUS, Status
from findling.storage_schemas.schemas.spec import Array, Arrays

MAX_IMAGES = 128
MIN_PATCHES = 1.8
"""Tiles go down until three quarters of the labelled objects are this large."""
VIEWS_A_BOX = 32
"""With few boxes, more views would only teach them by heart."""
TRIAL_VIEWS, TRIAL_TILES = 1 / 3, 128
"""A trial's head gets this share of the views, and is tried on about this many tiles."""


class Teaching(Stage):
    """Fine-tune the head on the boxes that the user drew. It stands until those change.

    Two lesser heads each learn from half of the fully labelled images, and are tried on the other
    half. What they find there shows the next stages how the head does on images that are new to it.
    """

    name = "teaching"
    version = 1
    fixed_cost = True
    inputs = ("catalog", "labels", "features", "scale", "tuning")
    backed_up = ("head",)
    outputs = (stored.TUNED_HEAD, stored.SCALE, *stored.EXAMPLE_ARRAYS)

    views: Annotated[
        int, Field(ge=2, le=1024, description="The most windows to learn boxes from.")
    ] = 384
    seed: Annotated[int, Field(ge=0, description="Follows --seed.")] = 0

    def summary(self, result: Table) -> str:
        if not tuned_head(result):
            return ""
        return f"the head has learnt your boxes, at depth {read_scale(result).depth}"

    def run(self, ctx: StageContext) -> Table:
        stored_labels, scale = ctx.table("labels")[0], ctx.table("scale")
        rows = Labels.read(stored_labels).rows
        drawn = wanted(rows[rows["kind"] == Kind.DRAWN])
        complete = np.unique(rows["content"][rows["kind"] == Kind.COMPLETE])
        # Classes have no part in it, so that a change of classes reads no image.
        parts = (drawn["content"], drawn["box"], complete, np.array(scale.total("network")))
        lesson = hash64(b"".join(part.tobytes() for part in parts)) >> 12
        earlier = ctx.previous("head")
        if len(drawn) and earlier and earlier.total("lesson") == lesson:
            return ctx.keep("head")
        contents = np.concatenate([np.unique(drawn["content"]), complete])
        contents = np.array(list(dict.fromkeys(contents))[:MAX_IMAGES], np.uint64)
        images = _find_images(ctx, contents) if len(drawn) else np.zeros((0, 3), int)
        start = tuned_head(ctx.table("tuning"))
        # As in a store that `--like` made, the head is all that is left of the absent images.
        can_go_on = len(drawn) and earlier and earlier.total("network") == scale.total("network")
        if earlier and can_go_on and len(images) < len(contents):
            start = tuned_head(earlier) or start
            if not len(images):
                return ctx.keep("head")
        detector = replace(ctx.stage(Features).detector(), tuned_head=start)
        if not len(images):
            return ctx.put("head", [TaskOutput(_arrays(no_examples(detector.channels)))])
        task = _Task(self, SourceImages.of(ctx), detector, stored_labels, images, read_scale(scale))
        stats = {"lesson": lesson, "network": scale.total("network")}
        return ctx.map("head", partial(task.run, stats), [None, 0, 1])


def _arrays(trial: Array, head: bytes = b"", scale: Sequence[int] = ()) -> Arrays:
    learnt = {stored.TUNED_HEAD: np.frombuffer(head, np.uint8), stored.SCALE: np.array(scale)}
    return {**learnt, **to_arrays(trial)}


def _find_images(ctx: StageContext, contents: Array) -> Array:
    """Return `SAMPLE_IMAGE` rows for these hashes, by rising hash. Of copies, one is enough."""
    ids = ctx.images.rows(STATUS)
    find = partial(_find, ctx.images, contents)
    found = ctx.map("find", find, spans(ids, span_for(ids)), scratch=True)
    firsts = np.unique(found.read(stored.EXAMPLE_CONTENT), return_index=True)[1]
    return np.asarray(found.read(stored.SAMPLE_IMAGE)[firsts])


def _find(images: Table, contents: Array, ids: range) -> TaskOutput:
    rows = np.array(ids)
    own = images.at(HASHES, rows)[:, 1]
    is_wanted = np.isin(own, contents) & (images.at(STATUS, rows) == Status.OK)
    found = np.column_stack([rows, images.at(GEOMETRY, rows)[:, :2]])[is_wanted]
    return TaskOutput({stored.SAMPLE_IMAGE: found, stored.EXAMPLE_CONTENT: own[is_wanted]})


@dataclass(frozen=True)
class _Task:
    stage: Teaching
    source: SourceImages
    detector: Detector
    labels: Unit
    images: Array
    scale: Scale
    """As chosen without labels."""

    def run(self, stats: dict[str, float], half: int | None) -> TaskOutput:
        """Learn the head from all the images, or else hold back one half as a trial."""
        from findling.stages.lod.training.supervised import Lesson, learn_boxes

        labels = Labels.read(self.labels)
        contents = self.source.images.at(HASHES, self.images[:, 0])[:, 1]
        rows = [labels.of(content) for content in contents]
        classes = wanted(labels.rows[labels.rows["kind"] == Kind.DRAWN])["class"]
        is_complete = np.array([labels.is_complete(each, classes) for each in contents])
        scale = self._scale(rows, bool(is_complete.any()))
        share = (1 if scale.depth else 1 / 2) if is_complete.any() else 1 / 3
        views = min(math.ceil(share * self.stage.views), VIEWS_A_BOX * len(classes))
        # Alternate in the order of the images' classes, so that each half has every class.
        by_class = np.argsort([wanted(own)["class"].max(initial=-1) for own in rows], kind="stable")
        is_held = np.isin(np.arange(len(rows)), by_class[is_complete[by_class]][half or 0 :: 2])
        is_held &= half is not None
        if half is not None:
            views = round(TRIAL_VIEWS * views) * (is_complete.sum() > 1)
        taught = np.flatnonzero(~is_held)[:views]

        def lessons() -> Iterator[Lesson]:
            for place, picture in enumerate(self._pictures(taught, scale)):
                own, count = rows[taught[place]], len(range(place, views, len(taught)))
                crowds = own["box"][own["kind"] == Kind.CROWD]
                yield Lesson(picture, wanted(own), crowds, is_complete[taught[place]], count)

        head = learn_boxes(self.detector, lessons(), scale.depth, self.stage.seed)
        channels = self.detector.channels
        found = no_examples(channels)
        if head and half is None:
            return TaskOutput(_arrays(found, head.to_bytes(), scale), stats)
        tried = np.flatnonzero(is_held)[: -(-TRIAL_TILES // 4**scale.depth) if head else 0]
        detector, images = replace(self.detector, tuned_head=head), self.source.images
        closer = CloserLook(detector, scale, Candidates().max_objects, is_taught=True)
        for row, picture in zip(tried, self._pictures(tried, scale), strict=True):
            image = {spec: images.at(spec, self.images[row, :1])[0] for spec in IMAGE_SPECS}
            image |= closer.look(no_candidates(channels), picture)
            found = np.concatenate([found, examples_of(image)])
        return TaskOutput(_arrays(found))

    def _scale(self, rows: Sequence[Array], is_trusted: bool) -> Scale:
        """Mere examples can only deepen the tiles, since smaller objects may be wanted too."""
        views = (tile_side((width, height), 0) for _, width, height in self.images.tolist())
        sides = np.concatenate(list(map(sides_in_patches, (wanted(r)["box"] for r in rows), views)))
        small = np.quantile(sides, 0.25) if len(sides) else np.inf
        depth = sum(small * zoom(level) < MIN_PATCHES for level in range(MAX_DEPTH))
        return self.scale._replace(depth=int(max(depth, 0 if is_trusted else self.scale.depth)))

    def _pictures(self, rows: Array, scale: Scale) -> Iterator[Picture]:
        sides = np.full(len(rows), self.detector.shorter_side * zoom(scale.depth))
        pixels = self.source.read(self.images[rows, 0], sides) if len(rows) else ()
        for image, (_, width, height) in zip(pixels, self.images[rows].tolist(), strict=True):
            if isinstance(image, SourceFileError):
                raise image
            yield Picture(image, (width, height))
