import pytest
from PIL import Image

import findling
from findling.stages.lod.head.model import read_head
from support import samples
from support.labels import write_labels

pytestmark = pytest.mark.slow  # the teacher needs the real weights


def test_a_learnt_head_finds_objects_says_how_it_was_made_and_is_repeatable(tiny, tmp_path):
    source, path = samples.write_pictures(tmp_path / "few", range(24)), tmp_path / "head"
    findling.learn_head(source, path, scenes=100, seed=3, settings=tiny)
    content, provenance = path.read_bytes(), read_head(str(path)).provenance
    assert (provenance["images"], provenance["seed"]) == (24, 3)
    assert provenance["teacher"] == read_head("built-in").checksum

    settings = tiny | {"features.head": path, "features.cells": 480, "scale.depth": 0}
    findling.discover(source, tmp_path / "store", settings=settings, workers=0)
    truth = write_labels(tmp_path / "truth.json", range(24))
    assert findling.evaluate(tmp_path / "store", truth).corloc > 80

    findling.learn_head(source, path, scenes=100, seed=3, settings=tiny)
    assert path.read_bytes() == content


def test_pictures_without_objects_are_refused(tiny, tmp_path):
    (tmp_path / "slopes").mkdir()
    Image.linear_gradient("L").save(tmp_path / "slopes/grey.png")
    with pytest.raises(findling.UsageError, match=r"photograph|picture"):
        findling.learn_head(tmp_path / "slopes", tmp_path / "head", scenes=10, settings=tiny)
    assert not (tmp_path / "head").exists()
