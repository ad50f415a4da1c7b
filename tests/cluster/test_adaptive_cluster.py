"""Clusters that grow and shrink. Their workers are in this process, and so start at once."""

import time

import pytest
from distributed import Client, LocalCluster

import findling
from findling.pipeline.progress import Observer
from findling.stages.lod.features import WholeImageExtractor
from support import samples
from support.processes import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def cluster():
    with LocalCluster(
        n_workers=0,
        threads_per_worker=1,
        processes=False,
        memory_limit=0,
        protocol="tcp://",
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
    ) as started:
        yield started


@pytest.mark.parametrize("minimum", [1, 0])
def test_it_grows_while_images_are_read_and_then_shrinks(
    cluster, pictures, tiny, expected, tmp_path, monkeypatch, minimum
):
    real_begin, sizes, deadline = WholeImageExtractor.begin, {0}, time.monotonic() + 90

    def slow_begin(*arguments):
        while max(sizes) < 4 and time.monotonic() < deadline:
            sizes.add(len(cluster.scheduler.workers))
            time.sleep(0.05)
        return real_begin(*arguments)

    monkeypatch.setattr(WholeImageExtractor, "begin", slow_begin)
    cluster.adapt(minimum=minimum, maximum=4)
    with Client(cluster, set_as_default=False) as client:
        findling.discover(pictures, tmp_path / "store", settings=tiny, client=client)
        wait_for(lambda: len(cluster.scheduler.workers) == minimum, "the cluster to shrink")
    assert max(sizes) == 4
    assert samples.objects_by_key(tmp_path / "store") == expected
    named = {name.partition("-")[0] for name in cluster.scheduler.task_prefixes}
    assert (
        {"features", "ranking"}
        <= named
        <= {s.name for s in findling.status(tmp_path / "store").stages}
    )


def test_workers_may_be_retired_in_the_middle_of_an_iteration(cluster, store, expected):
    class Retire(Observer):
        def advance(self, stage, round_name, done, total):
            if round_name == "pagerank" and done and len(cluster.scheduler.workers) > 1:
                client.retire_workers([min(cluster.scheduler.workers)])

    cluster.scale(3)
    with Client(cluster, set_as_default=False) as client:
        client.wait_for_workers(3)
        settings = {"matching.block_images": 30}
        findling.resume(store, settings=settings, client=client, observer=Retire())
    assert len(cluster.scheduler.workers) == 1
    assert samples.objects_by_key(store) == expected
