"""The purity-coverage curve of a store's clusters (Doersch et al., section 4.1)."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from findling.pipeline.output.plot import Curve, PurityCoverage
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.annotations.pairing import pair_names
from findling.stages.annotations.records import LabelledImage
from findling.stages.context.growth import member_images
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.schemas import context as arrays
from findling.storage_schemas.schemas.common import KEY, STATUS, Status

PATCHES = 10
"""Each cluster is scored on this many of its best patches."""
Classes = Mapping[int, frozenset[str]]
"""The classes of each image that is scored."""
_SHUFFLES = 200


def curve(clusters: Sequence[Sequence[int]], labels: Classes, *, by_purity: bool = True) -> Curve:
    """Return the curve of clusters, each given as its patches' image ids. Ties keep their order.

    A patch has all the classes of its image, and is left out if that is not in `labels`. Purity is
    the share of patches with the commonest class; coverage is the share of images with a patch.
    """
    scored = [kept for cluster in clusters if (kept := [i for i in cluster if i in labels])]
    purities = [
        max(Counter(name for i in images for name in labels[i]).values(), default=0) / len(images)
        for images in scored
    ]
    order = np.argsort(np.negative(purities), kind="stable") if by_purity else range(len(scored))
    covered: set[int] = set()
    coverage = np.zeros(len(scored))
    for k, index in enumerate(order):
        covered.update(scored[index])
        coverage[k] = len(covered) / len(labels)
    purity = np.cumsum([purities[index] for index in order]) / np.arange(1, len(scored) + 1)
    areas = [100 * purity @ np.diff(np.minimum(coverage, end), prepend=0) for end in (1, 0.5)]
    return Curve((100 * coverage).tolist(), (100 * purity).tolist(), *map(float, areas))


def shuffled_area(clusters: Sequence[Sequence[int]], labels: Classes) -> float:
    rng, classes = np.random.default_rng(0), list(labels.values())
    shuffles = (rng.permutation(len(labels)) for _ in range(_SHUFFLES))
    return fmean(
        curve(clusters, dict(zip(labels, (classes[k] for k in order), strict=True))).area
        for order in shuffles
    )


def purity_coverage(
    snapshot: Snapshot, truth: Sequence[LabelledImage], count: int
) -> PurityCoverage:
    """Score the `count` best clusters of a `context` store, over the images that have a class."""
    if count < 1:
        raise UsageError(f"--clusters cannot be {count}.", "Give 1 or more.")
    keys = snapshot.catalog.read(KEY).tolist()
    read = np.flatnonzero(snapshot.images.read(STATUS) == Status.OK).tolist()
    read.sort(key=keys.__getitem__)
    matches = pair_names([keys[image] for image in read], [image.key for image in truth])
    labels = {
        read[row]: frozenset(truth[matches[row]].classes)
        for row in sorted(matches)
        if truth[matches[row]].classes
    }
    ranking, retrieval = snapshot.table("clusters"), snapshot.table("retrieval")
    best = np.flatnonzero(ranking.read(arrays.CLUSTER_CATEGORY) >= 0)[:count]
    images = ranking.read(arrays.CLUSTER_HITS)[best, :, 0]
    members = np.argsort(-ranking.read(arrays.MEMBER_SCORE)[best], kind="stable")[:, :PATCHES]
    verified = np.take_along_axis(member_images(ranking)[best], members, axis=1).tolist()
    tightness = retrieval.read(arrays.HIT_SCORE)[:, 1:PATCHES].mean(axis=1)
    tightest = np.argsort(-tightness, kind="stable")[: len(images)]
    unverified = retrieval.read(arrays.HIT_PLACE)[tightest, :PATCHES, 0]
    return PurityCoverage(
        clusters=len(images),
        verified=curve(verified, labels),
        in_own_order=curve(verified, labels, by_purity=False),
        retrieved=curve(images[:, :PATCHES].tolist(), labels),
        retrieval_only=curve(unverified.tolist(), labels),
        shuffled_area=shuffled_area(verified, labels),
    )
