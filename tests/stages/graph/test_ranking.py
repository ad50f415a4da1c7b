"""The stored graph and its ranks, against dense matrices and the paper's formulas."""

from functools import partial

import numpy as np
import pytest

import findling
from findling.pipeline.runner.partitions import IterationPlan
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.graph import shuffle
from findling.stages.graph.ranking import PageRank, Quadratic
from findling.stages.graph.row_blocks import RowBlock, node_starts
from findling.storage_schemas.schemas import lod as stored
from findling.storage_schemas.schemas.graph import DEGREE, EIGENVECTOR, NEIGHBOURS, NODE_COUNT, RANK
from findling.storage_schemas.schemas.spec import offsets
from support import samples

BETA = GAMMA = 1e-4


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return samples.write_pictures(tmp_path_factory.mktemp("few"), range(20))


def ranked(source, store, tiny, **changes):
    settings = tiny | {"proposals.merges": 12, "neighbours.count": 3, "matching.block_images": 7}
    settings |= {name.replace("__", "."): value for name, value in changes.items()}
    findling.discover(source, store, settings=settings, until="ranking", workers=0)
    return Snapshot.of(store)


def dense_graph(snapshot):
    graph = snapshot.table("matching")
    blocks = [RowBlock.read(graph, index, node_starts(graph)) for index in range(len(graph))]
    identity = np.eye(graph.rows(DEGREE))
    return np.array([np.concatenate([b.times(column) for b in blocks]) for column in identity]).T


def iterate(step, vector, rounds):
    for _ in range(rounds):
        vector, before = step(vector), vector
        if np.linalg.norm(vector - before) < 1e-6:
            break
    return vector


def test_the_graph_holds_the_strongest_products_of_listed_pairs(few, tmp_path, tiny):
    snapshot = ranked(few, tmp_path, tiny)
    counts = snapshot.table("descriptors").read(NODE_COUNT)
    padded = snapshot.table("descriptors").read(stored.DESCRIPTORS).astype(int)
    starts, plain = offsets(counts), np.zeros((counts.sum(),) * 2)
    for a, listed in enumerate(snapshot.table("neighbours").read(NEIGHBOURS)):
        for b in listed:
            products = padded[a, : counts[a]] @ padded[b, : counts[b]].T
            products[products <= max([0, *np.sort(products.ravel())[::-1][20:]])] = 0
            plain[starts[a] : starts[a + 1], starts[b] : starts[b + 1]] = products
            plain[starts[b] : starts[b + 1], starts[a] : starts[a + 1]] = products.T
    assert plain.any()
    np.testing.assert_array_equal(dense_graph(snapshot), plain)
    np.testing.assert_array_equal(snapshot.table("matching").read(DEGREE), plain.sum(axis=1))


def test_ranks_follow_the_formulas_whatever_the_blocks(few, tmp_path, tiny):
    snapshot = ranked(few, tmp_path, tiny)
    graph = dense_graph(snapshot)
    degrees = graph.sum(axis=1)
    linked = (degrees > 0) / np.count_nonzero(degrees)
    assert not linked.all()

    def q_step(v):
        v = (1 - GAMMA) * graph @ v + GAMMA * v.sum() * linked
        return v / np.linalg.norm(v)

    q = iterate(q_step, linked / np.linalg.norm(linked), 50)
    bounds = offsets(snapshot.table("matching").read(NODE_COUNT))
    best = [bounds[i] + q[bounds[i] : bounds[i + 1]].argmax() for i in range(20)]
    start = np.zeros(len(q))
    start[sorted(best, key=lambda node: -q[node])[:2]] = 1 / 2
    walk = graph / np.maximum(degrees, 1)
    pagerank = iterate(
        lambda v: (1 - BETA) * ((1 - GAMMA) * walk @ v + GAMMA * linked) + BETA * start, start, 100
    )

    np.testing.assert_allclose(snapshot.table("ranking", "q").read(EIGENVECTOR), q, atol=1e-12)
    ranks = snapshot.table("ranking").read(RANK)
    np.testing.assert_allclose(ranks, pagerank, rtol=1e-6)
    assert ranks.sum() == pytest.approx(1)
    assert not ranks[degrees == 0].any()
    whole = ranked(few, tmp_path, tiny, matching__block_images=1000)
    np.testing.assert_array_equal(whole.table("ranking").read(RANK), ranks)


