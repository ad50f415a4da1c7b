"""The graph of candidates and its ranks, against dense NumPy, on made-up candidates."""

import numpy as np
import pytest

import findling
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.boxes import pairwise_iou
from findling.stages.graph import shuffle
from findling.stages.graph.row_blocks import Pairs, node_starts
from findling.stages.instances import Instances
from findling.stages.lod import links, matching
from findling.stages.lod.detector import Detector, View
from findling.stages.lod.ranking import DAMPING
from findling.storage_schemas.schemas import lod as stored
from findling.storage_schemas.schemas.common import GEOMETRY
from findling.storage_schemas.schemas.encodings import l2_normalise
from findling.storage_schemas.schemas.graph import NEIGHBOURS, RANK
from support import samples

COUNTS = [30, 0, 1, matching.ROWS_A_PAIR + 100, 80, 5, 0, 12, 3]
"""Of each image's candidates."""


def made_up_views():
    random, counts = np.random.default_rng(0), iter(COUNTS)

    def begin_view(detector, picture, _window):
        count = next(counts)
        corners = random.uniform(0, 0.55, (count, 2))
        # Too large to get crops.
        boxes = np.hstack([corners, corners + random.uniform(0.25, 0.45, (count, 2))])
        found = Instances(
            (boxes * (picture.size * 2)).astype(np.float32),
            np.geomspace(0.9, 0.011, count, dtype=np.float32),
            [np.ones((1, 1), bool)] * count,
            l2_normalise(random.normal(0.5, 1, (count, detector.channels))),
        )
        view = View(l2_normalise(random.normal(size=detector.channels)), found)
        return lambda: view

    return begin_view


@pytest.fixture(scope="module", params=["one block", "shuffled blocks"])
def snapshot(request, tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("links")
    source = samples.write_pictures(folder / "source", range(len(COUNTS)))
    settings = tiny | {"neighbours.count": 3, "ranking.pagerank_rounds": 200}
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(Detector, "begin_view", made_up_views())
        if request.param != "one block":
            settings["matching.block_images"] = 2
            patched.setattr(matching, "MAX_SPAN", 4)
            patched.setattr(shuffle, "GROUP_BYTES", 100)
        findling.discover(source, folder / "store", settings=settings, workers=0, until="ranking")
    return Snapshot.of(folder / "store")


@pytest.fixture(scope="module")
def plain(snapshot):
    """Return the dense graph, the confidences and the affinities."""
    candidates, image = snapshot.table("candidates"), np.repeat(range(len(COUNTS)), COUNTS)
    boxes, confidences = map(candidates.read, (stored.CANDIDATE_BOX, stored.CANDIDATE_CONFIDENCE))
    tokens = l2_normalise(candidates.read(stored.CANDIDATE_TOKEN)).astype(float)
    rank = np.concatenate([np.arange(count) for count in COUNTS])
    is_target = (rank < links.MAX_TARGETS) & (confidences >= links.TARGET_CONFIDENCE)
    is_own = image[:, None] == image
    is_listed = (snapshot.table("neighbours").read(NEIGHBOURS)[image][..., None] == image).any(1)
    touch = pairwise_iou(boxes, boxes) > 0
    cosines = tokens @ tokens.T
    merits = cosines - is_own * np.where(touch, links.TOUCHING_PENALTY, links.OWN_IMAGE_PENALTY)
    merits[~(is_target & (is_own | is_listed))] = -np.inf
    is_link = (merits >= np.sort(merits)[:, [-links.LINKS]]) & np.isfinite(merits)
    graph = is_link * np.exp(merits / links.TEMPERATURE)
    graph /= graph.sum(axis=1, keepdims=True)

    pixels = snapshot.images.read(GEOMETRY)[image, :2].prod(axis=1)
    log_sides = np.log((boxes[:, 2:] - boxes[:, :2]).prod(axis=1) / pixels) / 2
    usual = graph @ (confidences**2 * log_sides) / (graph @ confidences**2)
    likeness = np.maximum(cosines.mean(axis=1, where=is_link), 0.01)
    return graph, confidences, likeness * np.exp(links.SIZE_POWER * (log_sides - usual).clip(max=0))


def test_each_candidate_links_to_the_most_similar_in_its_image_and_its_neighbours(snapshot, plain):
    graph = snapshot.table("matching")
    pairs, starts = Pairs.join([Pairs.read(unit) for unit in graph]), node_starts(graph)
    assert np.diff(starts).tolist() == COUNTS
    rows = starts[pairs.images].repeat(pairs.counts) + pairs.rows
    columns = starts[pairs.partners].repeat(pairs.counts) + pairs.columns
    dense = np.zeros((sum(COUNTS),) * 2)
    np.add.at(dense, (rows, columns), pairs.weights)
    np.testing.assert_allclose(dense, plain[0], atol=1e-5)


def test_the_ranks_solve_pagerank_s_equation(snapshot, plain):
    graph, confidences, affinities = plain
    ranks = np.linalg.solve(np.eye(len(graph)) - DAMPING * graph, (1 - DAMPING) * confidences)
    ranking = snapshot.table("ranking")
    np.testing.assert_allclose(ranking.read(RANK), ranks, atol=1e-5)
    np.testing.assert_allclose(ranking.read(stored.SUPPORT), graph @ ranks, atol=1e-5)
    np.testing.assert_allclose(ranking.read(stored.AFFINITY), affinities, rtol=1e-3)
