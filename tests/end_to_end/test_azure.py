"""Azure Blob Storage as the source and the store, against Azurite on loopback."""

import base64
import os
import shutil
import uuid

import pytest

import findling
from findling.storage_schemas.io.files import Files, concurrently
from support import samples
from support.command import findling_command
from support.processes import background, free_ports, wait_for

pytestmark = pytest.mark.slow

ACCOUNT, KEY = "findling", base64.b64encode(b"a dummy key").decode()


@pytest.fixture(scope="module")
def connection_string(tmp_path_factory):
    if not shutil.which("azurite-blob"):
        pytest.skip("needs Azurite on PATH: see .ci/install-azurite")
    (port,), folder = free_ports(1), tmp_path_factory.mktemp("azurite")
    command = ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", port, "--silent"]
    command += ["--inMemoryPersistence", "--skipApiVersionCheck", "--disableTelemetry"]
    environment, log = os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}, folder / "log"
    with background(command, log, env=environment, cwd=folder) as process:
        wait_for(lambda: "listens" in log.read_text(), "Azurite", process=process, log=log)
        yield (
            f"DefaultEndpointsProtocol=http;AccountName={ACCOUNT};AccountKey={KEY};"
            f"BlobEndpoint=http://127.0.0.1:{port}/{ACCOUNT};"
        )


@pytest.fixture
def container(connection_string, monkeypatch):
    from azure.storage.blob import BlobServiceClient

    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection_string)
    name = uuid.uuid4().hex
    with BlobServiceClient.from_connection_string(connection_string) as client:
        client.create_container(name)
    return f"az://{name}"


def test_a_run_gives_the_objects_that_it_does_on_a_disk(container, tiny, tmp_path):
    pictures, files = samples.write_pictures(tmp_path / "pictures", range(12)), Files(container)
    concurrently(lambda path: files.write(f"a/{path.name}", path.read_bytes()), pictures.iterdir())
    files.write("a-list.txt", b"a/0003.jpg\na/0005.jpg\n")
    store, listed = f"{container}/store", f"{container}/store-2"
    findling.discover(f"{container}/a-list.txt", listed, settings=tiny, until="catalog")
    assert findling.status(listed).images.listed == 2

    findling.discover(f"{container}/a", store, settings=tiny, workers=0)
    findling.discover(pictures, tmp_path / "store", settings=tiny, workers=0)
    assert samples.objects_by_key(store) == samples.objects_by_key(tmp_path / "store")
    files.remove(next(key for key in files.sizes("") if key.endswith("score/c/0")))
    assert len(findling.verify(store).damaged) == 1
    findling.resume(store, settings={"categories.smallest": 6}, workers=0)
    assert findling.clean(store).units > 0
    assert findling.export(store, f"{container}/labels.json") > 0


def test_files_behave_as_on_a_disk(container, tmp_path):
    for files in (Files(f"{container}/a"), Files(str(tmp_path))):
        assert [files.create("b/c", data) for data in (b"12345", b"")] == [True, False]
        assert [files.read("b/c", start) for start in (-2, -9)] == [b"45", b"12345"]
        assert (files.read("none", -2), files.names("none"), files.sizes("b/c")) == (None, [], {})
        assert (files.names(), files.sizes("")) == (["b"], {"b/c": 5})


@pytest.mark.parametrize("mistake", ["key", "container"])
def test_a_mistake_gets_one_message(container, connection_string, pictures, monkeypatch, mistake):
    if mistake == "key":
        wrong = connection_string.replace(KEY, base64.b64encode(b"another").decode())
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", wrong)
    store = f"{container}{'x' * (mistake == 'container')}/store"
    run = findling_command("discover", pictures, store, "--workers=0", "--until=catalog")
    assert (run.returncode, "Traceback" in run.stderr) == (2, False), run.stderr
    assert "AZURE_STORAGE" in run.stderr
