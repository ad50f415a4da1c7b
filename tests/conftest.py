import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings as hypothesis_settings

import findling
from support import samples
from support.measure import SHARED_DATA
from support.s3 import s3_server

PICTURES = 70  # two blocks
SLOW = (
    # Their kernels take over a minute to compile.
    *("stages/context", "pipeline/methods/context", "pipeline/methods/lod_paper"),
    # They want the servers that CI installs.
    *("cluster/test_deployment_files.py", "end_to_end/test_object_storage.py", "support"),
    # They wait for timeouts.
    *("cluster/test_hazards.py", "storage_schemas/test_lease.py"),
)

hypothesis_settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40
)
hypothesis_settings.load_profile("seeded")


def pytest_itemcollected(item):
    if any(item.path.is_relative_to(Path(__file__).parent / place) for place in SLOW):
        item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    """Leave the user's cache alone, and never reach for the user's cluster or weights."""
    os.environ["FINDLING_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    for name in ("DASK_SCHEDULER_ADDRESS", "FINDLING_WEIGHTS"):
        os.environ.pop(name, None)


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("needs real photographs with truth in ../shared/data, beside the checkout")
    return SHARED_DATA


@pytest.fixture(scope="session")
def s3_service(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def bucket(s3_service, monkeypatch):
    """The URL of an empty bucket, with the environment set to reach it."""
    for name, value in s3_service.environment.items():
        monkeypatch.setenv(name, value)
    return f"s3://{s3_service.new_bucket()}"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Settings for a whole run on the tiny network."""
    return samples.tiny_settings(samples.write_tiny_model(tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """A source that no test may change."""
    return samples.write_pictures(tmp_path_factory.mktemp("pictures"), range(PICTURES))


@pytest.fixture(scope="session")
def finished(tmp_path_factory, pictures, tiny):
    """A store of `pictures` that no test may change."""
    store = tmp_path_factory.mktemp("finished") / "store"
    findling.discover(pictures, store, settings=tiny, workers=0)
    return store


@pytest.fixture(scope="session")
def expected(finished):
    return samples.objects_by_key(finished)


@pytest.fixture
def store(finished, tmp_path):
    """A copy of `finished`."""
    return Path(shutil.copytree(finished, tmp_path / "store"))


@pytest.fixture
def source(pictures, store, tmp_path):
    """A copy of `pictures`, which `store` now follows."""
    copy = Path(shutil.copytree(pictures, tmp_path / "source"))
    findling.resume(store, source=copy, workers=0)
    return copy
