"""Verify one hit (Doersch et al., section 3), by predicting the cells around it ring by ring.

The hit is the query. The thing model predicts from other hits (the predictors, or experts), and the
stuff model from generic texture. The score sums their log-likelihood ratios.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from findling.stages.context.alignment import Alignment, HitView, WarpParams
from findling.stages.context.stuff import RIDGE, TERMS, StuffModel, cell_terms, with_own_texture
from findling.stages.kernels.context import rings
from findling.stages.kernels.context.gaussians import log_densities
from findling.stages.kernels.context.hog import CHANNELS

MIN_PREDICTORS = 3
"""A predictor's weight is capped at 1/3, and the weights must sum to 1."""
_MIN_CONFIDENCE = 0.1
_MIN_SHARE = 1e-30
_WEIGHT, _RATIO, _GAIN, _SHARES = range(4)  # columns of the evidence


@dataclass(frozen=True)
class VerifyParams(WarpParams):
    own_texture: float = 0.7
    """The weight of the query's own nearby cells in the stuff model. The paper's is 0."""
    allowance: float = 1.5
    """The mean gain in log likelihood from `own_texture` nearby is added back to ℓ, up to this.
    Neighbouring cells share pixels, so a small gain is expected on objects as well as on textures.
    """
    mimic_below: float = 0.3
    """At or below this trust, the thing model mimics the stuff model, and scores 0 (appendix C)."""
    grow_above: float = 0.15
    """The known region grows around the cells whose trust is above this."""
    clip: float = 10.0
    """The most that one cell can add to, or take from, the score."""
    max_cells: int = 2000
    """No ring is begun once this many cells are predicted."""


class Forecast(NamedTuple):
    """Both models' Gaussian predictions for a ring, made before seeing it, with a row per cell."""

    thing_mean: NDArray[np.float64]
    thing_covariance: NDArray[np.float64]
    generic_mean: NDArray[np.float64]
    """The stuff model's prediction from its dictionaries alone, without `own_texture`."""
    generic_covariance: NDArray[np.float64]
    stuff_mean: NDArray[np.float64]
    stuff_covariance: NDArray[np.float64]
    allowance: NDArray[np.float64]
    expert_means: NDArray[np.float64]
    has_samples: NDArray[np.bool_]
    """(cell, predictor)."""
    support: NDArray[np.float64]
    trust: NDArray[np.float64]


