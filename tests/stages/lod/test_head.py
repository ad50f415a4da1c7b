import pytest

import findling
from findling.stages.lod.head.model import BUILT_IN, read_head


@pytest.mark.parametrize("length", [0, 100, 100_000])
def test_a_cut_file_is_refused(length, tmp_path):
    (tmp_path / "head").write_bytes(BUILT_IN.read_bytes()[:length])
    with pytest.raises(findling.UsageError, match="not an instance head"):
        read_head(str(tmp_path / "head"))


def test_the_built_in_head_says_how_it_was_made():
    assert read_head("built-in").provenance["images"] == 1000
