"""The `evaluate` function: reads predictions and truth, and computes every metric."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Unpack

import numpy as np
from pycocotools import mask as coco_mask

from findling.pipeline.evaluation import metrics
from findling.pipeline.evaluation.metrics import Pair
from findling.pipeline.evaluation.selection import ScoredImageCounts, select_images
from findling.pipeline.exports.labels import labels_of
from findling.pipeline.options import EvaluateOptions, takes_options
from findling.pipeline.output.plot import PurityCoverage, require_matplotlib
from findling.pipeline.registry import load_method, ranking_methods
from findling.pipeline.results import results
from findling.pipeline.snapshot.names import Names
from findling.pipeline.snapshot.objects import FoundImage, FoundObject
from findling.stages.annotations.masks import Rle, encode_rle, mask_from_box
from findling.stages.annotations.records import Annotation, LabelledImage
from findling.stages.annotations.truth import only_classes, read_predictions, read_truth
from findling.stages.average_precision import Overlaps, ap50
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.io.locations import Location, absolute, is_url, local_path


@dataclass(frozen=True, kw_only=True)
class Scores:
    """In percent. Class folders give `purity` and `categories`, and boxes give the others."""

    precision: float | None = None
    """Of the objects exported by default, whatever their class. So are the next two."""
    overall_recall: float | None = None
    f1: float | None = None
    named_f1: float | None = None
    """F1 with classes, once each category is named for its commonest. None without categories."""
    best_f1: float | None = None
    """F1 at the best threshold on the scores."""
    corloc: float | None = None
    ap50: float | None = None
    map50: float | None = None
    """The mean of `ap50_by_class`. None unless some prediction has the name of a true class."""
    ap50_by_class: dict[str, float] = field(default_factory=dict)
    mask_ap50: float | None = None
    """None unless both the predictions and the truth have masks."""
    ap50_where_masks: float | None = None
    """Box AP50, on only the images that `mask_ap50` uses."""
    odap50: float | None = None
    odap: float | None = None
    recall: dict[str, float] = field(default_factory=dict)
    """By class, of all candidates, whatever they score."""
    purity: float | None = None
    categories: int | None = None
    """How many groups purity was measured over; the uncategorised are one."""
    purity_coverage: PurityCoverage | None = None
    """Only for a store that `--method context` made."""
    images: ScoredImageCounts
    crowds_left_out: int = 0
    """COCO annotations with `iscrowd` 1 in the run's images, true or predicted."""
    notes: list[str] = field(default_factory=list)
    """What was left out or assumed, and what to do if that is wrong."""


@takes_options
def evaluate(
    predictions: Location,
    truth: Location | Sequence[Location],
    *,
    classes: Sequence[str] = (),
    **options: Unpack[EvaluateOptions],
) -> Scores:
    """Score a store, or a file of boxes, against one or more sources of truth.

    Precision, recall and F1 are of what a store exports by default: the objects that reach its
    label score. A file is taken to be an export already, so all of its boxes count.

    `map50` needs predictions that are named as the true classes are. `names` is a file that names,
    merges and drops a store's categories.

    With `count_crowds`, COCO annotations that have `iscrowd` 1 are objects like any other.

    A store of `--method context` also gets the purity and coverage of its best `clusters`, which
    are drawn in the SVG file `plot`.
    """
    plot, count_crowds = options["plot"], options["count_crowds"]
    if plot is not None:
        require_matplotlib("--plot")
    where = absolute(predictions, "The predictions")
    is_store = is_url(where) or os.path.isdir(where)
    found = results.open(where, names=options["names"]) if is_store else None
    if options["names"] is not None and not found:
        raise UsageError("--names is for the categories of a store.", "Leave --names out.")
    score_clusters = load_method(found.snapshot.record.method).purity_coverage if found else None
    if plot is not None and not score_clusters:
        raise UsageError(
            f"--plot needs a store of --method {ranking_methods()}.", "Leave --plot out."
        )
    truths = [truth] if isinstance(truth, str | os.PathLike) else truth
    paths = [local_path(path, "The truth") for path in truths]
    score = partial(
        score_predictions, classes=classes, images=options["images"], count_crowds=count_crowds
    )
    if not found:
        return score(Path(where), paths)
    scores = score(with_failures(found), paths, min_score=found.label_score, names=found.names)
    if not score_clusters:
        return scores
    wanted = read_truth(paths, count_crowds=count_crowds)
    wanted = only_classes(wanted, classes) if classes else wanted
    curves = score_clusters(found.snapshot, wanted, options["clusters"])
    if plot is not None:
        curves.plot(plot)
    return replace(scores, purity_coverage=curves)


def with_failures(found: results.Results) -> Iterator[FoundImage]:
    """Yield every image, and an empty one for each that failed, so that it counts as a miss."""
    yield from found.images()
    for file in found.files():
        if file.status == "failed":
            yield FoundImage(-1, file.key, 0, 0, ())


