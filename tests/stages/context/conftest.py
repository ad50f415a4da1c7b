import pytest

from support import planted


@pytest.fixture(scope="session")
def stuff_model():
    return planted.small_stuff_model()
