"""Compares the index of neighbours with exact search: time, recall, and rows that matching needs.

The vectors come from a finished store of photographs. `tokens` are its candidates' real tokens,
and blends of two if it has too few.
`gaussian` has the spread of its class tokens but no clusters: the hardest case for an index.
"""

import argparse
import tempfile
import time

import numpy as np
from threadpoolctl import threadpool_limits

from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.graph import neighbours
from findling.stages.lod import matching
from findling.storage_schemas.schemas import lod as stored
from findling.storage_schemas.schemas.common import CLASS_TOKEN, HASHES
from findling.storage_schemas.schemas.encodings import l2_normalise, quantise
from findling.storage_schemas.schemas.graph import NEIGHBOUR_COSINE, NEIGHBOURS, PLACE
from support.bare_stages import given, run_bare
from support.measure import machine, print_result


def blended(tokens, count, random):
    """Fill up to `count` with blends of two tokens, since plain repeats would be easy to find."""
    first, second = random.integers(len(tokens), size=(2, count - len(tokens)))
    shares = random.uniform(0.5, 1, (len(first), 1)).astype(np.float32)
    blends = l2_normalise(shares * tokens[first] + (1 - shares) * tokens[second])
    return random.permutation(np.vstack([tokens, blends]))


def vectors_like(features, kind, count, random):
    if kind == "tokens":
        tokens = l2_normalise(random.permutation(features.read(stored.CANDIDATE_TOKEN))[:count])
        return blended(tokens, count, random)
    real = l2_normalise(features.read(CLASS_TOKEN))
    return l2_normalise(random.multivariate_normal(real.mean(axis=0), np.cov(real.T), count))


def rows_an_image(found, order):
    """Return how many images' nodes a task of matching reads, for each of its own."""
    tasks = np.array_split(order, -(-len(order) // matching.MAX_SPAN))
    return round(sum(len(np.union1d(ids, found[ids])) for ids in tasks) / len(order), 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--kind", choices=["tokens", "gaussian"], default="tokens")
    parser.add_argument("--images", type=int, default=100_000)
    parser.add_argument("--probes", type=int, default=neighbours.Neighbours.probes)
    options = parser.parse_args()
    random, features = np.random.default_rng(0), Snapshot.of(options.store).table("features")
    arrays = {
        CLASS_TOKEN: quantise(vectors_like(features, options.kind, options.images, random), 16),
        HASHES: random.integers(0, 2**64, (options.images, 2), np.uint64),
    }
    stage = neighbours.Neighbours(exact_up_to=0, probes=options.probes)
    stages = [given("features", arrays, neighbours.SPAN), stage]
    with tempfile.TemporaryDirectory(prefix="findling-") as store, threadpool_limits(1):
        run_bare(store, stages, until="features")
        started = time.process_time()
        snapshot = run_bare(store, stages)
        indexed = time.process_time()
        exact = neighbours._search(stage.count, snapshot.table("features"), 0).arrays
        exact_seconds = (time.process_time() - indexed) * options.images / len(exact[PLACE])
        found, cosines, places = map(snapshot.table("neighbours").read, stage.outputs)
    truth = exact[NEIGHBOURS]
    print_result(
        **vars(options),
        real_tokens=features.rows(stored.CANDIDATE_TOKEN),
        recall=round((found[: len(truth), :, None] == truth[:, None]).any(axis=1).mean(), 3),
        mean_cosine=round(cosines[: len(truth)].mean(dtype=float), 4),
        exact_mean_cosine=round(exact[NEIGHBOUR_COSINE].mean(dtype=float), 4),
        index_cpu_seconds=round(indexed - started, 1),
        exact_cpu_seconds_scaled_from_one_task=round(exact_seconds, 1),
        rows_an_image_by_place=rows_an_image(found, np.argsort(places)),
        rows_an_image_by_id=rows_an_image(found, np.arange(len(found))),
        machine=machine(),
    )


if __name__ == "__main__":
    main()
