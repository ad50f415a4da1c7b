"""Stage: learns which candidates are wanted, and their classes. It reads no image.

The classifier is fitted to labelled and unlabelled candidates, and tried on held-back labels.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from findling.stages.average_precision import MIN_IOU, Overlaps, ap50
from findling.stages.boxes import pairwise_intersection, pairwise_iou
from findling.stages.lod.teaching import classifier as ridge
from findling.stages.lod.teaching.classifier import BACKGROUND, Classifier, Guesses, parts_of
from findling.stages.lod.teaching.labels import Kind, Labels, wanted
from findling.stages.lod.tuning import tuned_head
from findling.stages.protocol import Array, Stage, StageContext, Table, TaskOutput, Unit, spans
from findling.stages.sampling import span_for
from findling.storage_schemas.schemas import lod as stored
from findling.storage_schemas.schemas.common import HASHES, STATUS, Status
from findling.storage_schemas.schemas.encodings import l2_normalise

IMAGES_A_CLASS, UNLABELLED_IMAGES = 100, 100
OTHERS_AN_IMAGE = 40
"""Of an image's candidates that no label touches, the best ones are examples."""

UNKNOWN = -3
NEAR_IOU = 0.3
"""A candidate that overlaps no label by this much is not an object of the labelled classes."""
MEMBER_TRUST, GUESS_TRUST = 0.2, 0.3
MAX_EXAMPLES, MAX_BACKGROUND = 2000, 600
CONFIDENT = 0.1
NEIGHBOURS, NEIGHBOUR_COSINE, ALIKE, UNLIKE = 30, 0.65, 0.74, 0.68
"""For query expansion; and the cosines to its result from and up to which a target is guessed."""
FOLDS = 5


class Classes(Stage):
    """Fit a classifier to the candidates of the labelled images, and of some of the rest."""

    name = "classes"
    version = 1
    fixed_cost = True
    inputs = ("labels", "features", "scale", "teaching", "candidates")
    backed_up = ("classifier",)
    outputs = (*stored.EXAMPLE_ARRAYS, *stored.CLASSIFIER_ARRAYS, stored.HELD_BACK)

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
    found = [ridge.no_examples(images[0].metadata.shapes[stored.CANDIDATE_TOKEN.name][1])]
    for row in np.flatnonzero(is_wanted & (images.at(STATUS, np.array(ids)) == Status.OK)):
        one = ids[row : row + 1]
        (about,) = images.each_image(ridge.IMAGE_SPECS, one)
        examples = ridge.examples_of(
            {**about, **candidates.each_image(ridge.CANDIDATE_SPECS, one)[0]}
        )
        iou = pairwise_iou(examples["box"], labels.of(contents[row])["box"])
        is_near = (iou >= NEAR_IOU).any(axis=1)
        found.append(examples[is_near | ((~is_near).cumsum() <= OTHERS_AN_IMAGE)])
    return TaskOutput(ridge.to_arrays(np.concatenate(found)))


def _fit(
    stored_labels: Unit, gathered: Table, teaching: Table, known: Sequence[Unit], network: float
) -> TaskOutput:
    labels, examples = Labels.read(stored_labels), ridge.read_examples(gathered)
    if known:  # labelled images may have left the source, or have been those of another store
        old = ridge.read_examples(known)
        is_absent = ~np.isin(old["content"], examples["content"])
        is_labelled = np.isin(old["content"], labels.rows["content"])
        examples = np.hstack([examples, old[is_absent & is_labelled]])
    classifier, held_back = fit(labels, examples, ridge.read_examples(teaching))
    stats = {"network": network, "has_head": tuned_head(teaching) is not None}
    return TaskOutput({**classifier.to_arrays(), stored.HELD_BACK: held_back}, stats)


def fit(labels: Labels, found: Array, trial: Array) -> tuple[Classifier, Array]:
    """Return the classifier and `HELD_BACK`. `trial` is from heads that had not seen its images."""
    examples = np.concatenate([found, trial])
    targets, trust, is_own = _targets(labels, examples)
    is_likely = examples["confidence"] >= CONFIDENT
    parts = parts_of(examples[is_likely | (targets >= 0)])
    centre = parts.sum(axis=0) / parts.any(axis=2).sum(axis=0).clip(1)[:, None]
    ids = list(labels.names)
    is_partial = not any(labels.is_complete(each, ids) for each in set(found["content"]))

    def fitted(is_known: Array) -> Classifier:
        known, weights = np.where(is_known, targets, UNKNOWN), trust.copy()
        rows = _sample(known, weights)
        if is_partial:
            others = np.flatnonzero(is_likely & (targets == UNKNOWN))[:MAX_EXAMPLES]
            known[others] = _guess_targets(examples[others], examples[rows], known[rows])
            weights[others] = GUESS_TRUST
            rows = _sample(known, weights)
        return Classifier.fit(examples[rows], known[rows], weights[rows], len(labels.names), centre)

    # Cross-validation by image, since the objects of one image are alike.
    images = np.unique(examples["content"][targets != UNKNOWN])
    folds = np.searchsorted(images, examples["content"]) % FOLDS
    is_tried = (is_own | (np.arange(len(examples)) >= len(found))) & (len(images) > 1)
    is_wanted, classes = np.zeros(len(examples)), np.zeros((len(examples), len(labels.names)))
    for fold in np.unique(folds[is_tried]):
        rows = is_tried & (folds == fold)
        is_wanted[rows], classes[rows] = fitted(folds != fold).predict(examples[rows])
    is_right = (classes.argmax(axis=1) == targets) & (is_wanted >= 0.5 * is_partial)
    odds = trial["confidence"] / ridge.EVEN_CONFIDENCE
    guessed = ridge.guesses(odds, is_wanted[len(found) :], classes[len(found) :])

    boxes, report = wanted(labels.rows)["class"], []
    for index, category in enumerate(labels.names):
        rights = is_right[: len(found)][(is_tried & (targets == index))[: len(found)]]
        share = 100 * rights.sum() / max(len(rights), 1)
        precision = _ap50(labels, trial, guessed, index)
        report.append((np.sum(boxes == category), len(rights), share, precision))
    return fitted(np.ones(len(examples), bool)), np.array(report)