def score_predictions(
    predictions: Path | Iterable[FoundImage],
    truth: Sequence[str | Path],
    *,
    classes: Sequence[str] = (),
    images: Location | None = None,
    count_crowds: bool = False,
    min_score: float = -math.inf,
    names: Names | None = None,
) -> Scores:
    """Score a store's records, or a COCO JSON or box CSV file, against the `truth` paths.

    The images of the run that have truth are scored. A box CSV or a COCO results list does not say
    which images the run had, so it is taken to have had those in the folder `images`, or else all
    that have truth. `images` also supplies the sizes that YOLO truth needs. Precision, recall and
    F1 are of the predictions that score at least `min_score`.
    """
    true = read_truth(truth, count_crowds=count_crowds)
    if classes:
        true = only_classes(true, classes)
    if isinstance(predictions, Path):
        predicted, lists_every_image = read_predictions(predictions, true, count_crowds)
    else:
        with_masks = any(image.masks for image in true)
        predicted = [_as_labelled(image, names or Names(), with_masks) for image in predictions]
        lists_every_image = True
    folder = None if images is None else local_path(images, "--images")
    pairs, counts, crowds, notes = select_images(
        predicted, true, folder, lists_every_image, only_with_objects=bool(classes)
    )
    scores = Scores(images=counts, crowds_left_out=crowds, notes=notes)
    if true[0].boxes is not None:
        return _with_box_scores(scores, pairs, min_score)
    if not lists_every_image and not any(any(pair.predicted.classes) for pair in pairs):
        raise UsageError(
            "Class folders score categories, and the predictions have none.",
            "Add a `category` column, or give truth with boxes.",
        )
    best = [next(iter(pair.predicted.classes), "") for pair in pairs]
    groups = ["" if name in metrics.UNNAMED else name for name in best]
    labels = zip(groups, (pair.true.classes[0] for pair in pairs), strict=True)
    return replace(scores, purity=metrics.purity(labels), categories=len(set(groups)))


def _as_labelled(image: FoundImage, names: Names, with_masks: bool) -> LabelledImage:
    annotations = []
    for found in image.objects:
        mask = None
        if with_masks and found.box_mask is not None:
            # A store has millions of objects, so keep only the box and the compressed mask of each.
            bare = replace(found, embedding=np.zeros(0, np.float32), box_mask=None)
            mask = partial(_draw, bare, encode_rle(found.box_mask))
        annotations.append(Annotation(found.box, names.name(found.category), found.score, mask))
    return LabelledImage.of(image.key, annotations, with_masks, size=(image.width, image.height))


def _draw(found: FoundObject, rle: Rle, width: int, height: int) -> Rle:
    found = replace(found, box_mask=coco_mask.decode(rle) > 0)
    # As exports do, draw only the box: a large image may have thousands of objects.
    for label in labels_of(FoundImage(0, "", width, height, (found,)), Names()):
        return label.run_lengths()[0]
    return encode_rle(np.zeros((height, width), bool))


def _with_box_scores(scores: Scores, pairs: Sequence[Pair], min_score: float) -> Scores:
    overlaps = [pair.overlaps for pair in pairs]
    odaps = [metrics.odap(overlaps, threshold) for threshold in metrics.ODAP_THRESHOLDS]
    precision, recall, f1 = metrics.precision_recall_f1(overlaps, min_score)
    by_class = metrics.ap50_by_class(pairs)
    masked = [pair for pair in pairs if pair.true.masks]
    if any(pair.has_predicted_masks for pair in masked):
        of_masks, of_boxes = [*map(_compare_masks, masked)], [pair.overlaps for pair in masked]
        if all(any(each.true_count for each in images) for images in (of_masks, of_boxes)):
            scores = replace(scores, mask_ap50=ap50(of_masks), ap50_where_masks=ap50(of_boxes))
    return replace(
        scores,
        precision=precision,
        overall_recall=recall,
        f1=f1,
        named_f1=metrics.named_f1(pairs, min_score),
        best_f1=metrics.best_f1(overlaps),
        corloc=metrics.corloc(pairs),
        ap50=ap50(overlaps),
        map50=fmean(by_class.values()) if by_class else None,
        ap50_by_class=by_class,
        odap50=odaps[0],
        odap=fmean(odaps),
        recall=metrics.recall_by_class(pairs),
    )


def _compare_masks(pair: Pair) -> Overlaps:
    predicted, true = pair.predicted, pair.true
    assert true.masks
    assert true.size
    given = zip(predicted.masks.objects if predicted.masks else (), pair.boxes, strict=True)
    try:
        masks = [mask or mask_from_box(box) for mask, box in given]
        return Overlaps.of(predicted.scores, *true.masks.iou(masks, true.size))
    except ValueError as error:
        cause = f"Cannot draw the masks of {true.key}: {error}."
        raise UsageError(cause, "Correct it, in the truth or the predictions.") from None
