"""Who can reach a local run, and what it reaches."""

import asyncio
import contextlib
import importlib.util
import json
import logging
import os
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import numpy as np
import psutil
import pytest
from distributed import Client

import findling
from findling.cluster import local
from findling.cluster.local import local_client
from findling.cluster.nanny import start_nanny
from findling.cluster.session import Placement, Session
from support import ports, samples
from support.command import findling_command
from support.processes import wait_for


@pytest.fixture(scope="module")
def run():
    """A local run's client, and the ports that the run has opened."""
    before = ports.listening(os.getpid())
    with start_nanny() as nanny, local_client(1, nanny) as client:
        yield client, ports.listening(os.getpid()) - before, nanny


def test_no_port_of_a_run_answers_a_stranger(run):
    client, addresses, _ = run
    assert {address: ports.admitted(address) for address in addresses} == {
        address: [] for address in addresses
    }
    assert [host for host, _ in addresses] == ["127.0.0.1"] * 2  # scheduler and worker
    assert client.submit(abs, -3).result() == 3


def test_a_client_without_the_key_cannot_join(run):
    address = run[0].scheduler.address.replace("tls://", "tcp://")

    async def join():
        client = Client(address, asynchronous=True, set_as_default=False, timeout=1)
        try:
            await asyncio.wait_for(client, 1)
        finally:
            await client.close()

    with pytest.raises((OSError, TimeoutError)):
        asyncio.run(join())


def test_the_key_is_for_its_owner_alone(run):
    key = Path(run[0].security.tls_client_key)
    assert (key.parent.stat().st_mode & 0o777, key.stat().st_mode & 0o777) == (0o700, 0o600)
    (pid,) = run[0].run(os.getpid).values()
    worker = psutil.Process(pid)
    assert "PRIVATE KEY" not in f"{worker.cmdline()}{worker.environ()}"


def test_a_passing_peak_of_memory_is_seen(run):
    def hold(size):
        held = np.ones(size, np.uint8)
        time.sleep(1)
        return held.size

    client, size = run[0], 200_000_000
    client.submit(hold, 1).result()
    (idle,) = client.run(lambda: psutil.Process().memory_info().rss).values()
    client.submit(hold, size).result()
    assert run[2].peak_bytes - idle == pytest.approx(size, rel=0.1)


@pytest.mark.slow
def test_a_worker_that_outgrows_its_memory_is_replaced(monkeypatch):
    monkeypatch.setattr(local, "MEMORY_LIMIT", 300_000_000)

    def grow_once(first):
        held = np.ones(300_000_000 if os.getpid() == first else 1, np.uint8)
        time.sleep(60 if held.size > 1 else 0)
        return os.getpid()

    with local_client(1) as client:
        first = client.submit(os.getpid).result()
        second = client.submit(grow_once, first).result(timeout=50)
    assert second != first
    wait_for(lambda: not is_alive(second), "the worker to end")


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.slow
def test_workers_that_cannot_start_say_why(monkeypatch):
    monkeypatch.setenv("DASK_DISTRIBUTED__WORKER__LIFETIME__STAGGER", "soon")
    with pytest.raises(findling.FindlingError, match=r"(?s)did not start.*soon"), local_client(1):
        pass


@pytest.mark.parametrize(("value", "message"), [("1", r"findling\[dashboard\]"), ("on", "1 or 0")])
def test_a_dashboard_that_cannot_be_had_is_refused(monkeypatch, value, message):
    monkeypatch.setenv("FINDLING_DASHBOARD", value)
    monkeypatch.setitem(sys.modules, "bokeh", None)
    with pytest.raises(findling.UsageError, match=message), local_client(1):
        pass


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("bokeh"), reason="needs findling[dashboard]")
def test_the_dashboard_is_served_when_asked_for(monkeypatch, caplog):
    monkeypatch.setenv("FINDLING_DASHBOARD", "1")
    with (
        caplog.at_level(logging.INFO, "findling"),
        Session(Placement(1), 1e9, 1, 60, 60) as session,
    ):
        assert session.executor
        (link,) = (line.split()[1] for line in caplog.messages if line.startswith("Dashboard:"))
        assert link.startswith("http://127.0.0.1:")
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(link) as page:
            assert b"Dask" in page.read()


# Records, and prevents, any use of another address or of a host's name.
LOOPBACK_ONLY = """
import sys

def hook(event, arguments):
    if event in ("socket.connect", "socket.bind", "socket.sendto"):
        host = arguments[1][0] if isinstance(arguments[1], tuple) else "127.0.0.1"
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = arguments[0]
    else:
        return
    with open({log!r}, "a") as log:
        print(host, file=log)
    if host not in ("127.0.0.1", "::1"):
        raise OSError(f"{{host}} is not loopback")

sys.addaudithook(hook)
"""


def starting_with(code, folder):
    """Return an environment in which every Python process first runs `code`."""
    (folder / "sitecustomize.py").write_text(code)
    paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


@pytest.mark.slow
def test_a_local_cluster_uses_no_address_but_loopback(tmp_path):
    log = tmp_path / "hosts"
    script = (
        "from findling.cluster.local import local_client\n"
        "with local_client(1) as client: client.submit(int).result()"
    )
    environment = starting_with(LOOPBACK_ONLY.format(log=str(log)), tmp_path)
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    assert set(log.read_text().split()) - {"::1"} == {"127.0.0.1"}


@pytest.mark.slow
def test_estimate_needs_no_resource_module(tmp_path, tiny):
    # As on Windows. psutil's Linux part needs the module, so that is loaded first.
    environment = starting_with("import psutil, sys; sys.modules['resource'] = None", tmp_path)
    (tmp_path / "pictures").mkdir()
    source = samples.write_pictures(tmp_path / "pictures", range(3))
    words = [source, "--json", "--until=features", *samples.set_options(tiny)]
    done = findling_command("estimate", *words, env=environment)
    assert done.returncode == 0, done.stderr
    assert 0.05 < json.loads(done.stdout)["sample_peak_gb"] < 2
