"""Moves a soft mask's outline to where the picture's colours change."""

import numpy as np
from numpy.typing import NDArray

from findling.stages.kernels.jit import kernel, leaf

Floats = NDArray[np.float32]

REACH = 3
"""A pixel looks at a square lattice that reaches this many steps each way."""
SURE = 0.03
"""A belief this near to 0 or 1 stands."""
FLOOR = np.float32(1e-3)


@leaf
def _gather_row(
    colours: Floats, votes: Floats, sums: Floats, y: int, other: int, shift: int, span: range
) -> None:
    """Add to `sums` the votes of the pixels in row `other`, `shift` to the right of row `y`'s."""
    a, b = max(span.start, -shift), min(span.stop, colours.shape[2] - shift)
    if b <= a:
        return
    c, d = a + shift, b + shift
    own0, own1, own2 = colours[0, y, a:b], colours[1, y, a:b], colours[2, y, a:b]
    far0, far1, far2 = colours[0, other, c:d], colours[1, other, c:d], colours[2, other, c:d]
    for_, against = votes[0, other, c:d], votes[1, other, c:d]
    alike_for, alike_against = sums[0, a:b], sums[1, a:b]
    for x in range(b - a):
        d0, d1, d2 = own0[x] - far0[x], own1[x] - far1[x], own2[x] - far2[x]
        unlike = np.float32(1) + d0 * d0 + d1 * d1 + d2 * d2
        weight = np.float32(1) / (unlike * unlike)
        alike_for[x] += weight * for_[x]
        alike_against[x] += weight * against[x]
    all_for, all_against = sums[2, a:b], sums[3, a:b]
    for x in range(b - a):
        all_for[x] += for_[x]
        all_against[x] += against[x]


@kernel
def weigh_colours(colours: Floats, belief: Floats, step: int) -> Floats:
    """Return `belief`, with its odds times the cube of a ratio: how common each pixel's colour is
    nearby within the mask, to how common outside it.

    `colours` is (band, row, column), scaled so that a distance of 1 is a clear difference.
    """
    rows, columns = belief.shape
    votes = np.empty((2, rows, columns), np.float32)
    for y in range(rows):
        for x in range(columns):
            inside, outside = belief[y, x], np.float32(1) - belief[y, x]
            votes[0, y, x], votes[1, y, x] = inside * inside, outside * outside
    weighed, sums = belief.copy(), np.empty((4, columns), np.float32)
    for y in range(rows):
        start, stop = columns, 0
        for x in range(columns):
            if SURE < belief[y, x] < 1 - SURE:
                start, stop = min(start, x), x + 1
        sums[:] = FLOOR
        for other in range(y - REACH * step, y + REACH * step + 1, step):
            if 0 <= other < rows:
                for shift in range(-REACH * step, REACH * step + 1, step):
                    _gather_row(colours, votes, sums, y, other, shift, range(start, stop))
        for x in range(start, stop):
            if SURE < belief[y, x] < 1 - SURE:
                inside = belief[y, x] * np.float64(sums[0, x] / sums[2, x]) ** 3
                outside = (1 - belief[y, x]) * np.float64(sums[1, x] / sums[3, x]) ** 3
                weighed[y, x] = inside / (inside + outside)
    return weighed
