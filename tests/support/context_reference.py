"""Context prediction in plain float64 loops, a formula at a time, to compare the kernels with.

Cells are (x, y) tuples, and maps over them are dicts.
"""

import math
from dataclasses import dataclass, field

import numpy as np
from scipy.spatial import ConvexHull
from scipy.special import expit, softmax

STEPS = ((1, 0), (-1, 0), (0, 1), (0, -1))


def hog(pixels):
    image = pixels / 255
    height, width = image.shape[:2]
    rows, columns = height // 8, width // 8
    angles = np.radians(20 * np.arange(18))
    votes, texture = np.zeros((rows, columns, 18)), np.zeros((rows, columns))
    for y in range(1, height - 1):
        for x in range(1, width - 1):
            dx, dy = image[y, x + 1] - image[y, x - 1], image[y + 1, x] - image[y - 1, x]
            channel = np.argmax(np.round(dx**2 + dy**2, 12))
            along = dx[channel] * np.cos(angles) + dy[channel] * np.sin(angles)
            nearest = along > along.max() - 1e-12
            vote = math.hypot(dx[channel], dy[channel]) * nearest / nearest.sum()
            for row in range(max(y // 8 - 1, 0), min(y // 8 + 2, rows)):
                for column in range(max(x // 8 - 1, 0), min(x // 8 + 2, columns)):
                    share = max(0, 1 - abs((y + 0.5) / 8 - 0.5 - row))
                    share *= max(0, 1 - abs((x + 0.5) / 8 - 0.5 - column))
                    votes[row, column] += share * vote
                    texture[row, column] += share / 64 * np.mean(dx**2 + dy**2) * 127.5**2
    unsigned = votes[..., :9] + votes[..., 9:]
    energy = (unsigned**2).sum(axis=2)
    features = np.zeros((rows - 2, columns - 2, 31))
    for y in range(1, rows - 1):
        for x in range(1, columns - 1):
            for k, (top, left) in enumerate([(y - 1, x - 1), (y - 1, x), (y, x - 1), (y, x)]):
                scale = (energy[top : top + 2, left : left + 2].sum() + 1e-4) ** -0.5
                signed = np.minimum(votes[y, x] * scale, 0.2)
                features[y - 1, x - 1, :18] += signed / 2
                features[y - 1, x - 1, 18:27] += np.minimum(unsigned[y, x] * scale, 0.2) / 2
                features[y - 1, x - 1, 27 + k] = 0.2357 * signed.sum()
    return features, texture[1:-1, 1:-1]


def normalised(vector):
    centred = vector - vector.mean()
    return centred / max(np.linalg.norm(centred), 1e-7)


def whitener(windows, ridge, metric):
    """Return φ, with the symmetric root of the whole covariance of `windows` (window, 1984)."""
    prepare = normalised if metric == "cosine" else np.asarray
    data = np.array([prepare(window) for window in windows])
    mean = data.mean(axis=0)
    values, vectors = np.linalg.eigh(np.cov(data.T, bias=True) + ridge * np.eye(data.shape[1]))
    root = vectors / np.sqrt(values) @ vectors.T
    return lambda window: prepare(root @ (prepare(window) - mean))


def log_gaussian(x, mean, covariance):
    residual = x - mean
    distance = residual @ np.linalg.solve(covariance, residual)
    return -0.5 * (distance + np.linalg.slogdet(2 * np.pi * covariance)[1])


def diamond_shapes():
    diamond = [(x, y) for y in range(-4, 5) for x in range(-4, 5) if 1 <= abs(x) + abs(y) <= 4]
    rim = [(x, y) for x, y in diamond if abs(x) + abs(y) == 4]
    return [[(x, y) for x, y in diamond if bx * y - by * x >= 0] for bx, by in rim]


def stuff_prediction(model, features, known, cell, own_share):
    shapes = [[(cell[0] + x, cell[1] + y) for x, y in shape] for shape in diamond_shapes()]
    shape = int(np.argmax([sum(other in known for other in cells) for cells in shapes]))
    logs = np.zeros(model.means.shape[1])
    for slot, (x, y) in enumerate(shapes[shape]):
        if (x, y) in known:
            dimensions = slice(31 * slot, 31 * slot + 31)
            variances = model.variances[shape, :, dimensions].astype(float) + 1e-3
            squares = (features[y, x].astype(float) - model.means[shape, :, dimensions]) ** 2
            logs -= 0.5 * (squares / variances + np.log(variances)).sum(axis=1)
    weights = softmax(logs)
    weights[weights <= 1e-4] = 0
    weights /= weights.sum()
    mean = weights @ model.centre_means[shape]
    covariance = 1e-3 * np.eye(31)
    for k in np.flatnonzero(weights):
        offset = model.centre_means[shape, k] - mean
        covariance += weights[k] * (model.centre_covariances[shape, k] + np.outer(offset, offset))
    near = [p for p in known if max(abs(p[0] - cell[0]), abs(p[1] - cell[1])) <= 7]
    weights = softmax([-(math.dist(p, cell) ** 2) / 32 for p in near])
    own = np.array([features[y, x] for x, y in near], dtype=float)
    own_covariance = np.cov(own.T, aweights=weights, bias=True) + 1e-3 * np.eye(31)
    gap = weights @ own - mean
    between = own_share * (1 - own_share) * np.outer(gap, gap)
    return mean + own_share * gap, (
        1 - own_share
    ) * covariance + own_share * own_covariance + between


def window(mean, spread, reach=0):
    """Return (cell, 2): the predictor cells on which a Gaussian is evaluated."""
    half = np.array([reach, reach])
    if not reach:
        values, vectors = np.linalg.eigh(spread)
        if values[1] - values[0] < 2e-9:
            vectors = np.eye(2)
        lengths = np.sqrt(2 * values * abs(math.log(1e-4) + 0.5 * np.log(values).sum()))
        half = np.minimum((lengths * np.abs(vectors)).max(axis=1), 30)
    low, high = np.floor(mean - half).astype(int), np.ceil(mean + half).astype(int)
    return np.mgrid[low[0] : high[0] + 1, low[1] : high[1] + 1].reshape(2, -1).T


def density(cells, mean, spread):
    offsets = cells - mean
    distances = (offsets @ np.linalg.inv(spread) * offsets).sum(axis=1)
    return np.exp(-distances / 2) / (2 * np.pi * math.sqrt(np.linalg.det(spread)))


def moved(cell, step):
    return cell[0] + step[0], cell[1] + step[1]


def reading_order(cells):
    return sorted(cells, key=lambda cell: cell[::-1])


@dataclass
class Warp:
    query: np.ndarray
    """Whitened (row, column, 31), as is `predictor`."""
    predictor: np.ndarray
    means: dict
    spreads: dict
    known: set
    rigidity: float = 0.1
    affine_rigidity: float = 0.5
    reach: int = 0
    affines: dict = field(default_factory=dict)
    kappa: dict = field(default_factory=dict)

    def matches(self, p, cells):
        rows, columns = self.predictor.shape[:2]
        theirs = self.predictor[cells[:, 1].clip(0, rows - 1), cells[:, 0].clip(0, columns - 1)]
        ours = self.query[p[1], p[0]].astype(float)
        return expit(theirs @ ours - ours @ ours / 2 + math.log(100))

    def neighbours(self, p):
        return [moved(p, step) for step in STEPS if moved(p, step) in self.known]

    def holders(self, p, q):
        columns = range(max(p[0], q[0]) - 2, min(p[0], q[0]) + 3)
        rows = range(max(p[1], q[1]) - 2, min(p[1], q[1]) + 3)
        return [(x, y) for x in columns for y in rows if (x, y) in self.known]

    def strains(self, p, q):
        """Return an edge's weights w, and d(A) for each."""
        holders = self.holders(p, q)
        maps = np.array([np.eye(2), *(self.affines[a] for a in holders)])
        weights = np.array([self.rigidity, *[self.affine_rigidity / len(holders)] * len(holders)])
        return weights, self.means[q] - self.means[p] - maps @ np.subtract(q, p)

    def joint_precision(self, p, q):
        return np.linalg.inv(self.spreads[p]) + np.linalg.inv(self.spreads[q])

    def edge_energy(self, p, q):
        a, b = self.spreads[p], self.spreads[q]
        shape = np.trace(np.linalg.solve(a, b) + np.linalg.solve(b, a)) - 4
        weights, d = self.strains(p, q)
        return weights @ (shape + (d @ self.joint_precision(p, q) * d).sum(axis=1)) / 2

    def zeta(self, p, cells):
        return density(cells, self.means[p], self.spreads[p]) * self.matches(p, cells)

    def window(self, p):
        return window(self.means[p], self.spreads[p], self.reach)

    def cell_energy(self, p, cells):
        edges = sum(self.edge_energy(p, q) for q in self.neighbours(p))
        return edges - self.kappa[p] * self.zeta(p, cells).sum()

    def energy(self):
        data = sum(self.kappa[p] * self.zeta(p, self.window(p)).sum() for p in self.known)
        edges = sum(self.edge_energy(p, q) for p in self.known for q in self.neighbours(p))
        return edges / 2 - data

    def gradient(self, p, cells):
        inverse, zeta = np.linalg.inv(self.spreads[p]), self.zeta(p, cells)
        offsets = cells - self.means[p]
        total = self.kappa[p] * (
            zeta.sum() * inverse - inverse @ (offsets.T * zeta) @ offsets @ inverse
        )
        for q in self.neighbours(p):
            weights, d = self.strains(p, q)
            theirs = self.spreads[q]
            total += weights.sum() * (np.linalg.inv(theirs) - inverse @ theirs @ inverse)
            total -= inverse @ (d.T * weights) @ d @ inverse
        return total / 2

    def step_spread(self, p, cells):
        before, energy, gradient = (
            self.spreads[p],
            self.cell_energy(p, cells),
            self.gradient(p, cells),
        )
        for halvings in range(21):
            trial = self.spreads[p] = before - 0.1 / 2**halvings * gradient
            allowed = trial[0, 0] > 0 and np.linalg.det(trial) >= 1
            if allowed and self.cell_energy(p, cells) <= energy + 5e-7:
                return
        self.spreads[p] = before

    def solve_mean(self, p, cells):
        inverse, zeta = np.linalg.inv(self.spreads[p]), self.zeta(p, cells)
        system, target = (
            self.kappa[p] * zeta.sum() * inverse,
            self.kappa[p] * inverse @ (zeta @ cells),
        )
        for q in self.neighbours(p):
            weights, d = self.strains(p, q)
            system = system + weights.sum() * self.joint_precision(p, q)
            target = target + self.joint_precision(p, q) @ (weights @ (d + self.means[p]))
        self.means[p] = np.linalg.solve(system, target)

    def refit(self, a):
        columns = []
        for step in ((1, 0), (0, 1)):
            system, target = np.zeros((2, 2)), np.zeros(2)
            for x in range(a[0] - 2, a[0] + 3 - step[0]):
                for y in range(a[1] - 2, a[1] + 3 - step[1]):
                    p, q = (x, y), moved((x, y), step)
                    if p in self.known and q in self.known:
                        weight = self.joint_precision(p, q) / len(self.holders(p, q))
                        system += weight
                        target += weight @ (self.means[q] - self.means[p])
            columns.append(np.linalg.solve(system, target) if system.any() else step)
        self.affines[a] = np.array(columns, dtype=float).T

    def update(self, p):
        cells, before = self.window(p), self.means[p]
        self.step_spread(p, cells)
        self.solve_mean(p, cells)
        self.refit(p)
        return self.kappa[p] * np.linalg.norm(self.means[p] - before)

    def optimise(self, swept, most_updates, patience=100):
        priority = dict.fromkeys(reading_order(self.known), 0.0)

        def visit(p):
            priority[p] = move = self.update(p)
            for q in self.neighbours(p):
                priority[q] += move / len(self.neighbours(q))
            return move

        for p in swept:
            self.refit(p)
        for p in swept:
            visit(p)
        updates, quiet = len(swept), 0
        while updates < most_updates and quiet < patience:
            quiet = quiet + 1 if visit(max(priority, key=priority.get)) < 0.1 else 0
            updates += 1
        return updates


def blur(values, cell):
    near = [p for p in values if max(abs(p[0] - cell[0]), abs(p[1] - cell[1])) <= 4]
    weights = np.array([math.exp(-(math.dist(p, cell) ** 2) / 8) for p in near])
    return weights @ np.array([values[p] for p in near]) / weights.sum()


def capped(raw):
    low, high = 0.0, 200.0  # bounds on the log of the scale
    for _ in range(60):
        middle = (low + high) / 2
        short = np.minimum(1 / 3, math.exp(middle) * raw / raw.sum()).sum() < 1 - 1e-13
        low, high = (middle, high) if short else (low, middle)
    return np.minimum(1 / 3, math.exp(high) * raw / raw.sum())


def ring_of(known, promising, rows, columns):
    points = np.array(list(promising), dtype=float)
    corners = points[ConvexHull(points).vertices]
    edges = np.roll(corners, -1, axis=0) - corners
    normals = edges[:, ::-1] * (1, -1) / np.linalg.norm(edges, axis=1, keepdims=True)
    offsets = (normals * corners).sum(axis=1) + 1.1
    pushed = [
        np.linalg.solve(normals[[k - 1, k]], offsets[[k - 1, k]]) for k in range(len(corners))
    ]
    sides = ConvexHull(np.vstack([pushed, list(known)])).equations
    return [
        (x, y)
        for y in range(rows)
        for x in range(columns)
        if (x, y) not in known
        and any(moved((x, y), step) in known for step in STEPS)
        and (sides @ (x, y, 1)).max() <= 1e-9
    ]


def thing_prediction(warps, levels, beliefs, cell, omega):
    """Return the mean and covariance, or None; each expert's mean, or None; and β ungated."""
    samples, weights, experts, supports = [], [], [], []
    for warp, level, belief, share in zip(warps, levels, beliefs, omega, strict=True):
        cells = warp.window(cell)
        w = density(cells, warp.means[cell], warp.spreads[cell])
        w /= w.sum()
        inside = ((cells >= 0) & (cells < level.shape[::-1])).all(axis=1)
        outside, (x, y), w = w[~inside].sum(), cells[inside].T, w[inside]
        x, y, w = (values[level.gate[y, x]] for values in (x, y, w))
        features = level.features[y, x].astype(float)
        experts.append(w @ features / w.sum() if len(w) else None)
        samples.append(features)
        weights.append(share * w)
        if belief is not None:
            supports.append(w @ belief[y, x] + outside / 2)
    samples, weights = np.concatenate(samples), np.concatenate(weights)
    gaussian = None
    if len(weights):
        mean = weights @ samples / weights.sum()
        centred = samples - mean
        gaussian = mean, (centred.T * weights) @ centred / weights.sum() + 1e-3 * np.eye(31)
    return gaussian, experts, np.mean(supports) if supports else 0.5


@dataclass
class Outcome:
    score: float
    usage: np.ndarray
    log_ratio: dict
    trust: dict


def verify(query, predictors, beliefs, stuff, rules):
    """One whole verification. `query` and `predictors` are views."""
    features, gate, count = query.level.features, query.level.gate, len(predictors)
    rows, columns = gate.shape
    patch = [(query.x + x, query.y + y) for y in range(8) for x in range(8)]
    known, newest = set(patch), patch
    warps = [
        Warp(
            query.whitened,
            view.whitened,
            {p: np.add(p, (view.x - query.x, view.y - query.y), dtype=float) for p in patch},
            {p: 2 * np.eye(2) for p in patch},
            known,
            rules.rigidity,
            rules.affine_rigidity,
        )
        for view in predictors
    ]
    ratio, trust = dict.fromkeys(patch, 0.0), dict.fromkeys(patch, 1.0)
    gains = dict.fromkeys(patch, rules.own_texture * rules.allowance)
    log_shares = dict.fromkeys(patch, np.full(count, -math.log(count)))
    while len(known) - len(patch) < rules.max_cells:
        ring = ring_of(known, [p for p in known if trust[p] > rules.grow_above], rows, columns)
        if not ring:
            break
        unseen = np.array(
            [(x, y) for y in range(rows) for x in range(columns) if (x, y) not in known]
        )
        kappa = {
            p: max(0.1, expit(blur(ratio, p)))
            * max(1, 4 - np.linalg.norm(unseen - p, axis=1).min())
            * gate[p[1], p[0]]
            for p in known
        }
        depth = rules.sweep_depth or math.inf
        swept = reading_order(p for p in known if min(math.dist(p, q) for q in newest) <= depth)
        for warp in warps:
            warp.kappa = kappa
            warp.optimise(swept, 200 * len(ring))
            for p in ring:
                step = next(step for step in STEPS if moved(p, step) in known)
                warp.means[p] = warp.means[moved(p, step)] - step
                warp.spreads[p] = warp.spreads[moved(p, step)]
        new_ratios, new_gains, new_shares = {}, {}, {}
        for p in ring:
            truth, omega = features[p[1], p[0]], capped(np.exp(blur(log_shares, p)))
            levels = [view.level for view in predictors]
            thing, experts, support = thing_prediction(warps, levels, beliefs, p, omega)
            trust[p] = support * gate[p[1], p[0]] * expit(blur(ratio, p))
            new_ratios[p], logs = 0.0, np.zeros(count)
            texture = stuff_prediction(stuff, features, known, p, rules.own_texture)
            generic = stuff_prediction(stuff, features, known, p, 0)
            new_gains[p] = log_gaussian(truth, *texture) - log_gaussian(truth, *generic)
            if thing is not None:
                new_ratios[p] = log_gaussian(truth, *thing) - log_gaussian(truth, *texture)
                new_ratios[p] += min(rules.allowance, blur(gains, p))
                logs = [-np.inf if e is None else log_gaussian(truth, e, thing[1]) for e in experts]
            new_shares[p] = np.log(np.maximum(softmax(logs), 1e-30))
        ratio |= new_ratios
        gains |= new_gains
        log_shares |= new_shares
        known.update(ring)
        newest = ring
    scored = [p for p in known - set(patch) if trust[p] > rules.mimic_below]
    usage = sum(
        (capped(np.exp(blur(log_shares, p))) * expit(blur(ratio, p)) for p in scored),
        np.zeros(count),
    )
    return Outcome(
        sum(np.clip(ratio[p], -rules.clip, rules.clip) for p in scored), usage, ratio, trust
    )


def coverage(clusters):
    """F of a set of clusters, each given as scores by image."""
    images = {image for cluster in clusters for image in cluster}
    return sum(
        max(score, 0) / 2**place
        for image in images
        for place, score in enumerate(
            sorted((c[image] for c in clusters if image in c), reverse=True), 1
        )
    )
