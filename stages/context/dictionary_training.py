"""EM for the stuff model's dictionaries, as passes over blocks of samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from findling.stages.context import mixtures
from findling.stages.context.mixtures import Mixture, Sums
from findling.stages.context.stuff import DIMENSIONS, dictionary, shape_features
from findling.storage_schemas.schemas.context import (
    DIAMONDS,
    STUFF_MEANS,
    STUFF_PROGRESS,
    STUFF_VARIANCES,
)
from findling.storage_schemas.schemas.spec import Arrays, ArraySpec
from findling.storage_schemas.tables import Table
from findling.storage_schemas.units import TaskOutput

SAMPLES_AT_ONCE = 2048
_VARIANCE_SAMPLES = 10_000
# Summed squared movement of the means, per component, below which a phase ends.
_SETTLING_BELOW = 60 / 2000
_DONE_BELOW = 30 / 2000
_SETTLING_ROUNDS = 2  # a component that restarts later would end as a mere copy


class Phase(IntEnum):
    RESTARTING = 0
    SETTLING = 1
    DONE = 2


@dataclass(frozen=True)
class DictionaryTraining:
    """Trains the dictionaries of some shapes together. A block is a unit of `samples`."""

    samples: Table
    shapes: range
    components: int
    max_iterations: int
    seed: int

    @property
    def blocks(self) -> int:
        return len(self.samples)

    @property
    def block_bytes(self) -> int:
        return sum(int(np.prod(unit.metadata.shapes[DIAMONDS.name])) for unit in self.samples)

    @property
    def state_arrays(self) -> tuple[ArraySpec, ...]:
        return STUFF_MEANS, STUFF_VARIANCES, STUFF_PROGRESS

    def start(self) -> Arrays:
        """Take random samples for means, and the variance of many for variances."""
        rng = np.random.default_rng([self.seed, self.shapes.start])
        share = max(_VARIANCE_SAMPLES, self.components) / self.samples.rows(DIAMONDS)
        blocks = map(self.load, range(self.blocks))
        pool = np.concatenate([rng.permutation(b)[: int(share * len(b)) + 1] for b in blocks])
        state = self._blank()
        for row, shape in enumerate(self.shapes):
            features = shape_features(pool, shape)
            mixture = self._mixture(state, row)
            mixture.means[:] = features[rng.choice(len(pool), self.components, replace=False)]
            mixture.variances[:] = np.maximum(features.var(axis=0), mixtures.VARIANCE_FLOOR)
        return state

    def load(self, index: int) -> NDArray[np.uint8]:
        return self.samples[index].read(DIAMONDS)

    def apply(self, block: NDArray[np.uint8], state: Arrays) -> dict[int, Sums]:
        """Return the E-step's sums for each row of the state that is not yet done."""
        batches = np.array_split(block, max(1, -(-len(block) // SAMPLES_AT_ONCE)))
        sums = {}
        for row, shape in enumerate(self.shapes):
            if state[STUFF_PROGRESS][row, 1] != Phase.DONE:
                mixture = self._mixture(state, row)
                each = (mixtures.expect(shape_features(some, shape), mixture) for some in batches)
                sums[row] = reduce(mixtures.add, each)
        return sums

    def combine(
        self, state: Arrays, partials: Sequence[dict[int, Sums]]
    ) -> tuple[TaskOutput, bool]:
        updated = {spec: values.copy() for spec, values in state.items()}
        largest = int(np.argmax([unit.metadata.shapes[DIAMONDS.name][0] for unit in self.samples]))
        spare, most_movement = self.load(largest), 0.0
        for row in partials[0]:
            shape, (rounds, phase) = self.shapes[row], state[STUFF_PROGRESS][row].tolist()
            sums = reduce(mixtures.add, (partial[row] for partial in partials))
            before = self._mixture(state, row)
            after = mixtures.maximise(sums, before)
            movement = float(np.square(after.means - before.means).sum()) / self.components
            if movement < _DONE_BELOW:
                phase = Phase.DONE
            elif movement < _SETTLING_BELOW or rounds + 1 + _SETTLING_ROUNDS > self.max_iterations:
                phase = Phase.SETTLING
            if phase == Phase.RESTARTING:
                rng = np.random.default_rng([self.seed, shape, rounds])
                nudges = shape_features(rng.choice(spare, self.components), shape)
                after = mixtures.restart_starved(after, sums.mass, nudges)
            for target, values in zip(self._mixture(updated, row), after, strict=True):
                target[:] = values
            updated[STUFF_PROGRESS][row] = rounds + 1, phase
            most_movement = max(most_movement, movement)
        done = bool((updated[STUFF_PROGRESS][:, 1] == Phase.DONE).all())
        return TaskOutput(updated, {"movement": most_movement}), done

    def _blank(self) -> Arrays:
        size = len(self.shapes), self.components, DIMENSIONS
        return {
            STUFF_MEANS: np.zeros(size, dtype=np.float32),
            STUFF_VARIANCES: np.ones(size, dtype=np.float32),
            STUFF_PROGRESS: np.zeros((len(self.shapes), 2), dtype=np.int32),
        }

    def _mixture(self, state: Arrays, row: int) -> Mixture:
        return dictionary(state[STUFF_MEANS][row], state[STUFF_VARIANCES][row], self.shapes[row])
