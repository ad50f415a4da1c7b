"""Requests to S3 and to web servers, while those are away or the credentials change."""

import json
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import findling
from findling.pipeline.runner.worker_check import WorkerCheck, code_digest
from findling.stages.sources.fetching import fetch
from findling.stages.sources.listing import ListedFile, list_source
from findling.storage_schemas.io import lease
from findling.storage_schemas.io.files import Files, concurrently, filesystem
from support.flaky_proxy import OUTAGES, flaky_proxy
from support.processes import free_ports
from support.s3 import ACCESS_KEY, SECRET_KEY

pytestmark = pytest.mark.slow


@pytest.fixture
def proxy(bucket, s3_service, monkeypatch):
    with flaky_proxy(s3_service.endpoint, 0, seed=0) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy


@pytest.mark.parametrize("kind", [kind for kind in OUTAGES if kind != "silent"])
def test_many_requests_wait_for_an_outage_to_end(bucket, proxy, kind):
    files, keys = Files(bucket), [f"{number:02d}" for number in range(48)]
    proxy.plan = [("^PUT", kind, 1)]
    concurrently(lambda key: files.write(key, b"x"), keys)
    assert (files.names(), bool(proxy.faults)) == (keys, True)


def test_a_listing_goes_on_from_the_page_that_failed_and_says_so_once(
    bucket, s3_service, proxy, caplog
):
    keys, write = [f"{number:04d}.jpg" for number in range(1001)], s3_service.filesystem().pipe_file
    concurrently(lambda key: write(f"{bucket}/a/{key}", b""), keys)
    proxy.plan = [("continuation-token", "refused", 3)]
    assert [file.key for file in list_source(f"{bucket}/a").files] == keys
    assert (proxy.plan, caplog.text.count("Waiting for up to 10 minute")) == ([], 1)


def test_an_outage_is_not_taken_for_an_absent_or_short_file(bucket, proxy):
    Files(bucket).write("a", b"one\ntwo\n")
    opened, path = filesystem(f"{bucket}/a", patient=False)
    proxy.plan = [("^HEAD", "refused", 1.5)]
    assert opened.isfile(path)
    proxy.plan = [("^GET", "refused", 1.5)]
    with opened.open(path, "r", encoding="utf-8") as file:
        assert list(file) == ["one\n", "two\n"]


def test_a_worker_that_joins_in_an_outage_is_not_refused(bucket, proxy, monkeypatch):
    files = Files(f"{bucket}/store")
    with lease.hold(files, "discover") as held:
        check = WorkerCheck(code_digest(), files, held.key, held.holder.token, ())
        monkeypatch.setenv("AWS_ANOTHER_PROCESS", "1")  # so that nothing is known of the service
        monkeypatch.setattr("findling.storage_schemas.io.retry.FIRST_CONTACT_SECONDS", 0.1)
        proxy.plan = [("^GET", "refused", 1.5)]
        check()
        assert proxy.plan == []


def test_patience_ends(bucket, proxy, monkeypatch):
    monkeypatch.setattr("findling.storage_schemas.io.retry.OUTAGE_SECONDS", 0.5)
    proxy.plan = [("^PUT", "slow_down", 3600)]
    with pytest.raises(findling.FindlingError, match="Check the network"):
        Files(bucket).write("a", b"")


def test_a_new_store_lists_only_itself(bucket, proxy):
    assert (Files(f"{bucket}/parent/store").names(), proxy.requests) == ([], 1)


def test_a_refreshed_credentials_file_is_used(bucket, s3_service, tmp_path, monkeypatch):
    if not s3_service.is_minio:
        pytest.skip("moto accepts any secret")
    path = tmp_path / "credentials"

    def refresh(secret):
        path.write_text(
            f"[default]\naws_access_key_id={ACCESS_KEY}\naws_secret_access_key={secret}"
        )

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(path))
    refresh("lapsed")
    late = threading.Timer(1, refresh, [SECRET_KEY])
    late.start()
    Files(bucket).write("a", b"x")
    late.join()
    assert Files(bucket).read("a") == b"x"


