import os
import socket
import sys

import pytest

from findling.cluster import supervisor
from findling.cluster.supervisor import main, supervise
from support.processes import background, wait_for

# Ends its nth run with the nth status; a negative one is a signal.
SCRIPT = """
import os, sys
with open(sys.argv[1], "a") as runs:
    status = int(sys.argv[2 + runs.tell()])
    runs.write("x")
os.kill(os.getpid(), -status) if status < 0 else sys.exit(status)
"""


@pytest.fixture
def scheduler():
    """A bound socket, which refuses connections until it is told to listen."""
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        yield server


@pytest.fixture(autouse=True)
def no_pause(monkeypatch):
    monkeypatch.setattr(supervisor, "FIRST_PAUSE", 0)


def address(server):
    return f"tcp://127.0.0.1:{server.getsockname()[1]}"


def command(runs, statuses):
    return [sys.executable, "-c", SCRIPT, str(runs), *map(str, statuses)]


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [([0], 0), ([2], 2), ([1, -9, 0], 0), ([1, 2], 2), ([1, 1, 1], 1), ([1, 1, -9], 1)],
)
def test_only_failures_are_run_again_and_not_for_ever(tmp_path, scheduler, statuses, expected):
    scheduler.listen()
    runs = tmp_path / "runs"
    assert supervise(command(runs, [*statuses, 0]), 2, address(scheduler)) == expected
    assert len(runs.read_text()) == len(statuses)


def test_a_late_scheduler_costs_no_restart(tmp_path, scheduler, monkeypatch):
    runs = tmp_path / "runs"
    ran_while_waiting = []

    def start_scheduler(_seconds):
        ran_while_waiting.append(runs.exists())
        scheduler.listen()

    monkeypatch.setattr(supervisor.time, "sleep", start_scheduler)
    assert supervise(command(runs, [0]), 0, address(scheduler)) == 0
    assert ran_while_waiting == [False]


def test_status_2_is_not_final_if_the_scheduler_has_gone(tmp_path, monkeypatch):
    answers = iter([True, False, True])
    monkeypatch.setattr(supervisor, "_answers", lambda *_: next(answers))
    assert supervise(command(tmp_path / "runs", [2, 0]), 1, "unused") == 0


def test_an_absent_scheduler_is_given_up_on(tmp_path, scheduler, caplog, monkeypatch):
    monkeypatch.setattr(supervisor, "PATIENCE_SECONDS", 0)
    runs = tmp_path / "runs"
    assert supervise(command(runs, [0]), 3, address(scheduler)) == 1
    assert not runs.exists()
    assert "did not answer" in caplog.text


def test_stopping_ends_a_pause(tmp_path, scheduler):
    scheduler.listen()
    runs, log = tmp_path / "runs", tmp_path / "log"
    words = [sys.executable, "-m", "findling.cluster.supervisor", 1, *command(runs, [1, 0])]
    environment = os.environ | {"DASK_SCHEDULER_ADDRESS": address(scheduler)}
    with background(words, log, env=environment) as process:
        wait_for(lambda: "Restart 1" in log.read_text(), "the pause", process=process, log=log)
        process.terminate()
        assert (process.wait(60), runs.read_text()) == (1, "x")


def test_sigterm_reaches_the_run_and_is_final(tmp_path, scheduler):
    scheduler.listen()
    script = (
        "import signal, sys, time;"
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit('released'));"
        "print('started', flush=True); time.sleep(100)"
    )
    words = [sys.executable, "-m", "findling.cluster.supervisor", 3, sys.executable, "-c", script]
    log = tmp_path / "log"
    environment = os.environ | {"DASK_SCHEDULER_ADDRESS": address(scheduler)}
    with background(words, log, env=environment) as process:
        wait_for(lambda: "started" in log.read_text(), "the run", process=process, log=log)
        process.terminate()
        assert process.wait(60) == 1
    assert log.read_text().splitlines()[1:] == ["started", "released"]


def test_it_needs_a_scheduler_address(monkeypatch):
    monkeypatch.delenv("DASK_SCHEDULER_ADDRESS", raising=False)
    assert main(["3", "findling"]) == 2
