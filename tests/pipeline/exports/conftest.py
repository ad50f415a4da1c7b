import pytest

from support.awkward import write_collection


@pytest.fixture(scope="session")
def awkward(tmp_path_factory, tiny):
    return write_collection(tmp_path_factory.mktemp("awkward"), tiny)
