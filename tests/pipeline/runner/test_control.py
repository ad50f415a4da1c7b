"""Redoing a stage, and what a run says of its progress and failures."""

import json
import shutil
from datetime import datetime
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

import findling
from findling.pipeline.config import configure
from findling.pipeline.progress import Observer
from findling.pipeline.runner import rounds, run
from findling.pipeline.runner.launch import run_post_stage
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.lod import features
from findling.storage_schemas.schemas.common import CATEGORY
from support import samples
from support.bare_stages import INLINE, given
from support.command import findling_command
from support.cutting import Killed


class Computed(Observer):
    def __init__(self):
        self.stages = []

    def finish(self, stage, *, reused):
        self.stages += [] if reused else [stage.name]


def computed(store, **options):
    observer = Computed()
    findling.resume(store, workers=0, observer=observer, **options)
    return observer.stages


@pytest.mark.parametrize("stage", ["catalog", "scale", "ranking", "categories"])
def test_a_stage_redone_to_the_same_result_disturbs_no_other(store, expected, stage):
    assert computed(store, redo=stage) == [stage]
    assert computed(store) == []
    findling.clean(store)
    assert samples.objects_by_key(store) == expected


def test_a_redo_carries_on_after_a_cut_and_reaches_the_later_stages(store, expected, monkeypatch):
    real_arrays, calls = features._arrays, count(1)

    def blind_to_every_other(view):
        if (call := next(calls)) == 67:
            raise Killed
        return real_arrays(view._replace(candidates=view.candidates[: call % 2]))

    monkeypatch.setattr(features, "_arrays", blind_to_every_other)
    with pytest.raises(Killed):
        findling.resume(store, redo="features", workers=0)
    cut = findling.status(store)
    assert (cut.state, cut.images.ok, cut.images.unread) == ("interrupted", 64, 6)
    assert computed(store)[0] == "features"
    assert next(calls) - 1 == 67 + 6
    found = samples.objects_by_key(store)
    assert 0 < sum(map(len, found.values())) <= 35 < sum(map(len, expected.values()))


def test_what_cannot_be_redone_is_refused(store):
    before = samples.files_below(store)
    with pytest.raises(findling.UsageError, match="Did you mean ranking"):
        findling.resume(store, redo="rank")
    with pytest.raises(findling.UsageError, match="--no-frozen"):
        findling.resume(store, redo="ranking", frozen=True)
    assert samples.files_below(store) == before


@pytest.mark.parametrize("stage", ["catalog", "matching"])
def test_a_file_in_the_place_of_a_stage_is_that_stage_s_failure(store, expected, stage):
    shutil.rmtree(store / stage)
    (store / stage).touch()
    with pytest.raises(findling.FindlingError, match=stage) as raised:
        findling.resume(store, workers=0)
    status = findling.status(store)
    assert [(f.stage, f.cause) for f in status.failures] == [(stage, raised.value.cause)]
    unfinished = [(s.name, s.state) for s in status.stages if s.state != "complete"]
    assert (status.state, unfinished[0]) == ("failed", (stage, "failed"))
    assert {state for _, state in unfinished[1:]} == {"pending"}
    (store / stage).unlink()
    assert findling.resume(store, workers=0).failures == []
    assert samples.objects_by_key(store) == expected


def test_status_gives_the_progress_and_time_left_that_observers_see(store, monkeypatch):
    seen, clock = [], count(step=10)

    class Onlooker(Observer):
        def advance(self, stage, round_name, done, total):
            saved.append(findling.status(store))
            seen.append((stage.units_done, stage.units_total, stage.seconds_left))
            if done == total:
                raise Killed

    saved = []
    monkeypatch.setattr(run, "SAVE_SECONDS", -1)
    monkeypatch.setattr(rounds, "time", SimpleNamespace(monotonic=clock.__next__, perf_counter=int))
    with pytest.raises(Killed):
        findling.resume(store, redo="features", workers=0, observer=Onlooker())
    assert seen == [(1, 3, None), (2, 3, 10), (3, 3, 0)]
    last, stage = saved[-1], saved[-1].stages[2]  # saved just before the last unit
    assert (stage.units_done, stage.units_total, last.seconds_left) == seen[1]
    assert str(last.images) == "70 files: 64 ok, 0 skipped, 0 failed, 6 not yet read"
    assert findling.status(store).seconds_left is None


def test_a_post_stage_joins_the_record_and_is_then_reused(store):
    stage, observer = given("extra", {CATEGORY: np.zeros(70, np.int32)}, 64), Computed()
    for _ in range(2):
        run_post_stage(Snapshot.of(store), configure("lod", {}), stage, INLINE, observer)
    status = findling.status(store)
    assert (observer.stages, status.state, status.images.ok) == (["extra"], "complete", 70)
    assert (status.stages[-1].name, status.stages[-1].units_done) == ("extra", 2)


def test_every_line_of_a_json_log_is_an_event(store):
    def events(*words):
        done = findling_command("resume", store, "--workers=0", "--log-format=json", *words)
        return done.returncode, [json.loads(line) for line in done.stderr.splitlines()]

    code, log = events("--redo=objects")
    assert (code, log[-1]["event"], log[-1]["state"]) == (0, "run_end", "complete")
    first, end = (event for event in log if event.get("stage") == "objects")
    assert (first["event"], first["units_done"], first["seconds_left"]) == ("progress", 0, None)
    assert (end["event"], end["units_done"], end["reused"]) == ("stage_end", 1, False)
    times = [datetime.fromisoformat(t) for t in (end["started"], end["ended"], log[-1]["time"])]
    assert times == sorted(times)
    code, (error,) = events("--set=no-value")
    assert (code, error["event"], error["cause"]) == (2, "error", "--set no-value has no value.")
