"""The stored graph and its ranks, against plain loops and dense matrices."""

import numpy as np
import pytest

import findling
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.graph import shuffle
from findling.stages.graph.row_blocks import Pairs
from findling.stages.lod_paper import matching
from findling.storage_schemas.schemas import lod_paper as paper_arrays
from findling.storage_schemas.schemas.graph import NEIGHBOURS, NODE_COUNT, RANK
from findling.storage_schemas.schemas.lod_paper import EIGENVECTOR, START_NODES
from findling.storage_schemas.schemas.spec import offsets
from findling.storage_schemas.units import TaskOutput
from support import paper_reference as reference
from support import samples

BETA = GAMMA = 1e-4


def ranked(store, **changes):
    settings = {name.replace("__", "."): value for name, value in changes.items()}
    findling.resume(store, settings=settings, until="ranking", workers=0)
    snapshot = Snapshot.of(store)
    return snapshot, snapshot.table("ranking").read(RANK)


def node_starts(snapshot):
    return offsets(snapshot.table("proposals").read(NODE_COUNT))


def dense_graph(snapshot):
    starts = node_starts(snapshot)
    graph = np.zeros((starts[-1],) * 2)
    for pairs in map(Pairs.read, snapshot.table("matching")):
        rows = np.repeat(starts[pairs.images], pairs.counts) + pairs.rows
        graph[rows, np.repeat(starts[pairs.partners], pairs.counts) + pairs.columns] = pairs.weights
    return graph


def walk_and_prior(snapshot):
    """Return WD⁺, e/N′ and u."""
    graph = dense_graph(snapshot)
    degrees, prior = graph.sum(axis=1), np.zeros(len(graph))
    starts = snapshot.table("ranking", "starts").read(START_NODES)
    prior[starts] = 1 / len(starts)
    return graph / np.where(degrees, degrees, 1), (degrees > 0) / np.count_nonzero(degrees), prior


def q_matrix(snapshot):
    """Return (1 − γ)W + γeeᵀ/N′, and e."""
    graph = dense_graph(snapshot)
    linked = graph.any(axis=1)
    return (1 - GAMMA) * graph + GAMMA * np.outer(linked, linked) / linked.sum(), linked


def iterate(step, vector):
    for _ in range(100):
        vector, before = step(vector), vector
        if np.linalg.norm(vector - before) < 1e-6:
            break
    return vector


