"""The stage that trains the stuff (background texture) model by EM, or copies an earlier run's."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated

import numpy as np
from pydantic import Field
from scipy import sparse

from findling.stages.context import sizes
from findling.stages.context.duplicates import Collection, Purpose
from findling.stages.context.pyramid import STEPS, decode, mirror, sample_windows
from findling.stages.context.stuff import DIAMOND, DIMENSIONS, RADIUS, SHAPES, with_one
from findling.stages.kernels.context.hog import CHANNELS, MIRRORED_CHANNELS
from findling.stages.protocol import Growth, Stage, StageContext, Table, TaskOutput, Unit, spans
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.schemas import context as arrays
from findling.storage_schemas.schemas.context import DIAMONDS, STUFF_PROGRESS
from findling.storage_schemas.schemas.spec import Array, Bytes, Doubles, Floats
from findling.storage_schemas.store import Store

_VARIANCE_FLOOR = 1e-3
_NEGLIGIBLE = 1e-5
_STARVED = 0.25  # of the average mass
_MAX_IMAGES = 4000
_MIN_SAMPLES_PER_COMPONENT = 20
_MAX_BLOCKS = 32
_BLOCK_SAMPLES = 12_000
_CENTRE_SAMPLE_RATIO = 4  # a full covariance needs more samples than a diagonal one
_VARIANCE_SAMPLES = 10_000
_SAMPLES_AT_ONCE = 1024
_TASK_WORK = 4 * 10**9  # samples × components × iterations between checkpoints: some minutes
_RESTARTING, _SETTLING, _DONE = range(3)  # phases of EM

TRAINED_SHAPES = 9
"""The others are mirror images of these, and the samples come both ways round."""
_ACROSS = np.lexsort((-DIAMOND[:, 0], DIAMOND[:, 1]))
"""The row of `DIAMOND` at each row's mirror image."""
_OPPOSITE = [[set(other) for other in SHAPES].index(set(_ACROSS[cells])) for cells in SHAPES]
_SETTLING_BELOW, _DONE_BELOW = 60 / 2000, 30 / 2000  # squared movement of a component's mean
_SETTLING_ITERATIONS = 2  # a component that restarts later would end as a mere copy
_MIN_CENTRE_RESPONSIBILITY = 1e-3
_PRIOR_SAMPLES, _ENOUGH_SAMPLES = 8.0, 128.0


@dataclass(frozen=True, eq=False)
class Mixture:
    """A diagonal Gaussian mixture with equal weights.

    Samples come in batches, as (sample, 2 × dimension) "powers": x, then x². A log density is
    linear in these, and their weighted sums are the sufficient statistics.
    """

    means: Floats
    """(component, dimension)."""
    variances: Floats

    @cached_property
    def _linear(self) -> tuple[Floats, Floats]:
        means, variances = self.means, self.variances
        constants = -0.5 * (means**2 / variances + np.log(2 * np.pi * variances)).sum(axis=1)
        return np.concatenate([means / variances, -0.5 / variances], axis=1).T, constants

    def responsibilities(self, powers: Floats, floor: float) -> sparse.csr_array:
        """Soft-assign samples as (component, sample), dropping shares of at most `floor`."""
        logs = powers @ self._linear[0] + self._linear[1]
        logs -= logs.max(axis=1, keepdims=True)
        # In hundreds of dimensions a sample has a few near components, and the rest are far behind.
        samples, components = divmod(np.flatnonzero(logs > np.log(floor) - 5), logs.shape[1])
        shares = np.exp(logs[samples, components])
        shares /= np.bincount(samples, shares, len(powers))[samples]
        kept = shares > floor
        return sparse.csr_array((shares[kept], (components[kept], samples[kept])), logs.shape[::-1])

    def refit(self, batches: Iterable[Floats]) -> tuple["Mixture", Doubles]:
        """Run one iteration of EM. Also returns each component's mass; one with none stays put."""
        mass, sums = np.zeros(len(self.means)), np.zeros(self._linear[0].T.shape)
        for powers in batches:
            assigned = self.responsibilities(powers, _NEGLIGIBLE)
            mass += assigned.sum(axis=1, dtype=np.float64)
            sums += assigned @ powers
        alive, means, variances = mass > 0, self.means.copy(), self.variances.copy()
        first, second = np.split(sums[alive] / mass[alive, None], 2, axis=1)
        means[alive], variances[alive] = first, np.maximum(second - first**2, _VARIANCE_FLOOR)
        return Mixture(means, variances), mass

    def restart_starved(self, mass: Doubles, samples: Floats) -> "Mixture":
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


