import asyncio
from dataclasses import dataclass
from operator import length_hint
from pathlib import Path

import pytest
from distributed import Client, LocalCluster

from findling.cluster import dask_executor
from findling.cluster.dask_executor import DaskExecutor
from findling.cluster.executor import Leg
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
    """A loop and its partitions, which cannot be loaded until `storage` exists."""

    storage: Path
    blocks: int

    def partition(self, number, count, memory):
        if not self.storage.exists():
            raise UnreachableError("Storage is away.")
        return self

    def begin(self, checkpoint):
        return 0

    def step(self, *parts):
        return max(parts) + 1

    def end(self, *parts):
        return max(parts)


def nothing(*_):
    pass


@pytest.fixture(params=["inline", "shared"])
def _sent(request, monkeypatch):
    """Send the function with each task, or once, as a large one is."""
    if request.param == "shared":
        monkeypatch.setattr(dask_executor, "INLINE_BYTES", 0)


@pytest.mark.usefixtures("_sent")
@pytest.mark.parametrize("blocks", [1, 2])
def test_blocks_that_failed_to_load_are_loaded_again(client, tmp_path, blocks):
    executor = DaskExecutor(client, nothing, 60)
    counting = Counting(tmp_path / "storage", blocks)
    with pytest.raises(UnreachableError):
        executor.iterate("count", counting, Leg(None, 3, 60), nothing)
    counting.storage.touch()
    assert executor.iterate("count", counting, Leg(None, 3, 60), nothing) == [3] * blocks


def test_a_check_that_waits_for_storage_does_not_stop_a_worker_s_heartbeat(client, tmp_path):
    def check():
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            (tmp_path / "off the event loop").touch()

    check_cluster(client, check, 1)
    assert (tmp_path / "off the event loop").exists()


@pytest.mark.usefixtures("_sent")
@pytest.mark.parametrize(("backlog", "limit"), [(True, 20), (False, 2)])
def test_the_backlog_is_bounded(client, backlog, limit):
    items, executor = iter(range(-30, 0)), DaskExecutor(client, nothing, 60)
    results = executor.map("stage-round", abs, items, nothing, backlog)
    first = next(results)
    assert 30 - length_hint(items) == limit
    assert sorted([first, *results]) == [(item, -item) for item in range(-30, 0)]
    assert "stage-round" in client.cluster.scheduler.task_prefixes
