"""Grow a cluster by choosing and verifying one hit at a time (Doersch et al., section 3.4)."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from findling.stages.context.alignment import HitView
from findling.stages.context.hog import Pyramids
from findling.stages.context.pyramid import CODES, PATCH, Place, as_places
from findling.stages.context.stuff import StuffModel
from findling.stages.context.verification import Verification, VerifyParams
from findling.stages.context.whitening import Whitening
from findling.storage_schemas.schemas import context as arrays
from findling.storage_schemas.schemas.spec import Array, Arrays, split
from findling.storage_schemas.tables import Table
from findling.storage_schemas.units import Unit


@dataclass(frozen=True, eq=False)
class Member:
    """A verified hit."""

    hit: int
    score: float
    predictors: tuple[int, ...]
    """The hits that predicted it. Like `hit`, they are indices into `Cluster.hits`."""
    maps: NDArray[np.float32]
    """(row, column, 2): log ratio ℓ and support β on the hit's level, mirrored if the hit is."""

    @property
    def thing_prob(self) -> NDArray[np.float32]:
        """(row, column): π = sigmoid(ℓ), the probability that each cell is part of the thing."""
        return np.asarray(expit(self.maps[..., 0]))


@dataclass(eq=False)
class Cluster:
    """A seed patch, its retrieved nearest neighbours (hits), and the hits verified so far."""

    seed: int
    hits: list[Place]
    """At most one per image: the seed first, then the others by falling retrieval score."""
    usage: NDArray[np.float64]
    """(hit,): each hit's `Verification.usage` as a predictor, summed over all verifications."""
    members: list[Member] = field(default_factory=list)
    """In the order of their verification."""

    def best_members(self) -> list[Member]:
        """Return the members by score; ties go to the one verified first."""
        return sorted(self.members, key=lambda member: -member.score)


def patches_at(pyramids: Pyramids, places: Sequence[Place]) -> NDArray[np.uint8]:
    """Return the (place, 8, 8, 32) HOG codes of the patches, mirrored where `flip` is set."""
    patches = np.empty((len(places), PATCH, PATCH, CODES), dtype=np.uint8)
    for row, (level, place) in enumerate(zip(pyramids.levels(places), places, strict=True)):
        patch = level.patch(place.x, place.y)
        patches[row] = (patch.mirrored() if place.flip else patch).codes
    return patches


