"""Ranks a made-up graph of any size with the default method's stage, on a local Dask cluster.

Prints JSON last. `seconds_per_iteration` is the whole stage's time over its iterations, so it
includes loading, checkpoints and storing the ranks.
"""

# ruff: noqa: E402
import argparse
import contextlib
import logging
import os
import statistics
import sys
import tempfile
import time
import uuid
from pathlib import Path

TESTS = str(Path(__file__).resolve().parents[1])
sys.path.insert(0, TESTS)  # so that it also runs as a script

import numpy as np

from findling.cluster.local import local_client
from findling.cluster.session import Placement
from findling.pipeline.progress import LogObserver
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.graph.row_blocks import RowBlock, node_starts
from findling.stages.lod.ranking import Ranking
from findling.storage_schemas.schemas.graph import RANK
from findling.storage_schemas.store import Store
from support import planted_graph
from support.bare_stages import run_bare
from support.measure import machine, print_result
from support.s3 import s3_server
from support.watch import Watch


def run(store, options, until, ranking):
    """Run up to a stage on a new cluster, and return the lap, which leaves out its start."""
    stages = (planted_graph.Images(options.images), planted_graph.Graph(), ranking)
    how = {"observer": LogObserver(), "resident_share": 0.8 if options.resident else 0}
    with local_client(options.workers) as client:
        client.wait_for_workers(options.workers)
        client.run(exec, "import zarr, findling.stages.lod.ranking, support.planted_graph", {})
        with Watch() as watch:
            run_bare(store.url, stages, Placement(client=client, is_own=True), until=until, **how)
            return watch.lap()


def planted_first(ranks, images):
    best = [unit.read(RANK).reshape(-1, planted_graph.NODES).argmax(axis=1) for unit in ranks]
    return float((np.concatenate(best) == planted_graph.layout(images)[0]).mean())


def scipy_seconds(graph):
    """Return the median time of SciPy's CSR product with the same matrix."""
    from scipy import sparse

    starts, blocks = node_starts(graph), []
    for index in range(len(graph)):
        block = RowBlock.read(graph, index, starts)
        pairs = block.pairs
        rows = np.repeat(starts[pairs.images] - block.nodes.start, pairs.counts) + pairs.rows
        columns = np.repeat(starts[pairs.partners], pairs.counts) + pairs.columns
        places = (rows.astype(np.int32), columns.astype(np.int32))
        shape = (len(block.nodes), starts[-1])
        blocks.append(sparse.csr_array((pairs.weights.astype(float), places), shape))
    matrix, vector = sparse.vstack(blocks, "csr"), np.random.default_rng(0).random(starts[-1])
    times = []
    for _ in range(7):
        started = time.perf_counter()
        product = matrix @ vector
        times.append(time.perf_counter() - started)
    np.testing.assert_allclose(product[block.nodes], block.times(vector))
    return statistics.median(times)


@contextlib.contextmanager
def new_store(options):
    with tempfile.TemporaryDirectory(prefix="findling-") as folder, contextlib.ExitStack() as stack:
        parent = options.store or folder
        if options.minio:
            server = stack.enter_context(s3_server(folder))
            os.environ |= server.environment
            parent = f"s3://{server.new_bucket()}"
        store = Store.at(f"{parent.rstrip('/')}/ranking-{uuid.uuid4().hex[:8]}")
        stack.callback(store.files.remove_folder, "")
        yield store


def figures(store, options):
    ranking = Ranking(tolerance=0)
    generation = run(store, options, "matching", ranking)
    lap = run(store, options, "ranking", ranking)
    snapshot = Snapshot(store, store.record())
    graph = snapshot.table("matching")
    iterations = int(snapshot.table("ranking").total("rounds"))
    result = {
        "images": options.images,
        "nodes": options.images * planted_graph.NODES,
        "entries": int(graph.total("entries")),
        "iterations": iterations,
        "seconds_per_iteration": round(lap.seconds / iterations, 4),
        "planted_first": planted_first(snapshot.table("ranking"), options.images),
        "peak_memory_gb": lap.all_processes_gb,
        "graph_gb": round(sum(sum(u.sizes.values()) for u in graph.record.units) / 1e9, 2),
        "ranking": lap,
        "generation": generation,
    }
    if options.resident:
        baseline = scipy_seconds(graph)
        result["scipy_seconds_per_product"] = round(baseline, 4)
        result["times_faster_than_scipy"] = round(baseline * iterations / lap.seconds, 2)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=170_000)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--resident", action="store_true", help="hold the blocks; time SciPy too")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--store", help="a folder or URL, below which the data is made and removed")
    where.add_argument("--minio", action="store_true", help="start an S3 server, and use that")
    options = parser.parse_args()
    if options.images <= planted_graph.LINKS:
        parser.error("each image needs 20 others")
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("findling").setLevel(logging.INFO)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [TESTS, os.getenv("PYTHONPATH")]))
    with new_store(options) as store:
        result = figures(store, options)
    print_result(**result, machine=machine())


if __name__ == "__main__":
    main()
