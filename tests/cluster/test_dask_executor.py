import asyncio
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
from distributed import Client, LocalCluster

from findling.cluster import dask_executor, health
from findling.cluster.dask_executor import DaskExecutor
from findling.cluster.remote import check_cluster
from findling.storage_schemas.errors import UnreachableError


@pytest.fixture(scope="module")
def client():
    """Its worker is in this process, and so can import the classes below."""
    with (
        LocalCluster(
            n_workers=1,
            threads_per_worker=2,
            processes=False,
            protocol="tcp://",
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
        ) as cluster,
        Client(cluster, set_as_default=False) as started,
    ):
        yield started


@dataclass(frozen=True)
class Counting:
    """A loop, a team and its lanes, which cannot be loaded until `storage` exists."""

    storage: Path
    blocks = 2
    block_bytes = 1

    def load(self, index):
        if not self.storage.exists():
            raise UnreachableError("Storage is away.")
        return self

    def apply(self, block, state):
        return state + 1

    def combine(self, state, partials):
        return max(partials)

    def lane(self, number, lanes, memory):
        return self.load(number)

    def begin(self, checkpoint):
        return 0

    def step(self, *parts):
        return max(parts) + 1

    def end(self, *parts):
        return max(parts)


def nothing(*_):
    pass


@pytest.mark.parametrize("kind", ["sweep", "resident loop", "streamed loop"])
def test_blocks_that_failed_to_load_are_loaded_again(client, tmp_path, monkeypatch, kind):
    executor = DaskExecutor(client, nothing, 60, stays_whole=True)
    counting = Counting(tmp_path / "storage")
    if kind == "streamed loop":
        monkeypatch.setattr(dask_executor, "RESIDENT_SHARE", 0)

    def three_rounds():
        if kind == "sweep":
            return executor.lockstep(counting, None, 3, 60, nothing)[0]
        return executor.repeat(counting, 3, int, int, nothing)

    with pytest.raises(UnreachableError):
        three_rounds()
    counting.storage.touch()
    assert three_rounds() == 3


def test_a_check_that_waits_for_storage_does_not_stop_a_worker_s_heartbeat(client, tmp_path):
    def check():
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            (tmp_path / "off the event loop").touch()

    check_cluster(client, check, 1)
    assert (tmp_path / "off the event loop").exists()


def test_time_spent_on_storage_is_not_time_without_workers(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(health, "time", clock)
    monkeypatch.setattr(health, "describe_workers", lambda _: {})
    now = 1
    workers = health.Workers(None)
    now = 600
    assert workers.seconds_without_any == 0
    now = 700
    assert workers.seconds_without_any == 100
