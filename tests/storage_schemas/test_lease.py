import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import findling
from findling.storage_schemas.io import lease
from findling.storage_schemas.io.files import Files
from support.flaky_proxy import flaky_proxy
from support.processes import wait_for


@pytest.fixture(params=["tmp_path", "bucket"])
def files(request):
    return Files(f"{request.getfixturevalue(request.param)}/store")


def plant(files, number=1, **changes):
    with lease.hold(Files(f"{files.url}-elsewhere"), "discover") as held:
        holder = held.holder.model_dump() | changes
    files.write(f"findling-lease-{number}.json", json.dumps(holder).encode())


def test_of_racing_writers_one_wins_and_is_named(files):
    start, tried = threading.Barrier(6), threading.Barrier(6)

    def contend(_):
        start.wait()
        try:
            with lease.hold(files, "discover"):
                tried.wait(60)
                return "won"
        except findling.FindlingError as error:
            tried.wait(60)
            return error.cause

    with ThreadPoolExecutor(6) as pool:
        outcomes = list(pool.map(contend, range(6)))
    assert outcomes.count("won") == 1
    assert sum("in use by `findling discover` (process" in outcome for outcome in outcomes) == 5
    assert files.names() == []


def test_a_file_with_a_number_for_a_name_is_no_lease(files):
    with lease.hold(files, "discover") as held:
        files.write("2026.json", b"{}")
        assert lease.live_holder(files) == held.holder


def test_a_dead_local_holder_is_no_obstacle(files):
    with subprocess.Popen([sys.executable, "-c", ""]) as ended:
        pass
    for dead in ({"pid": ended.pid}, {"started": -99}):  # gone, or its id given to another
        plant(files, **dead)
        assert lease.live_holder(files) is None
        with lease.hold(files, "resume") as held:
            assert lease.live_holder(files) == held.holder


def test_a_holder_elsewhere_is_waited_out(files):
    plant(files, process_space="far", renewed=time.time() - lease.EXPIRY_SECONDS + 5)
    assert lease.live_holder(files) is not None
    with lease.hold(files, "resume") as held:
        assert held.number == 2


def test_a_holder_elsewhere_that_renews_is_respected(files, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.2)
    with lease.hold(files, "discover"):
        monkeypatch.setattr(lease, "_process_space", lambda: "another host")
        with pytest.raises(findling.FindlingError, match="in use by"), lease.hold(files, "clean"):
            pass


def test_a_writer_that_lost_its_lease_stops_and_leaves_the_new_one(files):
    with lease.hold(files, "discover") as held:
        plant(files, 2, host="usurper")
        held.renew()
        with pytest.raises(lease.LeaseLostError, match="usurper"):
            held.check()
    assert lease.live_holder(files).host == "usurper"


@pytest.mark.parametrize("command", [findling.resume, findling.verify, findling.clean])
def test_every_writer_takes_the_lease(store, command):
    with (
        lease.hold(Files(str(store)), "discover"),
        pytest.raises(findling.FindlingError, match="use"),
    ):
        command(store)


@pytest.fixture
def proxy(bucket, s3_service, monkeypatch):
    """The way to the bucket, for leases that expire after 2 seconds."""
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.2)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 2)
    with flaky_proxy(s3_service.endpoint, 0, seed=0) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy


def test_a_lease_that_expired_in_an_outage_is_taken_again(bucket, proxy):
    files = Files(f"{bucket}/store")
    with lease.hold(files, "discover") as held:
        proxy.plan = [("/record", "refused", 3)]
        files.write("record", b"ours")
        held.check()
        assert lease.live_holder(files).token == held.holder.token
    assert files.names() == ["record"]


def test_a_write_that_waited_does_not_land_after_a_takeover(bucket, proxy, s3_service):
    files, direct = Files(f"{bucket}/store"), s3_service.filesystem()
    with lease.hold(files, "discover") as held, ThreadPoolExecutor() as pool:
        proxy.plan = [("/record", "refused", 3600)]
        writing = pool.submit(files.write, "record", b"ours")
        wait_for(lambda: time.time() - held.holder.renewed > 2, "the lease to expire")
        usurper = held.holder.model_copy(update={"token": "other", "host": "usurper"})
        direct.pipe_file(f"{files.url}/findling-lease-2.json", usurper.model_dump_json().encode())
        direct.pipe_file(f"{files.url}/record", b"theirs")
        proxy.end_outage()
        with pytest.raises(lease.LeaseLostError, match="usurper"):
            writing.result()
    assert files.read("record") == b"theirs"
    assert "findling-lease-2.json" in files.names()
