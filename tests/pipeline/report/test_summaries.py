"""What `discover`, `status`, `inspect` and `estimate` say of a run."""

import pytest

import findling
from findling.pipeline.cli import run_commands, store_commands
from findling.pipeline.results import totals
from findling.pipeline.snapshot.snapshot import Snapshot
from support.made_store import File, Thing, write_store


def test_totals_are_of_what_is_exported(zoo):
    assert totals.totals(Snapshot.of(zoo)) == totals.Totals(22, 2, 3, 1, is_exact=True)


@pytest.mark.parametrize(("limit", "value"), [("MAX_UNITS", 2), ("MAX_CANDIDATES", 1)])
def test_a_large_store_is_sampled(limit, value, tmp_path, monkeypatch):
    things = (Thing(0, mask=None), Thing(1, mask=None), Thing(2, 0.1, mask=None))
    files = [File(f"{n:03}.jpg", things if n % 4 else ()) for n in range(300)]
    snapshot = Snapshot.of(write_store(tmp_path, files, size=(8, 8)))
    monkeypatch.setattr(totals, limit, value)
    assert totals.totals(snapshot) == totals.Totals(450, 0, 2, 75, is_exact=False)


def test_a_run_ends_with_what_it_found_and_chose(finished, capsys):
    found, run = findling.open(finished), findling.status(finished)
    scale = next(stage.summary for stage in run.stages if stage.name == "scale")
    assert scale.startswith("depth")
    run_commands._summarise(run, str(finished))
    said = " ".join(capsys.readouterr().out.split())
    assert f"objects {len(found.objects()):,} " in said
    assert f"with none {run.images.ok - found.objects()['key'].nunique()} " in said
    assert scale in said
    for show in (store_commands.status, store_commands.inspect):
        show(str(finished))
        assert scale in capsys.readouterr().out


@pytest.mark.slow
def test_an_estimate_times_fewer_images_when_they_are_tiled(pictures, tiny):
    whole, tiled = (
        findling.estimate(pictures, settings=tiny | {"scale.depth": depth}) for depth in (0, 1)
    )
    assert (whole.sampled, tiled.sampled) == (64, 25)
    assert tiled.summaries["scale"].startswith("depth 1 (set)")
