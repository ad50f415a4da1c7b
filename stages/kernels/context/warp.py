"""Optimise the warp from a query's cells to one predictor (Doersch et al., appendix A).

Each query cell p maps to a 2-D Gaussian (μ_p, S_p). Coordinate descent lowers the energy

    E = - Σ_p κ_p Σ_u r_pu N(u; μ_p, S_p) + Σ_edges Σ_(w, A) w D(A)

one cell at a time. r says how well query cell p matches predictor cell u. D is the symmetrised KL
divergence between the Gaussians at an edge's ends, after the edge is carried over by A. Each edge
has the identity, with weight λ, and shares weight λ′ among the affine maps of the cells whose 5×5
neighbourhood holds it.

Query cells are flat indices into a grid with a margin of at least 3 cells that are never known, so
neighbours need no bounds check. A symmetric 2×2 matrix is the tuple (xx, xy, yy).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from findling.stages.kernels import simd
from findling.stages.kernels.jit import Doubles, Floats, Integers, leaf
from findling.stages.kernels.simd import WIDTH, Lanes

Symmetric: TypeAlias = tuple[float, float, float]
Window: TypeAlias = tuple[int, int, int, int]
"""Left, top, width and height, in predictor cells. It may reach outside the predictor."""

MAX_REACH = 30
MAX_WINDOW_SIDE = 2 * MAX_REACH + 2
_CACHED_MATCHES = 2**17  # some 500 cells' worth; with more, malloc maps fresh pages each time
_LOG_MATCH_ODDS = math.log(100)
_LOG_WINDOW_DENSITY = math.log(1e-4)
_FIRST_STEP = 0.1
_HALVINGS = 20
_ROUNDING = 1e-6  # of a float32 window sum: a smaller rise in E is not a rise
_SMALL_MOVE, _PATIENCE = 0.1, 100  # stop after so many small moves in a row
_TICKS, _MAX_CELLS = 2**24, 2**22  # see `WarpQuery.queue`
_VERTICAL = WIDTH // 2  # records hold the horizontal direction in the low lanes, then the vertical


class WarpQuery(NamedTuple):
    """The query's state, which the warps to all its predictors share."""

    whitened: Floats
    planes: Floats
    """Each whitened predictor as flat (row, channel, column), edge columns repeated 16 times."""
    known: NDArray[np.bool_]
    data_weight: Doubles
    """(cell,): κ, the weight of each cell's data term in the energy."""
    stride: int
    """Cells in a row of the grid."""
    edge_shares: Doubles
    """(cell, 2): 1 / n for the edges right and down, if n affine maps share the edge; else 0."""
    queue: Integers
    """(cell,): priority in `_TICKS`, times `_MAX_CELLS`, less the cell: a key tells its cell."""


class Warp(NamedTuple):
    """The warp to one predictor or, with one more axis in front, those to all of them."""

    field: Doubles
    """(cell, 8): the Gaussian's mean μ (x, y), its covariance S and its precision S⁻¹."""
    edge_records: Floats
    """16 per cell: W / n and W (μ_q - μ_p) / n for the edges right and down; W = S_p⁻¹ + S_q⁻¹."""
    affine_records: Floats
    """16 a cell: each column a of the cell's affine map, as a, a aᵀ and 1."""
    layout: Integers
    """(3,): where the predictor starts in `WarpQuery.planes`, its rows, and its padded columns."""
    tiles: NDArray[np.int32]
    """(cell, 5): the window of r that is cached for a cell, and where it starts in `matches`."""
    matches: Floats
    used: Integers
    """(1,): how much of `matches` is in use. When it is full, the whole cache is cleared."""


class Schedule(NamedTuple):
    rigidity: float
    affine_rigidity: float
    """The weights λ and λ′ in the energy."""
    max_updates: int
    """The limit on cell updates. It counts the first sweep, which always runs to its end."""
    reach: float = 0.0
    """Half-width of every window, or 0 to fit each to its Gaussian."""


def new_warps(
    whitened: Floats,
    known: NDArray[np.bool_],
    stride: int,
    predictors: Sequence[Floats],
) -> tuple[WarpQuery, Warp]:
    """Return blank warps from a query's (cell, channel) to `predictors`, given `as_planes`."""
    cells, count, planes = len(known), len(predictors), np.concatenate(predictors, axis=None)
    starts = np.cumsum([0, *(one.size for one in predictors[:-1])])
    layouts = np.column_stack([starts, [one.shape[::2] for one in predictors]])
    weights, shares, queue = np.zeros(cells), np.zeros((cells, 2)), np.zeros(cells, np.int64)
    edges, affines = simd.zeros(2, count, cells * WIDTH)
    fields = simd.zeros(count, cells, WIDTH).view(np.float64)
    tiles, used = np.zeros((count, cells, 5), np.int32), np.zeros((count, 1), np.int64)
    warps = Warp(fields, edges, affines, layouts, tiles, simd.zeros(count, _CACHED_MATCHES), used)
    return WarpQuery(whitened, planes, known, weights, stride, shares, queue), warps


