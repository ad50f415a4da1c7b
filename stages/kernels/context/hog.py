"""Histograms of oriented gradients, in the 31-channel form of Felzenszwalb et al. (2010)."""

import math

import numpy as np

from findling.stages.kernels.jit import Bytes, Floats, kernel

CELL = 8
"""Pixels along the side of a cell."""
CHANNELS = 31
MIRRORED_CHANNELS = np.array(
    [(9 - o) % 18 for o in range(18)] + [18 + (9 - o) % 9 for o in range(9)] + [28, 27, 30, 29]
)
"""Channel c of a mirrored cell is channel `MIRRORED_CHANNELS[c]` of the original."""

_CLIP = 0.2
_BIN_EDGES = np.tan(np.radians([10.0, 30.0, 50.0, 70.0]))


@kernel
def hog(pixels: Bytes) -> tuple[Floats, Floats]:
    """Compute the HOG features of (height, width, 3) pixels, whose sides are multiples of 8.

    Returns features (row, column, 31) and texture (row, column), both without the outer ring of
    cells. Texture is the mean squared gradient, in grey levels per pixel.

    A vertical gradient lies midway between two of the 18 directions. It is shared between them, so
    that mirroring the image only permutes the channels.
    """
    histograms, texture = _histograms(pixels)
    rows, columns = histograms.shape[:2]
    energy = np.zeros((rows, columns))
    for y in range(rows):
        for x in range(columns):
            for o in range(9):
                energy[y, x] += (histograms[y, x, o] + histograms[y, x, o + 9]) ** 2
    blocks = energy[:-1, :-1] + energy[:-1, 1:] + energy[1:, :-1] + energy[1:, 1:]
    scales = 1 / np.sqrt(blocks + 1e-4)
    features = np.zeros((rows - 4, columns - 4, CHANNELS), dtype=np.float32)
    for y in range(rows - 4):
        for x in range(columns - 4):
            for block in range(4):
                scale = scales[y + 1 + block // 2, x + 1 + block % 2]
                for o in range(9):
                    forward = histograms[y + 2, x + 2, o] * scale
                    backward = histograms[y + 2, x + 2, o + 9] * scale
                    features[y, x, o] += 0.5 * min(forward, _CLIP)
                    features[y, x, o + 9] += 0.5 * min(backward, _CLIP)
                    features[y, x, o + 18] += 0.5 * min(forward + backward, _CLIP)
                    clipped = min(forward, _CLIP) + min(backward, _CLIP)
                    features[y, x, 27 + block] += 0.2357 * clipped
    return features, np.ascontiguousarray(texture[2:-2, 2:-2])


@kernel
def _histograms(pixels: Bytes) -> tuple[Floats, Floats]:
    """Return orientation histograms (row, column, 18) and texture, padded by a cell all round."""
    height, width = pixels.shape[:2]
    histograms = np.zeros((height // CELL + 2, width // CELL + 2, 18), dtype=np.float32)
    texture = np.zeros(histograms.shape[:2], dtype=np.float32)
    for y in range(1, height - 1):
        top = (y + CELL // 2) // CELL
        down = ((y + CELL // 2) % CELL + 0.5) / CELL
        for x in range(1, width - 1):
            strongest, dx, dy, squares = -1, 0, 0, 0
            for channel in range(3):
                across = np.int64(pixels[y, x + 1, channel]) - np.int64(pixels[y, x - 1, channel])
                along = np.int64(pixels[y + 1, x, channel]) - np.int64(pixels[y - 1, x, channel])
                square = int(across * across + along * along)
                squares += square
                if square > strongest:
                    strongest, dx, dy = square, int(across), int(along)
            steps = 0
            for edge in _BIN_EDGES:
                steps += abs(dy) > edge * abs(dx)
            upper = 9 - steps if dx < 0 else steps
            direction = (18 - upper) % 18 if dy < 0 else upper
            other = direction if dx != 0 else (13 if dy < 0 else 5)
            vote = math.sqrt(strongest) / (2 * 255)
            left = (x + CELL // 2) // CELL
            right = ((x + CELL // 2) % CELL + 0.5) / CELL
            for row, row_share in ((top, 1 - down), (top + 1, down)):
                for column, column_share in ((left, 1 - right), (left + 1, right)):
                    share = row_share * column_share
                    histograms[row, column, direction] += share * vote
                    histograms[row, column, other] += share * vote
                    texture[row, column] += share * squares * (1 / (3 * 4 * CELL * CELL))
    return histograms, texture
