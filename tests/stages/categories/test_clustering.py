import numpy as np
import pytest

from findling.stages.categories.clustering import find_so_many
from findling.stages.lod_paper.categories import find_groups
from findling.storage_schemas.schemas.encodings import l2_normalise

DEFAULTS = {"smallest": 2, "merge_above": 0.7, "fit": 0.5}


def classes(sizes, *, noise=0.7, shared=0.0):
    """Return embeddings around random centres, which have `shared` of one direction in common."""
    random = np.random.default_rng(0)
    common, *own = l2_normalise(random.normal(size=(len(sizes) + 1, 128)))
    truth = np.repeat(np.arange(len(sizes)), sizes)
    centres = l2_normalise(shared * common + np.array(own))[truth]
    return l2_normalise(centres + noise * l2_normalise(random.normal(size=centres.shape))), truth


@pytest.mark.parametrize(
    ("sizes", "shape"),
    [
        ([300, 60, 20, 10, 8], {}),
        ([200], {}),
        ([4, 3, 2], {}),
        ([300, 40, 20], {"shared": 2.5, "noise": 0.3}),
    ],
    ids=["uneven", "one class", "a handful", "a narrow domain"],
)
def test_the_classes_are_found_largest_first(sizes, shape):
    embeddings, truth = classes(sizes, **shape)
    assert find_groups(embeddings, **DEFAULTS).assign(embeddings).tolist() == truth.tolist()


def test_objects_that_resemble_nothing_are_in_no_group():
    embeddings, truth = classes([6, 5] + [1] * 9)
    found = find_groups(embeddings, **DEFAULTS).assign(embeddings)
    assert found.tolist() == np.where(truth < 2, truth, -1).tolist()


def test_copies_of_one_object_are_one_group():
    embeddings = np.repeat(classes([1])[0], 100, axis=0)
    assert set(find_groups(embeddings, **DEFAULTS).assign(embeddings)) == {0}
    assert set(find_so_many(embeddings, 5, fit=0.5).assign(embeddings)) == {0}


@pytest.mark.parametrize(("count", "made"), [(1, 1), (2, 2), (4, 4), (9, 9), (500, 100)])
def test_a_count_is_met_if_there_are_enough_objects(count, made):
    embeddings, _ = classes([40, 30, 20, 10])
    groups = find_so_many(embeddings, count, fit=0.5)
    assert set(groups.assign(embeddings)) - {-1} == set(range(made))
    assert groups.assign(-embeddings.sum(axis=0, keepdims=True)).tolist() == [-1]


@pytest.mark.parametrize("size", [0, 1, 2, 3])
def test_too_few_objects_give_no_group_or_one_each(size):
    embeddings = classes([1, 1, 1])[0][:size]
    assert find_groups(embeddings, **DEFAULTS).assign(embeddings).tolist() == [-1] * size
    assert find_so_many(embeddings, 3, fit=0.5).assign(embeddings).tolist() == list(range(size))
