import errno
from pathlib import Path

import numpy as np
import pytest

from findling.stages.backbone import runtime, vgg
from findling.stages.backbone.weights import find_weights
from support import samples


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FINDLING_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def trial(model, load=runtime.load_backbone):
    """Load the network as a new process would."""
    return load.__wrapped__(str(model), find_weights(str(model)).checksum, "int8").trial()


@pytest.mark.parametrize("harm", samples.HARMS)
@pytest.mark.parametrize("ending", [".onnx", ".npz"])
def test_a_damaged_file_is_built_again(cache, tiny, ending, harm):
    expected = trial(tiny["features.model"])
    path = max(cache.glob(f"*{ending}"))
    damaged = samples.HARMS[harm](path.read_bytes())
    path.write_bytes(damaged)
    np.testing.assert_array_equal(trial(tiny["features.model"]), expected)
    assert path.read_bytes() != damaged
    before = samples.files_below(cache)
    trial(tiny["features.model"])
    assert samples.files_below(cache) == before


def test_so_is_one_of_vgg(cache, tmp_path):
    model = samples.write_tiny_vgg(tmp_path / "model")
    expected = trial(model, vgg.load_vgg)
    next(cache.glob("*fc6.onnx")).write_bytes(b"")
    np.testing.assert_array_equal(trial(model, vgg.load_vgg), expected)


def test_a_cache_that_cannot_be_made_stops_nothing(cache, tiny, monkeypatch, caplog):
    expected = trial(tiny["features.model"])
    monkeypatch.setenv("FINDLING_CACHE", str(next(cache.glob("*.onnx")) / "below a file"))
    np.testing.assert_array_equal(trial(tiny["features.model"]), expected)
    assert "FINDLING_CACHE" in caplog.text


def test_a_full_cache_stops_nothing_and_keeps_no_part(cache, tiny, monkeypatch):
    def write_part(path, content):
        with path.open("wb") as file:
            file.write(content[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full:
        full.setattr(Path, "write_bytes", write_part)
        found = trial(tiny["features.model"])
    assert sum(path.stat().st_size for path in cache.iterdir()) == 0
    np.testing.assert_array_equal(found, trial(tiny["features.model"]))
