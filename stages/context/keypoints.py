"""Stage, run by `findling transfer`: carry keypoints from labelled images to target images.

They follow the warps (Doersch et al., section 4.3), or boxes in the baseline (appendix D). In a
store of tokens, the warps give first guesses of poses, and the baseline is the nearest token.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import InitVar, dataclass
from functools import cache, partial
from itertools import compress
from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components

from findling.stages.context.alignment import Alignment
from findling.stages.context.duplicates import Collection, Purpose
from findling.stages.context.features import Hog
from findling.stages.context.growth import ClusterGrower, Verify, patches_at, read_clusters
from findling.stages.context.masks import HitRegion, mask_overlap
from findling.stages.context.poses import Pose, PoseModel, token_maps
from findling.stages.context.pyramid import Place, Pyramids, as_places, cell_side, patch_box
from findling.stages.context.retrieval import NO_HIT, Seeds, keep_top, sample_patches, search
from findling.stages.context.stuff import StuffModel
from findling.stages.context.verification import Verification
from findling.stages.context.whitening import Whiten, Whitening
from findling.stages.kernels.context.hog import CELL
from findling.stages.protocol import Arrays, Stage, StageContext, Table, TaskOutput, spans
from findling.storage_schemas.schemas import context as arrays
from findling.storage_schemas.schemas.spec import Doubles, Integers

_MIN_DENSITY = 1e-4  # the density at the edge of a warp's window
_LINKED_ABOVE = 0.2
_AGREEMENT_CELLS = 1.5
_UNIT_VERIFICATIONS = 48
_BASELINE_PATCHES = 50
_BASELINE_MATCHES = 20
_BASELINE_UNIT_IMAGES = 16
_LDA_RIDGE = 0.01
_POSE_IMAGES, _POSE_EXAMPLES = 256, 32


@dataclass(frozen=True, eq=False)
class KnownKeypoints:
    images: Integers
    labels: Integers
    points: Doubles
    """(keypoint, 2): x and y, in pixels of level 0."""
    objects: Integers
    mirrored: Integers
    """(label,): the label that each becomes in a mirror image, or -1 if that is not known."""

    def for_transfer(self, source: Place, target: Place) -> tuple[list[int], Doubles]:
        """Return the keypoints of `source`'s image, relabelled if just one place is mirrored."""
        rows = np.flatnonzero(self.images == source.image)
        labels = self.labels[rows]
        if source.flip != target.flip:
            labels = self.mirrored[labels]
        return labels[labels >= 0].tolist(), self.points[rows[labels >= 0]]


class Guess(NamedTuple):
    """A transferred keypoint, at x and y in pixels of level 0."""

    label: int
    x: float
    y: float
    score: float


class HitKeypoints(NamedTuple):
    """The keypoints transferred to one hit, and the region of its image that the hit covers."""

    region: HitRegion
    guesses: list[Guess]


def to_cells(points: Doubles, place: Place, columns: int) -> Doubles:
    """Convert (..., 2) pixels of level 0 to a `HitView`'s cells, with whole-number centres."""
    cells = points / cell_side(place.level) - 1.5
    if place.flip:
        cells[..., 0] = columns - 1 - cells[..., 0]
    return np.asarray(cells)


def to_pixels(cells: Doubles, place: Place, columns: int) -> Doubles:
    """Invert `to_cells`."""
    stored = cells.astype(np.float64)
    if place.flip:
        stored[..., 0] = columns - 1 - stored[..., 0]
    return np.asarray((stored + 1.5) * cell_side(place.level))


def map_to_query(alignment: Alignment, predictor: int, points: Doubles) -> tuple[Doubles, Doubles]:
    """Map (point, 2) cell coordinates from a predictor to the query; NaN where no warp reaches.

    A point's anchor is the mean of the known cells, weighted by their Gaussians' densities at the
    point. The paper uses the anchor, which pulls points near the rim inwards. Here the point's
    offset from those Gaussians' mean is added to it. Returns the mapped points and the anchors.
    """
    field = alignment.fields[predictor, alignment.cells]
    dx, dy = points[:, :1] - field[:, 0], points[:, 1:] - field[:, 1]
    xx, xy, yy = field[:, 5:].T
    density = np.exp(-0.5 * (xx * dx * dx + yy * dy * dy) - xy * dx * dy)
    density *= np.sqrt(xx * yy - xy * xy) / (2 * np.pi)
    density[density < _MIN_DENSITY] = 0
    totals = density.sum(axis=1, keepdims=True)
    density /= np.where(totals > 0, totals, np.nan)
    anchors = density @ alignment.coordinates(alignment.cells)
    return anchors + points - density @ field[:, :2], anchors


