import numpy as np
import pytest
from scipy import ndimage

from findling.stages.kernels.lod_paper.regions import persistence
from findling.stages.lod_paper.regions import Layer, propose
from support import paper_reference as reference


def layers_of(*activations):
    return [Layer(cells, cells.sum(axis=2), 0.3) for cells in activations]


def test_persistence_counts_steps_and_not_saliency():
    strip = np.array([5, 2, 4, 1, 3])
    assert persistence(np.argsort(-strip), 1, 5).tolist() == [4, 0, 2, 0, 2]


@pytest.mark.parametrize(("seed", "size"), [(0, (150, 117)), (1, (99, 173))])
def test_proposals_and_their_groups_match_plain_loops(seed, size):
    random = np.random.default_rng(seed)
    activations = []
    for stride in (8, 16):
        noise = random.normal(size=(size[1] // stride, size[0] // stride, 12))
        smooth = ndimage.gaussian_filter(noise, (0.9, 0.9, 0))
        activations.append(np.maximum(smooth - 0.1, 0).astype(np.float32))
    boxes, groups = propose(layers_of(*activations), *size)
    expected = reference.proposals(activations, *size)
    assert len(expected) > 100
    assert list(map(tuple, boxes.tolist())) == list(expected)
    pairings = set(zip(groups.tolist(), expected.values(), strict=True))
    assert len(pairings) == len(set(groups.tolist())) == len(set(expected.values())) > 10


@pytest.mark.parametrize("cells", [np.zeros((5, 6, 4)), np.ones((1, 1, 4)), np.ones((2, 9, 4))])
def test_without_a_peak_only_the_whole_image_is_proposed(cells):
    boxes, _ = propose(layers_of(cells.astype(np.float32)), 144, 80)
    assert boxes.tolist() == [[0, 0, 144, 80]]