def _targets(labels: Labels, examples: Array) -> tuple[Array, Array, Array]:
    """Return each example's target and trust, and whether it stands for a box of the user's."""
    targets, trust = np.full(len(examples), UNKNOWN), np.ones(len(examples))
    is_own, ids = np.zeros(len(examples), bool), np.array(list(labels.names))
    for content in np.intersect1d(examples["content"], labels.rows["content"]):
        rows, own = np.flatnonzero(examples["content"] == content), labels.of(content)
        boxes, crowds = examples["box"][rows], own["box"][own["kind"] == Kind.CROWD]
        iou = pairwise_iou(boxes, own["box"]) * (own["kind"] <= Kind.MEMBER)
        if labels.is_complete(content, ids):
            is_clear = ~pairwise_intersection(boxes, crowds).any(axis=1)
            targets[rows[is_clear & (iou.max(axis=1) < NEAR_IOU)]] = BACKGROUND
            trust[rows] = (examples["confidence"][rows] / CONFIDENT).clip(0.01, 1)
        is_hit = iou.max(axis=1) >= MIN_IOU
        best, hits = iou.argmax(axis=1)[is_hit], rows[is_hit]
        categories, kinds = own["class"][best], own["kind"][best]
        targets[hits] = np.where(categories < 0, BACKGROUND, np.searchsorted(ids, categories))
        trust[hits] = np.where(kinds == Kind.MEMBER, MEMBER_TRUST, 1)
        firsts = np.unique(best, return_index=True)[1]
        is_own[hits[firsts]] = (kinds[firsts] != Kind.MEMBER) & (categories[firsts] >= 0)
    return targets, trust, is_own


def _sample(targets: Array, trust: Array) -> Array:
    """Return the rows to learn from: the most trusted, and if need be as many of each class."""
    order = np.lexsort((np.random.default_rng(0).random(len(trust)), -trust, targets))
    order = order[targets[order] != UNKNOWN]
    ranks = np.arange(len(order)) - np.searchsorted(targets[order], targets[order])
    is_class = targets[order] >= 0
    of_classes = order[is_class][np.argsort(ranks[is_class], kind="stable")[:MAX_EXAMPLES]]
    return np.concatenate([of_classes, order[~is_class & (ranks < MAX_BACKGROUND)]])


def _guess_targets(unlabelled: Array, labelled: Array, targets: Array) -> Array:
    """With mere examples, what is like them is wanted, and what is unlike them is background.

    Each example first moves to the mean of its neighbours (query expansion, Chum et al. 2007).
    """
    if not len(labelled) or not len(unlabelled):
        return np.full(len(unlabelled), UNKNOWN)
    others, given = (l2_normalise(parts_of(e)[:, :2].sum(axis=1)) for e in (unlabelled, labelled))
    queries = given
    for _ in range(2):
        cosines = queries @ others.T
        least = np.sort(cosines, axis=1)[:, -NEIGHBOURS:][:, :1].clip(NEIGHBOUR_COSINE)
        queries = l2_normalise(given + (cosines >= least) @ others / 5)
    cosines = others @ queries.T
    is_alike = (cosines.max(axis=1) >= ALIKE) & (targets[cosines.argmax(axis=1)] >= 0)
    is_unlike = cosines[:, targets >= 0].max(axis=1, initial=0) < UNLIKE
    return np.select([is_alike, is_unlike], [ridge.ANY_CLASS, BACKGROUND], UNKNOWN)


def _ap50(labels: Labels, trial: Array, guessed: Guesses, index: int) -> float:
    """Return one class's AP50 on the trial's images, or -1 if they have none of it."""
    category, images = list(labels.names)[index], []
    for content in np.unique(trial["content"]):
        own = labels.of(content)
        is_here = (trial["content"][guessed.rows] == content) & (guessed.classes == index)
        boxes, true = trial["box"][guessed.rows[is_here]], wanted(own[own["class"] == category])
        crowds = own["box"][own["kind"] == Kind.CROWD]
        images.append(Overlaps.of_boxes(boxes, guessed.scores[is_here], true["box"], crowds))
    return ap50(images) if any(image.true_count for image in images) else -1
