"""The instance head, a small network that predicts each patch's object, and its file."""

import functools
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from findling.stages.lod.head import network
from findling.storage_schemas.errors import UsageError

BUILT_IN = Path(__file__).with_name("head.safetensors")
MAX_BYTES = 50_000_000


@dataclass(frozen=True)
class Prediction:
    """One row a patch. A patch's object holds those quarter-patches whose keys agree with its
    query, whose own boxes agree with its box, and which are not far outside it.
    """

    grid: tuple[int, int]
    queries: network.Floats
    """(patch, code)."""
    keys: network.Floats
    """(patch, quarter, code), the quarters row by row."""
    boxes: network.Floats
    """(patch, 4): of the whole object, in patches."""
    bias: network.Floats
    box_weight: network.Floats
    confidence: network.Floats
    """That the patch is on an object, and has its box right."""


@dataclass(frozen=True)
class Head:
    backbone: str
    """Checksum of the weights whose features it reads; it means nothing for others."""
    tensors: dict[str, network.Floats]
    provenance: Mapping[str, object] = field(default_factory=dict)
    """How it was made, as JSON values. Empty in older files."""

    @functools.cached_property
    def checksum(self) -> str:
        """Of what decides its predictions, so not of the provenance."""
        return hashlib.sha256(self._without_provenance()).hexdigest()[:16]

    def to_bytes(self) -> bytes:
        """Return a safetensors file, in float16. Equal heads give equal bytes."""
        content = self._without_provenance()
        if not self.provenance:
            return content
        # safetensors writes several metadata entries in a random order, so add this one by hand.
        end = 8 + int.from_bytes(content[:8], "little")
        header = json.loads(content[8:end])
        header["__metadata__"]["provenance"] = json.dumps(dict(self.provenance), sort_keys=True)
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text + content[end:]

    @classmethod
    def from_bytes(cls, data: bytes) -> "Head":
        tensors = {name: t.astype(np.float32) for name, t in safetensors.numpy.load(data).items()}
        metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
        return cls(metadata["backbone"], tensors, json.loads(metadata.get("provenance", "{}")))

    def predict(self, features: network.Floats) -> Prediction:
        """`features` is (row, column, channel): the backbone's tapped layers for one picture."""
        grid = (features.shape[0], features.shape[1])
        out = network.Outputs.of(network.forward(network.Parameters(self.tensors), features)[0])
        keys = out.keys.reshape(-1, 4, network.CODE)
        boxes, _ = network.decode_boxes(out.log_distances, grid)
        confidence = network.sigmoid(out.confidence_logits)
        return Prediction(grid, out.queries, keys, boxes, out.bias, out.box_weight, confidence)

    def _without_provenance(self) -> bytes:
        halves = {name: values.astype(np.float16) for name, values in self.tensors.items()}
        return safetensors.numpy.save(halves, {"backbone": self.backbone})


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
        head = Head.from_bytes(path.read_bytes())
        head.predict(np.zeros((1, 1, head.tensors["layers.weight"].shape[1]), np.float32))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}.", remedy) from None
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError):
        raise UsageError(f"{path} is damaged, or is not an instance head.", remedy) from None
    return head
