from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy.ndimage import binary_fill_holes
from skimage.measure import approximate_polygon, find_contours

from findling.stages.kernels.contours import douglas_peucker, outer_contours


def edges(contour):
    return sorted(pairwise(map(tuple, contour.tolist())))


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=9), fill=st.nothing()))
def test_contours_are_those_of_marching_squares_without_holes(mask):
    mask = np.pad(mask, 1)
    expected = find_contours(binary_fill_holes(mask), 0.5, fully_connected="high")
    expected = [edges(contour[:, ::-1] + 0.5) for contour in expected]
    assert sorted(map(edges, outer_contours(mask))) == sorted(expected)


def test_an_island_in_a_hole_has_no_contour():
    distance = np.hypot(*np.ogrid[-9:10, -9:10])
    (contour,) = outer_contours((distance < 2) | ((distance > 5) & (distance < 8)))
    assert np.hypot(*(contour - 9.5).T).min() > 7


def test_simplification_equals_scikit_images():
    random = np.random.default_rng(0)
    for tolerance in (0.1, 0.5, 2.0, 100.0):
        line = random.normal(size=(200, 2)).cumsum(axis=0)
        for points in (line, np.vstack([line, line[:1]])):
            kept = points[douglas_peucker(points, tolerance)]
            np.testing.assert_array_equal(kept, approximate_polygon(points, tolerance))
