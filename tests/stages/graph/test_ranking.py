"""Row blocks and power iteration on a planted graph, against dense matrices."""

from functools import partial

import numpy as np
import pytest

from findling.pipeline.runner.iterating import IterationPlan
from findling.stages.graph import shuffle
from findling.stages.graph.row_blocks import Pairs, RowBlock, node_starts, pair_bytes
from findling.stages.lod import ranking
from findling.stages.lod.ranking import DAMPING, Ranking
from findling.stages.lod_paper.ranking import PageRank, Quadratic
from findling.storage_schemas.schemas.graph import DEGREE, RANK
from findling.storage_schemas.schemas.lod import CONFIDENCE, SUPPORT
from support import planted_graph
from support.bare_stages import run_bare
from support.planted_graph import NODES

IMAGES = 21


def ranked(store, block_images=3, **settings):
    stages = planted_graph.Images(IMAGES), planted_graph.Graph(block_images), Ranking(**settings)
    return run_bare(store, stages)


@pytest.fixture(scope="module")
def snapshot(tmp_path_factory):
    return ranked(tmp_path_factory.mktemp("planted"), tolerance=0)


@pytest.fixture(scope="module")
def dense():
    arrays = planted_graph._pairs(IMAGES, range(IMAGES)).arrays
    pairs, matrix = Pairs(*arrays.values()), np.zeros((IMAGES * NODES,) * 2)
    rows = np.repeat(pairs.images * NODES, pairs.counts) + pairs.rows
    matrix[rows, np.repeat(pairs.partners * NODES, pairs.counts) + pairs.columns] = pairs.weights
    return matrix


def test_the_row_blocks_hold_the_pairs_unmirrored(snapshot, dense):
    graph = snapshot.table("matching")
    blocks = [RowBlock.read(graph, index, node_starts(graph)) for index in range(len(graph))]
    columns = [np.concatenate([b.times(column) for b in blocks]) for column in np.eye(len(dense))]
    assert (dense != dense.T).any()
    np.testing.assert_array_equal(np.transpose(columns), dense)
    np.testing.assert_allclose(graph.read(DEGREE), dense.sum(axis=1))


def test_ranks_follow_the_formula_whatever_the_blocks(snapshot, dense, tmp_path):
    plain = confidences = snapshot.table("matching", "nodes").read(CONFIDENCE)
    for _ in range(Ranking.pagerank_rounds):
        support = dense @ plain
        plain = (1 - DAMPING) * confidences + DAMPING * support
    ranks = snapshot.table("ranking").read(RANK)
    np.testing.assert_allclose(ranks, plain, rtol=1e-6)
    np.testing.assert_allclose(snapshot.table("ranking").read(SUPPORT), support, rtol=1e-5)
    whole = ranked(tmp_path, block_images=1000, tolerance=0)
    np.testing.assert_array_equal(whole.table("ranking").read(RANK), ranks)


def test_the_iteration_stops_at_the_solution_of_its_linear_system(dense, tmp_path):
    snapshot = ranked(tmp_path, pagerank_rounds=5000, tolerance=1e-9)
    confidences = snapshot.table("matching", "nodes").read(CONFIDENCE)
    solved = np.linalg.solve(np.eye(len(dense)) - DAMPING * dense, (1 - DAMPING) * confidences)
    assert snapshot.table("ranking").total("rounds") < 5000
    np.testing.assert_allclose(snapshot.table("ranking").read(RANK), solved, rtol=1e-6)


def test_what_recurs_outranks_a_more_confident_decoy(snapshot, tmp_path):
    def is_first(table, spec):
        return table.read(spec).reshape(IMAGES, -1).argmax(axis=1) == planted

    planted = planted_graph.layout(IMAGES)[0]
    assert not is_first(snapshot.table("matching", "nodes"), CONFIDENCE).any()
    assert is_first(snapshot.table("ranking"), RANK).all()
    assert is_first(ranked(tmp_path, ranker="none").table("ranking"), RANK).mean() < 0.5


def test_shuffling_in_several_passes_gives_the_same_graph(tmp_path, monkeypatch):
    monkeypatch.setattr(planted_graph, "SPAN", 4)
    direct = ranked(tmp_path / "direct").manifest("matching")
    monkeypatch.setattr(shuffle, "GROUP_BYTES", 20_000)
    monkeypatch.setattr(shuffle, "MAX_FAN_OUT", 2)
    shuffled = ranked(tmp_path / "shuffled").manifest("matching")
    assert shuffled.progress.rounds >= direct.progress.rounds + 2
    assert shuffled.digest == direct.digest
    assert not list((tmp_path / "shuffled").glob("matching/*/mirror*"))


ITERATIONS = {
    "lod": lambda graph, nodes: ranking.PageRank(
        graph, 5, 0, nodes, partial(ranking._confidences, nodes)
    ),
    "q": lambda graph, _: Quadratic(graph, 5, 0, IMAGES * NODES),
    "p": lambda graph, _: PageRank(graph, 5, 0, IMAGES * NODES, starts=None),
}


@pytest.mark.parametrize("kind", ITERATIONS)
def test_no_bit_depends_on_the_partitions_or_on_which_blocks_are_held(snapshot, kind):
    graph = snapshot.table("matching")
    iteration = ITERATIONS[kind](graph, snapshot.table("matching", "nodes"))
    just_the_vector = 2 * 8 * IMAGES * NODES
    block_bytes = max(pair_bytes(unit) + 8 * len(unit.read(DEGREE)) for unit in graph)

    def digests(count, memory):
        plan = IterationPlan(iteration, lambda index, _: f"lanes/x/unit-{index}", 0.5)
        partitions = [plan.partition(number, count, memory) for number in range(count)]
        parts = [partition.begin([]) for partition in partitions]
        for _ in range(5):
            parts = [partition.step(*parts) for partition in partitions]
        held = sum(len(partition.resident) for partition in partitions)
        return held, [unit.digest for partition in partitions for unit in partition.end(*parts)]

    held, plain = digests(1, 1e9)
    assert held == 7
    assert digests(7, just_the_vector) == (0, plain)
    assert digests(2, just_the_vector + 2 * block_bytes + 9) == (2, plain)
