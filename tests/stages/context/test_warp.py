import numpy as np
import pytest

from findling.stages.context.verification import capped
from findling.stages.kernels.context import rings, warp
from support import context_reference as reference

SIDE, MARGIN = 5, 4
STRIDE = SIDE + 2 * MARGIN
SQUARE = [(x, y) for y in range(SIDE) for x in range(SIDE)]
RAGGED = [cell for cell in SQUARE if cell not in {(0, 0), (1, 0), (2, 2), (4, 3), (4, 4)}]


def flat(cell):
    return (cell[1] + MARGIN) * STRIDE + cell[0] + MARGIN


def plain_warp(cells=RAGGED, *, wobble=0.4, offset=(0, 0), origin=5, reach=0, largest=3):
    """A query that is a piece of its predictor, with a start that is somewhat off."""
    rng = np.random.default_rng(0)
    predictor = rng.normal(size=(16, 16, 31)).astype(np.float32)
    query = predictor[origin : origin + SIDE, origin : origin + SIDE]
    means = {p: np.add(p, offset) + origin + rng.normal(0, wobble, 2) for p in cells}
    spreads = {p: 2 * np.eye(2) for p in cells}
    plain = reference.Warp(query, predictor, means, spreads, set(cells), reach=reach)
    plain.kappa = dict.fromkeys(cells, 3.0)
    if wobble:
        for p in cells:
            xx, yy = rng.uniform(1.2, largest, 2)
            xy = rng.uniform(-0.3, 0.3) * np.sqrt(xx * yy)
            spreads[p] = np.array([[xx, xy], [xy, yy]])
            plain.kappa[p] = rng.choice([0, 0.5, 3.0])
    for p in cells:
        plain.refit(p)
    return plain


class Fast:
    """The kernels, started from the state of a plain warp."""

    def __init__(self, plain):
        self.plain = plain
        self.cells = np.array(sorted(map(flat, plain.known)))
        whitened = np.pad(plain.query, ((MARGIN,) * 2, (MARGIN,) * 2, (0, 0))).reshape(-1, 31)
        known, planes = np.isin(np.arange(STRIDE**2), self.cells), warp.as_planes(plain.predictor)
        self.query, warps = warp.new_warps(whitened, known, STRIDE, [planes[:3], planes])
        self.warp = warp.Warp(*(each[1] for each in warps))
        field = self.warp.field
        for p in plain.known:
            upper, spread = np.triu_indices(2), plain.spreads[p]
            field[flat(p)] = *plain.means[p], *spread[upper], *np.linalg.inv(spread)[upper]
            self.query.data_weight[flat(p)] = plain.kappa[p]
        warp.share_edges(self.query, self.cells)

    def optimise(self, updates=0):
        """Sweep once, and go on to `updates` in all."""
        schedule = warp.Schedule(0.1, 0.5, updates, float(self.plain.reach))
        return warp.optimise(self.query, self.warp, self.cells, schedule)

    def state(self):
        """Return the means, spreads and affine maps, as the plain warp holds them."""
        rows = {p: self.warp.field[flat(p)].copy() for p in self.plain.known}
        records = self.warp.affine_records.reshape(-1, 2, 8).astype(float)
        return (
            {p: row[:2] for p, row in rows.items()},
            {p: row[[2, 3, 3, 4]].reshape(2, 2) for p, row in rows.items()},
            {p: records[flat(p), :, :2].T for p in rows},
        )


def slope(function, step=1e-5):
    return (function(step) - function(-step)) / (2 * step)


def test_the_gradient_by_the_spread_matches_finite_differences():
    plain = plain_warp(reach=9)
    for p in [(2, 1), (0, 4), (3, 3)]:
        gradient, before = plain.gradient(p, plain.window(p)), plain.spreads[p]
        for direction in np.array([[[1, 0], [0, 0]], [[0, 1], [1, 0]], [[0, 0], [0, 1]]]):

            def energy(step, p=p, before=before, direction=direction):
                plain.spreads[p] = before + step * direction
                return plain.energy()

            assert slope(energy) == pytest.approx((gradient * direction).sum(), abs=1e-6)
        plain.spreads[p] = before


def test_the_mean_and_affine_updates_zero_their_gradients():
    plain, p = plain_warp(), (3, 2)
    plain.kappa[p] = 3.0
    cells = plain.window(p)
    zeta = plain.zeta(p, cells)
    plain.solve_mean(p, cells)
    plain.refit(p)
    mean, affine = plain.means[p], plain.affines[p]

    def by_affine(step, direction):
        plain.affines[p] = affine + step * direction
        return plain.energy()

    for direction in np.eye(4).reshape(4, 2, 2):
        assert slope(lambda t, d=direction: by_affine(t, d)) == pytest.approx(0, abs=1e-7)

    plain = plain_warp()  # the affine maps as the mean's update saw them

    def by_mean(step, direction):
        plain.means[p] = mean + step * direction
        offsets = cells - plain.means[p]
        data = 3.0 / 2 * zeta @ (offsets @ np.linalg.inv(plain.spreads[p]) * offsets).sum(axis=1)
        return data + sum(plain.edge_energy(p, q) for q in plain.neighbours(p))

    for direction in np.eye(2):
        assert slope(lambda t, d=direction: by_mean(t, d)) == pytest.approx(0, abs=1e-7)