def transfer_by_warps(
    done: Verification, query: Place, predictors: Sequence[Place], known: KnownKeypoints
) -> HitKeypoints:
    """Map the predictors' keypoints into the query, and let them vote for each label's position.

    A vote weighs support × confidence × expert weight at its anchor, times √(unclipped score). The
    paper keeps only the heaviest vote, but a predictor that matches well may show another part.
    """
    alignment, strength = done.alignment, np.sqrt(done.unclipped_score)
    certainty = done.support.copy()
    certainty[alignment.patch] = 1
    certainty[alignment.cells] *= done.confidence(alignment.cells)
    votes = []
    for index, place in enumerate(predictors):
        labels, points = known.for_transfer(place, query)
        cells = to_cells(points, place, alignment.predictor_shapes[index][1])
        mapped, anchors = map_to_query(alignment, index, cells)
        for label, point, anchor in zip(labels, mapped, anchors, strict=True):
            if not np.isnan(anchor[0]) and certainty[cell := alignment.cell_at(anchor)] > 0:
                weight = certainty[cell] * done.expert_weights(np.array([cell]))[0, index]
                x, y = to_pixels(point, query, alignment.shape[1])
                votes.append(Guess(label, x, y, strength * weight))
    grid = alignment.as_grid(certainty).astype(np.float32)
    region = HitRegion(query, grid[:, ::-1] if query.flip else grid)
    return HitKeypoints(region, [winner for winner, _ in consensus(votes, cell_side(query.level))])


def merge_hits(per_hit: Sequence[HitKeypoints], size: tuple[int, int]) -> list[list[Guess]]:
    """Group one image's overlapping hits into objects, and vote again within each object.

    A keypoint's score is the weight that agrees with it, times that weight's share of the total.
    """
    if not per_hit:
        return []
    x, y = (np.arange(CELL / 2, length, CELL) for length in size)
    maps = [hit_keypoints.region.sample(x, y) for hit_keypoints in per_hit]
    maps = [one / max(one.sum(), 1e-30) for one in maps]
    linked = [[mask_overlap(a, b) > _LINKED_ABOVE for b in maps] for a in maps]
    count, numbers = connected_components(np.array(linked), directed=False)
    objects = []
    for number in range(count):
        own = list(compress(per_hit, numbers == number))
        side = float(np.median([cell_side(one.region.place.level) for one in own]))
        winners = consensus([guess for one in own for guess in one.guesses], side)
        objects.append([guess._replace(score=guess.score * share) for guess, share in winners])
    return objects


def consensus(votes: Sequence[Guess], cell: float) -> Iterator[tuple[Guess, float]]:
    """Yield each label's consensus keypoint, and the share of the label's votes that supports it.

    Votes are weighted by their positive scores and agree by a Gaussian of 1.5 × `cell` pixels. The
    result is one mean-shift step from the best-supported vote, or from the first one on ties.
    """
    for label in sorted({vote.label for vote in votes}):
        rows = np.array([(v.x, v.y, v.score) for v in votes if v.label == label])
        points, weights = rows[:, :2], rows[:, 2]
        squares = np.square(points[:, None] - points).sum(axis=2)
        agreement = weights * np.exp(-0.5 * squares / (_AGREEMENT_CELLS * cell) ** 2)
        support = agreement[agreement.sum(axis=1).argmax()]
        x, y = support @ points / support.sum()
        yield Guess(label, x, y, support.sum()), support.sum() / weights.sum()


