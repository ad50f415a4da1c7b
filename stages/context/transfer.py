"""Stage, run by `findling transfer`: transfer keypoints from labelled images to target images."""

from collections.abc import Iterable, Sequence
from dataclasses import InitVar, dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from findling.stages.context import keypoints
from findling.stages.context.duplicates import Collection, Purpose
from findling.stages.context.growth import ClusterGrower, patches_at, read_clusters
from findling.stages.context.halving import Verify
from findling.stages.context.hog import Pyramids
from findling.stages.context.keypoints import Guess, KnownKeypoints
from findling.stages.context.pyramid import Place, as_places
from findling.stages.context.retrieval import NO_HIT, keep_top, search
from findling.stages.context.seeds import sample_patches
from findling.stages.context.stuff import StuffModel
from findling.stages.context.whitening import Whiten, Whitening
from findling.stages.protocol import Stage, StageContext
from findling.storage_schemas.schemas import context as arrays
from findling.storage_schemas.schemas.spec import Arrays, ArraySpec
from findling.storage_schemas.tables import Table, spans
from findling.storage_schemas.units import TaskOutput

_UNIT_VERIFICATIONS = 48
_BASELINE_PATCHES = 50
_BASELINE_MATCHES = 20
_BASELINE_UNIT_IMAGES = 16
_LDA_RIDGE = 0.01


@dataclass(frozen=True)
class Transfer(Stage):
    """Verify every hit in the target images, and carry keypoints along the warps."""

    name: ClassVar[str] = "transfer"
    version: ClassVar[int] = 1
    inputs: ClassVar[tuple[str, ...]] = ("hog", "duplicates", "stuff", "verification", "clusters")
    outputs: ClassVar[tuple[ArraySpec, ...]] = (*arrays.TRANSFER_TASK, *arrays.GUESSES)

    task: InitVar[Arrays]
    """`TRANSFER_TASK`: the known keypoints, and the images to predict."""
    task_digest: str
    verification: Verify
    """The verification settings with which the store was made."""
    least_score: float
    """A hit gives keypoints only if its unclipped score is above this, which must be 0 or more."""
    baseline: bool
    """Whether also to run the paper's exemplar-LDA baseline."""
    seed: int

    def __post_init__(self, task: Arrays) -> None:
        object.__setattr__(self, "_task", task)  # not a field, since fields are settings

    def run(self, ctx: StageContext) -> Table:
        task = ctx.put("task", [TaskOutput(vars(self)["_task"])])
        collection = Collection.of(ctx)
        targets = task.rows(arrays.TARGETS)
        if self.baseline:
            lda = Whiten("lda", _LDA_RIDGE, seed=self.seed).learn(ctx, collection, scratch=True)
            by_boxes = partial(_by_boxes, collection, lda, task, self.seed)
            ctx.map("baseline", by_boxes, spans(targets, _BASELINE_UNIT_IMAGES))
        clusters = ctx.table("clusters")
        count, hits, _ = clusters[0].metadata.shapes[arrays.CLUSTER_HITS.name]
        units = spans(targets, max(1, _UNIT_VERIFICATIONS * len(collection) // (count * hits)))
        tables = collection.hog, ctx.table("stuff"), ctx.table("verification"), clusters, task
        return ctx.map(
            "guesses", partial(_by_warps, self.verification, self.least_score, *tables), units
        )


def _labels(task: Table) -> KnownKeypoints:
    return KnownKeypoints(*(task.read(spec) for spec in arrays.KNOWN_KEYPOINTS))


def _by_warps(
    settings: Verify,
    least_score: float,
    hog: Table,
    stuff_table: Table,
    grown: Table,
    ranking: Table,
    task: Table,
    positions: range,
) -> TaskOutput:
    known, targets = _labels(task), task.read(arrays.TARGETS)[positions].tolist()
    pyramids, stuff, labelled = (
        Pyramids(hog),
        StuffModel.read(stuff_table),
        set(known.images.tolist()),
    )
    wanted = np.isin(ranking.read(arrays.CLUSTER_HITS)[..., 0], targets)
    with_hits = np.flatnonzero(wanted.any(axis=1))
    per_hit: dict[int, list[keypoints.HitKeypoints]] = {image: [] for image in targets}
    clusters = read_clusters(grown, ranking.read(arrays.CLUSTER_ROW)[with_hits])
    for row, cluster in zip(with_hits, clusters, strict=True):
        grower = ClusterGrower(cluster, pyramids, stuff, settings)
        for query in np.flatnonzero(wanted[row]).tolist():
            verified = [member.hit for member in cluster.best_members()]
            ranked = dict.fromkeys([*verified, *range(len(cluster.hits))])
            predictors = [hit for hit in ranked if hit != query][: settings.predictors]
            places = [cluster.hits[hit] for hit in predictors]
            if labelled.isdisjoint(place.image for place in places):
                continue
            done = grower.start(query, predictors, cluster.members).run()
            if done.unclipped_score > least_score:
                place = cluster.hits[query]
                per_hit[place.image].append(keypoints.transfer_by_warps(done, place, places, known))
    return _guess_output(
        (image, keypoints.merge_hits(per_hit[image], pyramids.working_size(image)))
        for image in targets
    )


def _by_boxes(
    collection: Collection, model: Table, task: Table, seed: int, positions: range
) -> TaskOutput:
    """Run the exemplar-LDA baseline on some targets, searching only the labelled images."""
    known, targets = _labels(task), task.read(arrays.TARGETS)[positions].tolist()
    pyramids, lda = Pyramids(collection.hog), Whitening.read(model)
    roster = collection.images(range(len(collection)))
    patches = [
        Place(image, *found)
        for at in map(roster.index, targets)
        for image, levels, rng in collection.draw(range(at, at + 1), seed, Purpose.BASELINE)
        for found in sample_patches(levels, _BASELINE_PATCHES, rng).tolist()
    ]
    own_images = np.array([patch.image for patch in patches])
    labelled = np.array(roster)[np.isin(roster, known.images)].tolist()
    mirrors = bool((known.mirrored >= 0).any())
    hits = search(patches_at(pyramids, patches), own_images, pyramids, labelled, lda, mirrors)
    scores, places = keep_top(hits, _BASELINE_MATCHES)
    proposals: dict[int, list[tuple[Place, list[Guess]]]] = {image: [] for image in targets}
    for patch, found, strengths in zip(patches, places, scores, strict=True):
        real = strengths > NO_HIT
        matches = zip(as_places(found[real]), strengths[real].tolist(), strict=True)
        proposals[patch.image].append((patch, keypoints.transfer_by_boxes(patch, matches, known)))
    return _guess_output(
        (image, [[guess] for guess in keypoints.suppress_in_boxes(proposals[image])])
        for image in targets
    )


def _guess_output(images: Iterable[tuple[int, Sequence[Sequence[Guess]]]]) -> TaskOutput:
    rows = np.array(
        [
            (image, number, *guess)
            for image, objects in images
            for number, guesses in enumerate(objects)
            for guess in guesses
        ]
    ).reshape(-1, 6)
    columns = rows[:, 0], rows[:, 1], rows[:, 2], rows[:, 3:5], rows[:, 5]
    return TaskOutput(dict(zip(arrays.GUESSES, columns, strict=True)), {"keypoints": len(rows)})
