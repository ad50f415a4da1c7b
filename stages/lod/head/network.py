"""The instance head: a small network that tells, for each cell, the object that it belongs to."""

import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from findling.storage_schemas.errors import UsageError

Floats = NDArray[np.float32]

BUILT_IN = Path(__file__).with_name("head.safetensors")
MAX_BYTES = 50_000_000
WIDTH = 128
STRIDES = (1, 2, 4, 1)
"""Each block looks at the eight cells this far away, each through an eighth of the channels."""
DIRECTIONS = tuple((y, x) for y in (-1, 0, 1) for x in (-1, 0, 1) if y or x)
ATTENDING = 2
"""Before this block, each cell attends to the whole picture."""
HEADS, KEY, VALUE = 2, 29, 28
"""With places added, queries, keys and values are 32 wide."""
CODE = 24
OUTPUTS = (CODE, 4 * CODE, 4, 1, 1, 1)
"""Widths of the fields of `Prediction`, after its grid."""


@dataclass(frozen=True)
class Prediction:
    """By cell. A cell's object holds those quarter-cells whose keys agree with its query, whose
    own boxes agree with its box, and which are not far outside it.
    """

    grid: tuple[int, int]
    queries: Floats
    keys: Floats
    """(cell, quarter, code), the quarters row by row."""
    boxes: Floats
    """Of the whole object, in cells."""
    bias: Floats
    box_weight: Floats
    confidence: Floats
    """That the cell is on an object, and has its box right."""


def centres(rows: int, columns: int) -> Floats:
    """Return (cell, 2): x and y, in cells."""
    return np.asarray(np.mgrid[:rows, :columns][::-1].reshape(2, -1).T + 0.5, np.float32)


def centred(rows: int, columns: int) -> Floats:
    """The same, from the middle of the picture."""
    return centres(rows, columns) - np.array([columns / 2, rows / 2], np.float32)


def margins(rows: int, columns: int) -> Floats:
    """Return (cell, 4): the logarithm of the distance to each border, about 0 on average."""
    places = centres(rows, columns)
    return np.asarray(np.log(np.hstack([places, [columns, rows] - places])) - 2, np.float32)


def sigmoid(logits: NDArray[np.floating]) -> Floats:
    return np.asarray(0.5 + 0.5 * np.tanh(0.5 * logits), np.float32)


@dataclass(frozen=True)
class Head:
    backbone: str
    """Checksum of the weights whose layers it reads; it means nothing for others."""
    tensors: dict[str, Floats]

    @functools.cached_property
    def checksum(self) -> str:
        return hashlib.sha256(self.to_bytes()).hexdigest()[:16]

    def to_bytes(self) -> bytes:
        halves = {name: values.astype(np.float16) for name, values in self.tensors.items()}
        return safetensors.numpy.save(halves, {"backbone": self.backbone})

    def predict(self, layers: Floats) -> Prediction:
        """`layers` is a `BackboneOutput`'s."""
        rows, columns, _ = layers.shape
        hidden = self._dense("layers", layers.reshape(rows * columns, -1))
        hidden += self._dense("margins", margins(rows, columns))
        for index, stride in enumerate(STRIDES):
            if index == ATTENDING:
                hidden += self._attend(hidden, centred(rows, columns))
            own = self._normalise(f"blocks.{index}.norm", hidden)
            around = _shifted(own.reshape(rows, columns, -1), stride).reshape(own.shape)
            mixed = self._dense(f"blocks.{index}.mix", np.hstack([own, around]))
            hidden += self._dense(f"blocks.{index}.add", np.maximum(mixed, 0))
        output = self._dense("output", self._normalise("norm", hidden))
        queries, keys, reach, *single = np.split(output, np.cumsum(OUTPUTS)[:-1], axis=1)
        bias, box_weight, confidence = (column[:, 0] for column in single)
        corners = np.tile(centres(rows, columns), 2) + [-1, -1, 1, 1] * np.exp(reach.clip(-3, 4))
        boxes = corners.clip(0, [columns, rows] * 2).astype(np.float32)
        keys = keys.reshape(-1, 4, CODE)
        grid = (rows, columns)
        return Prediction(grid, queries, keys, boxes, bias, box_weight, sigmoid(confidence))

    def _attend(self, hidden: Floats, places: Floats) -> Floats:
        """Each cell chooses how fast its attention falls with distance. It learns what the cells
        that it attends to hold, and also where they lie and how widely, which is nearly a box.
        """
        parts = self._dense("attention.parts", self._normalise("attention.norm", hidden))
        lengths, found = (places**2).sum(axis=1, keepdims=True), []
        for part in np.split(parts, HEADS, axis=1):
            queries, keys, values, falloff = np.split(part, np.cumsum([KEY, KEY, VALUE]), axis=1)
            falloff = np.exp(np.minimum(falloff - 3, 0))
            asked = np.hstack([queries / KEY**0.5, 2 * falloff * places, -falloff])
            weights = asked @ np.hstack([keys, places, lengths]).T
            weights -= weights.max(axis=1, keepdims=True)
            np.exp(np.maximum(weights, -60, out=weights), out=weights)  # denormals are slow
            means = weights @ np.hstack([values, places, places**2]) / weights.sum(axis=1)[:, None]
            held, middle, squares = np.split(means, [VALUE, VALUE + 2], axis=1)
            spread = np.log(np.maximum(squares - middle**2, 0) + 0.1)
            found += [held, (middle - places) / 2, spread / 2]
        return self._dense("attention.add", np.hstack(found))

    def _dense(self, name: str, x: Floats) -> Floats:
        return x @ self.tensors[f"{name}.weight"].T + self.tensors[f"{name}.bias"]

    def _normalise(self, name: str, x: Floats) -> Floats:
        x = x - x.mean(axis=1, keepdims=True)
        x /= np.sqrt(np.einsum("ij,ij->i", x, x) / x.shape[1] + 1e-5)[:, None]
        return np.asarray(x * self.tensors[f"{name}.weight"] + self.tensors[f"{name}.bias"])


def _shifted(x: Floats, stride: int) -> Floats:
    rows, columns, _ = x.shape
    padded = np.pad(x, [(stride, stride), (stride, stride), (0, 0)])
    parts = [
        part[(1 + y) * stride :, (1 + x) * stride :][:rows, :columns]
        for part, (y, x) in zip(np.split(padded, 8, axis=2), DIRECTIONS, strict=True)
    ]
    return np.concatenate(parts, axis=2)


def anchored_head(setting: str) -> str:
    """Return a head's path in full, since workers and later runs start elsewhere."""
    if setting == "none":
        raise ValueError("a head is needed: give built-in, or a file from `findling learn-head`")
    return setting if setting == "built-in" else str(Path(setting).expanduser().absolute())


def read_head(setting: str) -> Head:
    """`setting` is "built-in" or the path of a file."""
    path = BUILT_IN if setting == "built-in" else Path(setting)
    remedy = "Set features.head to built-in, or a file from `findling learn-head`."
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"{path} is over the 50 MB limit for an instance head.", remedy)
        with safetensors.safe_open(path, "np") as file:
            tensors = {name: file.get_tensor(name).astype(np.float32) for name in file.keys()}  # noqa: SIM118
            head = Head((file.metadata() or {})["backbone"], tensors)
        head.predict(np.zeros((1, 1, tensors["layers.weight"].shape[1]), np.float32))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}.", remedy) from None
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError):
        raise UsageError(f"{path} is damaged, or is not an instance head.", remedy) from None
    return head