def test_the_exact_graph_matches_plain_loops_and_scores_each_pair_once(paper_store, monkeypatch):
    calls, real = [], matching.match
    monkeypatch.setattr(matching, "match", lambda *given: calls.append(1) or real(*given))
    snapshot, _ = ranked(paper_store, descriptors__components=0, neighbours__count=2)
    features, ids = snapshot.table("features"), range(12)
    sizes = features.per_image(paper_arrays.SEEN_SIZE, ids)
    boxes = snapshot.table("proposals").per_image(paper_arrays.NODE_BOX, ids)
    pooled = []
    for image, cells in enumerate(features.per_image(paper_arrays.ACTIVATIONS, ids)):
        grid = cells.reshape(*sizes[image][::-1] // 16, -1)
        values = reference.descriptors(grid, boxes[image].astype(int))
        pooled.append(values.reshape(len(values), -1) / values.max())

    listed = snapshot.table("neighbours").read(NEIGHBOURS)
    pairs = {tuple(sorted((a, int(b)))) for a in ids for b in listed[a]}
    assert 12 < len(pairs) == len(calls) < 24
    graph, starts = dense_graph(snapshot), node_starts(snapshot)
    assert np.array_equal(graph, graph.T)
    for a, b in zip(*np.triu_indices(12), strict=True):
        stored = graph[starts[a] : starts[a + 1], starts[b] : starts[b + 1]]
        if (a, b) not in pairs:
            assert not stored.any()
            continue
        plain = reference.block(pooled[a] @ pooled[b].T, boxes[a], sizes[a], boxes[b], sizes[b])
        np.testing.assert_allclose(stored[stored > 0], plain[stored > 0], rtol=1e-4)
        assert stored.sum() == pytest.approx(np.sort(plain, axis=None)[-50:].sum(), rel=1e-4)


def test_run_to_convergence_each_ranker_solves_its_dense_problem(paper_store):
    built = samples.files_below(paper_store / "matching")
    patient = {"ranking__pagerank_rounds": 100_000, "ranking__tolerance": 1e-12}
    patient["ranking__q_rounds"] = 100_000
    snapshot, degrees = ranked(paper_store, ranking__ranker="degree")
    np.testing.assert_allclose(degrees, dense_graph(snapshot).sum(axis=1), rtol=1e-6)
    assert samples.files_below(paper_store / "matching") == built

    snapshot, lod = ranked(paper_store, ranking__ranker="lod", neighbours__count=11, **patient)
    walk, linked, prior = walk_and_prior(snapshot)
    leading = np.abs(np.linalg.eigh(q_matrix(snapshot)[0])[1][:, -1])
    q = snapshot.table("ranking", "q").read(EIGENVECTOR)
    np.testing.assert_allclose(q, leading, atol=1e-8)
    identity = np.eye(len(walk))
    constant = (1 - BETA) * GAMMA * linked + BETA * prior
    solved = np.linalg.solve(identity - (1 - BETA) * (1 - GAMMA) * walk, constant)
    np.testing.assert_allclose(lod, solved, rtol=1e-5, atol=1e-12)
    solved = np.linalg.solve(identity - (1 - BETA) * walk, BETA * linked)
    p = ranked(paper_store, ranking__ranker="p")[1]
    np.testing.assert_allclose(p, solved, rtol=1e-5, atol=1e-12)


def test_on_a_long_path_the_start_and_the_cap_decide(paper_store, monkeypatch):
    def path(*_):
        """Node k of each image, in turn, and then node k + 1. Later nodes are isolated."""
        images, steps = np.arange(12), np.tile(np.arange(15), 12)
        weights = np.linspace(1, 2, 180, dtype=np.float32)
        onward = steps + np.repeat(images == 11, 15)
        pairs = Pairs(images, (images + 1) % 12, np.full(12, 15), steps, onward, weights)
        return TaskOutput(pairs.arrays())

    monkeypatch.setattr(matching, "_match_span", path)
    snapshot, ranks = ranked(paper_store, matching__entries=15)
    walk, linked, prior = walk_and_prior(snapshot)
    assert np.count_nonzero(walk) == 2 * 180
    matrix, e = q_matrix(snapshot)
    q = iterate(lambda v: matrix @ v / np.linalg.norm(matrix @ v), e / np.sqrt(e.sum()))
    np.testing.assert_allclose(snapshot.table("ranking", "q").read(EIGENVECTOR), q)
    assert np.flatnonzero(prior).tolist() == [q.argmax()]  # a tenth of twelve images
    constant = (1 - BETA) * GAMMA * linked + BETA * prior
    vector = iterate(lambda v: (1 - BETA) * (1 - GAMMA) * walk @ v + constant, prior)
    np.testing.assert_allclose(ranks, vector, rtol=1e-6)
    converged = np.linalg.solve(np.eye(len(walk)) - (1 - BETA) * (1 - GAMMA) * walk, constant)
    assert np.abs(ranks - converged).sum() > 0.5
    assert ranks.sum() == pytest.approx(1)
    assert not ranks[linked == 0].any()
    assert np.array_equal(ranked(paper_store, matching__block_images=100)[1], ranks)
    assert ranked(paper_store, ranking__ranker="p")[1].sum() == pytest.approx(1)


def test_the_other_rankers_follow_their_formulas_and_reuse_the_graph(paper_store):
    snapshot, built = Snapshot.of(paper_store), samples.files_below(paper_store / "matching")
    walk, linked, _ = walk_and_prior(snapshot)
    q = snapshot.table("ranking", "q").read(EIGENVECTOR)
    np.testing.assert_allclose(ranked(paper_store, ranking__ranker="q")[1], q, rtol=1e-6)
    p = iterate(lambda v: (1 - BETA) * walk @ v + BETA * linked, linked)
    np.testing.assert_allclose(ranked(paper_store, ranking__ranker="p")[1], p, rtol=1e-6)
    at_random = ranked(paper_store, ranking__ranker="none")[1]
    assert abs(np.corrcoef(at_random, p)[0, 1]) < 0.25
    assert (at_random != ranked(paper_store, ranking__seed=1)[1]).all()
    assert samples.files_below(paper_store / "matching") == built


def test_mirroring_in_several_passes_gives_the_same_graph(paper_store, dozen, paper, monkeypatch):
    monkeypatch.setattr(shuffle, "GROUP_BYTES", 3000)
    monkeypatch.setattr(shuffle, "MAX_FAN_OUT", 2)
    monkeypatch.setattr(matching, "SPAN", 4)
    other, how = paper_store.with_name("other"), {"until": "matching", "workers": 0}
    findling.discover(dozen, other, method="lod-paper", settings=paper, **how)
    direct, shuffled = Snapshot.of(paper_store), Snapshot.of(other)
    rounds = [each.manifest("matching").progress.rounds for each in (direct, shuffled)]
    assert rounds[1] >= rounds[0] + 2
    np.testing.assert_array_equal(dense_graph(shuffled), dense_graph(direct))


def test_a_graph_with_no_edge_is_a_clear_error(paper, tmp_path):
    source, store = samples.write_pictures(tmp_path / "one", [0]), tmp_path / "store"
    with pytest.raises(findling.UsageError, match="nothing to rank"):
        findling.discover(source, store, method="lod-paper", settings=paper, workers=0)
    assert (
        findling.resume(store, settings={"ranking.ranker": "none"}, workers=0).state == "complete"
    )
