"""Training examples: one picture's features, and what the head should predict for each patch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from findling.stages.lod.head.layers import Floats

PATCH = 14
"""The side of a patch, in pixels."""
IGNORE_LABEL = 255
"""In a label map, 0 is background, this is unknown, and each other number is one object."""
SIZE_POWER = 0.6
"""A patch weighs its object's area to minus this power, so that small objects count too."""
LEVELS = 20
"""Quantisation levels per standard deviation."""


@dataclass(frozen=True)
class FeatureScaler:
    """Standardises each channel of the backbone's features, and keeps it in one byte."""

    mean: Floats
    deviation: Floats

    @classmethod
    def fit(cls, features: Iterable[Floats]) -> "FeatureScaler":
        """Each item is (row, column, channel), and counts equally."""
        moments = np.array([(each.mean(axis=(0, 1)), each.var(axis=(0, 1))) for each in features])
        means, variances = moments[:, 0], moments[:, 1]
        return cls(means.mean(axis=0), np.sqrt(variances.mean(axis=0) + means.var(axis=0)) + 1e-3)

    def pack(self, features: Floats) -> NDArray[np.int8]:
        steps = np.rint((features - self.mean) * (LEVELS / self.deviation))
        return np.asarray(steps.clip(-127, 127), np.int8)

    def unpack(self, packed: NDArray[np.int8]) -> Floats:
        return np.asarray(packed * (self.deviation / LEVELS) + self.mean, np.float32)

    def for_standardised(self, tensors: Mapping[str, Floats]) -> dict[str, Floats]:
        """Return a copy of a head's tensors that computes the same from standardised features."""
        result = {name: values.copy() for name, values in tensors.items()}
        result["layers.bias"] += result["layers.weight"] @ self.mean
        result["layers.weight"] *= self.deviation
        return result

    def for_raw(self, tensors: Mapping[str, Floats]) -> dict[str, Floats]:
        """The inverse of `for_standardised`."""
        result = {name: values.copy() for name, values in tensors.items()}
        result["layers.weight"] /= self.deviation
        result["layers.bias"] -= result["layers.weight"] @ self.mean
        return result


@dataclass(frozen=True)
class Targets:
    grid: tuple[int, int]
    labels: NDArray[np.uint8]
    """(patch,): the label at each patch's centre."""
    quarter_labels: NDArray[np.uint8]
    """(patch * 4,): the same for each quarter of each patch."""
    boxes: Floats
    """(patch, 4): the box of each patch's object, in patches."""
    weights: Floats
    """(patch,): 0 for background and for ignored patches."""

    @classmethod
    def of(cls, label_map: NDArray[np.uint8], boxes: Floats | None = None) -> "Targets":
        """`label_map` is (row * PATCH, column * PATCH).

        An object's box is that of its pixels, unless `boxes` gives them as (object, 4), in pixels
        and in the order of the labels.
        """
        from scipy import ndimage

        rows, columns = (side // PATCH for side in label_map.shape)
        labels = label_map[PATCH // 2 :: PATCH, PATCH // 2 :: PATCH].flatten()
        quarters = label_map[PATCH // 4 :: PATCH // 2, PATCH // 4 :: PATCH // 2]
        quarters = quarters.reshape(rows, 2, columns, 2).transpose(0, 2, 1, 3).flatten()
        by_label = np.zeros((IGNORE_LABEL + 1, 4), np.float32)
        if boxes is not None:
            by_label[1 : len(boxes) + 1] = boxes
        else:
            for label, window in enumerate(ndimage.find_objects(label_map), 1):
                if window:
                    ys, xs = window
                    by_label[label] = xs.start, ys.start, xs.stop, ys.stop
        on_object = (labels > 0) & (labels < IGNORE_LABEL)
        weights = (np.bincount(labels)[labels] ** -SIZE_POWER * on_object).astype(np.float32)
        by_patch = np.asarray(by_label[labels] / PATCH, np.float32)
        return cls((rows, columns), labels, quarters, by_patch, weights)


@dataclass(frozen=True)
class Example:
    features: NDArray[np.int8]
    """(row, column, channel), from `FeatureScaler.pack`."""
    targets: Targets
