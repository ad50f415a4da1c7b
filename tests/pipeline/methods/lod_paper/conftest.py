import shutil
from pathlib import Path

import pytest
from PIL import Image

import findling
from support import samples


@pytest.fixture(scope="session")
def paper(tmp_path_factory):
    """Settings for LOD as published, on a tiny network."""
    return {
        "features.supervised_model": str(samples.write_tiny_vgg(tmp_path_factory.mktemp("vgg"))),
        "proposals.most": 20,
        "descriptors.components": 8,
        "neighbours.count": 4,
        "matching.entries": 50,
        "matching.block_images": 5,
    }


@pytest.fixture(scope="session")
def dozen(tmp_path_factory):
    """Twelve pictures, then a blank one and a broken one."""
    folder = samples.write_pictures(tmp_path_factory.mktemp("dozen"), range(12))
    Image.new("RGB", (64, 48), "white").save(folder / "blank.png")
    (folder / "broken.jpg").write_bytes(b"not a picture")
    return folder


@pytest.fixture(scope="session")
def paper_finished(tmp_path_factory, dozen, paper):
    store = tmp_path_factory.mktemp("paper") / "store"
    findling.discover(dozen, store, method="lod-paper", settings=paper, workers=0)
    return store


@pytest.fixture
def paper_store(paper_finished, tmp_path):
    return Path(shutil.copytree(paper_finished, tmp_path / "store"))
