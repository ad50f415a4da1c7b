import shutil

import pytest

import findling
from findling.pipeline.registry import load_method
from support import samples

STAGES = [stage.name for stage in load_method("lod").stages() if stage.name != "classes"]
"""Those that store something without labels."""


def chunks(folder):
    return sorted(path for path in samples.files_below(folder) if "c" in path.parts[-4:])


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def test_verify_names_damage_in_every_stage_and_resume_repairs_it(store, expected):
    assert findling.verify(store).damaged == []
    # An untuned head is an empty array, which has no chunk.
    victims = [
        (chunks(store / stage) or list(store.glob(f"{stage}/*/*/*/zarr.json")))[-1]
        for stage in STAGES
    ]
    for number, victim in enumerate(victims):
        victim.unlink() if number % 2 else flip(victim)
    units = {"/".join(victim.relative_to(store).parts[:3]) for victim in victims}
    for _ in range(2):
        assert {failure.unit for failure in findling.verify(store).damaged} == units
    assert [each.name for each in findling.status(store).stages if each.state == "failed"] == STAGES
    assert findling.resume(store, workers=0).state == "complete"
    assert findling.verify(store).damaged == []
    assert samples.objects_by_key(store) == expected


@pytest.mark.parametrize("depth", [1, 2, 3, 4], ids=["stage", "manifest", "marker", "array"])
@pytest.mark.parametrize("harm", [flip, lambda path: path.unlink()], ids=["flipped", "deleted"])
def test_damaged_metadata_is_repaired_too(store, expected, depth, harm):
    harm(next(store.glob("objects/" + "*/" * (depth - 1) + "zarr.json")))
    assert [failure.stage for failure in findling.verify(store).damaged] == ["objects"]
    findling.resume(store, workers=0)
    assert findling.verify(store).damaged == []
    assert samples.objects_by_key(store) == expected


def test_damage_stops_a_reader_and_a_run_and_the_next_run_mends_it(store, tmp_path):
    chunks(next(store.glob("objects/*/*/score")))[0].unlink()
    with pytest.raises(findling.DamagedError, match="score/c/0 is missing"):
        findling.export(store, tmp_path / "out.json")
    assert not (tmp_path / "out.json").exists()

    flip(chunks(next(store.glob("candidates/*/candidates-000001*/candidate_token")))[0])
    with pytest.raises(findling.DamagedError, match="candidate_token is corrupt"):
        findling.resume(store, settings={"calibration.recurrence": 0.6}, workers=0)
    assert findling.resume(store, workers=0).state == "complete"


def test_verify_checks_what_an_unfinished_stage_may_take_up(store):
    findling.resume(store, settings={"candidates.max_objects": 5}, until="features")
    shutil.rmtree(next(store.glob("objects/*/objects-*")))
    assert [failure.stage for failure in findling.verify(store).damaged] == ["objects"]


def test_clean_deletes_only_what_is_superseded(store, source):
    samples.write_pictures(source, [100])
    findling.resume(store, settings={"calibration.recurrence": 0.6}, workers=0)
    mine = [folder / "notes.txt" for folder in (store, *store.glob("objects/*/"))]
    for path in mine:
        path.write_text("mine")
    objects, before = samples.objects_by_key(store), samples.files_below(store)
    planned = findling.clean(store, dry_run=True)
    assert samples.files_below(store) == before

    assert findling.clean(store) == planned
    assert planned.units > 10
    assert all(path.exists() for path in mine)
    assert len(list(store.glob("*/*/*-*/zarr.json"))) == findling.verify(store).units
    assert (findling.verify(store).damaged, samples.objects_by_key(store)) == ([], objects)
    assert findling.clean(store).units == 0


def test_clean_keeps_what_an_unfinished_run_may_still_use(store, tiny):
    findling.resume(store, settings={"neighbours.count": 5}, until="neighbours", workers=0)
    before = samples.files_below(store / "objects")
    assert findling.clean(store).units == 1
    assert samples.files_below(store / "objects") == before
