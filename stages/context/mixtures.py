"""Diagonal Gaussian mixture models (GMMs) with equal weights, and their training by EM.

Samples come in batches, as (sample, 2 × dimension) "powers": x, then x². A log density is linear
in these, and their weighted sums are the sufficient statistics.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

VARIANCE_FLOOR = 1e-3
_NEGLIGIBLE = 1e-5
_STARVED = 0.25  # of the average mass


@dataclass(frozen=True, eq=False)
class Mixture:
    means: NDArray[np.float32]
    """(component, dimension)."""
    variances: NDArray[np.float32]

    @cached_property
    def _linear(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        means, variances = self.means, self.variances
        constants = -0.5 * (means**2 / variances + np.log(2 * np.pi * variances)).sum(axis=1)
        return np.concatenate([means / variances, -0.5 / variances], axis=1).T, constants

    def responsibilities(self, powers: NDArray[np.float32], floor: float) -> sparse.csr_array:
        """Soft-assign samples as (component, sample), dropping shares of at most `floor`."""
        logs = powers @ self._linear[0] + self._linear[1]
        logs -= logs.max(axis=1, keepdims=True)
        # In hundreds of dimensions a sample has a few near components, and the rest are far behind.
        samples, components = np.nonzero(logs > np.log(floor) - 5)
        shares = np.exp(logs[samples, components])
        shares /= np.bincount(samples, shares, len(powers))[samples]
        kept = shares > floor
        return sparse.csr_array((shares[kept], (components[kept], samples[kept])), logs.shape[::-1])

    def refit(
        self, batches: Iterable[NDArray[np.float32]]
    ) -> tuple["Mixture", NDArray[np.float64]]:
        """Run one iteration of EM. Also returns each component's mass; one with none stays put."""
        mass, sums = np.zeros(len(self.means)), np.zeros(self._linear[0].T.shape)
        for powers in batches:
            assigned = self.responsibilities(powers, _NEGLIGIBLE)
            mass += assigned.sum(axis=1, dtype=np.float64)
            sums += assigned @ powers
        alive, means, variances = mass > 0, self.means.copy(), self.variances.copy()
        first, second = np.split(sums[alive] / mass[alive, None], 2, axis=1)
        means[alive], variances[alive] = first, np.maximum(second - first**2, VARIANCE_FLOOR)
        return Mixture(means, variances), mass

    def restart_starved(self, mass: NDArray[np.float64], samples: NDArray[np.float32]) -> "Mixture":
        """Move each component with under ¼ of the average mass next to one of the heaviest.

        `samples` (component, dimension) are random, and nudge the copies apart.
        """
        starved = np.flatnonzero(mass < _STARVED * mass.mean())
        fed = len(mass) - len(starved)
        heaviest = np.argsort(-mass, kind="stable")[np.arange(len(starved)) % fed]
        means, variances = self.means.copy(), self.variances.copy()
        means[starved] = 0.999 * means[heaviest] + 0.001 * samples[starved]
        variances[starved] = variances[heaviest]
        return Mixture(means, variances)
