from types import SimpleNamespace

import numpy as np
import pytest

from findling.stages.lod.pyramid import probe, small_side


@pytest.mark.parametrize(("close_patches", "is_small"), [(0, True), (1100, False)])
def test_what_a_finer_pass_sees_well_calls_for_no_tiles(close_patches, is_small):
    found = SimpleNamespace(boxes=np.array([[0.0, 0, 36, 36]]), scores=np.ones(1))
    small = small_side(SimpleNamespace(close_patches=close_patches))
    assert probe(found, [(0, 0, 480, 480)], small).tolist() == [1, 1, is_small]
