import numba
import numpy as np
import pytest

from findling.stages.kernels import simd


def every_operation(values, out):
    a, b = simd.load(values, 1), simd.load(values, 17)
    mixed = (2.0 - a) * b / (simd.ramp() + 1) + simd.splat(0.5) * simd.first(5)
    mixed += a
    simd.store(out, 3, mixed)
    simd.store(out, 19, simd.exp(a * 40))
    return simd.total(mixed), mixed[7]


def test_compiled_lanes_do_what_numpy_does():
    values = np.random.default_rng(0).uniform(-3, 3, 33).astype(np.float32)
    plain, compiled = np.zeros((2, 40), dtype=np.float32)
    assert numba.njit(every_operation)(values, compiled) == pytest.approx(
        every_operation(values, plain), rel=1e-5
    )
    np.testing.assert_allclose(compiled, plain, rtol=2e-5)


@pytest.mark.parametrize("start", [-1, 5])
def test_uncompiled_lanes_check_bounds(start):
    with pytest.raises(IndexError):
        simd.load(np.zeros(20, np.float32), start)
