from dataclasses import replace

import numpy as np
import pytest

from findling.stages.instances import Instances

MASKS = [np.eye(3, dtype=bool), None, np.ones((1, 9), bool)]
THREE = Instances(
    np.arange(12.0).reshape(3, 4), np.array([0.5, 0.9, 0.5]), MASKS, np.eye(3), np.array([7, 8, 9])
)


def assert_rows(found, rows):
    assert len(found) == len(rows)
    for name, column in vars(THREE).items():
        np.testing.assert_equal(list(getattr(found, name)), [column[row] for row in rows])


@pytest.mark.parametrize("index", [slice(0, 3, 2), np.array([0, -1]), THREE.scores < 0.6])
def test_indexing_filters_every_column(index):
    assert_rows(THREE[index], [0, 2])


def test_ties_keep_their_order():
    assert_rows(THREE.best_first(), [1, 0, 2])


def test_concatenation():
    assert_rows(Instances.concatenate([THREE[2:], THREE[:0], THREE[:1]]), [2, 0])


@pytest.mark.parametrize("count", [0, 3])
def test_stored_arrays_are_read_back(count):
    found = THREE[:count]
    assert_rows(Instances.from_arrays(found.to_arrays(), found.categories), range(count))


def test_columns_of_unequal_length_are_refused():
    with pytest.raises(ValueError, match="differ in length"):
        replace(THREE, masks=MASKS[:2])
