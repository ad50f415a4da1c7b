"""What only large collections use, with the thresholds brought down."""

import numpy as np
import pytest

from findling.stages.graph import neighbours, shuffle
from findling.stages.graph.neighbours import Neighbours
from findling.stages.lod import matching
from findling.stages.lod.links import as_bytes, nodes_of
from findling.storage_schemas.io.files import Files
from findling.storage_schemas.records import RoundRecord
from findling.storage_schemas.schemas import lod as stored
from findling.storage_schemas.schemas.common import CLASS_TOKEN, GEOMETRY, HASHES
from findling.storage_schemas.schemas.encodings import l2_normalise, quantise
from findling.storage_schemas.schemas.graph import ENTRY_COUNT, NODE_COUNT, PAIR_PARTNER
from findling.storage_schemas.tables import Table
from findling.storage_schemas.units import write_unit
from support.bare_stages import given, run_bare

IMAGES = 600


@pytest.fixture
def collection(monkeypatch):
    """Twelve kinds of image in random order, of which some are blank and some are copies."""
    monkeypatch.setattr(neighbours, "SPAN", 150)
    random = np.random.default_rng(0)
    kinds = random.standard_normal((12, 16))[random.integers(0, 12, IMAGES)]
    vectors = quantise(l2_normalise(kinds + random.normal(0, 0.4, kinds.shape)), 16)
    vectors[:5], vectors[5:20] = 0, vectors[20]
    return vectors, random.integers(0, 2**64, (IMAGES, 2), np.uint64)


def searched(store, vectors, hashes, **settings):
    features = given("features", {CLASS_TOKEN: vectors, HASHES: hashes}, 300)
    table = run_bare(store, [features, Neighbours(count=8, **settings)]).table("neighbours")
    return [table.read(spec) for spec in Neighbours.outputs]


def test_the_index_finds_what_exact_search_does(collection, tmp_path, monkeypatch):
    monkeypatch.setattr(shuffle, "GROUP_BYTES", 10_000)
    _, exact, _ = searched(tmp_path, *collection)
    ids, cosines, places = searched(tmp_path, *collection, exact_up_to=0, probes=6)
    assert (cosines >= exact[:, -1:] - 1e-3).mean() > 0.98
    vectors = l2_normalise(collection[0])
    np.testing.assert_allclose(cosines, np.einsum("ic,ikc->ik", vectors, vectors[ids]), atol=1e-3)
    assert (ids[:5] == -1).all()
    assert all(len(set(row) - {image, *range(-1, 5)}) == 8 for image, row in enumerate(ids[5:], 5))
    assert sorted(places) == list(range(IMAGES))
    assert np.median(np.abs(places[ids[5:]] - places[5:, None])) < IMAGES / 20

    order = np.random.default_rng(1).permutation(IMAGES)
    reordered = (values[order] for values in collection)
    renumbered = searched(tmp_path / "other", *reordered, exact_up_to=0, probes=6)[0]
    np.testing.assert_array_equal(np.where(renumbered < 0, -1, order[renumbered]), ids[order])


def test_the_index_takes_a_collection_that_is_all_blank(collection, tmp_path):
    vectors, hashes = collection
    assert (searched(tmp_path, 0 * vectors[:9], hashes[:9], exact_up_to=0)[0] == -1).all()


def test_matching_reads_little_even_if_no_two_images_share_a_neighbour(tmp_path, monkeypatch):
    """The worst case, which a collection nears as it grows. Nodes have their real size."""
    random, images, own = np.random.default_rng(0), 1300, np.arange(4, dtype=np.int32)
    tokens = np.rint(random.normal(0, 6, (9, 57, 384))).astype(np.int8)
    image = {
        stored.CANDIDATE_BOX: np.tile(np.float32([0, 0, 50, 50]), (57, 1)),
        stored.CANDIDATE_CONFIDENCE: np.full(57, 0.5),
        stored.IMAGE_DEPTH: 0,
        GEOMETRY: np.array([200, 100, 1]),
    }
    slots = np.stack([as_bytes(nodes_of(image | {stored.CANDIDATE_TOKEN: t})) for t in tokens])
    arrays = {NODE_COUNT: np.full(images, 57), stored.NODE_SLOTS: slots[np.arange(images) % 9]}
    nodes = run_bare(tmp_path, [given("slots", arrays, 32)]).table("slots")
    directory = write_unit(nodes.files, "d/d/d", matching._directory(nodes, range(len(nodes))), 0)
    directory = Table(nodes.files, RoundRecord(span=images, units=[directory]))
    real_read, reads = Files.read, []
    monkeypatch.setattr(Files, "read", lambda *a: reads.append(real_read(*a)) or reads[-1])

    # Too far apart to share a request, and then just close enough.
    for step, least_requests in [(8, 40), (4, 1)]:
        reads.clear()
        lists = matching._Lists(own, own, step * (1 + np.arange(160).reshape(4, 40)))
        delivery = shuffle.ShufflePartition(range(4), matching._Lists, [lambda lists=lists: lists])
        linked = matching._link(20, nodes, directory, delivery).arrays
        assert linked[ENTRY_COUNT].sum() == 4 * 57 * 20
        assert len(own) < len(set(linked[PAIR_PARTNER]))
        assert set(linked[PAIR_PARTNER]) <= {*own, *lists.neighbours.ravel()}
        assert least_requests <= len(reads) / len(own) <= 45
        assert sum(map(len, reads)) / len(own) <= 4e6