def test_q_converges_to_the_leading_eigenvector(few, tmp_path, tiny):
    snapshot = ranked(few, tmp_path, tiny, ranking__q_rounds=5000, ranking__tolerance=1e-11)
    graph = dense_graph(snapshot)
    linked = graph.any(axis=1)
    matrix = (1 - GAMMA) * graph + GAMMA * np.outer(linked, linked) / linked.sum()
    q = snapshot.table("ranking", "q")
    assert q.total("rounds") < 5000
    leading = np.abs(np.linalg.eigh(matrix)[1][:, -1])
    np.testing.assert_allclose(q.read(EIGENVECTOR), leading, atol=1e-6)


def test_the_other_rankers_follow_their_formulas_and_reuse_the_graph(few, tmp_path, tiny):
    snapshot = ranked(few, tmp_path, tiny)
    graph, stored_graph = dense_graph(snapshot), samples.files_below(tmp_path / "matching")
    linked = graph.any(axis=1) / graph.any(axis=1).sum()
    walk = graph / np.maximum(graph.sum(axis=1), 1)

    def ranks(ranker, **changes):
        changed = ranked(few, tmp_path, tiny, ranking__ranker=ranker, **changes)
        return changed.table("ranking").read(RANK)

    q = snapshot.table("ranking", "q").read(EIGENVECTOR)
    np.testing.assert_allclose(ranks("q"), q, rtol=1e-6)
    p = iterate(lambda v: (1 - BETA) * walk @ v + BETA * linked, linked, 100)
    np.testing.assert_allclose(ranks("p"), p, rtol=1e-6)
    assert abs(np.corrcoef(ranks("none"), p)[0, 1]) < 0.25
    assert (ranks("none") != ranks("none", ranking__seed=1)).all()
    assert samples.files_below(tmp_path / "matching") == stored_graph


def test_shuffling_in_several_passes_gives_the_same_graph(few, tmp_path, tiny, monkeypatch):
    direct = ranked(few, tmp_path / "direct", tiny, matching__block_images=3)
    monkeypatch.setattr(shuffle, "GROUP_BYTES", 3000)
    monkeypatch.setattr(shuffle, "MAX_FAN_OUT", 2)
    shuffled = ranked(few, tmp_path / "shuffled", tiny, matching__block_images=3)
    assert shuffled.manifest("matching").progress.rounds >= 3 + 2
    assert shuffled.manifest("matching").digest == direct.manifest("matching").digest
    assert not list((tmp_path / "shuffled").glob("matching/*/mirror*"))


@pytest.mark.parametrize("kind", [Quadratic, partial(PageRank, starts=None)])
def test_no_bit_depends_on_the_partitions_or_on_which_blocks_are_held(few, tmp_path, tiny, kind):
    graph = ranked(few, tmp_path, tiny, matching__block_images=3).table("matching")
    iteration = kind(graph, max_iterations=5, tolerance=0)
    just_the_vector = 16 * sum(iteration.lengths)

    def digests(count, memory):
        plan = IterationPlan(iteration, graph.files, lambda index, _: f"lanes/x/unit-{index}", 0.5)
        partitions = [plan.partition(number, count, memory) for number in range(count)]
        parts = [partition.begin([]) for partition in partitions]
        for _ in range(5):
            parts = [partition.step(*parts) for partition in partitions]
        held = sum(len(partition.resident) for partition in partitions)
        return held, [unit.digest for partition in partitions for unit in partition.end(*parts)]

    held, plain = digests(1, 1e9)
    assert held == 7
    assert digests(7, just_the_vector) == (0, plain)
    assert digests(2, just_the_vector + 2 * max(iteration.block_bytes) + 9) == (2, plain)
