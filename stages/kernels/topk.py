"""Top-k selection."""

import numpy as np
from numpy.typing import NDArray

from findling.stages.kernels.jit import kernel


@kernel
def merge_best(
    scores: NDArray[np.float32],
    ids: NDArray[np.int32],
    ties: NDArray[np.uint64],
    best_scores: NDArray[np.float32],
    best_ids: NDArray[np.int32],
    best_ties: NDArray[np.uint64],
) -> None:
    """Merge (query, candidate) scores into each query's sorted best, in place.

    Equal scores go to the lower of `ties`. A score of −∞ never enters.
    """
    last = best_scores.shape[1] - 1
    for query in range(len(scores)):
        kept, kept_ids, kept_ties = best_scores[query], best_ids[query], best_ties[query]
        for candidate in range(len(ids)):
            score, tie = scores[query, candidate], ties[candidate]
            if score < kept[last] or score == -np.inf:
                continue
            place = last + 1
            while place and (
                score > kept[place - 1] or (score == kept[place - 1] and tie < kept_ties[place - 1])
            ):
                place -= 1
                if place < last:
                    kept[place + 1], kept_ids[place + 1] = kept[place], kept_ids[place]
                    kept_ties[place + 1] = kept_ties[place]
            if place <= last:
                kept[place], kept_ids[place], kept_ties[place] = score, ids[candidate], tie


@kernel
def strongest_entries(
    products: NDArray[np.float32], starts: NDArray[np.int64], limit: int
) -> tuple[NDArray[np.uint16], NDArray[np.uint8], NDArray[np.uint8], NDArray[np.uint16]]:
    """Keep the `limit` largest positive entries of each block of rows, given by `starts`.

    Entries that tie with the first one left out are left out too, so a block and its transpose
    agree. Returns each block's count, then every entry's row in its block, column and weight.
    """
    blocks = len(starts) - 1
    counts = np.zeros(blocks, np.uint16)
    rows, columns = np.empty(blocks * limit, np.uint8), np.empty(blocks * limit, np.uint8)
    weights = np.empty(blocks * limit, np.uint16)
    largest = np.empty(limit + 1, np.float32)
    total = 0
    for block in range(blocks):
        entries = products[starts[block] : starts[block + 1]]
        largest[:] = 0
        for value in entries.ravel():
            if value > largest[limit]:
                place = limit
                while place and value > largest[place - 1]:
                    largest[place] = largest[place - 1]
                    place -= 1
                largest[place] = value
        for row in range(len(entries)):
            for column in range(entries.shape[1]):
                if entries[row, column] > largest[limit]:
                    rows[total], columns[total] = row, column
                    weights[total] = min(entries[row, column], 65535)
                    counts[block] += 1
                    total += 1
    return counts, rows[:total], columns[:total], weights[:total]