def as_planes(whitened: Floats) -> Floats:
    """Lay out a predictor's (row, column, channel) whitened cells for `WarpQuery.planes`."""
    columns = np.arange(-WIDTH, whitened.shape[1] + WIDTH)
    return np.take(whitened.transpose(0, 2, 1), columns, axis=2, mode="clip")


@leaf
def invert(matrix: Symmetric) -> Symmetric:
    xx, xy, yy = matrix
    scale = 1 / (xx * yy - xy * xy)
    return yy * scale, -xy * scale, xx * scale


@leaf
def _add(a: Symmetric, scale: float, b: Symmetric) -> Symmetric:
    return a[0] + scale * b[0], a[1] + scale * b[1], a[2] + scale * b[2]


@leaf
def _times(matrix: Symmetric, x: float, y: float) -> tuple[float, float]:
    return matrix[0] * x + matrix[1] * y, matrix[1] * x + matrix[2] * y


@leaf
def _trace_of_product(a: Symmetric, b: Symmetric) -> float:
    return a[0] * b[0] + 2 * a[1] * b[1] + a[2] * b[2]


@leaf
def _sandwich(outer: Symmetric, inner: Symmetric) -> Symmetric:
    ax, ay = _times(inner, outer[0], outer[1])
    bx, by = _times(inner, outer[1], outer[2])
    xx, xy = _times(outer, ax, ay)
    return xx, xy, outer[1] * bx + outer[2] * by


@leaf
def _covariance(field: Doubles, cell: int) -> Symmetric:
    return field[cell, 2], field[cell, 3], field[cell, 4]


@leaf
def _precision(field: Doubles, cell: int) -> Symmetric:
    return field[cell, 5], field[cell, 6], field[cell, 7]


@leaf
def window_of(field: Doubles, cell: int, reach: float) -> Window:
    """Return the window of predictor cells outside which a Gaussian is under about 1e-4."""
    reach_x = reach_y = reach
    if reach == 0:
        xx, xy, yy = _covariance(field, cell)
        half_gap = (xx - yy) / 2
        radius = math.sqrt(half_gap * half_gap + xy * xy)
        major, minor = (xx + yy) / 2 + radius, (xx + yy) / 2 - radius
        cos2 = 0.5 + 0.5 * half_gap / radius if radius > 1e-9 else 1.0
        scale = 2 * abs(_LOG_WINDOW_DENSITY + 0.5 * math.log(xx * yy - xy * xy))
        reach_x = min(math.sqrt(scale * max(major * cos2, minor * (1 - cos2))), MAX_REACH)
        reach_y = min(math.sqrt(scale * max(major * (1 - cos2), minor * cos2)), MAX_REACH)
    x, y = field[cell, 0], field[cell, 1]
    left, top = math.floor(x - reach_x), math.floor(y - reach_y)
    return left, top, math.ceil(x + reach_x) - left + 1, math.ceil(y + reach_y) - top + 1


@leaf
def _fill_tile(query: WarpQuery, warp: Warp, cell: int, window: Window) -> None:
    """Cache the match probabilities r on a tile a little larger than `window`, to allow moves."""
    width = (window[2] + 2 + WIDTH - 1) // WIDTH * WIDTH
    left, top, height = window[0] - (width - window[2]) // 2, window[1] - 1, window[3] + 2
    if warp.used[0] + width * height + WIDTH > len(warp.matches):
        warp.used[0] = 0
        warp.tiles[:] = 0
    start = warp.used[0]
    warp.used[0] += width * height
    for slot, value in enumerate((left, top, width, height, start)):
        warp.tiles[cell, slot] = value

    z, channels, (origin, rows, pitch) = query.whitened[cell], query.whitened.shape[1], warp.layout
    bias = _LOG_MATCH_ODDS
    for channel in range(channels):
        bias -= 0.5 * z[channel] * z[channel]
    for y in range(height):
        row = origin + min(max(top + y, 0), rows - 1) * channels * pitch
        for x in range(0, width, WIDTH):
            at, log_odds = row + min(max(left + x + WIDTH, 0), pitch - WIDTH), simd.splat(bias)
            for channel in range(channels):
                log_odds += simd.load(query.planes, at + channel * pitch) * z[channel]
            # Kept above 0, or its products with a Gaussian's tails would be denormal.
            match = 1.0 / (1.0 + simd.exp(0.0 - log_odds)) + 1e-13
            simd.store(warp.matches, start + y * width + x, match)
    # Unused lanes of the last row read this far.
    simd.store(warp.matches, start + width * height, simd.splat(0.0))


