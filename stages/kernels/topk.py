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
