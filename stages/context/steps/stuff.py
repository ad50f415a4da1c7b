"""The stage that trains the stuff (background texture) model, or copies an earlier run's."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from findling.stages.context import sizes, stuff
from findling.stages.context.dictionary_training import SAMPLES_AT_ONCE, DictionaryTraining
from findling.stages.context.mixtures import Mixture
from findling.stages.context.sampling import sample_windows
from findling.stages.context.stored import Collection, Purpose
from findling.stages.kernels.context.hog import CHANNELS
from findling.stages.protocol import Growth, Stage, StageContext
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.schemas import context as arrays
from findling.storage_schemas.schemas.context import DIAMONDS
from findling.storage_schemas.schemas.spec import ArraySpec
from findling.storage_schemas.store import Store
from findling.storage_schemas.tables import Table, spans
from findling.storage_schemas.units import TaskOutput

_MAX_IMAGES = 4000
_MIN_SAMPLES_PER_COMPONENT = 20
_COMPONENTS_AT_ONCE = 3200  # bounds the state of one iteration, and each block's sums, at 20 MB
_MAX_BLOCKS = 32
_BLOCK_SAMPLES = 12_000
_CENTRE_SAMPLE_RATIO = 4  # a full covariance needs more samples than a diagonal one


@dataclass(frozen=True)
class Stuff(Stage):
    """Learn how generic texture continues: 16 dictionaries, one for each side it is seen from."""

    name: ClassVar[str] = "stuff"
    version: ClassVar[int] = 1
    inputs: ClassVar[tuple[str, ...]] = ("hog", "duplicates")
    outputs: ClassVar[tuple[ArraySpec, ...]] = (*arrays.STUFF_MODEL, arrays.STUFF_PROGRESS)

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
        collection = Collection(ctx.table("hog"), ctx.table("duplicates"))
        components, wanted = self._sizes(len(collection))
        samples = self._sample(ctx, collection, wanted, Purpose.DICTIONARIES)
        components = min(components, samples.rows(DIAMONDS) // _MIN_SAMPLES_PER_COMPONENT)
        if not components:
            raise UsageError(
                "The images are too small or too plain to learn texture from: they have "
                f"{samples.rows(DIAMONDS)} textured windows of 88×88 pixels.",
                "Add larger images, or borrow a model with `--set stuff.reuse=STORE`.",
            )
        groups = spans(len(stuff.SHAPES), max(1, _COMPONENTS_AT_ONCE // components))
        trained = [
            ctx.iterate(
                f"dictionaries{shapes.start}",
                DictionaryTraining(samples, shapes, components, self.rounds, self.seed),
            )
            for shapes in groups
        ]
        unfiltered = self._sample(ctx, collection, _CENTRE_SAMPLE_RATIO * wanted, Purpose.CENTRES)
        measure = partial(_measure_centres, trained, unfiltered)
        centres = ctx.map("centres", measure, range(len(stuff.SHAPES)), scratch=True)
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
        side, textured = 2 * stuff.RADIUS + 1, purpose == Purpose.DICTIONARIES
        samples = [
            stuff.diamonds(sample_windows(levels, per_image, side, rng, textured=textured))
            for _, levels, rng in collection.draw(positions, self.seed, purpose)
        ]
        return TaskOutput({DIAMONDS: np.concatenate(samples)})


def _copy(model: Table) -> TaskOutput:
    return TaskOutput({spec: model[0].read(spec) for spec in arrays.STUFF_MODEL})


def _mixture(trained: Sequence[Table], shape: int) -> Mixture:
    group, row = divmod(shape, trained[0].rows(arrays.STUFF_MEANS))
    unit = trained[group][0]
    means, variances = unit.read(arrays.STUFF_MEANS), unit.read(arrays.STUFF_VARIANCES)
    return stuff.dictionary(means[row], variances[row], shape)


def _measure_centres(trained: Sequence[Table], samples: Table, shape: int) -> TaskOutput:
    mixture = _mixture(trained, shape)
    moments = np.zeros((len(mixture.means), CHANNELS + 1, CHANNELS + 1))
    for unit in samples:
        block = unit.read(DIAMONDS)
        for start in range(0, len(block), SAMPLES_AT_ONCE):
            moments += stuff.centre_moments(block[start : start + SAMPLES_AT_ONCE], shape, mixture)
    return TaskOutput({arrays.CENTRE_MOMENTS: moments})


def _assemble(trained: Sequence[Table], centres: Table, samples: Table) -> TaskOutput:
    mixtures = (arrays.STUFF_MEANS, arrays.STUFF_VARIANCES)
    cells = np.sum([stuff.cell_moments(unit.read(DIAMONDS)) for unit in samples], axis=0)
    fitted = [
        stuff.gaussians(stuff.shrunk(unit.read(arrays.CENTRE_MOMENTS), cells)) for unit in centres
    ]
    cell_mean, cell_covariance = stuff.gaussians(cells)
    return TaskOutput(
        {
            **{spec: np.concatenate([part.read(spec) for part in trained]) for spec in mixtures},
            arrays.CENTRE_MEANS: np.array([mean for mean, _ in fitted], dtype=np.float32),
            arrays.CENTRE_COVARIANCES: np.array([spread for _, spread in fitted], dtype=np.float32),
            arrays.CELL_MEAN: cell_mean,
            arrays.CELL_COVARIANCE: cell_covariance,
        }
    )