@leaf
def locate_matches(query: WarpQuery, warp: Warp, cell: int, window: Window) -> tuple[int, int]:
    """Return where r of `window` starts in `warp.matches`, and the step between its rows."""
    tiles = warp.tiles
    x, y = window[0] - tiles[cell, 0], window[1] - tiles[cell, 1]
    if x < 0 or y < 0 or x + window[2] > tiles[cell, 2] or y + window[3] > tiles[cell, 3]:
        _fill_tile(query, warp, cell, window)
        x, y = window[0] - tiles[cell, 0], window[1] - tiles[cell, 1]
    return tiles[cell, 4] + y * tiles[cell, 2] + x, int(tiles[cell, 2])


@leaf
def _moments(
    matches: Floats,
    place: tuple[int, int],
    window: Window,
    x: float,
    y: float,
    precision: Symmetric,
) -> tuple[float, float, float, Symmetric]:
    """Return Σζ, Σζd (x, y) and Σζddᵀ over `window`, where d = u - μ and ζ = r N(u; μ, S)."""
    xx, xy, yy = precision
    mass = by_x = by_y = by_xx = by_xy = by_yy = simd.splat(0.0)
    for column in range(0, window[2], WIDTH):
        dx = simd.ramp() + (window[0] + column - x)
        dy = simd.splat(window[1] - y)
        constant, slope, curve = dx * dx * (-0.5 * xx), dx * -xy, simd.splat(-0.5 * yy)
        zeroth = linear = square = simd.splat(0.0)
        for row in range(window[3]):
            density = simd.exp(constant + dy * (slope + dy * curve))
            zeta = density * simd.load(matches, place[0] + row * place[1] + column)
            zeroth = zeroth + zeta
            linear = linear + zeta * dy
            square = square + zeta * dy * dy
            dy = dy + 1.0
        inside = simd.first(window[2] - column)
        zeroth, linear = zeroth * inside, linear * inside
        mass, by_x, by_y = mass + zeroth, by_x + zeroth * dx, by_y + linear
        by_xx, by_xy, by_yy = by_xx + zeroth * dx * dx, by_xy + linear * dx, by_yy + square * inside
    scale = math.sqrt(xx * yy - xy * xy) / (2 * math.pi)
    second = scale * simd.total(by_xx), scale * simd.total(by_xy), scale * simd.total(by_yy)
    return scale * simd.total(mass), scale * simd.total(by_x), scale * simd.total(by_y), second


@leaf
def _line_sum(records: Floats, cell: int, step: int, count: int) -> Lanes:
    sums = simd.load(records, cell * WIDTH)
    for k in range(1, count):
        sums += simd.load(records, (cell + k * step) * WIDTH)
    return sums


@leaf
def _record_edge(query: WarpQuery, warp: Warp, cell: int, axis: int) -> None:
    field, share = warp.field, query.edge_shares[cell, axis]
    if share > 0:
        other = cell + (query.stride if axis else 1)
        weight = _add(_precision(field, cell), 1.0, _precision(field, other))
        x, y = _times(weight, field[other, 0] - field[cell, 0], field[other, 1] - field[cell, 1])
        for slot, value in enumerate((weight[0], weight[1], weight[2], x, y)):
            warp.edge_records[cell * WIDTH + axis * _VERTICAL + slot] = share * value


@leaf
def _record_column(warp: Warp, cell: int, axis: int, sums: Lanes) -> None:
    at = axis * _VERTICAL
    x, y = 1.0 - axis, float(axis)
    if sums[at] > 0:
        x, y = _times(invert((sums[at], sums[at + 1], sums[at + 2])), sums[at + 3], sums[at + 4])
    for slot, value in enumerate((x, y, x * x, x * y, y * y, 1.0)):
        warp.affine_records[cell * WIDTH + at + slot] = value