def test_a_public_bucket_is_read_without_credentials(bucket, s3_service, pictures, monkeypatch):
    if not s3_service.is_minio:
        pytest.skip("moto lets anyone list a bucket")
    name, picture = bucket.removeprefix("s3://"), (pictures / "0001.jpg").read_bytes()
    Files(bucket).write("a/b.jpg", picture)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    for variable in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE"):
        monkeypatch.setenv(variable, str(pictures / "absent"))
    with pytest.raises(findling.UsageError, match="Check the credentials"):
        list_source(f"{bucket}/a")
    statement = {
        "Effect": "Allow",
        "Principal": {"AWS": ["*"]},
        "Action": ["s3:GetObject", "s3:ListBucket"],
        "Resource": [f"arn:aws:s3:::{name}", f"arn:aws:s3:::{name}/*"],
    }
    policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
    s3_service.filesystem().call_s3("put_bucket_policy", Bucket=name, Policy=policy)
    assert [file.key for file in list_source(f"{bucket}/a").files] == ["b.jpg"]
    assert Files(bucket).read("a/b.jpg") == picture
    with pytest.raises(findling.UsageError, match="Check the credentials"):
        Files(bucket).write("c", b"")


@contextmanager
def web_server(answer):
    """`answer` maps a path to a status and headers. Yields the address and the counts of GETs."""
    gets = Counter()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            gets[self.path] += self.command == "GET"
            status, headers = answer(self.path)
            self.send_response_only(status)
            for name, value in (headers | {"Content-Length": "1"}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"x" * (self.command == "GET"))

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", gets
        finally:
            server.shutdown()


def fetched(address, count, seconds):
    files = [ListedFile(f"{n}.jpg", 1, "") for n in range(count)]
    return [content.data for content in fetch(address, files, seconds)]


def test_a_web_server_is_waited_for_beyond_read_seconds():
    back = threading.Event()
    with web_server(lambda _: (200 if back.is_set() else 503, {})) as (address, _):
        threading.Timer(3, back.set).start()
        assert fetched(address, 6, 2) == [b"x"] * 6


def test_a_web_proxy_is_used(monkeypatch):
    with web_server(lambda _: (200, {})) as (proxy, gets):
        address = f"http://127.0.0.1:{free_ports(1)[0]}"
        for name, value in {"http_proxy": proxy, "no_proxy": ""}.items():
            monkeypatch.setenv(name, value)
        assert (fetched(address, 1, 60), list(gets)) == ([b"x"], [f"{address}/0.jpg"])


def test_retry_after_is_honoured(monkeypatch):
    pauses, answers = [], iter([(429, {"Retry-After": "90"}), (200, {})])
    monkeypatch.setattr(
        "findling.storage_schemas.io.retry.pause", lambda seconds: pauses.append(seconds) or True
    )
    with web_server(lambda _: next(answers)) as (address, _):
        assert (fetched(address, 1, 60), pauses) == ([b"x"], [90])


def test_dead_hosts_and_broken_files_do_not_hold_up_a_list(tmp_path, monkeypatch):
    monkeypatch.setattr("findling.storage_schemas.io.retry.FIRST_CONTACT_SECONDS", 1)
    dead = [f"http://127.0.0.1:{port}/{n}.jpg" for port in free_ports(1) for n in range(200)]
    with web_server(lambda path: (int(path[1:4]), {})) as (address, gets):
        urls = [f"{address}/{status}.jpg" for status in (200, 403, 404, 503)]
        (tmp_path / "urls.txt").write_text("\n".join(urls + dead))
        listing = list_source(f"{tmp_path}/urls.txt")
    reasons = {file.key: file.reason for file in listing.unread}
    assert ([file.key for file in listing.files], len(reasons)) == (urls[:1], 203)
    assert "answered 403" in reasons[urls[1]]
    assert reasons[urls[2]] == "no such file (404)"
    assert "answered 503" in reasons[urls[3]]
    assert gets["/503.jpg"] <= 4
