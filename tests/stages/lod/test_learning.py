import pytest

import findling
from findling.stages.lod.head.model import read_head
from findling.stages.lod.training.rounds import schedule
from support import samples


def test_rounds_that_would_be_too_small_are_left_out():
    assert [count for count, _ in schedule(3600)] == [720, 1260, 1800, 2520, 3600]
    assert [count for count, _ in schedule(400)] == [280, 400]
    assert [count for count, _ in schedule(10)] == [10]


@pytest.mark.slow
def test_a_learnt_head_says_how_it_was_made_and_is_repeatable(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("findling.stages.lod.training.rounds.MIN_SCENES", 7)
    source, path = samples.write_pictures(tmp_path / "few", range(10)), tmp_path / "head"
    findling.learn_head(source, path, scenes=10, seed=3, settings=tiny)
    content, provenance = path.read_bytes(), read_head(str(path)).provenance
    assert (provenance["images"], provenance["seed"], len(provenance["rounds"])) == (10, 3, 2)

    findling.learn_head(source, path, scenes=10, seed=3, settings=tiny)
    assert path.read_bytes() == content
