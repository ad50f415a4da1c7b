"""Chooses the images to score, and computes every metric on them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean

from findling.pipeline.evaluation import metrics, notes
from findling.pipeline.evaluation.store_predictions import as_prediction
from findling.pipeline.output.curves import PurityCoverage
from findling.pipeline.snapshot.names import Names
from findling.pipeline.snapshot.objects import FoundImage
from findling.stages.annotations.masks import MAX_PIXELS, mask_from_box
from findling.stages.annotations.pairing import pair_names
from findling.stages.annotations.predictions import read_predictions
from findling.stages.annotations.records import PredictedImage, TrueImage
from findling.stages.annotations.truth import COUNT_CROWDS, files_under, only_classes, read_truth
from findling.stages.average_precision import Overlaps, ap50
from findling.stages.decoding.images import IMAGE_SUFFIXES, decode
from findling.storage_schemas.errors import FindlingError, UsageError


@dataclass(frozen=True)
class ScoredImageCounts:
    scored: int
    without_prediction: int
    """Scored, as misses or as uncategorised."""
    without_true_box: int
    """Scored: any box there is wrong, and CorLoc counts a miss."""
    of_another_size: int
    """Scored, although the truth was drawn on a picture of another size or orientation."""
    with_true_masks: int
    """Scored, and also used for mask AP50."""
    only_in_predictions: int
    """Not scored: there is no truth for them."""
    only_in_truth: int
    """Not scored: they were not part of the run."""
    of_other_classes: int
    """Not scored: they hold none of the chosen classes."""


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


@dataclass(frozen=True)
class _ImagePair:
    predicted: PredictedImage
    true: TrueImage
    file: Path | None


def score_predictions(
    predictions: str | Path | Iterable[FoundImage],
    truth: Sequence[str | Path],
    *,
    classes: Sequence[str] = (),
    images: str | Path | None = None,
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
    if isinstance(predictions, str | Path):
        path = Path(predictions).expanduser()
        predicted, lists_every_image = read_predictions(path, true, count_crowds=count_crowds)
    else:
        with_masks = any(image.masks for image in true)
        predicted = [as_prediction(image, names or Names(), with_masks) for image in predictions]
        lists_every_image = True
    true_keys = [image.key for image in true]
    matches = pair_names(true_keys, [image.key for image in predicted])
    if not matches and (predicted or lists_every_image):
        raise _nothing_in_common("predictions", [image.key for image in predicted], true_keys)
    files = {} if images is None else _image_files(Path(images).expanduser(), true_keys)

    pairs = []
    for index, image in enumerate(true):
        if index in matches:
            pairs.append(_ImagePair(predicted[matches[index]], image, files.get(index)))
        elif not lists_every_image and (images is None or index in files):
            pairs.append(_ImagePair(PredictedImage.ranked(image.key), image, files.get(index)))
    scored = [pair for pair in pairs if pair.true.classes or not classes]
    scored.sort(key=lambda pair: pair.predicted.key)
    crowds = sum(len(pair.true.crowds) + pair.predicted.crowds for pair in pairs)
    remarks = []
    if crowds:
        remarks.append(
            f"{crowds} annotation(s) with `iscrowd` 1 were left out as crowds. {COUNT_CROWDS}"
        )
    if not any(pair.true.classes for pair in scored):
        remedy = remarks[0] if crowds else "Check --truth and --classes."
        raise UsageError("No image of the run has a true object.", remedy)
    remarks += notes.on_unpaired(predicted, true, matches, [pair.true for pair in pairs])
    remarks += notes.on_scored([(pair.predicted, pair.true) for pair in scored])

    sizes = [(pair.predicted.size, pair.true.size) for pair in scored]
    counts = ScoredImageCounts(
        scored=len(scored),
        without_prediction=sum(not len(pair.predicted.objects) for pair in scored),
        without_true_box=sum(not pair.true.classes for pair in scored),
        of_another_size=sum(None not in both and both[0] != both[1] for both in sizes),
        with_true_masks=sum(pair.true.masks is not None for pair in scored),
        only_in_predictions=len(predicted) - len(matches),
        only_in_truth=len(true) - len(pairs),
        of_other_classes=len(pairs) - len(scored),
    )
    scores = Scores(images=counts, crowds_left_out=crowds, notes=remarks)
    if true[0].boxes is not None:
        return _with_box_scores(scores, scored, min_score)
    if not lists_every_image and all(pair.predicted.category is None for pair in scored):
        raise UsageError(
            "Class folders score categories, and the predictions have none.",
            "Add a `category` column, or give truth with boxes.",
        )
    labels = [(pair.predicted.category, pair.true.classes[0]) for pair in scored]
    categories = len({category for category, _ in labels})
    return replace(scores, purity=metrics.purity(labels), categories=categories)


def _with_box_scores(scores: Scores, pairs: Sequence[_ImagePair], min_score: float) -> Scores:
    compared = [_compare_boxes(pair) for pair in pairs]
    # The published CorLoc figures round COCO's corners; its AP does not.
    for_corloc = [
        image if pair.true.coco_id is None else replace(image, true_boxes=image.true_boxes.round())
        for image, pair in zip(compared, pairs, strict=True)
    ]
    odaps = [metrics.odap(compared, threshold) for threshold in metrics.ODAP_THRESHOLDS]
    mask_ap50, ap50_where_masks = _mask_scores(pairs, compared)
    overlaps = [image.overlaps for image in compared]
    precision, recall, f1 = metrics.precision_recall_f1(overlaps, min_score)
    has_categories = any(each is not None for image in compared for each in image.categories)
    by_class = metrics.ap50_by_class(compared)
    return replace(
        scores,
        precision=precision,
        overall_recall=recall,
        f1=f1,
        named_f1=metrics.named_f1(compared, min_score) if has_categories else None,
        best_f1=metrics.best_f1(overlaps),
        corloc=metrics.corloc(for_corloc),
        ap50=ap50(overlaps),
        map50=fmean(by_class.values()) if by_class else None,
        ap50_by_class=by_class,
        mask_ap50=mask_ap50,
        ap50_where_masks=ap50_where_masks,
        odap50=odaps[0],
        odap=fmean(odaps),
        recall=metrics.recall_by_class(compared),
    )


def _mask_scores(
    pairs: Sequence[_ImagePair], compared: Sequence[metrics.BoxComparison]
) -> tuple[float | None, float | None]:
    masked = [(pair, boxes) for pair, boxes in zip(pairs, compared, strict=True) if pair.true.masks]
    if not any(any(pair.predicted.objects.masks) for pair in pairs):
        return None, None
    of_masks = [_compare_masks(pair) for pair, _ in masked]
    of_boxes = [boxes.overlaps for _, boxes in masked]
    if not all(any(i.true_count for i in images) for images in (of_masks, of_boxes)):
        return None, None
    return ap50(of_masks), ap50(of_boxes)


def _compare_masks(pair: _ImagePair) -> Overlaps:
    predicted, true = pair.predicted.objects, pair.true.masks
    assert true is not None
    given = zip(predicted.masks, predicted.boxes.tolist(), strict=True)
    try:
        if min(true.size) < 1 or true.size[0] * true.size[1] > MAX_PIXELS:
            raise ValueError(f"its size is not from 1 to {MAX_PIXELS:,} pixels")
        masks = [mask or mask_from_box(box) for mask, box in given]
        return Overlaps.of(predicted.scores, *true.iou(masks))
    except ValueError as error:
        cause = f"Cannot draw the masks of {pair.true.key}: {error}."
        raise UsageError(cause, "Correct it, in the truth or the predictions.") from None


def _compare_boxes(pair: _ImagePair) -> metrics.BoxComparison:
    predicted, true, boxes = pair.predicted.objects, pair.true, pair.true.boxes
    assert boxes is not None
    if true.normalised and len(boxes) and len(predicted):  # otherwise nothing can overlap
        width, height = pair.predicted.size or _size_from_file(pair)
        boxes = boxes * (width, height, width, height)
    assert predicted.categories is not None
    categories = predicted.categories.tolist()
    return metrics.BoxComparison(
        predicted.boxes,
        predicted.scores,
        boxes,
        true.classes,
        true.crowds,
        categories,
        true.crowd_classes,
    )


def _size_from_file(pair: _ImagePair) -> tuple[int, int]:
    if pair.file is None:
        raise UsageError(
            f"YOLO truth needs the size of {pair.predicted.key}, which the predictions lack.",
            "Give the folder that holds it with --images.",
        )
    try:
        decoded = decode(pair.file.read_bytes(), at_least=1)
    except (FindlingError, OSError) as error:
        raise UsageError(f"Cannot read the size of {pair.file}: {error}.", "Replace it.") from None
    return decoded.width, decoded.height


def _image_files(folder: Path, true_keys: Sequence[str]) -> dict[int, Path]:
    """Return {index in the truth: image file}."""
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder.", "Give --images the folder of the images.")
    files = files_under(folder, IMAGE_SUFFIXES)
    keys = [file.relative_to(folder).as_posix() for file in files]
    matches = pair_names(true_keys, keys)
    if not matches:
        raise _nothing_in_common(f"images in {folder}", keys, true_keys)
    return {index: files[match] for index, match in matches.items()}


def _nothing_in_common(what: str, keys: Sequence[str], true_keys: Sequence[str]) -> UsageError:
    example = repr(keys[0]) if keys else "nothing"
    return UsageError(
        f"The {what} and the truth have no image in common: "
        f"the one begins with {example}, the other with {true_keys[0]!r}.",
        "Images are matched by relative path, then by file name without its suffix.",
    )
