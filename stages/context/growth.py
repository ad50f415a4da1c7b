"""Growing a cluster from its seed: which member to verify next, and with which predictors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from findling.stages.context.alignment import View
from findling.stages.context.pyramid import CODES, Level, Place
from findling.stages.context.stuff import StuffModel
from findling.stages.context.verification import MIN_PREDICTORS, Rules, Verification
from findling.stages.context.whitening import Whitening
from findling.stages.kernels.context.windows import PATCH


class LevelSource(Protocol):
    def levels(self, places: Sequence[Place]) -> list[Level]:
        """Return the level, as stored, that each place lies in."""


@dataclass(frozen=True, eq=False)
class Member:
    """A verified hit."""

    hit: int
    score: float
    predictors: tuple[int, ...]
    """Hits."""
    maps: NDArray[np.float32]
    """(row, column, 2): ℓ and β on the hit's level, mirrored if the hit is."""

    @property
    def belief(self) -> NDArray[np.float32]:
        """π."""
        return np.asarray(expit(self.maps[..., 0]))


@dataclass(eq=False)
class Cluster:
    """All that growth needs to go on from where it stopped."""

    seed: int
    hits: list[Place]
    """One per image: the seed, then by retrieval score."""
    usage: NDArray[np.float64]
    """(hit,): summed over the verifications so far."""
    members: list[Member] = field(default_factory=list)
    """In the order of their verification."""

    def best_members(self) -> list[Member]:
        """Return the members by score; ties go to the one verified first."""
        return sorted(self.members, key=lambda member: -member.score)


def patches_at(source: LevelSource, places: Sequence[Place]) -> NDArray[np.uint8]:
    """Return (place, 8, 8, 32), each mirrored if its place says so."""
    patches = np.empty((len(places), PATCH, PATCH, CODES), dtype=np.uint8)
    for row, (level, place) in enumerate(zip(source.levels(places), places, strict=True)):
        patch = level.patch(place.x, place.y)
        patches[row] = (patch.mirrored() if place.flip else patch).codes
    return patches


def next_query(cluster: Cluster) -> int | None:
    """Return the unverified hit that was used most; on ties, the better retrieved."""
    verified = {member.hit for member in cluster.members}
    waiting = [hit for hit in range(len(cluster.hits)) if hit not in verified]
    return max(waiting, key=lambda hit: cluster.usage[hit], default=None)


def choose_predictors(
    cluster: Cluster, query: int, count: int, embeddings: Callable[[], NDArray[np.float32]]
) -> list[int]:
    """Return up to `count` hits: at most half are the best members that scored 0 or more.

    The rest are unverified, in order of retrieval until two members have scored above 0, and
    then of likeness to those members. `embeddings` gives φ of all hits, and is called only then.
    When the unverified run out, as in a small collection, further members fill in, best first.
    """
    members = cluster.best_members()
    trusted = [member.hit for member in members if member.score >= 0][: count // 2]
    taken = {query, *(member.hit for member in members)}
    waiting = [hit for hit in range(len(cluster.hits)) if hit not in taken]
    positive = [member.hit for member in members if member.score > 0]
    if len(positive) >= 2 and len(trusted) + len(waiting) > count:
        likeness = embeddings() @ embeddings()[positive].mean(axis=0)
        waiting.sort(key=lambda hit: -likeness[hit])
    spare = [member.hit for member in members if member.hit not in trusted]
    return (trusted + waiting + spare)[:count]


class Grower:
    """Verifies members of one cluster, and keeps their views while it does."""

    def __init__(
        self, cluster: Cluster, source: LevelSource, stuff: StuffModel, rules: Rules
    ) -> None:
        self.cluster = cluster
        self._source, self._stuff, self._rules = source, stuff, rules
        self._views: dict[int, View] = {}
        self._embeddings: NDArray[np.float32] | None = None

    def start(self, query: int, predictors: Sequence[int], known: Sequence[Member]) -> Verification:
        """Begin to verify a hit, with the beliefs of those predictors that are among `known`."""
        places = self.cluster.hits
        missing = [hit for hit in (query, *predictors) if hit not in self._views]
        for hit, level in zip(
            missing, self._source.levels([places[k] for k in missing]), strict=True
        ):
            self._views[hit] = View.of(level, places[hit], self._stuff)
        beliefs = {member.hit: member.belief for member in known if member.hit in predictors}
        views = [self._views[hit] for hit in predictors]
        given = [beliefs.get(hit) for hit in predictors]
        return Verification(self._views[query], views, given, self._stuff, self._rules)

    def verify_next(self, predictor_count: int, whitening: Whitening) -> Verification | None:
        """Add a member. Returns None if no hit is left, or there are too few to predict one."""
        cluster = self.cluster
        query = next_query(cluster)
        if query is None or len(cluster.hits) <= MIN_PREDICTORS:
            return None

        def embeddings() -> NDArray[np.float32]:
            if self._embeddings is None:
                self._embeddings = whitening.embed(patches_at(self._source, cluster.hits))
            return self._embeddings

        predictors = choose_predictors(cluster, query, predictor_count, embeddings)
        done = self.start(query, predictors, cluster.members).run()
        cluster.usage[predictors] += done.usage
        cluster.members.append(Member(query, done.score, tuple(predictors), done.maps()))
        return done
