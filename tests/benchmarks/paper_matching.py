"""How close and how fast the default matching of `--method lod-paper` is, beside the exact one.

Draws pairs of neighbours from a store that has come as far as its neighbours.
"""

import argparse
import functools
import time
from collections import Counter
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.kernels.lod_paper.hough import geometry_of, match
from findling.stages.lod_paper.affinity import LowRankDescriptors, Regions
from findling.stages.lod_paper.features import PaperFeatures
from findling.stages.lod_paper.matching import VOTERS, read_descriptors
from findling.storage_schemas.schemas.common import GEOMETRY
from findling.storage_schemas.schemas.graph import NEIGHBOURS
from support.measure import machine, print_result

KEPT = 1000
PLAIN_PAIRS = 5


def drawn_pairs(snapshot, count):
    listed = snapshot.table("neighbours").read(NEIGHBOURS)
    pairs = np.column_stack([np.nonzero(listed >= 0)[0], listed[listed >= 0]])
    pairs = np.unique(np.sort(pairs, axis=1), axis=0)
    return sorted(np.random.default_rng(0).permutation(pairs)[:count].tolist())


class Prepared:
    def __init__(self, regions, size, basis):
        self.voters = np.inf if basis is None else VOTERS
        self.geometry = geometry_of(regions.boxes, size)
        descriptors = regions if basis is None else LowRankDescriptors.of(regions, basis)
        self.descriptors = descriptors.take(self.geometry.order)

    def match(self, other, limit):
        affinity = self.descriptors.affinity(other.descriptors)
        return match(self.geometry, other.geometry, affinity, limit, self.voters)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--pairs", type=int, default=500)
    parser.add_argument("--float32", action="store_true", help="run the exact side's network so")
    options = parser.parse_args()
    snapshot = Snapshot.of(options.store)
    nodes, sizes = snapshot.table("descriptors"), snapshot.images.read(GEOMETRY)[:, :2].tolist()
    seconds, shares = Counter(), []

    def timed(name, function, *arguments):
        started = time.process_time()
        result = function(*arguments)
        seconds[name] += time.process_time() - started
        return result

    @functools.lru_cache(128)
    def both_forms(image):
        unit, row = divmod(image, nodes.span)
        _, regions, size, basis = next(read_descriptors(nodes[unit], [row]))
        default = timed("preparing", Prepared, regions, size, basis)
        if options.float32:
            seen = extractor.seen(snapshot.picture(image), sizes[image])
            regions = Regions(extractor.networks[0].layers(seen)[-1].cells, regions.boxes)
        return default, Prepared(regions.normalised(), size, None)

    if options.float32:
        features = PaperFeatures(**snapshot.record.settings["features"])
        extractor = replace(features, precision="float32")
    pairs = drawn_pairs(snapshot, options.pairs)
    for one, other in zip(*map(both_forms, pairs[0]), strict=True):
        one.match(other, KEPT)  # loads the kernels
    both_forms.cache_clear()
    seconds.clear()
    for number, pair in enumerate(pairs):
        (one, exact_one), (other, exact_other) = map(both_forms, pair)
        kept = timed("default", one.match, other, KEPT)
        timed("exact", exact_one.match, exact_other, KEPT)
        scores = np.zeros((len(one.geometry.order), len(other.geometry.order)))
        rows, columns, weights = exact_one.match(exact_other, scores.size)
        scores[rows, columns] = weights
        top, held = np.sort(weights)[-KEPT:], scores[kept[0], kept[1]]
        if len(top):
            shares.append(np.array([held.sum(), held[held >= top[0]].sum()]) / top.sum())
        if number < PLAIN_PAIRS:
            flat = [m.descriptors.descriptors() for m in (exact_one, exact_other)]
            ours, theirs = (values.reshape(len(values), -1) for values in flat)
            timed("plain", np.matmul, ours, theirs.T)
            timed("default beside plain", one.match, other, KEPT)
    print_result(
        pairs=len(pairs),
        weight_held={
            "mean": np.mean(shares, 0)[0].round(4),
            "least": np.min(shares, 0)[0].round(4),
        },
        weight_of_the_same_entries=np.mean(shares, 0)[1].round(4),
        default_ms=round(1000 * seconds["default"] / len(pairs), 1),
        exact_ms=round(1000 * seconds["exact"] / len(pairs), 1),
        preparing_ms=round(1000 * seconds["preparing"] / both_forms.cache_info().misses, 1),
        times_faster_than_a_plain_product=round(seconds["plain"] / seconds["default beside plain"]),
        machine=machine(),
    )


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
