"""Contrast stretching: maps integer or float images of more than 8 bits to 8 bits.

Outliers are recognised by their shape (specks under 3 × 3 pixels, or fill values). A percentile
would also clip a few bright objects on a dark background. docs/read-images.md has the rule.
"""

from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_SAMPLE_PIXELS = 1 << 20
_OUTLIER_MARGIN = 0.5
"""A suspected outlier is kept if it lies within this many range widths of the other values."""
_MAX_MASK_LEVELS = 16
"""An image with no more distinct values than this is a mask or a drawing, and has no outliers."""
_HIGH_FILLS = (9999, 32767, 65535, 99999)
_MIN_NOISE_STEPS = 48
"""Noise stays dark in a range this many times the lower quartile of neighbour differences."""


@dataclass(frozen=True)
class Stretch:
    """An increasing, piecewise linear map from values to grey levels, shared by all channels."""

    values: tuple[float, ...]
    greys: tuple[float, ...] = (0, 255)

    def __call__(self, values: NDArray[Any]) -> NDArray[np.uint8]:
        greys = np.interp(values, self.values, self.greys)
        return np.asarray(np.rint(np.nan_to_num(greys, copy=False)), np.uint8)


@dataclass(frozen=True)
class Raster:
    """The pixel values of an image of more than 8 bits a channel, as its file stores them."""

    values: NDArray[Any]
    """(height, width, channel): grey or RGB, and then perhaps alpha."""
    full_scale: float
    """The greatest value that the file could hold."""
    no_data: float = np.nan
    white_is_zero: bool = False

    @property
    def alpha(self) -> NDArray[Any] | None:
        return self.values[..., -1] if self.values.shape[2] in (2, 4) else None

    @cached_property
    def stretch(self) -> Stretch:
        if self.values.dtype == np.uint8:
            return Stretch((0, 255))
        step = int(np.ceil(np.sqrt(self.values[..., 0].size / _SAMPLE_PIXELS)))
        sample = self._floats(np.s_[::step, ::step])
        sample[np.isinf(sample)] = np.nan
        if self.alpha is not None:
            sample[self.alpha[::step, ::step] == 0] = np.nan
        with np.errstate(over="ignore", invalid="ignore"):  # fill values lie at the type's limits
            return _fit(sample, self.full_scale)

    @cached_property
    def opaque(self) -> float:
        """The alpha value that means opaque. Writers differ: 1, 255, 4095 and so on."""
        greatest = 1.0 if self.alpha is None else float(np.fmax.reduce(self.alpha, None))
        return float(2 ** np.ceil(np.log2(np.fmax(greatest, 1) + 1)) - 1)

    def part(self, box: tuple[int, int, int, int]) -> Image.Image:
        """Return a box of the image in 8 bits, with its alpha."""
        window = np.s_[box[1] : box[3], box[0] : box[2]]
        greys = self.stretch(self._floats(window))
        if self.white_is_zero:
            greys = 255 - greys
        image = Image.fromarray(greys if greys.shape[2] == 3 else greys[..., 0])
        if self.alpha is not None:
            image.putalpha(Image.fromarray(Stretch((0, self.opaque))(self.alpha[window])))
        return image

    def _floats(self, window: tuple[slice, slice]) -> NDArray[Any]:
        """Return the colours in floats, with NaN for the declared no-data value."""
        colours = self.values[window][..., : 1 if self.values.shape[2] < 3 else 3]
        values = colours.astype(np.result_type(colours.dtype, np.float32))
        with np.errstate(over="ignore"):
            values[values == self.no_data] = np.nan
        return values


def _fit(sample: NDArray[Any], full_scale: float) -> Stretch:
    """Choose the stretch for a sample in which unknown values are NaN."""
    known = np.sort(sample[~np.isnan(sample)])
    levels = np.unique(known)
    if len(levels) < 2:
        return Stretch((0, max(full_scale, *map(float, levels), 1)))
    black, white = float(levels[0]), float(levels[-1])
    steps = np.abs(np.diff(sample, axis=1))
    steps = steps[steps > 0]
    noise_step = float(np.quantile(steps, 0.25, method="lower")) if steps.size else np.inf
    if len(levels) > _MAX_MASK_LEVELS:
        black, white = _range_in_use(sample, levels, full_scale)
        # If the specks are the only content, clipping them would just amplify the noise.
        white = max(white, min(float(levels[-1]), black + _MIN_NOISE_STEPS * noise_step))
    # One small, very bright thing must not leave the rest of the scene black.
    used = known[(known >= black) & (known <= white)]
    knee = float(used[len(used) * 99 // 100])
    grey = 128 * min(1, (knee - black) / (_MIN_NOISE_STEPS * noise_step))
    if 0 < 255 * (knee - black) / (white - black) < min(grey, 32):
        return Stretch((black, knee, white), (0, grey, 255))
    for scale in (1, 255, full_scale):
        if black >= 0 and scale / 2 <= white - black and white <= scale:
            return Stretch((0, scale))
    return Stretch((black, white))


def _range_in_use(
    sample: NDArray[Any], levels: NDArray[Any], full_scale: float
) -> tuple[float, float]:
    """Return the minimum and the maximum, leaving out distant specks and fill values."""
    edges = np.concatenate([sample[0], sample[-1], sample[:, 0], sample[:, -1]])
    # A flat bright area inside the image is an object, unless its value is a usual fill.
    top = float(levels[-1])
    may_be_fill = top in (full_scale, *_HIGH_FILLS) or top > 1e19 or (edges == top).any()
    low, high = float(levels[2]), float(levels[-2 if may_be_fill else -1])
    plain = np.where((sample >= low) & (sample <= high), sample, np.nan)
    solid_low = np.fmin.reduce(_filter_3x3(np.maximum, plain), None, initial=np.inf)
    solid_high = np.fmax.reduce(_filter_3x3(np.minimum, plain), None, initial=-np.inf)
    if np.isfinite(solid_low) and solid_low != solid_high:
        low, high = sorted((float(solid_low), float(solid_high)))
    margin = _OUTLIER_MARGIN * (high - low)
    near = levels[(levels >= low - margin) & (levels <= high + margin)]
    black, white = float(near[0]), float(near[-1])
    # Where most of the image is a flat dark background, the dimmest object must stand out from it.
    if ((sample >= 0) & (sample < black)).sum() > (sample >= black).sum():
        black = max(black - _OUTLIER_MARGIN * (white - black), float(levels[levels < black][-1]))
    return (black, white) if black < white else (float(levels[0]), float(levels[-1]))


def _filter_3x3(extreme: np.ufunc, values: NDArray[Any]) -> NDArray[Any]:
    rows = reduce(extreme, (values[:-2], values[1:-1], values[2:]))
    return np.asarray(reduce(extreme, (rows[:, :-2], rows[:, 1:-1], rows[:, 2:])))
