import pytest

import findling
from findling.stages.lod.head.model import BUILT_IN, read_head


@pytest.mark.parametrize("length", [0, 100, 100_000])
def test_a_cut_file_is_refused(length, tmp_path):
    (tmp_path / "head").write_bytes(BUILT_IN.read_bytes()[:length])
    with pytest.raises(findling.UsageError, match="not an instance head"):
        read_head(str(tmp_path / "head"))
