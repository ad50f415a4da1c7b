"""LOD's proposals, descriptors and Hough matching as plain loops, to compare the kernels with."""

import math
from collections import defaultdict
from fractions import Fraction

import numpy as np
from scipy import ndimage

HALF = Fraction(1, 2)


def nearest(value):
    return math.floor(value + HALF)


def falling(values, chosen):
    """Return the chosen (row, column) cells by falling value; ties go column by column."""
    return sorted(zip(*np.nonzero(chosen), strict=True), key=lambda c: (-values[c], c[1], c[0]))


def components(mask):
    """Return 4-connected masks, in column-major order of their first cells."""
    labels, count = ndimage.label(mask.T)
    return [label == labels.T for label in range(1, count + 1)]


def persistence(saliency, visited):
    order = falling(saliency, visited)
    lives, seen, alive = np.zeros(saliency.shape), np.zeros(saliency.shape, bool), []
    for step, cell in enumerate(order):
        seen[cell] = True
        labels = ndimage.label(seen, np.ones((3, 3)))[0]
        touched = [peak for peak in alive if labels[peak] == labels[cell]]
        for peak in touched[1:]:
            lives[peak] = step - order.index(peak)
            alive.remove(peak)
        if not touched:
            alive.append(cell)
    for peak in alive:
        lives[peak] = len(order) - 1 - order.index(peak)
    return lives


def local_map(cells, peak, foreground):
    unit = cells / np.maximum(np.linalg.norm(cells, axis=2, keepdims=True), 1e-12)
    steps = [(y, x) for y in (-1, 0, 1) for x in (-1, 0, 1) if (y, x) not in ((0, 0), (1, 0))]
    local = unit @ unit[peak] + np.mean(
        [unit @ unit[peak[0] + y, peak[1] + x] for y, x in steps], 0
    )
    local[local <= local.mean()] = 0
    for component in components(local > 0):
        if local[component].max() < 1:
            local[component] = 0
    local[[0, -1]] = local[:, [0, -1]] = local[~foreground] = 0
    return local


def layer_boxes(cells, width, height):
    rows, columns, _ = cells.shape
    full = cells.sum(axis=2)
    inner = np.pad(full[1:-1, 1:-1], 1)
    visited, peaks = inner > 0.3 * full.max(), []
    for cell in falling(persistence(inner, visited), visited):
        if all(np.abs(np.subtract(cell, peak)).max() >= 3 for peak in peaks):
            peaks.append(cell)
    for peak in peaks[:20]:
        local = local_map(cells.astype(np.float64), peak, inner > 0.5 * inner.mean())
        order, least = falling(local, local > 0), min(1, local.max())
        fewest = len(components(local >= least))
        for level in range(1, 51 if order else 0):
            count = nearest(Fraction(level * len(order), 50))
            if count < fewest:
                continue
            kept = np.zeros(local.shape, bool)
            kept[tuple(np.transpose(order[:count]))] = True
            strong = [mask for mask in components(kept) if local[mask].max() >= least]
            roots = [falling(local, mask)[0] for mask in strong]
            for mask in strong:
                ys, xs = (axis.tolist() for axis in np.nonzero(mask))
                x0, x1 = (
                    math.ceil(Fraction(x * width, columns) - HALF) for x in (min(xs), max(xs) + 1)
                )
                y0, y1 = (
                    math.ceil(Fraction(y * height, rows) - HALF) for y in (min(ys), max(ys) + 1)
                )
                inside = (
                    (y, x)
                    for y, x in roots
                    if (x0 + 1) * columns // width <= x + 1 <= math.ceil(x1 * columns / width)
                    and (y0 + 1) * rows // height <= y + 1 <= math.ceil(y1 * rows / height)
                )
                yield (x0, y0, x1, y1), next(inside)
    yield (0, 0, width, height), falling(inner, inner >= 0)[0]


def proposals(layers, width, height):
    """Return {box: group}."""
    found = {}
    for number, cells in enumerate(layers):
        for box, root in layer_boxes(cells, width, height):
            if min(box[2] - box[0], box[3] - box[1]) >= 2:
                found.setdefault(box, (number, root))
    return dict(sorted(found.items()))


def descriptors(cells, boxes):
    pooled = np.zeros((len(boxes), 7, 7, cells.shape[2]))
    for index, box in enumerate(np.asarray(boxes).tolist()):
        x0, y0, x1, y1 = (nearest(Fraction(edge, 16)) for edge in box)
        wide, high = max(x1 - x0 + 1, 1), max(y1 - y0 + 1, 1)
        for i, j in np.ndindex(7, 7):
            window = cells[
                y0 + i * high // 7 : y0 + math.ceil((i + 1) * high / 7),
                x0 + j * wide // 7 : x0 + math.ceil((j + 1) * wide / 7),
            ]
            pooled[index, i, j] = window.max(axis=(0, 1), initial=0)
    return pooled


def one_way(affinity, boxes, size, others, other_size):
    def centre_and_halves(box):
        x0, y0, x1, y1 = box
        return (x0 + x1 + 1) / 2, (y0 + y1 + 1) / 2, (x1 - x0 - 1) / 2, (y1 - y0 - 1) / 2

    width, height = other_size
    cell = max(math.sqrt(4 * width * height / 8000), 5)
    shape = (nearest(2 * width / cell), nearest(2 * height / cell), 20)
    votes, bins = np.zeros(shape), {}
    for a, (ax, ay, ap, aq) in enumerate(map(centre_and_halves, boxes)):
        best = defaultdict(float)
        for b, (bx, by, bp, bq) in enumerate(map(centre_and_halves, others)):
            place = (
                math.floor((bx + bp / ap * (size[0] - ax) - 1) * shape[0] / (2 * width - 1)),
                math.floor((by + bq / aq * (size[1] - ay) - 1) * shape[1] / (2 * height - 1)),
                math.floor(2.5 * (math.log2(bp * bq / (ap * aq)) + 4)),
            )
            in_range = all(0 <= index < limit for index, limit in zip(place, shape, strict=True))
            if in_range and 0.5 < bp * aq / (bq * ap) < 2:
                bins[a, b] = place
                best[place] = max(best[place], affinity[a, b])
        for place, weight in best.items():
            votes[place] += weight
    taps = np.exp(-0.5 * (np.arange(-2, 3) * 2.354 / 2.5) ** 2)
    gaussian = taps[:, None, None] * taps[:, None] * taps / taps.sum() ** 3
    smooth = ndimage.convolve(votes, gaussian, mode="constant")
    scores = np.zeros(affinity.shape)
    for pair, place in bins.items():
        scores[pair] = affinity[pair] * smooth[place]
    return scores


def block(affinity, boxes, size, others, other_size):
    """Return all of a pair's scores, before the strongest are chosen."""
    affinity, boxes, others = np.maximum(affinity, 0), boxes.tolist(), others.tolist()
    forward = one_way(affinity, boxes, size, others, other_size)
    backward = one_way(affinity.T, others, other_size, boxes, size)
    return (forward + backward.T) * 1e6 / affinity.size