def transfer_by_boxes(
    patch: Place, matches: Iterable[tuple[Place, float]], known: KnownKeypoints
) -> list[Guess]:
    """The baseline: scale the keypoints inside each match's box into the patch's box.

    Returns each label's highest-scoring guess, sorted by label. Ties go to the first.
    """
    target = patch_box(patch)
    guesses = defaultdict(list)
    for match, score in matches:
        source = patch_box(match)
        labels, points = known.for_transfer(match, patch)
        within = (points - source[:2]) / (source[2:] - source[:2])
        if match.flip != patch.flip:
            within[:, 0] = 1 - within[:, 0]
        for label, share in zip(labels, within, strict=True):
            if ((share >= 0) & (share <= 1)).all():
                x, y = target[:2] + share * (target[2:] - target[:2])
                guesses[label].append(Guess(label, x, y, score))
    return [max(guesses[label], key=lambda guess: guess.score) for label in sorted(guesses)]


def suppress_in_boxes(proposals: Iterable[tuple[Place, Sequence[Guess]]]) -> list[Guess]:
    """The baseline's NMS: drop a guess that lies in the patch of a better one with its label."""
    pairs = [(guess, patch_box(patch)) for patch, guesses in proposals for guess in guesses]
    accepted: list[tuple[Guess, Doubles]] = []
    for guess, box in sorted(pairs, key=lambda pair: -pair[0].score):
        if not any(
            other.label == guess.label and x0 <= guess.x <= x1 and y0 <= guess.y <= y1
            for other, (x0, y0, x1, y1) in accepted
        ):
            accepted.append((guess, box))
    return [guess for guess, _ in accepted]


