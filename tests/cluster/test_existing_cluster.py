import logging
import os
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest
from distributed import Client, Security

import findling
from findling.cluster import dask_executor, remote
from findling.pipeline.progress import Observer
from support import samples
from support.command import dask_cluster, dask_scheduler, dask_worker

pytestmark = pytest.mark.slow


class At(Observer):
    """Acts once, when a round has that many units done."""

    def __init__(self, round_name, done, action):
        self.moment, self.actions = (round_name, done), [action]

    def advance(self, stage, round_name, done, total):
        if self.actions and round_name == self.moment[0] and done >= self.moment[1]:
            self.actions.pop()()


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with dask_cluster(tmp_path_factory.mktemp("cluster"), workers=2) as (address, _, _):
        yield address


@pytest.mark.parametrize("resident", [True, False])
def test_row_blocks_on_a_given_client(address, store, expected, resident, monkeypatch, caplog):
    settings = {"matching.block_images": 30}
    if not resident:  # as at full size: blocks streamed, and large functions sent once
        settings["run.resident_share"] = 0
        monkeypatch.setattr(dask_executor, "INLINE_BYTES", 0)
    with Client(address, set_as_default=False) as client, caplog.at_level(logging.INFO, "findling"):
        findling.resume(store, settings=settings, client=client)
        assert client.status == "running"
    assert "Dashboard: http://127.0.0.1:" in caplog.text
    assert samples.objects_by_key(store) == expected


def test_workers_may_die_and_join_in_the_middle_of_an_iteration(store, tmp_path, expected):
    with ExitStack() as stack:
        address, _, (worker,) = stack.enter_context(dask_cluster(tmp_path, workers=1))

        def replace_worker():
            worker.kill()
            stack.enter_context(dask_worker(tmp_path, address))

        observer = At("pagerank", 1, replace_worker)
        settings = {"matching.block_images": 30}
        findling.resume(store, settings=settings, scheduler=address, observer=observer)
    assert not observer.actions
    assert samples.objects_by_key(store) == expected


def test_a_lost_scheduler_is_reported(store, tmp_path):
    with dask_cluster(tmp_path, workers=1) as (address, scheduler, _):
        observer = At("objects", 0, scheduler.kill)
        with pytest.raises(findling.FindlingError, match="scheduler was lost"):
            findling.resume(
                store,
                settings={"calibration.recurrence": 0.6},
                scheduler=address,
                observer=observer,
            )
    assert "scheduler" in findling.status(store).failures[0].remedy


def test_unfit_clusters_are_refused(store, tmp_path):
    other = tmp_path / "other"
    shutil.copytree(Path(findling.__file__).parent, other / "findling")
    (other / "findling/stages/sampling.py").write_text("# another release")
    settings = {"calibration.recurrence": 0.6, "run.stall_seconds": 2}
    with dask_scheduler(tmp_path) as (address, _):
        with pytest.raises(findling.FindlingError, match="has no workers"):
            findling.resume(store, settings=settings, scheduler=address)
        with (
            dask_worker(tmp_path, address, "--memory-limit=500MB"),
            pytest.raises(findling.UsageError, match=r"has 0\.5 GB of memory"),
        ):
            findling.resume(store, scheduler=address)
        with (
            dask_worker(tmp_path, address, env=os.environ | {"PYTHONPATH": str(other)}),
            pytest.raises(findling.UsageError, match="another findling"),
        ):
            findling.resume(store, scheduler=address)


@pytest.mark.parametrize("unseen", ["source", "store"])
def test_workers_must_see_the_same_files(address, pictures, tiny, tmp_path, monkeypatch, unseen):
    shutil.copytree(pictures, tmp_path / "source")
    monkeypatch.chdir(tmp_path)
    places = {"source": tmp_path / "source", "store": tmp_path / "store"}
    places[unseen] = f"/proc/self/cwd/{unseen}"  # another place for every process
    with pytest.raises(findling.UsageError, match=f"cannot .* the {unseen}"):
        findling.discover(*places.values(), settings=tiny, scheduler=address)


def test_tls(store, tmp_path, address, monkeypatch):
    monkeypatch.setattr(remote, "GREETING_SECONDS", 2)
    made, files = (
        Security.temporary(),
        {name: tmp_path / name for name in ("ca-file", "cert", "key")},
    )
    for name, text in zip(
        files, (made.tls_ca_file, made.tls_client_cert, made.tls_client_key), strict=True
    ):
        files[name].write_text(text)
    options, tls = (
        [f"--tls-{name}={path}" for name, path in files.items()],
        findling.Tls(*files.values()),
    )
    settings = {"categories.smallest": 6}
    with (
        dask_scheduler(tmp_path, *options, protocol="tls") as (secure, _),
        dask_worker(tmp_path, secure, *options),
    ):
        with pytest.raises(findling.UsageError, match="If it uses TLS"):
            findling.resume(store, settings=settings, scheduler=secure.replace("tls", "tcp"))
        with pytest.raises(findling.UsageError, match="if it has no TLS"):
            findling.resume(store, scheduler=address.replace("tcp", "tls"), tls=tls)
        assert findling.resume(store, scheduler=secure, tls=tls).state == "complete"
