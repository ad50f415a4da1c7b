"""Verify one hit (Doersch et al., section 3), by predicting the cells around it ring by ring.

The hit is the query. The thing model predicts from other hits (the predictors, or experts), and the
stuff model from generic texture. The score sums their log-likelihood ratios.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field
from scipy.special import expit

from findling.stages.context.alignment import Alignment, HitView, WarpParams
from findling.stages.context.stuff import StuffModel, with_one
from findling.stages.kernels.context import gaussians, rings
from findling.stages.kernels.context.gaussians import log_densities, predict_thing
from findling.storage_schemas.schemas.spec import Doubles, Floats, Integers

MIN_PREDICTORS = 3
"""A predictor's weight is capped at 1/3, and the weights must sum to 1."""
_MIN_CONFIDENCE = 0.1
_MIN_SHARE = _MIN_MASS = 1e-30
_WEIGHT, _RATIO, _GAIN, _SHARES = range(4)  # columns of the evidence


@dataclass(frozen=True)
class VerifyParams(WarpParams):
    # Not in the paper, whose commonest failure is a texture that the cluster predicts better than
    # the dictionaries do. The texture's own cells predict it better still.
    own_texture: Annotated[
        float, Field(ge=0, le=1, description="Share of the stuff model that is the query's own.")
    ] = 0.7
    # Neighbouring cells share pixels, so own texture gains a little on objects too.
    allowance: Annotated[
        float, Field(ge=0, le=10, description="Of what that gains a cell, this much is excused.")
    ] = 1.5
    mimic_below: Annotated[
        float, Field(ge=0, lt=1, description="Cells of no more trust score nothing.")
    ] = 0.3
    grow_above: Annotated[
        float, Field(ge=0, lt=1, description="The region grows about cells of more trust.")
    ] = 0.15
    clip: Annotated[
        float, Field(gt=0, description="Most that one cell adds to, or takes from, a score.")
    ] = 10.0
    max_cells: Annotated[int, Field(ge=1, description="No ring is begun after this many.")] = 2000


class Forecast(NamedTuple):
    """Both models' Gaussians for a ring as moments, made before seeing it, with a row per cell."""

    thing: Floats
    expert_sums: Floats
    generic: Floats
    """The stuff model's prediction from its dictionaries alone, without `own_texture`."""
    stuff: Floats
    allowance: Doubles
    support: Doubles
    trust: Doubles


