import pytest

import findling
from findling.pipeline.config import configure, user_settings
from findling.storage_schemas.errors import UsageError


def test_single_values_override_the_file_which_overrides_the_defaults(tmp_path):
    path = tmp_path / "settings.toml"
    path.write_bytes(b"\xef\xbb\xbf[Neighbours]\r\ncount = 9\r\n[matching]\r\nentries = 7\r\n")
    settings = configure("lod", user_settings(path, {"matching.entries": "8"}), seed=5).settings()
    assert (settings["neighbours"]["count"], settings["matching"]["entries"]) == (9, 8)
    assert settings["scale"]["seed"] == settings["categories"]["seed"] == 5
    assert settings["ranking"]["pagerank_rounds"] == 20


@pytest.mark.parametrize(
    ("method", "values", "message"),
    [
        ("lod", {"neighbors.count": 3}, "Did you mean neighbours.count"),
        ("lod", {"cells": 3}, "Did you mean features.cells"),
        ("lod", {"neighbours.count": "many"}, "neighbours.count cannot be 'many'"),
        ("lod", {"neighbours.count": 0}, "greater than or equal to 1"),
        ("lod", {"neighbours.count": True}, "cannot be True"),
        ("lod", {"calibration.recurrence": "nan"}, "calibration.recurrence cannot be"),
        ("lod", {"ranking.tolerance": "inf"}, "ranking.tolerance cannot be"),
        ("lod", {"features.precision": "int4"}, "'int8' or 'float32'"),
        ("lod", {"features.cells": ""}, "cannot be empty"),
        ("LOT", {}, "Did you mean lod"),
    ],
)
def test_mistakes_are_named(method, values, message):
    with pytest.raises(UsageError, match=message):
        configure(method, values)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a = ", "not TOML"),
        (None, "Cannot read"),
        pytest.param(b"#" * 1_000_001, "1 MB limit", id="large"),
    ],
)
def test_a_bad_file_is_named(tmp_path, data, message):
    if data:
        (tmp_path / "s.toml").write_bytes(data)
    with pytest.raises(UsageError, match=message):
        user_settings(tmp_path / "s.toml", None)


def test_a_preset_gives_way_to_settings_and_belongs_to_its_method():
    def arguments(**options):
        return findling.submit("s3://a/b", "s3://a/c", image="image", dry_run=True, **options)

    assert "features.close_cells=1100" in arguments(preset="thorough")
    assert "=1100" not in arguments(preset="thorough", settings={"features.close_cells": 900})
    with pytest.raises(UsageError, match="thorough"):
        arguments(preset="through")
    with pytest.raises(UsageError, match="preset of context"):
        arguments(preset="thorough", method="context")
