"""Choose the clusters that survive halving: high-scoring ones that cover different images."""

import heapq
from bisect import insort
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray


def saturate(scores: NDArray[np.float64], saturation: float) -> NDArray[np.float64]:
    """Clip negative verification scores to 0, and squash the others to stay below `saturation`.

    The paper sums plain scores, as a `saturation` of 0 does. Three photographs of one scene then
    outweigh thirty of a kind of object, because they predict each other to the frame's edge.
    """
    positive = scores.clip(0)
    return np.asarray(positive / (1 + positive / saturation) if saturation else positive)


def survivors(count: int, floor: int) -> int:
    """Return how many of `count` clusters survive a halving: half, but not fewer than `floor`."""
    return min(count, max(floor, (count + 1) // 2))


def choose_greedily(clusters: Sequence[Mapping[int, float]], count: int) -> list[int]:
    """Choose `count` clusters, each given as its members' scores by image, by lazy greedy search.

    The objective is Σ 2⁻ʲ s_ij, where s_ij is the j-th best positive score of the chosen clusters
    in image i. It is submodular, so most gains need no recomputing. Ties go to the earlier cluster.
    """
    chosen: list[int] = []
    taken: defaultdict[int, list[float]] = defaultdict(list)  # ascending
    queue = [(-_gain(scores, taken), index, 0) for index, scores in enumerate(clusters)]
    heapq.heapify(queue)
    while queue and len(chosen) < count:
        _, index, chosen_when_scored = heapq.heappop(queue)
        if chosen_when_scored < len(chosen):
            heapq.heappush(queue, (-_gain(clusters[index], taken), index, len(chosen)))
            continue
        chosen.append(index)
        for image, score in clusters[index].items():
            if score > 0:
                insort(taken[image], score)
    return chosen


def _gain(scores: Mapping[int, float], taken: Mapping[int, list[float]]) -> float:
    gain = 0.0
    for image, score in scores.items():
        if score > 0:
            # Each weaker score moves down a place, and so loses half its worth.
            weight, displaced, own = 0.5, 0.0, 0.5
            for other in reversed(taken.get(image, ())):
                if other >= score:
                    own /= 2
                else:
                    displaced += weight * other / 2
                weight /= 2
            gain += own * score - displaced
    return gain
