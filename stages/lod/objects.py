"""Stage: each image's candidates under their final scores, as the table that all methods share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Annotated

import numpy as np
from pydantic import Field

from findling.stages.instances import Instances
from findling.stages.lod.calibration import Scorer
from findling.stages.lod.candidates import SPECS, with_crops
from findling.stages.lod.incremental import PerImageTask, map_incrementally
from findling.stages.lod.links import nodes_of
from findling.stages.lod.stored import TOKEN_LEVELS, unpack_candidates
from findling.stages.lod.teaching import classifier as ridge
from findling.stages.lod.teaching.classifier import IMAGE_SPECS, Classifier, Guesses
from findling.stages.lod.teaching.labels import Labels, with_own_boxes
from findling.stages.protocol import Array, Arrays, Stage, StageContext, Table, Unit
from findling.stages.sampling import span_for
from findling.storage_schemas.schemas import lod as stored
from findling.storage_schemas.schemas.common import GEOMETRY, HASHES, OBJECT_ARRAYS


class Objects(Stage):
    """Score each image's candidates, and keep them best first."""

    name = "objects"
    version = 5
    supports_inference = True
    inputs = ("labels", "features", "candidates", "ranking", "calibration", "classes")
    outputs = (*OBJECT_ARRAYS, stored.OBJECT_CLASS, stored.MADE_FROM)

    least_score: Annotated[
        float, Field(gt=0, lt=1, description="Weaker candidates are not kept.")
    ] = 0.002

    def run(self, ctx: StageContext) -> Table:
        candidates, models = ctx.table("candidates"), Models.of(ctx.table)
        # A frozen run's ranking is of the collection as it was, or absent if it was damaged.
        ranking = ctx.table("ranking") if ctx.has_input("ranking") else None
        compute = partial(_objects, self, models, (ctx.images, candidates, ranking))
        specs = [spec for spec in self.outputs if spec.counts]
        task = PerImageTask(compute, specs, candidates, stored.MADE_FROM, models.paths)
        return map_incrementally(ctx, "objects", task, span_for(candidates.rows(stored.MADE_FROM)))

    def select(self, image: Arrays, guessed: Guesses) -> Instances:
        """`image` holds its rows of the candidates' `SPECS`, and of `GEOMETRY`."""
        found, (width, height, _) = unpack_candidates(image), image[GEOMETRY].tolist()
        if not len(found):
            return replace(found, categories=guessed.classes)
        crops = image[stored.CANDIDATE_CROP]
        embeddings = with_crops(found.embeddings, crops, found.boxes, (width, height))
        boxes = np.rint(found.boxes)
        # An image can have fewer pixels than patches.
        boxes[:, :2] = np.minimum(boxes[:, :2], [width - 1, height - 1])
        boxes[:, 2:] = np.maximum(boxes[:, 2:], boxes[:, :2] + 1)
        found = replace(found, boxes=boxes, embeddings=embeddings)[guessed.rows]
        found = replace(found, scores=guessed.scores, categories=guessed.classes)
        return found[guessed.scores >= self.least_score].best_first()


@dataclass(frozen=True)
class Models:
    """What turns an image's candidates into its objects. Each part is read when first needed."""

    calibration: Unit
    classes: Table
    stored_labels: Unit

    @classmethod
    def of(cls, table: Callable[[str], Table]) -> "Models":
        return cls(table("calibration")[0], table("classes"), table("labels")[0])

    @property
    def paths(self) -> str:
        """A unit's path holds the hash of all that it was made from."""
        return " ".join(unit.metadata.path for unit in (self.calibration, *self.classes))

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer.read(self.calibration)

    @cached_property
    def _taught(self) -> tuple[Classifier, Labels]:
        return Classifier.read(self.classes[0]), Labels.read(self.stored_labels)

    def objects(self, stage: Objects, image: Arrays, ranked: Arrays | None = None) -> Instances:
        """`image` holds its `IMAGE_SPECS` and `SPECS`, and `ranked` any rows in the ranking."""
        # A head that was taught knows better than recurrence does what is wanted.
        is_taught = self.classes.total("has_head")
        scores = image[stored.CANDIDATE_CONFIDENCE] if is_taught else self._scores(image, ranked)
        if not self.classes:
            rows = np.arange(len(scores))
            return stage.select(image, Guesses(rows, np.full(len(rows), -1), scores))
        classifier, labels = self._taught
        odds = scores / (ridge.EVEN_CONFIDENCE if is_taught else ridge.EVEN_SCORE)
        guessed = ridge.guesses(odds, *classifier.predict(ridge.examples_of(image)))
        ids = np.array(list(labels.names))[guessed.classes]
        found = stage.select(image, guessed._replace(classes=ids))
        return with_own_boxes(found, labels.of(image[HASHES][1]))

    def _scores(self, image: Arrays, ranked: Arrays | None) -> Array:
        if ranked and _is_same(ranked, image):
            evidence = ranked[stored.SUPPORT], ranked[stored.AFFINITY]
            return self._scorer.scores(nodes_of(image), *evidence)
        return self._scorer.scores_of_new(nodes_of(image))


def _objects(
    stage: Objects,
    models: Models,
    tables: tuple[Table, Table, Table | None],
    ids: range,
    rows: Sequence[int],
) -> Iterator[Arrays]:
    images, candidates, ranking = tables
    about, ranked = images.each_image(IMAGE_SPECS, ids), []
    seen = candidates.each_image((*SPECS, stored.MADE_FROM), ids)
    if ranking and (known := ids[: max(ranking.rows(stored.MADE_FROM) - ids.start, 0)]):
        ranked = ranking.each_image((stored.SUPPORT, stored.AFFINITY, stored.MADE_FROM), known)
    for row in rows:
        found = models.objects(stage, {**about[row], **seen[row]}, *ranked[row : row + 1])
        yield {**found.to_arrays(TOKEN_LEVELS), stored.OBJECT_CLASS: np.asarray(found.categories)}


def _is_same(ranked: Arrays, image: Arrays) -> bool:
    has_all = len(ranked[stored.SUPPORT]) == len(image[stored.CANDIDATE_BOX])
    return has_all and bool(ranked[stored.MADE_FROM] == image[stored.MADE_FROM])
