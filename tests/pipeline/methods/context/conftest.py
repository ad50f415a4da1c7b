import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

import findling
from support import planted


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A source that no test may change, and where the object lies in each of its scenes."""
    folder = tmp_path_factory.mktemp("scenes")
    corners = planted.write_collection(folder, 9)
    twin = planted.clutter(np.random.default_rng(0), (208, 176))
    twin.save(folder / "twin.png")
    ImageOps.mirror(twin).resize((260, 220)).save(folder / "twin.jpg", quality=70)
    Image.new("RGB", (200, 200), "grey").save(folder / "blank.png")
    twin.resize((60, 50)).save(folder / "tiny.png")
    (folder / "broken.png").write_bytes((folder / "twin.png").read_bytes()[:30])
    return folder, corners


@pytest.fixture(scope="session")
def discovered(tmp_path_factory, scenes):
    """A store of `scenes` that no test may change."""
    store = tmp_path_factory.mktemp("discovered") / "store"
    findling.discover(scenes[0], store, method="context", settings=planted.SMALL_RUN, workers=0)
    return store


@pytest.fixture(scope="session")
def with_tokens(tmp_path_factory, scenes):
    """The same with the preset `dinov2`, and the real weights."""
    store, settings = tmp_path_factory.mktemp("tokens") / "store", planted.SMALL_TOKEN_RUN
    findling.discover(
        scenes[0], store, method="context", preset="dinov2", settings=settings, workers=0
    )
    return store


@pytest.fixture
def own_store(discovered, tmp_path):
    return Path(shutil.copytree(discovered, tmp_path / "store"))
