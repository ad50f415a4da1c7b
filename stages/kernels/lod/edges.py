"""Moves a soft mask's outline to where the picture's colours change."""

import numpy as np

from findling.stages.kernels import simd
from findling.stages.kernels.jit import Floats, kernel, leaf

REACH = 3
"""A pixel looks at a square lattice that reaches this many steps each way."""
SURE = 0.03
"""A probability this near to 0 or 1 stands."""
FLOOR = 1e-3


@kernel
def weigh_colours(colours: Floats, soft_mask: Floats, step: int) -> Floats:
    """Return `soft_mask` with its odds times the cube of a ratio: how common each pixel's colour is
    nearby within the mask, to how common outside it.

    `colours` is (band, row, column), scaled so that a distance of 1 is a clear difference.
    """
    rows, columns = soft_mask.shape
    reach = REACH * step
    stride = columns + 2 * reach + simd.WIDTH
    # The three bands, and the votes for and against. The margins have no votes.
    planes = np.zeros((rows, 5, stride), np.float32)
    for y in range(rows):
        own, soft_masks = planes[y, :, reach:], soft_mask[y]
        for band in range(3):
            source, target = colours[band, y], planes[y, band, reach:]
            for x in range(columns):
                target[x] = source[x]
        for x in range(columns):
            own[3, x], own[4, x] = soft_masks[x] ** 2, (np.float32(1) - soft_masks[x]) ** 2
    flat, weighed, results = planes.ravel(), soft_mask.copy(), np.empty(simd.WIDTH, np.float32)
    for y in range(rows):
        x = 0
        while x < columns:
            if not SURE < soft_mask[y, x] < 1 - SURE:
                x += 1
                continue
            simd.store(results, 0, _ratios(flat, rows, stride, step, y, x + reach))
            for lane in range(min(simd.WIDTH, columns - x)):
                prior = soft_mask[y, x + lane]
                if SURE < prior < 1 - SURE:
                    inside = prior * np.float64(results[lane]) ** 3
                    weighed[y, x + lane] = inside / (inside + 1 - prior)
            x += simd.WIDTH
    return weighed


@leaf
def _ratios(flat: Floats, rows: int, stride: int, step: int, y: int, x: int) -> simd.Lanes:
    """For the pixels from (y, x) on."""
    at = 5 * y * stride + x
    own0, own1 = simd.load(flat, at), simd.load(flat, at + stride)
    own2 = simd.load(flat, at + 2 * stride)
    alike_for = alike_against = all_for = all_against = simd.splat(FLOOR)
    for other in range(y - REACH * step, y + REACH * step + 1, step):
        if not 0 <= other < rows:
            continue
        for shift in range(-REACH, REACH + 1):
            at = 5 * other * stride + x + shift * step
            d0, d1 = simd.load(flat, at) - own0, simd.load(flat, at + stride) - own1
            d2 = simd.load(flat, at + 2 * stride) - own2
            unlike = 1 + d0 * d0 + d1 * d1 + d2 * d2
            weight = 1 / (unlike * unlike)
            for_, against = simd.load(flat, at + 3 * stride), simd.load(flat, at + 4 * stride)
            alike_for, alike_against = alike_for + weight * for_, alike_against + weight * against
            all_for, all_against = all_for + for_, all_against + against
    ratios: simd.Lanes = alike_for * all_against / (all_for * alike_against)
    return ratios