class Verification:
    """The state of one verification. Its per-cell arrays are flat, indexed as in `Alignment`."""

    def __init__(
        self,
        query: HitView,
        predictors: Sequence[HitView],
        thing_probs: Sequence[Floats | None],
        stuff: StuffModel,
        params: VerifyParams,
    ) -> None:
        """`thing_probs` has each predictor's (row, column) π = sigmoid(ℓ); None if unverified."""
        if len(predictors) < MIN_PREDICTORS:
            raise ValueError(f"a verification needs {MIN_PREDICTORS} predictors")
        self.alignment = Alignment(query.whitened, (query.x, query.y), predictors, thing_probs)
        self._stuff, self._params = stuff, params
        self._cells = self.alignment.flatten(with_one(query.level.features))
        self._gate = self.alignment.flatten(query.level.gate)
        self._verified = np.array([thing_prob is not None for thing_prob in thing_probs])
        size, patch = len(self._gate), self.alignment.patch
        self.log_ratio = np.zeros(size)
        """ℓ: the log-likelihood ratio of thing to stuff; 0 on the patch and where not predicted."""
        self.support = np.zeros(size)
        """β: the mean probability of thing at the corresponding cells of verified predictors."""
        self.trust = np.zeros(size)
        """Support × confidence (β c), and 1 on the patch."""
        self.trust[patch] = 1
        self.rings = 0
        self._seen = np.zeros_like(self._cells)
        # Blurred sums over known cells of: 1, ℓ, own texture's gain, and each expert's log share.
        self._evidence = np.zeros((size, _SHARES + len(predictors)))
        usual_gains = np.full(len(patch), params.own_texture * params.allowance)
        equal_shares = np.full((len(patch), len(predictors)), -np.log(len(predictors)))
        self._add_evidence(patch, usual_gains, equal_shares)

    def run(self) -> "Verification":
        while self.step():
            pass
        return self

    def step(self) -> bool:
        """Predict one more ring, or return False if there is none."""
        ring = self.next_ring()
        if len(ring):
            self.observe(ring, self.forecast(ring))
        return len(ring) > 0

    def next_ring(self) -> Integers:
        if self.predicted_cells >= self._params.max_cells:
            return np.empty(0, dtype=np.int64)
        alignment, promising = self.alignment, self.trust > self._params.grow_above
        return rings.next_ring(alignment.known, alignment.unseen, promising, alignment.stride)

    def forecast(self, ring: Integers) -> Forecast:
        """Realign, and predict `ring` from the known cells alone."""
        alignment = self.alignment
        known = alignment.cells
        confidence = np.maximum(_MIN_CONFIDENCE, self.confidence(known)) * self._gate[known]
        alignment.align(confidence, ring, self._params)
        thing = predict_thing(
            alignment.predictors, alignment.fields, ring, self.expert_weights(ring)
        )
        support = thing.thing_probs[:, self._verified].mean(axis=1) if self._verified.any() else 0.5
        support = support * self._gate[ring]
        generic = self._stuff.predict(self._seen, alignment.stride, ring)
        own = gaussians.own_texture(self._seen, alignment.stride, ring)
        stuff = np.asarray(generic + self._params.own_texture * (own - generic), np.float32)
        gain = self._evidence[ring, _GAIN] / self._evidence[ring, _WEIGHT]
        allowance, trust = np.minimum(gain, self._params.allowance), support * self.confidence(ring)
        return Forecast(thing.moments, thing.expert_sums, generic, stuff, allowance, support, trust)

    def observe(self, ring: Integers, forecast: Forecast) -> None:
        """Score the forecast, and add `ring` to the known cells."""
        truth, masses = self._cells[ring, None, :-1], forecast.expert_sums[..., -1:]
        expert_means = forecast.expert_sums[..., :-1] / np.maximum(masses, _MIN_MASS)
        # Each expert has the thing's covariance about its own mean, so shift the truth to match.
        shifted = truth + (forecast.thing[:, -1:, :-1] - expert_means)
        thing = log_densities(forecast.thing, np.concatenate([truth, shifted], axis=1))
        stuff, generic = (log_densities(m, truth)[:, 0] for m in (forecast.stuff, forecast.generic))
        has_samples = masses[..., 0] > _MIN_MASS
        informed = has_samples.any(axis=1)
        self.log_ratio[ring] = np.where(informed, thing[:, 0] - stuff + forecast.allowance, 0)
        self.support[ring], self.trust[ring] = forecast.support, forecast.trust

        experts = np.where(has_samples, thing[:, 1:], -np.inf)
        experts[~informed] = 0
        shares = np.exp(experts - experts.max(axis=1, keepdims=True))
        shares /= shares.sum(axis=1, keepdims=True)
        self.alignment.add(ring)
        self._add_evidence(ring, stuff - generic, np.log(np.maximum(shares, _MIN_SHARE)))
        self.rings += 1

    def _add_evidence(self, cells: Integers, gains: Doubles, log_shares: Doubles) -> None:
        self._seen[cells] = self._cells[cells]
        evidence = np.column_stack([np.ones(len(cells)), self.log_ratio[cells], gains, log_shares])
        rings.spread(self._evidence, self.alignment.stride, cells, evidence)

    def confidence(self, cells: Integers) -> Doubles:
        """Return c (equation 8): the probability of thing at each known or adjacent cell."""
        return np.asarray(expit(self._evidence[cells, _RATIO] / self._evidence[cells, _WEIGHT]))

    def expert_weights(self, cells: Integers) -> Doubles:
        """Return ω (cell, predictor): higher where a predictor did well nearby (appendix B)."""
        evidence = self._evidence[cells]
        return capped(np.exp(evidence[:, _SHARES:] / evidence[:, _WEIGHT, None]))

    @property
    def predicted_cells(self) -> int:
        return len(self.alignment.cells) - len(self.alignment.patch)

    @property
    def scored_cells(self) -> Integers:
        """The predicted cells at which the thing model did not mimic the stuff model."""
        scored = self.trust > self._params.mimic_below
        scored[self.alignment.patch] = False
        return np.flatnonzero(scored)

    @property
    def score(self) -> float:
        limit = self._params.clip
        return float(self.log_ratio[self.scored_cells].clip(-limit, limit).sum())

    @property
    def unclipped_score(self) -> float:
        return float(self.log_ratio[self.scored_cells].sum())

    @property
    def usage(self) -> Doubles:
        """(predictor,): expert weight × confidence, summed over the scored cells."""
        cells = self.scored_cells
        return np.asarray(self.confidence(cells) @ self.expert_weights(cells))

    def maps(self) -> Floats:
        """Return (row, column, 2): the log ratio ℓ and the support β."""
        both = np.column_stack([self.log_ratio, self.support])
        return self.alignment.as_grid(both).astype(np.float32)


def capped(raw: Doubles) -> Doubles:
    """Scale each row of positive weights so that min(1/3, weight) sums to 1."""
    # The scale is the largest of those that would be right if 0, 1 or 2 weights were capped.
    uncapped = np.sort(raw).cumsum(axis=1)[:, : -MIN_PREDICTORS - 1 : -1]
    scales = (1 - np.arange(MIN_PREDICTORS) / MIN_PREDICTORS) / uncapped
    return np.asarray(np.minimum(1 / MIN_PREDICTORS, scales.max(axis=1, keepdims=True) * raw))
