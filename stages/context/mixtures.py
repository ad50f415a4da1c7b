"""Diagonal Gaussian mixture models (GMMs) with equal weights, and the E and M steps of EM."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

VARIANCE_FLOOR = 1e-3
_NEGLIGIBLE = 1e-5
_STARVED = 0.25  # of the average mass


class Mixture(NamedTuple):
    means: NDArray[np.float32]
    """(component, dimension)."""
    variances: NDArray[np.float32]


class Sums(NamedTuple):
    """The E-step's sufficient statistics. Those of disjoint sets of samples can be added."""

    mass: NDArray[np.float64]
    """(component,): the sum of each component's responsibilities."""
    powers: NDArray[np.float32]
    """(component, 2 × dimension): weighted sums of x, then of x²."""


def with_squares(samples: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return (sample, 2 × dimension): x, then x². A log density is linear in these."""
    return np.concatenate([samples, np.square(samples)], axis=1)


def responsibilities(
    powers: NDArray[np.float32], mixture: Mixture, floor: float
) -> sparse.csr_array:
    """Soft-assign `with_squares` samples to components, dropping shares of at most `floor`.

    Returns the sparse (component, sample) responsibilities.
    """
    means, variances = mixture
    weights = np.concatenate([means / variances, -0.5 / variances], axis=1)
    logs = powers @ weights.T
    logs -= 0.5 * (means**2 / variances + np.log(2 * np.pi * variances)).sum(axis=1)
    logs -= logs.max(axis=1, keepdims=True)
    # In hundreds of dimensions a sample has a few near components, and the rest are far behind.
    samples, components = np.nonzero(logs > np.log(floor) - 5)
    shares = np.exp(logs[samples, components])
    shares /= np.bincount(samples, shares, len(powers))[samples]
    kept = shares > floor
    return sparse.csr_array((shares[kept], (components[kept], samples[kept])), logs.shape[::-1])


def expect(samples: NDArray[np.float32], mixture: Mixture) -> Sums:
    powers = with_squares(samples)
    assigned = responsibilities(powers, mixture, _NEGLIGIBLE)
    return Sums(assigned.sum(axis=1, dtype=np.float64), assigned @ powers)


def add(a: Sums, b: Sums) -> Sums:
    return Sums(a.mass + b.mass, a.powers + b.powers)


def maximise(sums: Sums, previous: Mixture) -> Mixture:
    """The M-step. A component with no mass keeps its `previous` mean and variance."""
    means, squares = np.split(sums.powers / np.maximum(sums.mass, 1e-30)[:, None], 2, axis=1)
    variances = np.maximum(squares - means**2, VARIANCE_FLOOR)
    alive = sums.mass[:, None] > 0
    return Mixture(
        np.where(alive, means, previous.means).astype(np.float32),
        np.where(alive, variances, previous.variances).astype(np.float32),
    )


def restart_starved(
    mixture: Mixture, mass: NDArray[np.float64], samples: NDArray[np.float32]
) -> Mixture:
    """Move each component with under ¼ of the average mass next to one of the heaviest.

    `samples` (component, dimension) are random, and nudge the copies apart.
    """
    starved = np.flatnonzero(mass < _STARVED * mass.mean())
    fed = len(mass) - len(starved)
    heaviest = np.argsort(-mass, kind="stable")[np.arange(len(starved)) % fed]
    means, variances = mixture.means.copy(), mixture.variances.copy()
    means[starved] = 0.999 * means[heaviest] + 0.001 * samples[starved]
    variances[starved] = variances[heaviest]
    return Mixture(means, variances)
