"""The head in PyTorch, for training. It computes what `Head.predict` does, and milder masks."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from findling.stages.lod.head.network import (
    ATTENDING,
    CODE,
    DIRECTIONS,
    HEADS,
    KEY,
    OUTPUTS,
    STRIDES,
    VALUE,
    WIDTH,
    centred,
    centres,
    margins,
)

OUTSIDE_PENALTY = 3
"""Milder than `gather`'s, so that a mask is still taught where its box falls short."""


class Cells(NamedTuple):
    """As `Prediction`, for a batch; `confidence` is a logit."""

    queries: Tensor
    keys: Tensor
    boxes: Tensor
    bias: Tensor
    box_weight: Tensor
    confidence: Tensor


def _shifted(x: Tensor, stride: int) -> Tensor:
    reach, (rows, columns) = abs(stride), x.shape[1:3]
    parts = nn.functional.pad(x, (0, 0, *[reach] * 4)).chunk(8, -1)
    moved = [
        part[:, reach + y * stride :, reach + x * stride :][:, :rows, :columns]
        for part, (y, x) in zip(parts, DIRECTIONS, strict=True)
    ]
    return torch.cat(moved, -1)


class _Shift(torch.autograd.Function):
    """The gradient of a shift is the opposite shift, which is far cheaper than autograd's."""

    @staticmethod
    def forward(context: Any, x: Tensor, stride: int) -> Tensor:
        context.stride = stride
        return _shifted(x, stride)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _shifted(gradients[0], -context.stride), None


class _Block(nn.Module):
    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride, self.norm = stride, nn.LayerNorm(WIDTH)
        self.mix, self.add = nn.Linear(2 * WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        own = self.norm(x)
        around = _Shift.apply(own, self.stride)  # type: ignore[no-untyped-call]
        mixed = self.mix(torch.cat([own, around], -1))
        return x.add(self.add(mixed.relu()))


class _Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.parts = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, HEADS * (2 * KEY + VALUE + 1))
        self.add = nn.Linear(HEADS * (VALUE + 4), WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        images, rows, columns, _ = x.shape
        parts = self.parts(self.norm(x)).view(images, rows * columns, HEADS, -1).transpose(1, 2)
        queries, keys, values, falloff = parts.split([KEY, KEY, VALUE, 1], -1)
        places = torch.from_numpy(centred(rows, columns)).expand(images, HEADS, -1, -1)
        falloff = (falloff - 3).clamp(max=0).exp()
        held, middle, squares = nn.functional.scaled_dot_product_attention(
            torch.cat([queries / KEY**0.5, 2 * falloff * places, -falloff], -1),
            torch.cat([keys, places, places.square().sum(-1, keepdim=True)], -1),
            torch.cat([values, places, places.square()], -1),
            scale=1,
        ).split_with_sizes([VALUE, 2, 2], -1)
        spread = ((squares - middle.square()).relu() + 0.1).log()
        found = torch.cat([held, (middle - places) / 2, spread / 2], -1)
        return x.add(self.add(found.transpose(1, 2).reshape(images, rows, columns, -1)))


class Network(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.layers, self.margins = nn.Linear(channels, WIDTH), nn.Linear(4, WIDTH)
        self.blocks, self.attention = nn.Sequential(*map(_Block, STRIDES)), _Attention()
        self.norm, self.output = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, sum(OUTPUTS))
        self.layers.weight.data *= 0.5
        self.output.bias.data[-7:] = torch.tensor([1, 1, 1, 1, 0, 2, -1])

    def forward(self, layers: Tensor) -> Cells:
        """`layers` is (image, row, column, channel)."""
        rows, columns = layers.shape[1:3]
        borders = torch.from_numpy(margins(rows, columns)).view(rows, columns, 4)
        hidden = self.blocks[:ATTENDING](self.layers(layers) + self.margins(borders))
        output = self.output(self.norm(self.blocks[ATTENDING:](self.attention(hidden))))
        queries, keys, reach, *single = output.flatten(1, 2).split(OUTPUTS, -1)
        places = torch.from_numpy(centres(rows, columns)).repeat(1, 2)
        boxes = places + torch.tensor([-1, -1, 1, 1]) * reach.clamp(-3, 4).exp()
        boxes = boxes.clamp(min=0).minimum(torch.tensor([columns, rows] * 2))
        return Cells(queries, keys, boxes, *single)


def overlap(a: Tensor, b: Tensor) -> Tensor:
    (a0, a1, a2, a3), (b0, b1, b2, b3) = a.unbind(-1), b.unbind(-1)
    shared = (a2.minimum(b2) - a0.maximum(b0)).relu() * (a3.minimum(b3) - a1.maximum(b1)).relu()
    return shared / ((a2 - a0) * (a3 - a1) + (b2 - b0) * (b3 - b1) - shared + 1e-6)


def mask_logits(cells: Cells, chosen: Tensor, rows: int, columns: int) -> Tensor:
    """Return (image, chosen cell, quarter-cell): the mask of each chosen cell's object."""

    def of_chosen(values: Tensor) -> Tensor:
        return values.take_along_dim(chosen[..., None], 1)

    x, y = torch.from_numpy(centres(rows, columns)).T
    every = cells.boxes.detach()
    boxes = of_chosen(every)
    x0, y0, x1, y1 = boxes.chunk(4, -1)
    outside = (x0 - x).maximum(x - x1).maximum((y0 - y).maximum(y - y1)).relu()
    by_cell = of_chosen(cells.box_weight) * (overlap(boxes[:, :, None], every[:, None]) - 0.5)
    by_cell = by_cell + of_chosen(cells.bias) - OUTSIDE_PENALTY * outside.log1p()
    by_key = of_chosen(cells.queries) @ cells.keys.reshape(len(chosen), -1, CODE).mT / CODE**0.5
    logits: Tensor = by_key.view(*by_cell.shape, 4) + by_cell[..., None]
    return logits.flatten(2)
