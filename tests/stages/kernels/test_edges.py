import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from findling.stages.kernels.lod.edges import FLOOR, REACH, SURE, weigh_colours


def plain(colours, belief, step):
    ys, xs = np.indices(belief.shape).reshape(2, -1)
    apart = np.abs([ys[:, None] - ys, xs[:, None] - xs])
    near = ((apart % step == 0) & (apart <= REACH * step)).all(axis=0)
    flat, p = colours.reshape(3, -1).astype(float), belief.ravel().astype(float)
    alike = near / (1 + ((flat[:, :, None] - flat[:, None]) ** 2).sum(axis=0)) ** 2
    inside, outside = (
        q * ((alike @ q**2 + FLOOR) / (near @ q**2 + FLOOR)) ** 3 for q in (p, 1 - p)
    )
    return np.where(np.abs(p - 0.5) < 0.5 - SURE, inside / (inside + outside), p)


@settings(max_examples=15)
@given(st.integers(0, 10_000), st.integers(1, 3))
def test_it_matches_the_formula(seed, step):
    random = np.random.default_rng(seed)
    belief = random.uniform(-0.3, 1.3, random.integers(1, [11, 40])).clip(0, 1).astype(np.float32)
    colours = random.random((3, *belief.shape), np.float32) * 3
    weighed = weigh_colours(colours, belief, step)
    np.testing.assert_allclose(weighed.ravel(), plain(colours, belief, step), atol=1e-4)
