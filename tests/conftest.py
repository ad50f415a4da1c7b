from pathlib import Path

import pytest

from support.s3 import s3_server

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("needs real photographs with truth in ../shared/data, beside the checkout")
    return SHARED_DATA


@pytest.fixture(scope="session")
def s3_service(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server
