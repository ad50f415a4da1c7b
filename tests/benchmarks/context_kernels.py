"""Verification against its plain reference, and retrieval against a bare matrix product.

Both use a store of `--method context`, one thread, and CPU time.
"""

import argparse
import time

import numpy as np
from threadpoolctl import threadpool_limits

from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.context.alignment import HitView
from findling.stages.context.pyramid import Pyramids, as_places
from findling.stages.context.retrieval import best_windows
from findling.stages.context.stuff import StuffModel
from findling.stages.context.verification import Verification, VerifyParams
from findling.stages.context.whitening import HALF, Whitening
from findling.storage_schemas.schemas import context as arrays
from support import context_reference as reference
from support.measure import machine, print_result


def timed(function, *arguments, **options):
    started = time.thread_time()
    return function(*arguments, **options), time.thread_time() - started


def verification(snapshot, seed, cells):
    """A seed's first verification, with 20 predictors."""
    stuff, pyramids = StuffModel.read(snapshot.table("stuff")), Pyramids(snapshot.images)
    places = as_places(snapshot.table("retrieval")[0].read(arrays.HIT_PLACE, [seed])[0, :21])
    query, *others = map(HitView, pyramids.levels(places), places, [stuff] * len(places))
    task = query, others, [None] * len(others), stuff, VerifyParams(max_cells=cells)
    Verification(*task).run()  # loads the kernels
    fast, seconds = timed(lambda: Verification(*task).run())
    plain, plain_seconds = timed(reference.verify, *task)
    return {
        "cells": [fast.predicted_cells, len(plain.log_ratio) - 64],
        "scores": [round(fast.score, 1), round(plain.score, 1)],
        "seconds": [round(seconds, 3), round(plain_seconds, 1)],
        "times_faster": round(plain_seconds / seconds),
    }


def retrieval(snapshot, images):
    """Counts the operations that are done, which are under half of those in the plain formulas."""
    whitening = Whitening.read(snapshot.table("whitening"))
    detectors = whitening.detectors(snapshot.table("seeds").read(arrays.SEED_PATCH))
    pyramids, square = Pyramids(snapshot.images), np.ones((2048, 2048), np.float32)
    roster = snapshot.table("duplicates").read(arrays.ROSTER)[:images].tolist()

    def search(image):
        levels = pyramids.whole(image)
        best_windows(levels, whitening, detectors, mirrors=True)
        return levels

    search(roster[0])
    windows = seconds = product_seconds = 0
    for image in roster:  # in turns, so that both meet the same conditions
        levels, spent = timed(search, image)
        windows, seconds = windows + sum(len(level.corners()) for level in levels), seconds + spent
        product_seconds += timed(np.matmul, square, square)[1]
    rate = windows * 2 * (2 * HALF * detectors.shape[1] + HALF * HALF) / seconds / 1e9
    product_rate = len(roster) * 2 * 2048**3 / product_seconds / 1e9
    return {
        "seconds_an_image": round(seconds / len(roster), 2),
        "gflops": round(rate, 1),
        "product_gflops": round(product_rate, 1),
        "share": round(rate / product_rate, 2),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--seed", type=int, default=0, help="Which seed patch to verify.")
    parser.add_argument("--cells", type=int, default=150, help="Stop both after so many.")
    parser.add_argument("--images", type=int, default=20)
    options = parser.parse_args()
    snapshot = Snapshot.of(options.store)
    with threadpool_limits(1):
        print_result(
            machine=machine(),
            retrieval=retrieval(snapshot, options.images),
            verification=verification(snapshot, options.seed, options.cells),
        )


if __name__ == "__main__":
    main()
