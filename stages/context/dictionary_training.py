"""Trains the stuff model's dictionaries, which are Gaussian mixtures, by distributed EM."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import reduce
from typing import NamedTuple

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
from findling.storage_schemas.schemas.spec import Arrays
from findling.storage_schemas.tables import Table
from findling.storage_schemas.units import TaskOutput, Unit

SAMPLES_AT_ONCE = 2048
_VARIANCE_SAMPLES = 10_000
# Summed squared movement of the means, per component, below which a phase ends.
_SETTLING_BELOW = 60 / 2000
_DONE_BELOW = 30 / 2000
_SETTLING_ITERATIONS = 2  # a component that restarts later would end as a mere copy


class Phase(IntEnum):
    RESTARTING = 0
    SETTLING = 1
    DONE = 2


class EStep(NamedTuple):
    """One worker's part of an iteration."""

    model: Arrays
    """The mixtures that the sums were taken under. Only the worker with block 0 sends them."""
    sums: list[dict[int, Sums]]
    """For each of the worker's blocks, by row of the model. Empty before the first E-step."""


@dataclass(frozen=True)
class DictionaryTraining:
    """An `Iteration` that trains the dictionaries of some shapes, one in each row of the model.

    A block is a unit of `samples`. Each worker runs the E-step on its own blocks, and the M-step
    on the sums of all the blocks, which it adds in block order.
    """

    samples: Table
    shapes: range
    components: int
    max_iterations: int
    seed: int
    unit_count = 1

    @property
    def state_bytes(self) -> int:
        return (len(self.samples) + 1) * len(self.shapes) * self.components * 2 * DIMENSIONS * 4

    @property
    def block_bytes(self) -> list[int]:
        return [int(np.prod(unit.metadata.shapes[DIAMONDS.name])) for unit in self.samples]

    def load(self, index: int) -> NDArray[np.uint8]:
        return self.samples[index].read(DIAMONDS)

    def begin(self, blocks: range, checkpoint: Sequence[Unit]) -> EStep:
        if 0 not in blocks:
            return EStep({}, [])
        if checkpoint:
            return EStep({spec: checkpoint[0].read(spec) for spec in self._blank()}, [])
        return EStep(self._initial_model(), [])

    def gather(self, parts: Sequence[EStep]) -> TaskOutput:
        sums = [block for part in parts for block in part.sums]
        return self._maximise(parts[0].model, sums) if sums else TaskOutput(parts[0].model)

    def has_converged(self, state: TaskOutput) -> bool:
        return bool((state.arrays[STUFF_PROGRESS][:, 1] == Phase.DONE).all())

    def step(self, loaded: Iterable[NDArray[np.uint8]], own: EStep, state: TaskOutput) -> EStep:
        sums = [self._expect(block, state.arrays) for block in loaded]
        return EStep(state.arrays if own.model else {}, sums)

    def output(self, index: int, own: EStep, state: TaskOutput, is_final: bool) -> TaskOutput:
        return state

    def _initial_model(self) -> Arrays:
        """Take random samples for means, and the variance of many for variances."""
        rng = np.random.default_rng([self.seed, self.shapes.start])
        share = max(_VARIANCE_SAMPLES, self.components) / self.samples.rows(DIAMONDS)
        blocks = map(self.load, range(len(self.samples)))
        pool = np.concatenate([rng.permutation(b)[: int(share * len(b)) + 1] for b in blocks])
        model = self._blank()
        for row, shape in enumerate(self.shapes):
            features = shape_features(pool, shape)
            mixture = self._mixture(model, row)
            mixture.means[:] = features[rng.choice(len(pool), self.components, replace=False)]
            mixture.variances[:] = np.maximum(features.var(axis=0), mixtures.VARIANCE_FLOOR)
        return model

    def _expect(self, block: NDArray[np.uint8], model: Arrays) -> dict[int, Sums]:
        """Return the E-step's sums for each row of the model that is not yet done."""
        batches = np.array_split(block, max(1, -(-len(block) // SAMPLES_AT_ONCE)))
        sums = {}
        for row, shape in enumerate(self.shapes):
            if model[STUFF_PROGRESS][row, 1] != Phase.DONE:
                mixture = self._mixture(model, row)
                each = (mixtures.expect(shape_features(some, shape), mixture) for some in batches)
                sums[row] = reduce(mixtures.add, each)
        return sums

    def _maximise(self, model: Arrays, partials: Sequence[dict[int, Sums]]) -> TaskOutput:
        """Run the M-step, and in the first phase restart the components with too little mass."""
        updated = {spec: values.copy() for spec, values in model.items()}
        largest = int(np.argmax([unit.metadata.shapes[DIAMONDS.name][0] for unit in self.samples]))
        pool, max_movement = self.load(largest), 0.0
        for row in partials[0]:
            shape, (done, phase) = self.shapes[row], model[STUFF_PROGRESS][row].tolist()
            sums = reduce(mixtures.add, (partial[row] for partial in partials))
            before = self._mixture(model, row)
            after = mixtures.maximise(sums, before)
            movement = float(np.square(after.means - before.means).sum()) / self.components
            if movement < _DONE_BELOW:
                phase = Phase.DONE
            elif (
                movement < _SETTLING_BELOW or done + 1 + _SETTLING_ITERATIONS > self.max_iterations
            ):
                phase = Phase.SETTLING
            if phase == Phase.RESTARTING:
                rng = np.random.default_rng([self.seed, shape, done])
                nudges = shape_features(rng.choice(pool, self.components), shape)
                after = mixtures.restart_starved(after, sums.mass, nudges)
            for target, values in zip(self._mixture(updated, row), after, strict=True):
                target[:] = values
            updated[STUFF_PROGRESS][row] = done + 1, phase
            max_movement = max(max_movement, movement)
        return TaskOutput(updated, {"movement": max_movement})

    def _blank(self) -> Arrays:
        size = len(self.shapes), self.components, DIMENSIONS
        return {
            STUFF_MEANS: np.zeros(size, dtype=np.float32),
            STUFF_VARIANCES: np.ones(size, dtype=np.float32),
            STUFF_PROGRESS: np.zeros((len(self.shapes), 2), dtype=np.int32),
        }

    def _mixture(self, model: Arrays, row: int) -> Mixture:
        return dictionary(model[STUFF_MEANS][row], model[STUFF_VARIANCES][row], self.shapes[row])