class Transfer(Stage):
    """Verify every hit in the target images, and carry keypoints along the warps."""

    name = "transfer"
    version = 3
    inputs = ("hog", "duplicates", "stuff", "verification", "clusters")
    outputs = (*arrays.TRANSFER_TASK, *arrays.GUESSES)

    task: InitVar[Arrays]
    """`TRANSFER_TASK`: the known keypoints, and the images to predict."""
    task_digest: str
    least_score: float
    """A hit gives keypoints only if its unclipped score is above this, which must be 0 or more."""
    baseline: bool
    """Whether also to run a baseline: the paper's exemplar LDA, or the nearest token."""

    def __post_init__(self, task: Arrays) -> None:
        object.__setattr__(self, "_task", task)  # not a field, since fields are settings

    def run(self, ctx: StageContext) -> Table:
        task = ctx.put("task", [TaskOutput(vars(self)["_task"])])
        collection = Collection(ctx)
        targets = task.rows(arrays.TARGETS)
        has_tokens, seed = ctx.stage(Hog).features == "dinov2", ctx.stage(Seeds).seed
        if self.baseline and not has_tokens:
            lda = Whiten("lda", _LDA_RIDGE, seed=seed).learn(ctx, collection, scratch=True)
            by_boxes = partial(_by_boxes, collection, lda, task, seed)
            ctx.map("baseline", by_boxes, spans(targets, _BASELINE_UNIT_IMAGES))
        tables = {"task": task, **{name: ctx.table(name) for name in self.inputs}}
        count, hits, _ = tables["clusters"][0].metadata.shapes[arrays.CLUSTER_HITS.name]
        units = spans(targets, max(1, _UNIT_VERIFICATIONS * len(collection) // (count * hits)))
        by_warps = partial(_by_warps, ctx.stage(Verify), self.least_score, tables)
        if not has_tokens:
            return ctx.map("guesses", by_warps, units)
        warps, units = ctx.map("warps", by_warps, units, scratch=True), spans(targets, _POSE_IMAGES)
        if self.baseline:
            ctx.map("baseline", partial(_by_tokens, ctx.images, task, None), units)
        return ctx.map("guesses", partial(_by_tokens, ctx.images, task, warps), units)


def _by_warps(
    settings: Verify, least_score: float, tables: Mapping[str, Table], positions: range
) -> TaskOutput:
    task, ranking = tables["task"], tables["clusters"]
    known = KnownKeypoints(*map(task.read, arrays.KNOWN_KEYPOINTS))
    targets = task.read(arrays.TARGETS)[positions].tolist()
    pyramids, stuff = Pyramids(tables["hog"]), StuffModel.read(tables["stuff"])
    wanted = np.isin(ranking.read(arrays.CLUSTER_HITS)[..., 0], targets)
    with_hits = np.flatnonzero(wanted.any(axis=1))
    per_hit: dict[int, list[HitKeypoints]] = {image: [] for image in targets}
    clusters = read_clusters(tables["verification"], ranking.read(arrays.CLUSTER_ROW)[with_hits])
    for row, cluster in zip(with_hits, clusters, strict=True):
        grower = ClusterGrower(cluster, pyramids, stuff, settings)
        for query in np.flatnonzero(wanted[row]).tolist():
            verified = [member.hit for member in cluster.best_members()]
            ranked = dict.fromkeys([*verified, *range(len(cluster.hits))])
            others = [hit for hit in ranked if hit != query]
            # Where few images are labelled, the best members alone might hold none of them.
            labelled = [hit for hit in others if cluster.hits[hit].image in known.images]
            chosen = [*dict.fromkeys([*labelled[: settings.predictors // 2], *others])]
            predictors = [hit for hit in others if hit in chosen[: settings.predictors]]
            places = [cluster.hits[hit] for hit in predictors]
            if not any(place.image in known.images for place in places):
                continue
            done = grower.start(query, predictors, cluster.members).run()
            if done.unclipped_score > least_score:
                place = cluster.hits[query]
                per_hit[place.image].append(transfer_by_warps(done, place, places, known))
    return _guess_output(
        (image, merge_hits(per_hit[image], pyramids.working_size(image))) for image in targets
    )


def _by_boxes(
    collection: Collection, model: Table, task: Table, seed: int, positions: range
) -> TaskOutput:
    """Run the exemplar-LDA baseline on some targets, searching only the labelled images."""
    known = KnownKeypoints(*map(task.read, arrays.KNOWN_KEYPOINTS))
    targets = task.read(arrays.TARGETS)[positions].tolist()
    pyramids, lda = Pyramids(collection.hog), Whitening.read(model)
    roster = collection.images(range(len(collection)))
    drawn = collection.draw([*map(roster.index, targets)], seed, Purpose.BASELINE)
    patches = [
        Place(image, *found)
        for image, levels, rng in drawn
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
        proposals[patch.image].append((patch, transfer_by_boxes(patch, matches, known)))
    return _guess_output(
        (image, [[guess] for guess in suppress_in_boxes(proposals[image])]) for image in targets
    )


def _by_tokens(images: Table, task: Table, warps: Table | None, positions: range) -> TaskOutput:
    """Fit whole poses, starting from the warps' guesses. Without those, run the baseline."""
    known = KnownKeypoints(*map(task.read, arrays.KNOWN_KEYPOINTS))
    numbers, firsts, rows = np.unique(known.objects, return_index=True, return_inverse=True)
    shapes = np.full((len(numbers), len(known.mirrored), 2), np.nan)
    shapes[rows, known.labels] = known.points
    # In turns, so that each category has its share of the examples.
    kinds = known.labels[firsts]
    chosen = np.argsort(np.tril(kinds[:, None] == kinds).sum(axis=1), stable=True)[:_POSE_EXAMPLES]
    shapes, homes = shapes[chosen], known.images[firsts[chosen]]
    maps = dict(token_maps(images, homes))

    @cache
    def model(without: int) -> PoseModel:
        return PoseModel.fit(shapes[homes != without], [maps[i] for i in homes[homes != without]])

    ids, objects, *columns = (warps.read(spec) if warps else np.zeros(0) for spec in arrays.GUESSES)
    found: dict[int, list[Pose]] = {}
    for image, tokens in token_maps(images, task.read(arrays.TARGETS)[positions]):
        if (homes != image).any():
            own = [(ids == image) & (objects == k) for k in np.unique(objects[ids == image])]
            guesses = [Pose(*(column[rows] for column in columns)) for rows in own]
            first = model(image if image in maps else -1)
            poses = first.poses(tokens, guesses) if warps else [first.nearest_tokens(tokens)]
            found[image] = list(poses)
    if warps and (new := [image for image, own in found.items() if own and image not in maps]):
        new.sort(key=lambda image: -found[image][0].scores.mean())
        best = [(t, found[i][0]) for i, t in token_maps(images, np.array(new[:_POSE_EXAMPLES]))]
        adapted = model(-1).adapted([maps[i] for i in homes], best)
        for image, tokens in token_maps(images, np.array(new)):
            found[image] = [adapted.moved(tokens, pose) for pose in found[image]]
    return _guess_output(
        (image, [list(map(Guess, p.labels, *p.points.T, p.scores)) for p in poses])
        for image, poses in found.items()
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