@leaf
def _refit_affine(query: WarpQuery, warp: Warp, cell: int) -> None:
    records, stride = warp.edge_records, query.stride
    corner = cell - 2 * stride - 2
    shared = _line_sum(records, corner, 1, 4)
    for row in range(1, 4):
        shared += _line_sum(records, corner + row * stride, 1, 4)
    _record_column(warp, cell, 0, shared + _line_sum(records, corner + 4 * stride, 1, 4))
    _record_column(warp, cell, 1, shared + _line_sum(records, corner + 4, stride, 4))


@leaf
def refit_affines(query: WarpQuery, warp: Warp, cells: Integers) -> None:
    """Give each of `cells` the affine map that minimises E; the identity where it has no edge."""
    for cell in cells:
        _record_edge(query, warp, cell, 0)
        _record_edge(query, warp, cell, 1)
    for cell in cells:
        _refit_affine(query, warp, cell)


@leaf
def share_edges(query: WarpQuery, cells: Integers) -> None:
    """Fill `query.edge_shares`. `cells` must include every known cell within 3 of a new one."""
    for cell in cells:
        for axis, (along, across) in enumerate(((1, query.stride), (query.stride, 1))):
            if query.known[cell + along]:
                sharing = 0
                for i in range(-1, 3):
                    for j in range(-2, 3):
                        sharing += query.known[cell + i * along + j * across]
                query.edge_shares[cell, axis] = 1 / sharing


@leaf
def _neighbour_terms(
    query: WarpQuery, warp: Warp, cell: int, schedule: Schedule
) -> tuple[Symmetric, Symmetric, float, float, float, float, float]:
    """Sum what a cell's edges add to E.

    As a function of S they add ½ tr(S⁻¹ B) + ½ tr(Q S). With t_q the offset at which an edge
    would have its neighbour, they pull μ by Σ (S⁻¹ + S_q⁻¹) f_q, where
    f_q = (λ + λ′)(μ_q - μ - t_q). Returns B, Q, Σ f_q, Σ S_q⁻¹ f_q and Σ (λ + λ′).
    """
    field, records, stride = warp.field, warp.affine_records, query.stride
    corner = cell - 2 * stride - 2
    top = _line_sum(records, corner, 1, 5)
    bottom = _line_sum(records, corner + 4 * stride, 1, 5)
    whole = top + bottom
    for row in range(1, 4):
        whole += _line_sum(records, corner + row * stride, 1, 5)
    left, right = _line_sum(records, corner, stride, 5), _line_sum(records, corner + 4, stride, 5)

    rigid, both = schedule.rigidity, schedule.rigidity + schedule.affine_rigidity
    b = q = (0.0, 0.0, 0.0)
    pull_x = pull_y = weighted_x = weighted_y = stiffness = 0.0
    for side in range(4):
        axis, sign = side // 2, 1 - 2 * (side % 2)
        other = cell + sign * (stride if axis else 1)
        if not query.known[other]:
            continue
        # The maps that hold an edge: this cell's 5×5, less the line farthest from the neighbour.
        maps = whole - ((top if sign > 0 else bottom) if axis else (left if sign > 0 else right))
        at = axis * _VERTICAL
        each = schedule.affine_rigidity / maps[at + 5]
        tx = sign * (rigid * (1 - axis) + each * maps[at])
        ty = sign * (rigid * axis + each * maps[at + 1])
        dx, dy = field[other, 0] - field[cell, 0], field[other, 1] - field[cell, 1]
        strain = (
            both * dx * dx - 2 * dx * tx + rigid * (1 - axis) + each * maps[at + 2],
            both * dx * dy - dx * ty - dy * tx + each * maps[at + 3],
            both * dy * dy - 2 * dy * ty + rigid * axis + each * maps[at + 4],
        )
        b = _add(_add(b, 1.0, strain), both, _covariance(field, other))
        q = _add(q, both, _precision(field, other))
        fx, fy = both * dx - tx, both * dy - ty
        wx, wy = _times(_precision(field, other), fx, fy)
        pull_x, pull_y = pull_x + fx, pull_y + fy
        weighted_x, weighted_y = weighted_x + wx, weighted_y + wy
        stiffness += both
    return b, q, pull_x, pull_y, weighted_x, weighted_y, stiffness


