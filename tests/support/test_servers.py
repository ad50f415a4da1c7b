"""The fault tests prove nothing unless the proxy really does what it counts."""

import http.client
from contextlib import closing, suppress
from urllib.parse import urlsplit

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from support.flaky_proxy import FAULTS, flaky_proxy
from support.s3 import ACCESS_KEY, REGION, SECRET_KEY, s3_server

DATA = bytes(range(256)) * 400


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as running:
        yield running


@pytest.fixture
def bucket(server):
    return server.new_bucket()


def client_without_retries(endpoint, secret=SECRET_KEY):
    return boto3.client(
        "s3",
        endpoint_url=endpoint,
        aws_access_key_id=ACCESS_KEY,
        aws_secret_access_key=secret,
        region_name=REGION,
        config=Config(retries={"total_max_attempts": 1}),
    )


def test_minio_refuses_a_wrong_secret(server, bucket):
    if not server.is_minio:
        pytest.skip("minio is not on PATH, and moto accepts any secret")
    with pytest.raises(ClientError, match="SignatureDoesNotMatch"):
        client_without_retries(server.endpoint, "wrong").list_objects_v2(Bucket=bucket)


def test_signed_requests_pass_through_unchanged(server, bucket):
    key = "a folder/é+1"
    with flaky_proxy(server.endpoint, 0, seed=0) as proxy:
        s3 = client_without_retries(proxy.endpoint)
        s3.put_object(Bucket=bucket, Key=key, Body=DATA)
        assert s3.head_object(Bucket=bucket, Key=key)["ContentLength"] == len(DATA)
        assert s3.get_object(Bucket=bucket, Key=key)["Body"].read() == DATA
        assert s3.list_objects_v2(Bucket=bucket)["Contents"][0]["Key"] == key
        s3.delete_object(Bucket=bucket, Key=key)
    assert (proxy.requests, proxy.faults) == (5, {})
    assert server.filesystem().ls(bucket) == []


@pytest.mark.parametrize("kind", FAULTS)
def test_each_fault_reaches_the_client(server, bucket, kind):
    server.filesystem().pipe_file(f"{bucket}/old", DATA)
    with flaky_proxy(server.endpoint, 1, seed=0, kinds=[kind]) as proxy:
        s3 = client_without_retries(proxy.endpoint)
        with pytest.raises((BotoCoreError, ClientError)):
            s3.get_object(Bucket=bucket, Key="old")["Body"].read()
        with pytest.raises((BotoCoreError, ClientError)):
            s3.put_object(Bucket=bucket, Key="new", Body=DATA)
    assert proxy.faults == {kind: 2}
    server_acted = kind in ("dropped_after", "cut_short")
    assert server.filesystem().exists(f"{bucket}/new") == server_acted


def test_the_seed_fixes_the_faults(server):
    def faults(seed):
        with flaky_proxy(server.endpoint, 0.5, seed) as proxy:
            address = urlsplit(proxy.endpoint).netloc
            for _ in range(60):
                connection = http.client.HTTPConnection(address)
                with closing(connection), suppress(http.client.HTTPException):
                    connection.request("GET", "/")
                    connection.getresponse().read()
        return proxy.faults

    first = faults(1)
    assert set(first) == set(FAULTS)
    assert 20 <= first.total() <= 40
    assert faults(1) == first != faults(2)
