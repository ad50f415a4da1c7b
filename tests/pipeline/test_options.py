import pytest

import findling


def test_an_unknown_keyword_is_an_error(tmp_path):
    with pytest.raises(TypeError, match="wrokers"):
        findling.discover(tmp_path, tmp_path / "store", wrokers=0)