def choose_predictors(
    cluster: Cluster, query: int, count: int, embeddings: Callable[[], NDArray[np.float32]]
) -> list[int]:
    """Choose up to `count` hits to predict `query`.

    Up to half are the best members with scores of 0 or more. The rest are unverified hits, ranked
    by retrieval score or, once two members score above 0, by similarity to those members. Only then
    is `embeddings` called. If the unverified hits run out, the remaining members fill in.
    """
    members = cluster.best_members()
    trusted = [member.hit for member in members if member.score >= 0][: count // 2]
    taken = {query, *(member.hit for member in members)}
    unverified = [hit for hit in range(len(cluster.hits)) if hit not in taken]
    positive = [member.hit for member in members if member.score > 0]
    if len(positive) >= 2 and len(trusted) + len(unverified) > count:
        similarity = embeddings() @ embeddings()[positive].mean(axis=0)
        unverified.sort(key=lambda hit: -similarity[hit])
    spare = [member.hit for member in members if member.hit not in trusted]
    return (trusted + unverified + spare)[:count]


class ClusterGrower:
    """Verifies the hits of one cluster, caching each hit's `HitView` between verifications."""

    def __init__(
        self, cluster: Cluster, pyramids: Pyramids, stuff: StuffModel, params: VerifyParams
    ) -> None:
        self.cluster = cluster
        self._pyramids, self._stuff, self._params = pyramids, stuff, params
        self._views: dict[int, HitView] = {}
        self._embeddings: NDArray[np.float32] | None = None

    def start(self, query: int, predictors: Sequence[int], known: Sequence[Member]) -> Verification:
        """Set up a hit's verification, using `thing_prob` of the predictors among `known`."""
        places = self.cluster.hits
        missing = [hit for hit in (query, *predictors) if hit not in self._views]
        levels = self._pyramids.levels([places[hit] for hit in missing])
        for hit, level in zip(missing, levels, strict=True):
            self._views[hit] = HitView.of(level, places[hit], self._stuff)
        by_hit = {member.hit: member.thing_prob for member in known if member.hit in predictors}
        views = [self._views[hit] for hit in predictors]
        given = [by_hit.get(hit) for hit in predictors]
        return Verification(self._views[query], views, given, self._stuff, self._params)

    def verify_next(self, predictor_count: int, whitening: Whitening) -> Verification:
        """Verify the hit with the highest usage, and make it a member. Ties go to the first."""
        cluster, usage = self.cluster, self.cluster.usage.copy()
        usage[[member.hit for member in cluster.members]] = -np.inf
        query = int(usage.argmax())

        def embeddings() -> NDArray[np.float32]:
            if self._embeddings is None:
                self._embeddings = whitening.embed(patches_at(self._pyramids, cluster.hits))
            return self._embeddings

        predictors = choose_predictors(cluster, query, predictor_count, embeddings)
        done = self.start(query, predictors, cluster.members).run()
        cluster.usage[predictors] += done.usage
        cluster.members.append(Member(query, done.score, tuple(predictors), done.maps()))
        return done


def cluster_arrays(clusters: Sequence[Cluster]) -> Arrays:
    """Convert clusters, which must have equally many hits and members, to stored arrays."""
    members = [cluster.members for cluster in clusters]
    return {
        arrays.CLUSTER_SEED: np.array([cluster.seed for cluster in clusters]),
        arrays.CLUSTER_HITS: np.array([cluster.hits for cluster in clusters]),
        arrays.USAGE: np.array([cluster.usage for cluster in clusters]),
        arrays.MEMBER_HIT: np.array([[one.hit for one in row] for row in members]),
        arrays.MEMBER_SCORE: np.array([[one.score for one in row] for row in members]),
        arrays.MEMBER_PREDICTORS: np.array([[one.predictors for one in row] for row in members]),
        arrays.MAP_SHAPE: np.array([[one.maps.shape[:2] for one in row] for row in members]),
        arrays.MAPS: np.concatenate([one.maps.reshape(-1, 2) for row in members for one in row]),
    }


def read_unit_clusters(unit: Unit) -> list[Cluster]:
    seeds, hits, usage, member_hits, scores, predictors, shapes, cells = (
        unit.read(spec) for spec in arrays.CLUSTER_STATE
    )
    maps = iter(split(cells, shapes.prod(axis=2).ravel()))
    clusters = []
    for row, seed in enumerate(seeds.tolist()):
        members = [
            Member(int(hit), float(score), tuple(used.tolist()), next(maps).reshape(*shape, 2))
            for hit, score, used, shape in zip(
                member_hits[row], scores[row], predictors[row], shapes[row], strict=True
            )
        ]
        clusters.append(Cluster(seed, as_places(hits[row]), usage[row].copy(), members))
    return clusters


def read_clusters(table: Table, rows: Array) -> Iterator[Cluster]:
    """Yield the clusters at `rows` (cluster, 2), each a unit of `table` and a row in it."""
    current, clusters = -1, []
    for unit, row in rows.tolist():
        if unit != current:
            current, clusters = unit, read_unit_clusters(table[unit])
        yield clusters[row]


def member_images(clusters: Table | Unit) -> Array:
    """Return (cluster, member): the image id of every verified member."""
    hit_images = clusters.read(arrays.CLUSTER_HITS)[..., 0]
    return np.take_along_axis(hit_images, clusters.read(arrays.MEMBER_HIT), axis=1)


def cluster_rows(table: Table) -> NDArray[np.int64]:
    """Return the unit and row of every cluster in a round of verification."""
    counts = [unit.metadata.shapes[arrays.CLUSTER_SEED.name][0] for unit in table]
    rows = [(unit, row) for unit, count in enumerate(counts) for row in range(count)]
    return np.array(rows, dtype=np.int64)