class Stuff(Stage):
    """Learn how generic texture continues: 16 dictionaries, one for each side it is seen from."""

    name = "stuff"
    version = 2
    inputs = ("hog", "duplicates")
    outputs = (*arrays.STUFF_MODEL, STUFF_PROGRESS)

    components: Annotated[
        int | None, Field(ge=1, description="Per dictionary; by default 200 to 2,000.")
    ] = None
    samples: Annotated[
        int | None,
        Field(ge=_MIN_SAMPLES_PER_COMPONENT, description="By default 200 to 500 a component."),
    ] = None
    rounds: Annotated[int, Field(ge=1, description="Most rounds of EM.")] = 12
    reuse: Annotated[
        str | None, Field(description="A store whose model is copied, not trained anew.")
    ] = None
    seed: Annotated[int, Field(ge=0, description="Follows --seed.")] = 0

    def identity(self) -> Mapping[str, object]:
        if self.reuse is None:
            return super().identity()
        return {"model": self._stored_model(self.reuse).record.digest}

    def growth(self, stages: Sequence[Stage], sample: int, images: int) -> Growth:
        if self.reuse is not None:
            return Growth(1.0)
        return Growth(math.prod(self._sizes(images)) / math.prod(self._sizes(sample)))

    def run(self, ctx: StageContext) -> Table:
        if self.reuse is not None:
            return ctx.once("model", partial(_copy, self._stored_model(self.reuse)))
        collection = Collection(ctx)
        components, wanted = self._sizes(len(collection))
        samples = self._sample(ctx, collection, wanted, Purpose.DICTIONARIES)
        components = min(components, samples.rows(DIAMONDS) // _MIN_SAMPLES_PER_COMPONENT)
        if not components:
            raise UsageError(
                "The images are too small or too plain to learn texture from: they have "
                f"{samples.rows(DIAMONDS)} textured windows of 88×88 pixels.",
                "Add larger images, or borrow a model with `--set stuff.reuse=STORE`.",
            )
        shapes, trained = range(TRAINED_SHAPES), None
        for turn in spans(self.rounds, max(1, _TASK_WORK // (wanted * components))):
            train = partial(self._train, samples, components, trained, turn.stop)
            trained = ctx.map(f"em{turn.stop}", train, shapes, scratch=True)
        assert trained is not None
        unfiltered = self._sample(ctx, collection, _CENTRE_SAMPLE_RATIO * wanted, Purpose.CENTRES)
        measure = partial(_measure_centres, trained, unfiltered)
        centres = ctx.map("centres", measure, shapes, scratch=True)
        return ctx.once("model", partial(_assemble, trained, centres, samples))

    def _sizes(self, images: int) -> tuple[int, int]:
        """Return the number of components in a dictionary, and of samples to train it on."""
        components = self.components or sizes.components(images)
        return components, self.samples or components * sizes.samples_per_component(images)

    def _stored_model(self, location: str) -> Table:
        store = Store.at(location)
        for stage in store.record().stages:
            if stage.name == self.name and stage.state == "complete":
                return store.table(store.manifest(stage))
        raise UsageError(
            f"`stuff.reuse` names {store.url}, which has no finished stuff model.",
            "Make one with `findling discover SOURCE STORE --method context --until stuff`.",
        )

    def _sample(
        self, ctx: StageContext, collection: Collection, count: int, purpose: Purpose
    ) -> Table:
        images = min(len(collection), _MAX_IMAGES)
        blocks = min(_MAX_BLOCKS, max(2, count // _BLOCK_SAMPLES))
        cut = partial(self._cut_diamonds, collection, -(-count // images), purpose)
        units = spans(images, -(-images // blocks))
        return ctx.map(f"samples{purpose.value}", cut, units, scratch=True)

    def _cut_diamonds(
        self, collection: Collection, per_image: int, purpose: Purpose, positions: range
    ) -> TaskOutput:
        textured = purpose == Purpose.DICTIONARIES
        samples = [
            diamonds(sample_windows(levels, per_image, 2 * RADIUS + 1, rng, textured=textured), rng)
            for _, levels, rng in collection.draw(positions, self.seed, purpose)
        ]
        return TaskOutput({DIAMONDS: np.concatenate(samples)})

    def _train(
        self, samples: Table, components: int, earlier: Table | None, stop: int, shape: int
    ) -> TaskOutput:
        """Run EM on one shape's dictionary, until it is done or has had `stop` iterations."""
        blocks = [unit.read(DIAMONDS).take(SHAPES[shape], axis=1) for unit in samples]
        if earlier is None:
            mixture, done, phase = self._initial(blocks, components, shape), 0, _RESTARTING
        else:
            mixture, (done, phase) = _mixture(earlier[shape]), earlier.read(STUFF_PROGRESS)[shape]
        while done < stop and phase != _DONE:
            before, (mixture, mass) = mixture, mixture.refit(powers(blocks))
            movement = np.square(mixture.means - before.means).sum() / components
            if movement < _DONE_BELOW:
                phase = _DONE
            elif movement < _SETTLING_BELOW or done + 1 + _SETTLING_ITERATIONS > self.rounds:
                phase = _SETTLING
            if phase == _RESTARTING:
                rng = np.random.default_rng([self.seed, shape, done])
                nudges = decode(rng.choice(max(blocks, key=len), components))
                mixture = mixture.restart_starved(mass, nudges.reshape(components, -1))
            done += 1
        state = {arrays.STUFF_MEANS: mixture.means, arrays.STUFF_VARIANCES: mixture.variances}
        state[STUFF_PROGRESS] = np.array([done, phase])
        return TaskOutput({spec: values[None] for spec, values in state.items()})

    def _initial(self, blocks: Sequence[Array], components: int, shape: int) -> Mixture:
        """Take random samples for means, and the variance of many for variances."""
        rng = np.random.default_rng([self.seed, shape])
        share = max(_VARIANCE_SAMPLES, components) / sum(map(len, blocks))
        pool = np.concatenate([rng.permutation(b)[: int(share * len(b)) + 1] for b in blocks])
        features = decode(pool).reshape(len(pool), -1)
        chosen = rng.choice(len(pool), components, replace=False)
        variances = np.maximum(features.var(axis=0), _VARIANCE_FLOOR)
        return Mixture(features[chosen], np.tile(variances, (components, 1)))


def diamonds(windows: Bytes, rng: np.random.Generator) -> Bytes:
    """Mirror half of the (sample, 9, 9, 32) codes at random, and cut them down to `DIAMONDS`."""
    flipped = rng.random(len(windows)) < 0.5
    windows[flipped] = mirror(windows[flipped])
    x, y = np.vstack([DIAMOND, [0, 0]]).T + RADIUS
    return np.ascontiguousarray(windows[:, y, x, :CHANNELS])


def powers(blocks: Iterable[Bytes]) -> Iterator[Floats]:
    """Yield blocks of (sample, cell, 31) codes as the batches that a `Mixture` takes."""
    for block in blocks:
        steps = np.tile(STEPS, block.shape[1])  # as `decode`, but in long rows, which is quicker
        for start in range(0, len(block), _SAMPLES_AT_ONCE):
            codes = block[start : start + _SAMPLES_AT_ONCE].reshape(-1, len(steps))
            batch = np.empty((len(codes), 2, len(steps)), dtype=np.float32)
            np.square(np.multiply(codes, steps, out=batch[:, 0]), out=batch[:, 1])
            yield batch.reshape(len(codes), -1)


def centre_moments(blocks: Iterable[Array], shape: int, mixture: Mixture) -> Doubles:
    """Return `CENTRE_MOMENTS` of blocks of `DIAMONDS`."""
    moments = np.zeros((len(mixture.means), (CHANNELS + 1) ** 2))
    for block in blocks:
        for start in range(0, len(block), _SAMPLES_AT_ONCE):
            some = block[start : start + _SAMPLES_AT_ONCE]
            (batch,), centres = powers([some.take(SHAPES[shape], axis=1)]), _centres(some)
            products = np.einsum("si,sj->sij", centres, centres).reshape(len(some), -1)
            moments += mixture.responsibilities(batch, _MIN_CENTRE_RESPONSIBILITY) @ products
    return moments.reshape(-1, CHANNELS + 1, CHANNELS + 1)


def assemble(
    mixtures: Sequence[Mixture], centres: Iterable[Array], blocks: Iterable[Array]
) -> list[Array]:
    """Return `STUFF_MODEL`, given the trained mixtures, their `centre_moments`, and `DIAMONDS`."""
    mixtures, centres, swap = list(mixtures), list(centres), np.append(MIRRORED_CHANNELS, CHANNELS)
    for own, source in zip(SHAPES[TRAINED_SHAPES:], _OPPOSITE[TRAINED_SHAPES:], strict=True):
        places, given = np.searchsorted(SHAPES[source], _ACROSS[own]), mixtures[source]
        order = np.add.outer(places * CHANNELS, MIRRORED_CHANNELS).ravel()
        mixtures.append(Mixture(given.means[:, order], given.variances[:, order]))
        centres.append(centres[source][:, swap[:, None], swap])
    means = np.zeros((len(SHAPES), len(mixtures[0].means), DIMENSIONS), dtype=np.float32)
    variances = np.ones_like(means)
    for shape, mixture in enumerate(mixtures):
        size = mixture.means.shape[1]
        means[shape, :, :size], variances[shape, :, :size] = mixture.means, mixture.variances
    cells = np.concatenate([_centres(block) for block in blocks], dtype=np.float64)
    average = cells.T @ cells / len(cells)
    # Only light components are shrunk towards the average cell: it would blur regular textures.
    fitted = []
    for own in centres:
        prior_samples = _PRIOR_SAMPLES * (1 - own[:, -1:, -1:] / _ENOUGH_SAMPLES).clip(0)
        fitted.append(_gaussians(own + prior_samples * average))
    return [means, variances, *map(np.array, zip(*fitted, strict=True)), *_gaussians(average)]


def _centres(block: Bytes) -> Floats:
    return with_one(decode(block[:, -1]))


def _gaussians(moments: Array) -> tuple[Array, Array]:
    """Turn (..., 32, 32) sums of outer products into means and covariances."""
    scaled = moments / moments[..., -1:, -1:]
    means = scaled[..., -1, :-1]
    covariances = scaled[..., :-1, :-1] - means[..., :, None] * means[..., None, :]
    return means.astype(np.float32), covariances.astype(np.float32)


def _copy(model: Table) -> TaskOutput:
    return TaskOutput({spec: model[0].read(spec) for spec in arrays.STUFF_MODEL})


def _mixture(unit: Unit) -> Mixture:
    return Mixture(unit.read(arrays.STUFF_MEANS)[0], unit.read(arrays.STUFF_VARIANCES)[0])


def _measure_centres(trained: Table, samples: Table, shape: int) -> TaskOutput:
    moments = centre_moments((u.read(DIAMONDS) for u in samples), shape, _mixture(trained[shape]))
    return TaskOutput({arrays.CENTRE_MOMENTS: moments})


def _assemble(trained: Table, centres: Table, samples: Table) -> TaskOutput:
    moments = (unit.read(arrays.CENTRE_MOMENTS) for unit in centres)
    model = assemble([*map(_mixture, trained)], moments, (u.read(DIAMONDS) for u in samples))
    progress = trained.read(STUFF_PROGRESS)[[*range(TRAINED_SHAPES), *_OPPOSITE[TRAINED_SHAPES:]]]
    return TaskOutput(dict(zip(Stuff.outputs, [*model, progress], strict=True)))
