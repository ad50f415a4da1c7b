"""The ranking teaches a small model of what foreground looks like in this collection."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Annotated, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, Field

from findling.stages.lod import familiarity
from findling.stages.lod.candidates import DESCRIPTION
from findling.stages.lod.features import Features
from findling.stages.lod.head.network import sigmoid
from findling.stages.lod.prior import anchored_file, read_prior
from findling.stages.lod.trees import trees_of
from findling.stages.protocol import Stage, StageContext
from findling.stages.sampling import generator, key_hashes, span_for
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.schemas import lod as stored
from findling.storage_schemas.schemas.backbone import CLASS_TOKEN
from findling.storage_schemas.schemas.common import BLOCK_IMAGES
from findling.storage_schemas.schemas.encodings import unpack_tokens
from findling.storage_schemas.schemas.graph import RANK
from findling.storage_schemas.schemas.spec import Arrays, ArraySpec
from findling.storage_schemas.tables import Table, spans
from findling.storage_schemas.units import TaskOutput, Unit

Model = NDArray[np.float64]

SMOOTHING = 0.15


@dataclass(frozen=True)
class Foreground(Stage):
    """Learn foreground from each image's top region, then from the model's own labels."""

    name: ClassVar[str] = "foreground"
    version: ClassVar[int] = 2
    inputs: ClassVar[tuple[str, ...]] = ("features", "proposals", "descriptors", "ranking")
    outputs: ClassVar[tuple[ArraySpec, ...]] = (stored.FAMILIARITY_MODEL, stored.FOREGROUND_MODEL)

    prior: Annotated[
        str, Field(description="built-in, none, or a file."), AfterValidator(anchored_file)
    ] = "built-in"
    prior_strength: Annotated[
        float, Field(ge=0.1, le=1e9, description="How hard the model is held to the prior.")
    ] = 15.0
    rounds: Annotated[int, Field(ge=1, le=20, description="Fits; each labels the next.")] = 3
    relabel_above: Annotated[
        float, Field(gt=0, lt=1, description="Probability that counts as foreground next round.")
    ] = 0.55
    sample_images: Annotated[int, Field(ge=1, le=5000, description="Images to learn from.")] = 2000
    sample_tokens: Annotated[int, Field(ge=1, le=120, description="Cells from each.")] = 40
    seed: Annotated[int, Field(ge=0, description="Follows --seed.")] = 0

    def identity(self) -> Mapping[str, object]:
        prior = read_prior(self.prior)
        return asdict(self) | {"prior": prior and prior.model_dump()}

    def check_with(self, stages: Sequence[Stage]) -> None:
        prior = read_prior(self.prior)
        weights = next(stage.weights for stage in stages if isinstance(stage, Features))
        if prior is None or prior.fits(weights):
            return
        if self.prior != "built-in":
            raise UsageError(f"{self.prior} was learnt with other weights.", "Learn it again.")
        raise UsageError(
            "The built-in foreground prior is for other weights.",
            "Make one with `findling learn-prior`. With --set foreground.prior=none it learns from "
            "this collection alone, which needs many images.",
        )

    @property
    def backed_up(self) -> tuple[str, ...]:
        return ("familiarity", *(f"fit{number}" for number in range(1, self.rounds + 1)))

    def run(self, ctx: StageContext) -> Table:
        features = ctx.table("features")
        sources = (
            features,
            ctx.table("proposals"),
            ctx.table("descriptors"),
            ctx.table("ranking"),
        )
        units = spans(features.rows(stored.GRID), span_for(features.rows(stored.GRID)))
        sample = ctx.map("sample", partial(_sample, self, *sources), units, scratch=True)
        ctx.once("familiarity", partial(_fit_familiarity, sample))
        prior = self._prior(features[0])
        model = None
        for number in range(1, self.rounds + 1):
            fitted = ctx.once(f"fit{number}", partial(_fit, self, sample, prior, model))
            model = fitted[0]
        return fitted

    def _prior(self, block: Unit) -> Model:
        if prior := read_prior(self.prior):
            return np.array(prior.coefficients)
        return np.zeros(block.metadata.shapes[CLASS_TOKEN.name][1] + 1)


def probability(tokens: NDArray[np.float32], model: Model) -> NDArray[np.float32]:
    return sigmoid(tokens @ model[:-1].astype(np.float32) + np.float32(model[-1]))


def foreground_map(tokens: NDArray[np.float32], model: Model) -> NDArray[np.float32]:
    """Return each cell's probability, averaged over the image's cells that resemble it.

    The model judges cells one by one; the averaging makes an object stand or fall whole.
    """
    likeness = tokens @ tokens.T
    likeness /= np.float32(SMOOTHING)
    np.exp(likeness, out=likeness)
    return np.asarray(likeness @ probability(tokens, model) / likeness.sum(axis=1), np.float32)


def _sample(
    stage: Foreground, features: Table, proposals: Table, nodes: Table, ranking: Table, ids: range
) -> TaskOutput:
    share = stage.sample_images / features.total("ok")
    random = [generator(key, stage.seed) for key in key_hashes(features, ids)]
    regions, ranks = nodes.per_image(stored.NODE_REGION, ids), ranking.per_image(RANK, ids)
    is_chosen = [
        draw.random() < share and rank.any() for draw, rank in zip(random, ranks, strict=True)
    ]
    width = features[0].metadata.shapes[stored.TOKENS.name][1]
    parts = [_no_sample(width)]
    for rows in spans(len(ids), BLOCK_IMAGES):
        if not any(is_chosen[row] for row in rows):
            continue
        block = ids[rows.start : rows.stop]
        images = features.each_image(DESCRIPTION, block)
        for row, image, tree in zip(rows, images, trees_of(images, proposals, block), strict=True):
            if is_chosen[row]:
                cells = random[row].permutation(len(tree.order))[: stage.sample_tokens]
                inside = tree.masks[regions[row][ranks[row].argmax()], cells]
                own = {
                    stored.SAMPLE_TOKENS: tree.packed_tokens[cells],
                    stored.SAMPLE_INSIDE: inside,
                }
                parts.append({**own, **familiarity.examples(image)})
    return TaskOutput({spec: np.concatenate([part[spec] for part in parts]) for spec in parts[0]})


def _no_sample(width: int) -> Arrays:
    return {
        stored.SAMPLE_TOKENS: np.zeros((0, width), np.uint8),
        stored.SAMPLE_INSIDE: np.zeros(0, bool),
        stored.SAMPLE_EMBEDDING: np.zeros((0, 2 * width), np.int8),
        stored.SAMPLE_CONFIDENCE: np.zeros(0, np.float32),
    }


def _fit_familiarity(sample: Table) -> TaskOutput:
    arrays = {
        spec: sample.read(spec) for spec in (stored.SAMPLE_EMBEDDING, stored.SAMPLE_CONFIDENCE)
    }
    return TaskOutput({stored.FAMILIARITY_MODEL: familiarity.fit(arrays)})


def _fit(stage: Foreground, sample: Table, prior: Model, last_round: Unit | None) -> TaskOutput:
    tokens = unpack_tokens(sample.read(stored.SAMPLE_TOKENS))
    if last_round is None:
        start, labels = prior, sample.read(stored.SAMPLE_INSIDE)
    else:
        start = last_round.read(stored.FOREGROUND_MODEL)
        labels = probability(tokens, start) > stage.relabel_above
    model = fit_logistic(tokens, labels, prior, stage.prior_strength, start)
    stats = {"samples": len(labels), "foreground_samples": labels.sum()}
    return TaskOutput({stored.FOREGROUND_MODEL: model}, stats)


def fit_logistic(
    tokens: NDArray[np.float32],
    labels: NDArray[np.bool_],
    prior: Model,
    strength: float,
    start: Model,
) -> Model:
    """Minimise the log loss plus strength/2 · |model − prior|².

    scikit-learn can only shrink towards zero. Whitening first lets L-BFGS finish in a few steps.
    """
    from scipy.optimize import minimize

    design = np.column_stack([tokens, np.ones(len(tokens), np.float32)])
    curvature = 0.1 * (design.T @ design).astype(np.float64) + strength * np.eye(len(prior))
    whiten = np.linalg.inv(np.linalg.cholesky(curvature)).T

    def loss_and_gradient(step: Model) -> tuple[float, Model]:
        model = start + whiten @ step
        logits = (design @ model.astype(np.float32)).astype(np.float64)
        softplus, drift = np.logaddexp(0, logits), model - prior
        loss = (softplus - labels * logits).sum() + strength / 2 * drift @ drift
        errors = (np.exp(logits - softplus) - labels).astype(np.float32)
        return float(loss), whiten.T @ (errors @ design + strength * drift)

    options = {"maxiter": 50, "ftol": 1e-7}
    found = minimize(loss_and_gradient, 0 * prior, jac=True, method="L-BFGS-B", options=options)
    return np.asarray(start + whiten @ found.x)
