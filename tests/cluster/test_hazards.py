import os

import dask.config
import pytest
from PIL import Image

import findling
from findling.pipeline.registry import METHODS
from support import hazards
from support.command import TESTS


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setitem(METHODS, "hazards", "support.hazards:Hazards")
    monkeypatch.setenv("PYTHONPATH", TESTS, prepend=os.pathsep)

    def run(widths, **options):
        (tmp_path / "source").mkdir()
        for width in widths:
            Image.new("L", (width, 20)).save(tmp_path / "source" / f"{width}.png")
        return findling.discover(
            tmp_path / "source", tmp_path / "store", method="hazards", **options
        )

    return run


def test_an_image_that_kills_its_worker_is_marked(run, tmp_path, monkeypatch):
    with dask.config.set({"distributed.scheduler.allowed-failures": 0}):  # spares six restarts
        outcome = run([20, hazards.KILLS, 40], workers=1)
    assert (outcome.state, outcome.images.ok) == ("complete", 2)
    (file,) = outcome.files
    assert (file.key, file.status) == ("31.png", "failed")
    assert "killed its worker" in file.reason
    assert findling.resume(tmp_path / "store", workers=0).images.failed == 1  # and is not retried
    monkeypatch.setattr(hazards, "KILLS", 0)
    assert findling.resume(tmp_path / "store", workers=0, retry_failed=True).images.failed == 0


def test_a_stage_that_hangs_stops_with_a_diagnosis(run, tmp_path):
    with pytest.raises(findling.FindlingError, match=r"No unit finished in 25 .*time\.sleep"):
        run([hazards.HANGS], workers=1, settings={"run.stall_seconds": 25})
    assert findling.status(tmp_path / "store").failures[0].stage == "widths"


def test_a_bug_is_recorded_and_not_blamed_on_the_image(run, tmp_path):
    with pytest.raises(ArithmeticError):
        run([hazards.RAISES], workers=0)
    (failure,) = findling.status(tmp_path / "store").failures
    assert (failure.unit, failure.cause) == ("images-000000", "ArithmeticError: a bug")
