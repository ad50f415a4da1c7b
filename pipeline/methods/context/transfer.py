"""Keypoint transfer: runs the transfer stage on a store, then writes and scores its output."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Unpack

import numpy as np

from findling.pipeline.config import configure, recorded_settings
from findling.pipeline.methods.context import coco_keypoints
from findling.pipeline.methods.context.coco_keypoints import FoundKeypoint, TrueKeypoint
from findling.pipeline.methods.context.yolo_pose import write_yolo_pose
from findling.pipeline.operations.discover import choose_placement
from findling.pipeline.options import TransferOptions, takes_options
from findling.pipeline.output.files import refuse_foreign
from findling.pipeline.output.plot import require_matplotlib, write_curves
from findling.pipeline.progress import LogObserver
from findling.pipeline.results import results
from findling.pipeline.runner.launch import run_post_stage
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.annotations.pairing import pair_names
from findling.stages.context.keypoints import Transfer
from findling.storage_schemas.errors import UsageError, unknown
from findling.storage_schemas.fingerprint import fingerprint
from findling.storage_schemas.io.locations import Location, absolute, local_path
from findling.storage_schemas.schemas import context as arrays
from findling.storage_schemas.schemas.common import GEOMETRY, KEY
from findling.storage_schemas.schemas.spec import Arrays
from findling.storage_schemas.tables import Table

TOLERANCES = (0.1, 0.05)
FORMATS = ("coco", "yolo")


@dataclass(frozen=True)
class PrecisionRecall:
    """Recall and precision in percent, after each keypoint in order of falling score."""

    recall: list[float]
    precision: list[float]

    def area(self, up_to_recall: float = 100.0) -> float:
        """Return the area under the curve up to a recall, in percent and not rescaled."""
        gains = np.diff(np.minimum(self.recall, up_to_recall), prepend=0)
        return float(gains @ self.precision / 100)


def precision_recall(
    found: Sequence[FoundKeypoint], truth: Sequence[TrueKeypoint], tolerance: float
) -> PrecisionRecall:
    """Match found keypoints to true ones by falling score, then by key (Doersch et al., 4.3).

    A keypoint is correct if the nearest true one with its label is still unmatched, and closer than
    `tolerance` times its object's longer side. All others, repeats included, are false.
    """
    candidates = defaultdict(list)
    for index, true in enumerate(truth):
        candidates[true.key, true.label].append(index)
    claimed: set[int] = set()
    recall, precision = [], []
    for count, guess in enumerate(sorted(found, key=lambda one: (-one.score, one.key)), 1):
        distances = [
            (math.hypot(truth[index].x - guess.x, truth[index].y - guess.y), index)
            for index in candidates[guess.key, guess.label]
        ]
        if distances:
            distance, nearest = min(distances)
            if distance < tolerance * truth[nearest].object_side:
                claimed.add(nearest)
        recall.append(100 * len(claimed) / len(truth))
        precision.append(100 * len(claimed) / count)
    return PrecisionRecall(recall, precision)


@dataclass(frozen=True)
class BaselineComparison:
    """Precision-recall beside the baseline, in percent. Both areas end at the lower recall."""

    tolerance: float
    """How far off a keypoint may be, as a share of the longer side of the object's box."""
    area: float
    baseline_area: float
    recall: float
    baseline_recall: float
    curve: PrecisionRecall
    baseline_curve: PrecisionRecall


@dataclass(frozen=True)
class TransferResult:
    labelled_images: int
    unused_labelled_images: int
    """Not in the store, or set aside there as copies or as blank."""
    target_images: int
    images_with_keypoints: int
    keypoints: int
    mirrors: bool
    """Whether the file's flip pairs let keypoints be carried to mirrored matches."""
    baseline: str
    """Its name: exemplar LDA, or for a store of tokens the nearest token."""
    scores: list[BaselineComparison]
    """One for each tolerance if labelled images were predicted from each other, else none."""


