"""Stage: learns which candidates are wanted, and their classes. It reads no image."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from findling.stages.boxes import pairwise_iou
from findling.stages.lod.teaching.examples import (
    CANDIDATE_SPECS,
    IMAGE_SPECS,
    examples_of,
    no_examples,
    read_examples,
    to_arrays,
)
from findling.stages.lod.teaching.fitting import NEAR_IOU, fit
from findling.stages.lod.teaching.labels import Labels
from findling.stages.lod.tuning import tuned_head
from findling.stages.protocol import Growth, Stage, StageContext
from findling.stages.sampling import span_for
from findling.storage_schemas.schemas import lod as stored
from findling.storage_schemas.schemas.common import HASHES, STATUS, Status
from findling.storage_schemas.schemas.spec import Array, ArraySpec
from findling.storage_schemas.tables import Table, spans
from findling.storage_schemas.units import TaskOutput, Unit

IMAGES_A_CLASS, UNLABELLED_IMAGES = 100, 100
OTHERS_AN_IMAGE = 40
"""Of an image's candidates that no label touches, the best ones are examples."""


@dataclass(frozen=True)
class Classes(Stage):
    """Fit a classifier to the candidates of the labelled images, and of some of the rest."""

    name: ClassVar[str] = "classes"
    version: ClassVar[int] = 1
    inputs: ClassVar[tuple[str, ...]] = ("labels", "features", "scale", "teaching", "candidates")
    outputs: ClassVar[tuple[ArraySpec, ...]] = (
        *stored.EXAMPLE_ARRAYS,
        *stored.CLASSIFIER_ARRAYS,
        stored.HELD_BACK,
    )

    @property
    def backed_up(self) -> tuple[str, ...]:
        return ("classifier",)

    def growth(self, stages: Sequence[Stage], sample: int, images: int) -> Growth:
        return Growth(1.0, sample / images)

    def run(self, ctx: StageContext) -> Table:
        labels, images, ids = ctx.table("labels"), ctx.images, ctx.images.rows(STATUS)
        if not labels.total("classes"):
            return ctx.put("classifier", [])
        chosen, share = _chosen(Labels.read(labels[0])), UNLABELLED_IMAGES / images.total("ok")
        draw = partial(_gather, labels[0], images, ctx.table("candidates"), chosen, share)
        gathered = ctx.map("examples", draw, spans(ids, span_for(ids)), scratch=True)
        earlier, network = ctx.previous("classifier"), ctx.table("scale").total("network")
        known = list(earlier) if earlier and earlier.total("network") == network else []
        learn = partial(_fit, labels[0], gathered, ctx.table("teaching"), known, network)
        return ctx.once("classifier", learn)


def _chosen(labels: Labels) -> Array:
    """Return the contents of some images of each class, the user's own boxes first."""
    rows = labels.rows[np.argsort(labels.rows["kind"], kind="stable")]
    by_class = (rows["content"][rows["class"] == each] for each in np.unique(rows["class"]))
    firsts = [list(dict.fromkeys(contents))[:IMAGES_A_CLASS] for contents in by_class]
    return np.unique(np.concatenate(firsts))


def _gather(
    stored_labels: Unit, images: Table, candidates: Table, chosen: Array, share: float, ids: range
) -> TaskOutput:
    labels, contents = Labels.read(stored_labels), images.at(HASHES, np.array(ids))[:, 1]
    is_wanted = np.isin(contents, chosen) | (contents / 2.0**64 < share)
    found = [no_examples(images[0].metadata.shapes[stored.CANDIDATE_TOKEN.name][1])]
    for row in np.flatnonzero(is_wanted & (images.at(STATUS, np.array(ids)) == Status.OK)):
        one = ids[row : row + 1]
        image = {
            **images.each_image(IMAGE_SPECS, one)[0],
            **candidates.each_image(CANDIDATE_SPECS, one)[0],
        }
        examples = examples_of(image)
        is_near = (pairwise_iou(examples["box"], labels.of(contents[row])["box"]) >= NEAR_IOU).any(
            axis=1
        )
        found.append(examples[is_near | ((~is_near).cumsum() <= OTHERS_AN_IMAGE)])
    return TaskOutput(to_arrays(np.concatenate(found)))


def _fit(
    stored_labels: Unit, gathered: Table, teaching: Table, known: Sequence[Unit], network: float
) -> TaskOutput:
    labels, examples = Labels.read(stored_labels), read_examples(gathered)
    if known:  # labelled images may have left the source, or have been those of another store
        old = read_examples(known)
        is_absent = ~np.isin(old["content"], examples["content"])
        examples = np.hstack(
            [examples, old[is_absent & np.isin(old["content"], labels.rows["content"])]]
        )
    classifier, held_back = fit(labels, examples, read_examples(teaching))
    stats = {"network": network, "has_head": tuned_head(teaching) is not None}
    return TaskOutput({**classifier.to_arrays(), stored.HELD_BACK: held_back}, stats)
