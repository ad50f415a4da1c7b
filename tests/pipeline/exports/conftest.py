import pytest

from support.awkward import plant_objects, write_collection


@pytest.fixture(scope="session")
def awkward_files(tmp_path_factory, tiny):
    return write_collection(tmp_path_factory.mktemp("awkward"), tiny)


@pytest.fixture(scope="module")
def awkward(awkward_files):
    with pytest.MonkeyPatch.context() as monkeypatch:
        plant_objects(monkeypatch, awkward_files.store)
        yield awkward_files
