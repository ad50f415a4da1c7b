"""Fits the head to scenes whose objects are known."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as log_loss
from torch.optim.lr_scheduler import OneCycleLR

from findling.stages.lod.head.network import Floats, Head
from findling.stages.lod.training.network import Cells, Network, mask_logits, overlap
from findling.stages.lod.training.photos import CELL, IGNORE_LABEL

BATCH = 8
RATE, DECAY, DROPOUT = 3e-3, 0.05, 0.3
MASKS = 24
"""Cells of each scene whose masks are judged in a step."""
SIZE_POWER = 0.6
"""A cell weighs its object's area to minus this, so that small objects count too."""
BACKGROUND_WEIGHT = 0.15
"""Low, since what is labelled background holds objects that nothing has found yet."""
LEVELS = 20


@dataclass(frozen=True)
class FeatureScaler:
    """Keeps layers in a byte a channel, as so many `LEVELS` to a standard deviation."""

    mean: Floats
    spread: Floats

    def pack(self, layers: Floats) -> NDArray[np.int8]:
        steps = np.rint((layers - self.mean) * (LEVELS / self.spread))
        return np.asarray(steps.clip(-127, 127), np.int8)

    def unpack(self, packed: NDArray[np.int8]) -> Floats:
        return np.asarray(packed * (self.spread / LEVELS) + self.mean, np.float32)


class Example(NamedTuple):
    layers: Tensor
    labels: Tensor
    """By cell, as are the boxes and weights."""
    quarter_labels: Tensor
    boxes: Tensor
    weights: Tensor


def example(packed: NDArray[np.int8], labels: NDArray[np.uint8]) -> Example:
    from scipy import ndimage

    rows, columns, _ = packed.shape
    by_cell = labels[CELL // 2 :: CELL, CELL // 2 :: CELL].flatten()
    quarters = labels[CELL // 4 :: CELL // 2, CELL // 4 :: CELL // 2].reshape(rows, 2, columns, 2)
    boxes = np.zeros((256, 4), np.float32)
    for label, window in enumerate(ndimage.find_objects(labels), 1):
        if window:
            ys, xs = window
            boxes[label] = np.divide([xs.start, ys.start, xs.stop, ys.stop], CELL)
    weights = (
        np.bincount(by_cell)[by_cell] ** -SIZE_POWER * (by_cell > 0) * (by_cell < IGNORE_LABEL)
    )
    by_quarter = quarters.transpose(0, 2, 1, 3).flatten()
    arrays = (packed, by_cell, by_quarter, boxes[by_cell], weights.astype(np.float32))
    return Example(*map(torch.from_numpy, arrays))


def train(
    examples: Sequence[Example], standard: FeatureScaler, backbone: str, epochs: int, seed: int
) -> Head:
    batches = list(_batches(examples, epochs, np.random.default_rng(seed)))
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        network = Network(len(standard.mean))
        schedules = [
            OneCycleLR(optimiser, RATE, len(batches), pct_start=0.08, anneal_strategy="linear")
            for optimiser in _optimisers(network)
        ]
        for members in batches:
            batch = Example(*map(torch.stack, zip(*(examples[i] for i in members), strict=True)))
            kept = torch.rand(len(members), 1, 1, len(standard.mean)) > DROPOUT
            cells = network(batch.layers.float().mul_(kept / (1 - DROPOUT) / LEVELS))
            network.zero_grad()
            torch.autograd.backward(_loss(cells, batch))
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1, foreach=True)
            for schedule in schedules:
                schedule.optimizer.step()
                schedule.step()
    return as_head(network, standard, backbone)


def _optimisers(network: Network) -> list[torch.optim.Optimizer]:
    """Muon for the inner matrices: it gets further than Adam in the few steps that there are."""
    inner, rest = list[Tensor](), list[Tensor]()
    for name, values in network.named_parameters():
        is_inner = values.ndim == 2 and not name.startswith(("margins", "output"))
        (inner if is_inner else rest).append(values)
    return [
        torch.optim.Muon(inner, RATE, weight_decay=DECAY, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, RATE, weight_decay=DECAY, fused=True),
    ]


def as_head(network: Network, standard: FeatureScaler, backbone: str) -> Head:
    tensors = {name: values.numpy().copy() for name, values in network.state_dict().items()}
    tensors["layers.weight"] /= standard.spread
    tensors["layers.bias"] -= tensors["layers.weight"] @ standard.mean
    return Head(backbone, tensors)


def _batches(
    examples: Sequence[Example], epochs: int, random: np.random.Generator
) -> Iterator[NDArray[np.int64]]:
    rows = np.array([len(each.layers) for each in examples])
    shapes = [np.flatnonzero(rows == count) for count in np.unique(rows)]
    for _ in range(epochs):
        batches = [
            batch
            for members in shapes
            for batch in np.array_split(random.permutation(members), -(-len(members) // BATCH))
        ]
        yield from (batches[index] for index in random.permutation(len(batches)))


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / (weights.sum() + 1e-6)


def _loss(cells: Cells, truth: Example) -> Tensor:
    on_object = truth.weights > 0
    overlaps = overlap(cells.boxes, truth.boxes)
    box_loss = _mean(-(overlaps + 0.02).log(), truth.weights)

    chosen = torch.multinomial(truth.weights + 1e-9, MASKS, replacement=True)
    logits = mask_logits(cells, chosen, truth.layers.shape[1], truth.layers.shape[2])
    wanted = (truth.quarter_labels[:, None] == truth.labels.gather(1, chosen)[..., None]).float()
    soft_masks, areas = logits.sigmoid(), wanted.sum(2)
    dice = (2 * (soft_masks * wanted).sum(2) + 1) / (soft_masks.sum(2) + areas + 1)
    by_pixel = log_loss(logits, wanted, reduction="none").sum(2) / (areas + 40)
    mask_loss = _mean(1 - dice + 0.3 * by_pixel, on_object.gather(1, chosen))

    deserved = on_object * ((overlaps.detach() - 0.3) / 0.55).clamp(0, 1)
    weights = truth.weights / (_mean(truth.weights, on_object) + 1e-9)
    weights += BACKGROUND_WEIGHT * (truth.labels == 0)
    trust_loss = _mean(log_loss(cells.confidence[..., 0], deserved, reduction="none"), weights)
    loss: Tensor = box_loss + mask_loss + 2 * trust_loss
    return loss
