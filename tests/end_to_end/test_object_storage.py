import json
import pickle
import signal

import pytest

import findling
from findling.cluster.executor import Executor
from findling.storage_schemas.io.files import Files
from support import samples
from support.command import FINDLING, findling_command
from support.flaky_proxy import flaky_proxy, outages_of_a_run
from support.processes import background, wait_for
from support.s3 import SECRET_KEY


@pytest.fixture
def remote_pictures(bucket, s3_service, pictures):
    s3_service.filesystem().put(f"{pictures}/", f"{bucket}/my pictures/", recursive=True)
    return f"{bucket}/my pictures"


def test_s3_gives_the_same_objects_and_holds_no_secret(
    bucket, remote_pictures, tiny, expected, tmp_path
):
    store, options = f"{bucket}/store", samples.set_options(tiny)
    run = findling_command("discover", remote_pictures, store, "--workers=1", *options)
    assert run.returncode == 0, run.stderr
    assert samples.objects_by_key(store) == expected
    files = Files(store)
    assert SECRET_KEY not in run.stdout + run.stderr
    assert not any(SECRET_KEY.encode() in files.read(key) for key in files.sizes(""))

    files.remove(next(key for key in files.sizes("") if key.endswith("score/c/0")))
    assert len(findling.verify(store).damaged) == 1
    findling.resume(store, settings={"categories.smallest": 6}, workers=0)
    assert findling.clean(store).units == 3
    assert len(files.names("categories")) == 2  # its group's metadata, and one set of settings
    assert findling.export(store, f"{bucket}/labels.json") > 0
    assert len(json.loads(Files(bucket).read("labels.json"))["images"]) == 70


def test_no_task_holds_a_secret(bucket, remote_pictures, tiny, monkeypatch):
    sent, real_map = [], Executor.map

    def recording_map(self, name, function, items, tick, backlog):
        items = list(items)
        sent.append(pickle.dumps((function, items)))
        return real_map(self, name, function, items, tick, backlog)

    monkeypatch.setattr(Executor, "map", recording_map)
    findling.discover(remote_pictures, f"{bucket}/s", settings=tiny, until="scale", workers=0)
    assert [bucket.encode() in task for task in sent[:2]] == [True, True]
    assert not any(SECRET_KEY.encode() in task for task in sent)


def test_throttling_and_dropped_connections_are_retried(
    bucket, remote_pictures, s3_service, tiny, monkeypatch
):
    with flaky_proxy(s3_service.endpoint, 0.08, seed=1) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        outcome = findling.discover(
            remote_pictures, f"{bucket}/store", settings=tiny, until="features", workers=0
        )
    assert outcome.images.ok == 70
    assert len(proxy.faults) >= 4


@pytest.mark.parametrize("wrong", ["source", "store"])
@pytest.mark.parametrize("mistake", ["bucket", "secret"])
def test_mistakes_stop_the_run_without_retries(
    bucket, s3_service, pictures, tiny, tmp_path, monkeypatch, wrong, mistake
):
    if mistake == "secret" and not s3_service.is_minio:
        pytest.skip("moto accepts any secret")
    url = "s3://no-such-bucket/x" if mistake == "bucket" else f"{bucket}/x"
    if mistake == "secret":
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    places = (url, tmp_path / "store") if wrong == "source" else (pictures, url)
    with flaky_proxy(s3_service.endpoint, 0, seed=0) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        with pytest.raises(findling.UsageError, match=r"bucket's name|credentials") as raised:
            findling.discover(*places, settings=tiny)
    assert proxy.requests <= 2
    assert "hunter2" not in str(raised.value)
    assert not (tmp_path / "store").exists()


def test_an_outage_at_first_contact_is_a_failure_and_not_bad_usage(bucket, s3_service, monkeypatch):
    with flaky_proxy(s3_service.endpoint, 1, seed=0, kinds=["internal_error"]) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        with pytest.raises(findling.FindlingError, match="Check the network") as raised:
            findling.resume(f"{bucket}/store")
    assert raised.value.exit_status == 1


def test_a_run_outlasts_outages_longer_than_read_seconds(
    bucket, remote_pictures, s3_service, tiny, expected, monkeypatch
):
    store, settings = f"{bucket}/store", tiny | {"run.read_seconds": 0.5}
    with flaky_proxy(s3_service.endpoint, 0, seed=0) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        proxy.plan = outages_of_a_run("refused", 3, 2)
        outcome = findling.discover(remote_pictures, store, settings=settings, workers=0)
        assert (proxy.plan, outcome.state, outcome.images.ok) == ([], "complete", 70)
        assert samples.objects_by_key(store) == expected


@pytest.mark.parametrize("kind", ["refused", "silent"])
def test_ctrl_c_does_not_wait_for_an_outage_to_end(
    bucket, remote_pictures, s3_service, tiny, tmp_path, monkeypatch, kind
):
    words = ["discover", remote_pictures, f"{bucket}/s", "--workers=0", *samples.set_options(tiny)]
    log = tmp_path / "log"
    with flaky_proxy(s3_service.endpoint, 0, seed=0) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        proxy.plan = [(r"^PUT \S*/catalog/\w+/\w+-\d+", kind, 3600)]  # written by several threads
        with background([*FINDLING, *words], log) as run:
            wait_for(lambda: proxy.outage, "the outage", process=run, log=log)
            run.send_signal(signal.SIGINT)
            assert run.wait(120) == 1
    assert "findling: interrupted" in log.read_text()