class Verification:
    """The state of one verification. Its per-cell arrays are flat, indexed as in `Alignment`."""

    def __init__(
        self,
        query: HitView,
        predictors: Sequence[HitView],
        thing_probs: Sequence[NDArray[np.float32] | None],
        stuff: StuffModel,
        params: VerifyParams,
    ) -> None:
        """`thing_probs` has the `Member.thing_prob` of each predictor, or None if unverified."""
        if len(predictors) < MIN_PREDICTORS:
            raise ValueError(f"a verification needs {MIN_PREDICTORS} predictors")
        self.alignment = Alignment(query.whitened, (query.x, query.y), predictors, thing_probs)
        self._stuff, self._params = stuff, params
        self._features = self.alignment.flatten(query.level.features)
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
        self._terms = np.zeros((size, TERMS), dtype=np.float32)
        # Blurred sums over known cells of: 1, ℓ, own texture's gain, and each expert's log share.
        self._evidence = np.zeros((size, _SHARES + len(predictors)))
        usual_gains = np.full(len(patch), params.own_texture * params.allowance)
        self._add_evidence(
            patch, usual_gains, np.full((len(patch), len(predictors)), -np.log(len(predictors)))
        )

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

    def next_ring(self) -> NDArray[np.int64]:
        if self.predicted_cells >= self._params.max_cells:
            return np.empty(0, dtype=np.int64)
        return self.alignment.next_ring(self.trust > self._params.grow_above)

    def forecast(self, ring: NDArray[np.int64]) -> Forecast:
        """Realign, and predict `ring` from the known cells alone."""
        alignment = self.alignment
        known = alignment.cells
        confidence = np.maximum(_MIN_CONFIDENCE, self.confidence(known)) * self._gate[known]
        alignment.align(confidence, len(ring), self._params)
        alignment.extrapolate(ring)
        thing = alignment.predict(ring, self.expert_weights(ring))
        support = thing.thing_probs[:, self._verified].mean(axis=1) if self._verified.any() else 0.5
        support = support * self._gate[ring]
        generic = self._stuff.predict(self._terms, alignment.stride, ring)
        share, nearby = self._params.own_texture, self._evidence[ring]
        return Forecast(
            thing.mean,
            thing.covariance + RIDGE * np.eye(CHANNELS),
            *generic,
            *with_own_texture(*generic, self._terms, alignment.stride, ring, share),
            np.minimum(nearby[:, _GAIN] / nearby[:, _WEIGHT], self._params.allowance),
            thing.expert_means,
            thing.mass > 0,
            support,
            support * self.confidence(ring),
        )

    def observe(self, ring: NDArray[np.int64], forecast: Forecast) -> None:
        """Score the forecast, and add `ring` to the known cells."""
        truth = self._features[ring, None]
        means = np.concatenate([forecast.thing_mean[:, None], forecast.expert_means], axis=1)
        thing = log_densities(forecast.thing_covariance, truth - means)
        stuff = log_densities(forecast.stuff_covariance, truth - forecast.stuff_mean[:, None])
        generic = log_densities(forecast.generic_covariance, truth - forecast.generic_mean[:, None])
        ratios = thing[:, 0] - stuff[:, 0] + forecast.allowance
        informed = forecast.has_samples.any(axis=1)
        self.log_ratio[ring] = np.where(informed, ratios, 0)
        self.support[ring], self.trust[ring] = forecast.support, forecast.trust

        experts = np.where(forecast.has_samples, thing[:, 1:], -np.inf)
        experts[~informed] = 0
        shares = np.exp(experts - experts.max(axis=1, keepdims=True))
        shares /= shares.sum(axis=1, keepdims=True)
        self.alignment.add(ring)
        self._add_evidence(ring, (stuff - generic)[:, 0], np.log(np.maximum(shares, _MIN_SHARE)))
        self.rings += 1

    def _add_evidence(
        self, cells: NDArray[np.int64], gains: NDArray[np.float64], log_shares: NDArray[np.float64]
    ) -> None:
        self._terms[cells] = cell_terms(self._features[cells])
        evidence = np.column_stack([np.ones(len(cells)), self.log_ratio[cells], gains, log_shares])
        rings.spread(self._evidence, self.alignment.stride, cells, evidence)

    def confidence(self, cells: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return c (equation 8): the probability of thing at each known or adjacent cell."""
        return np.asarray(expit(self._evidence[cells, _RATIO] / self._evidence[cells, _WEIGHT]))

    def expert_weights(self, cells: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return ω (cell, predictor): higher where a predictor did well nearby (appendix B)."""
        evidence = self._evidence[cells]
        raw = np.exp(evidence[:, _SHARES:] / evidence[:, _WEIGHT, None])
        return rings.cap_weights(raw, 1 / MIN_PREDICTORS)

    @property
    def predicted_cells(self) -> int:
        return len(self.alignment.cells) - len(self.alignment.patch)

    @property
    def scored_cells(self) -> NDArray[np.int64]:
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
    def usage(self) -> NDArray[np.float64]:
        """(predictor,): expert weight × confidence, summed over the scored cells."""
        cells = self.scored_cells
        return np.asarray(self.confidence(cells) @ self.expert_weights(cells))

    def maps(self) -> NDArray[np.float32]:
        """Return (row, column, 2): the log ratio ℓ and the support β."""
        both = np.column_stack([self.log_ratio, self.support])
        return self.alignment.as_grid(both).astype(np.float32)
