import pytest

import findling
from findling.stages.lod.head.network import BUILT_IN, read_head
from findling.stages.lod.prior import read_prior


def test_the_built_in_head_and_prior_are_for_the_same_weights():
    assert read_head("built-in").backbone == read_prior("built-in").backbone


@pytest.mark.parametrize("length", [0, 100, 100_000])
def test_a_cut_file_is_refused(length, tmp_path):
    (tmp_path / "head").write_bytes(BUILT_IN.read_bytes()[:length])
    with pytest.raises(findling.UsageError, match="not an instance head"):
        read_head(str(tmp_path / "head"))