@pytest.mark.parametrize(
    "start",
    [{}, {"origin": 0}, {"origin": 11, "offset": (30, -40)}, {"largest": 40}],
    ids=["inside", "in a corner", "far outside", "wide windows"],
)
def test_the_kernel_follows_the_reference(start):
    plain = plain_warp(**start)
    fast = Fast(plain)
    assert fast.optimise(50) == plain.optimise(reference.reading_order(plain.known), 50) == 50
    for actual, expected in zip(
        fast.state(), (plain.means, plain.spreads, plain.affines), strict=True
    ):
        for p in plain.known:
            np.testing.assert_allclose(actual[p], expected[p], atol=1e-4)


def test_a_cache_that_overflows_changes_nothing():
    roomy, cramped = Fast(plain_warp()), Fast(plain_warp())
    cramped.warp = cramped.warp._replace(matches=np.empty(2000, np.float32))
    roomy.optimise(60)
    cramped.optimise(60)
    np.testing.assert_array_equal(cramped.warp.field, roomy.warp.field)


def test_the_energy_never_rises_and_no_gaussian_collapses():
    plain = plain_warp(reach=10, largest=1.3)
    plain.kappa = dict.fromkeys(plain.known, 30.0)  # strong enough to press on det S = 1
    fast, energies = Fast(plain), [plain.energy()]
    for _ in range(8):
        fast.optimise(30)
        plain.means, plain.spreads, plain.affines = fast.state()
        energies.append(plain.energy())
        determinants = [np.linalg.det(spread) for spread in plain.spreads.values()]
        assert min(determinants) >= 1
    assert min(determinants) < 1.001
    assert np.diff(energies).max() < 1e-5
    assert energies[-1] < energies[0] - 10


def test_an_exactly_affine_field_gives_that_map():
    plain, affine = plain_warp(), np.array([[1.2, -0.3], [0.1, 0.8]])
    plain.means = {p: affine @ p + 3 for p in plain.known}
    fast = Fast(plain)
    warp.refit_affines(fast.query, fast.warp, fast.cells)
    np.testing.assert_allclose(list(fast.state()[2].values()), [affine] * len(RAGGED), atol=1e-5)


def test_a_shifted_start_is_recovered():
    fast = Fast(plain_warp(SQUARE, wobble=0, offset=(1, -1)))
    for _ in range(120):
        fast.optimise()
    errors = [np.linalg.norm(mean - 5 - p) for p, mean in fast.state()[0].items()]
    assert np.mean(errors) < 0.15  # not 0: some other cells match by chance
    assert max(errors) < 0.3


def test_the_match_table_is_a_ratio_of_densities():
    plain = plain_warp()
    plain.query = 0.3 * plain.query  # so that matches are not all 0 or 1
    fast, window = Fast(plain), (-2, 12, 20, 6)
    start, pitch = warp.locate_matches(fast.query, fast.warp, flat((1, 3)), window)
    for row, column in np.ndindex(6, 20):
        theirs = plain.predictor[min(12 + row, 15), np.clip(column - 2, 0, 15)]
        match = np.exp(reference.log_gaussian(theirs, plain.query[3, 1], np.eye(31)))
        chance = np.exp(reference.log_gaussian(theirs, 0, np.eye(31)))
        expected = match / (match + 0.01 * chance)
        assert fast.warp.matches[start + row * pitch + column] == pytest.approx(expected, rel=1e-4)


def test_the_first_window_is_13_cells_wide():
    assert warp.window_of(np.array([[5, 5, 2, 0, 2, 0.5, 0, 0.5]]), 0, 0.0) == (-1, -1, 13, 13)


def test_capping_spreads_the_excess():
    weights = capped(np.array([[0.9, 0.05, 0.03, 0.02], [1, 1, 1, 1], [1, 1e-30, 1, 1e-30]]))
    expected = [[1 / 3, 1 / 3, 0.2, 2 / 15], [0.25] * 4, [1 / 3, 1 / 6, 1 / 3, 1 / 6]]
    np.testing.assert_allclose(weights, expected)


@pytest.mark.parametrize("seed", range(6))
def test_rings_match_those_from_qhull(seed):
    rng = np.random.default_rng(seed)
    rows, columns, stride = 22, 26, 26 + 2 * MARGIN
    known = {(x + 3 * seed, y + 6) for x in range(8) for y in range(8)}
    promising = set(known)

    def as_flags(cells):
        grid = np.zeros((rows + 2 * MARGIN, stride), dtype=bool)
        for x, y in cells:
            grid[y + MARGIN, x + MARGIN] = True
        return grid.ravel()

    for _ in range(8):
        unseen = as_flags(np.ndindex(columns, rows)) & ~as_flags(known)
        ring = reference.ring_of(known, promising, rows, columns)
        actual = rings.next_ring(as_flags(known), unseen, as_flags(promising), stride)
        assert actual.tolist() == np.flatnonzero(as_flags(ring)).tolist()
        known.update(ring)
        promising.update(cell for cell in ring if rng.random() < 0.3)
    assert len(known) > 100
