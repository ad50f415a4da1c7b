import numba
import numpy as np
import pytest

from findling.stages.kernels import simd as lanes


def every_operation(values, out):
    a, b = lanes.load(values, 1), lanes.load(values, 17)
    mixed = (2.0 - a) * b / (lanes.ramp() + 1) + lanes.splat(0.5) * lanes.first(5)
    mixed += a
    lanes.store(out, 3, mixed)
    lanes.store(out, 19, lanes.exp(a * 40))
    return lanes.total(mixed), mixed[7]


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
        lanes.load(np.zeros(20, np.float32), start)
