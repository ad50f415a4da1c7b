import pytest

import findling
from findling.storage_schemas.schemas.common import Status
from support.browser import chromium, visiting
from support.made_store import File, Thing, write_store

AWKWARD = (
    *("=1+1.jpg", '"><b>.jpg', "l'església #1 &amp;.JPG", "a/0.jpg", "b/0.jpg", "a/0.png"),
    *("{{ 7 * 7 }}.png", "</script><!--<b>.jpg", "two  spaces.jpg", "two spaces.jpg"),
)


@pytest.fixture(scope="session")
def awkward_keys():
    return AWKWARD


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    """At 0.3, category 7 has 10 objects, 0 has 6, 3 has 4, and 2 are uncategorised."""
    small = {"box": (110, 10, 150, 50)}
    files = [File(key, (Thing(7, 0.95 - 0.05 * n),)) for n, key in enumerate(AWKWARD)]
    files += [File(f"cat{n}.jpg", (Thing(0, 0.8), Thing(3, 0.2, **small))) for n in range(4)]
    files += [
        File("pair.jpg", (Thing(0, 0.7), Thing(3, 0.4, **small)), reason="truncated"),
        File("pair copy.jpg", (Thing(0, 0.7), Thing(3, 0.4, **small)), copy_of="pair.jpg"),
        File("birds.jpg", (Thing(3, 0.6, mask=None), Thing(3, 0.3, **small))),
        File("odd.jpg", (Thing(-1, 0.5, looks_like=50),)),
        File("stray.jpg", (Thing(-1, 0.5, looks_like=7),)),
        File("blank.jpg"),
        File("<i>broken.jpg", status=Status.FAILED, reason="<i>empty file"),
        File("tiny.jpg", status=Status.SKIPPED, reason="too small"),
    ]
    return write_store(tmp_path_factory.mktemp("zoo"), files)


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="session")
def index(zoo, tmp_path_factory):
    return findling.report(zoo, tmp_path_factory.mktemp("l'été #1"))


@pytest.fixture
def page(browser, index):
    with visiting(browser, index) as visit:
        yield visit.page