@takes_options
def transfer(
    store: Location, keypoints: Location, out: Location, **options: Unpack[TransferOptions]
) -> TransferResult:
    """Carry the keypoints of a COCO file to the store's other images, and write them to `out`.

    `format` is "coco", or "yolo" for a pose dataset that has the labelled images too.
    With `leave_one_out`, or if there are no other images, each labelled image is predicted from
    the rest instead, and scored beside a baseline; `plot` then gets the curves.
    A hit gives keypoints only if it verifies with more than `least_score`.
    """
    format, least_score, plot = options["format"], options["least_score"], options["plot"]
    if format not in FORMATS:
        raise unknown("format", format, FORMATS)
    if plot is not None:
        require_matplotlib("--plot")
    snapshot = Snapshot.of(store)
    if snapshot.record.method != "context":
        raise UsageError(
            f"Keypoints need the correspondences of `--method context`, and {snapshot.store.url} "
            f"was made by `--method {snapshot.record.method}`.",
            "Run `findling discover SOURCE STORE --method context` first.",
        )
    if not 0 <= least_score < np.inf:
        raise UsageError(f"--least-score cannot be {least_score}.", "Give 0 or more.")
    snapshot.manifest("categories")
    file = coco_keypoints.read_keypoints(local_path(keypoints, "--keypoints"))
    if format == "coco":
        refuse_foreign(absolute(out, "The output"), coco_keypoints.SIGNATURE)  # before any work
    images = _Images(snapshot)
    truth = images.true_keypoints(file)
    labelled = {point.key for point in truth}
    leave_one_out = options["leave_one_out"] or len(labelled) == len(images.ids)
    if plot is not None and not leave_one_out:
        raise UsageError("--plot draws the scores of --leave-one-out.", "Give both, or neither.")
    targets = [key for key in images.ids if (key in labelled) == leave_one_out]

    task = images.task(truth, file.mirrored, targets)
    digest = fingerprint([values.tolist() for values in task.values()])
    configuration = configure("context", recorded_settings(snapshot.record))
    stage = Transfer(task, digest, least_score, leave_one_out)
    placement, observer = choose_placement(options), options["observer"] or LogObserver()
    manifest = run_post_stage(snapshot, configuration, stage, placement, observer)

    found = images.predicted_keypoints(snapshot.store.table(manifest, "guesses"))
    if format == "coco":
        sizes = {key: images.size(key) for key in targets}
        coco_keypoints.write_keypoints(out, file.categories, sizes, found)
    else:
        poses = [FoundKeypoint(*point[:4], 1, point.object) for point in truth]
        poses += [point for point in found if point.key not in labelled]
        write_yolo_pose(results.open(store), absolute(out, "The output"), file, poses)
    scores = []
    if leave_one_out:
        baseline = images.predicted_keypoints(snapshot.store.table(manifest, "baseline"))
        scores = [_compare(found, baseline, truth, tolerance) for tolerance in TOLERANCES]
    if plot is not None:
        curves = {"context prediction": scores[0].curve, images.baseline: scores[0].baseline_curve}
        points = {name: (curve.recall, curve.precision) for name, curve in curves.items()}
        write_curves(plot, "recall (%)", "precision (%)", points)
    return TransferResult(
        labelled_images=len(labelled),
        unused_labelled_images=len({point.key for point in file.keypoints}) - len(labelled),
        target_images=len(targets),
        images_with_keypoints=len({point.key for point in found}),
        keypoints=len(found),
        mirrors=max(file.mirrored) >= 0,
        baseline=images.baseline,
        scores=scores,
    )


def _compare(
    found: list[FoundKeypoint],
    baseline: list[FoundKeypoint],
    truth: list[TrueKeypoint],
    tolerance: float,
) -> BaselineComparison:
    ours, theirs = (precision_recall(points, truth, tolerance) for points in (found, baseline))
    recalls = max(ours.recall, default=0.0), max(theirs.recall, default=0.0)
    areas = ours.area(min(recalls)), theirs.area(min(recalls))
    return BaselineComparison(tolerance, *areas, *recalls, ours, theirs)


class _Images:
    """The images that the run used; converts between their full size and pyramid level 0."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._keys: list[str] = snapshot.catalog.read(KEY).tolist()
        used = snapshot.table("duplicates").read(arrays.ROSTER).tolist()
        self.baseline = "exemplar LDA"
        if snapshot.record.settings["hog"].get("features") == "dinov2":  # copies have tokens too
            used = np.flatnonzero(snapshot.images.read(arrays.TOKEN_COUNT)).tolist()
            self.baseline = "nearest token"
        self.ids: Mapping[str, int] = {self._keys[image]: image for image in used}
        self._sizes = snapshot.images.read(GEOMETRY)[:, :2]
        self._scales = self._sizes / np.maximum(snapshot.images.read(arrays.WORKING_SIZE), 1)

    def size(self, key: str) -> tuple[int, int]:
        width, height = self._sizes[self.ids[key]].tolist()
        return width, height

    def true_keypoints(self, file: coco_keypoints.KeypointFile) -> list[TrueKeypoint]:
        """Return the file's keypoints that lie in these images, under their keys."""
        names = sorted({point.key for point in file.keypoints})
        keys = {names[i]: self._keys[j] for i, j in pair_names(names, self._keys).items()}
        keys = {name: key for name, key in keys.items() if key in self.ids}
        if not keys:
            raise UsageError(
                f"No image with keypoints is in use in the store: the file begins with "
                f"{names[0]!r}, the store with {min(self.ids)!r}.",
                "Images are matched by relative path, then by file name without its suffix.",
            )
        for name, key in keys.items():
            if file.sizes.get(name, self.size(key)) != self.size(key):
                raise UsageError(
                    "The keypoints of {} were placed on {:g}×{:g} pixels, and upright it has "
                    "{}×{}.".format(name, *file.sizes[name], *self.size(key)),
                    "Scale or turn them to fit, or remove that image's annotations.",
                )
        return [
            point._replace(key=keys[point.key]) for point in file.keypoints if point.key in keys
        ]

    def task(self, truth: list[TrueKeypoint], mirrored: list[int], targets: list[str]) -> Arrays:
        image_ids = np.array([self.ids[point.key] for point in truth])
        values = (
            image_ids,
            np.array([point.label for point in truth]),
            np.array([(point.x, point.y) for point in truth]) / self._scales[image_ids],
            np.array([point.object for point in truth]),
            np.array(mirrored),
            np.array([self.ids[key] for key in targets]),
        )
        return dict(zip(arrays.TRANSFER_TASK, values, strict=True))

    def predicted_keypoints(self, table: Table) -> list[FoundKeypoint]:
        image_ids, objects, labels, points, scores = (table.read(spec) for spec in arrays.GUESSES)
        rows = image_ids, labels, points * self._scales[image_ids], scores, objects
        return [
            FoundKeypoint(self._keys[image], label, x, y, score, number)
            for image, label, (x, y), score, number in zip(*(r.tolist() for r in rows), strict=True)
        ]