@leaf
def update_cell(query: WarpQuery, warp: Warp, cell: int, schedule: Schedule) -> float:
    """Step a cell's S down its gradient, solve for its μ and refit its A. Returns κ‖Δμ‖.

    The step starts at 0.1 and is halved until det S ≥ 1 and E does not rise.
    """
    field, kappa = warp.field, query.data_weight[cell]
    x, y = field[cell, 0], field[cell, 1]
    covariance, precision = _covariance(field, cell), _precision(field, cell)
    b, q, pull_x, pull_y, weighted_x, weighted_y, stiffness = _neighbour_terms(
        query, warp, cell, schedule
    )
    window, place = (0, 0, 0, 0), (0, 0)
    moments = (0.0, 0.0, 0.0, (0.0, 0.0, 0.0))
    if kappa > 0:
        window = window_of(field, cell, schedule.reach)
        place = locate_matches(query, warp, cell, window)
        moments = _moments(warp.matches, place, window, x, y, precision)

    smoothness = _trace_of_product(precision, b) + _trace_of_product(q, covariance)
    energy = smoothness - 2 * kappa * moments[0]
    gradient = _add(q, kappa * moments[0], precision)  # like `energy`, twice the true value
    gradient = _add(gradient, -1.0, _sandwich(precision, _add(b, kappa, moments[3])))
    step = _FIRST_STEP
    for _ in range(_HALVINGS + 1):
        step /= 2
        trial = _add(covariance, -step, gradient)
        if trial[0] <= 0 or trial[0] * trial[2] - trial[1] * trial[1] < 1:
            continue
        inverse = invert(trial)
        tried = _moments(warp.matches, place, window, x, y, inverse) if kappa > 0 else moments
        smoothness = _trace_of_product(inverse, b) + _trace_of_product(q, trial)
        if smoothness - 2 * kappa * tried[0] <= energy + _ROUNDING:
            covariance, precision, moments = trial, inverse, tried
            break

    dx = dy = 0.0
    if stiffness > 0:
        fx, fy = _times(precision, kappa * moments[1] + pull_x, kappa * moments[2] + pull_y)
        system = _add(q, kappa * moments[0] + stiffness, precision)
        dx, dy = _times(invert(system), fx + weighted_x, fy + weighted_y)
    field[cell, 0], field[cell, 1] = x + dx, y + dy
    field[cell, 2], field[cell, 3], field[cell, 4] = covariance
    field[cell, 5], field[cell, 6], field[cell, 7] = precision

    _record_edge(query, warp, cell, 0)
    _record_edge(query, warp, cell, 1)
    _record_edge(query, warp, cell - 1, 0)
    _record_edge(query, warp, cell - query.stride, 1)
    _refit_affine(query, warp, cell)
    return float(kappa * math.sqrt(dx * dx + dy * dy))


@leaf
def optimise(query: WarpQuery, warp: Warp, swept: Integers, schedule: Schedule) -> int:
    """Refit A at the `swept` cells and update each, then update those near the largest moves.

    `swept` must hold every known cell within 3 of one that is new since the last call. Ties in
    priority go to the earlier cell. Returns the number of updates.
    """
    known, stride, queue = query.known, query.stride, query.queue
    first, last = len(known), 0
    for cell in range(len(known)):
        queue[cell] = -cell
        first, last = min(first, cell if known[cell] else len(known)), max(last, cell * known[cell])
    waiting = queue[first : last + 1]
    refit_affines(query, warp, swept)
    updates = small_moves = 0
    while updates < max(len(swept), schedule.max_updates) and small_moves < _PATIENCE:
        sweeping = updates < len(swept)
        cell = swept[updates] if sweeping else -_largest(waiting) % _MAX_CELLS
        updates += 1
        move = update_cell(query, warp, cell, schedule)
        small_moves = 0 if sweeping or move >= _SMALL_MOVE else small_moves + 1
        queue[cell] = int(move * _TICKS) * _MAX_CELLS - cell
        for other in (cell + 1, cell - 1, cell + stride, cell - stride):
            if known[other]:
                count = 0
                for step in (1, -1, stride, -stride):
                    count += known[other + step]
                queue[other] += int(move * _TICKS / count) * _MAX_CELLS
    return updates


@leaf
def _one_of(warps: Warp, k: int) -> Warp:
    field, edges, affines, layout, tiles, matches, used = warps
    return Warp(field[k], edges[k], affines[k], layout[k], tiles[k], matches[k], used[k])


@leaf
def optimise_all(query: WarpQuery, warps: Warp, swept: Integers, schedule: Schedule) -> None:
    share_edges(query, swept)
    for k in range(len(warps.field)):
        optimise(query, _one_of(warps, k), swept, schedule)


@leaf
def _largest(keys: Integers) -> int:
    """The compiler vectorises this scan, which makes it quicker than keeping a heap."""
    largest = keys[0]
    for k in range(len(keys)):
        largest = max(largest, keys[k])
    return int(largest)
