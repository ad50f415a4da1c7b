import json
import shutil

import pytest

import findling
from findling.cluster.session import Placement
from findling.pipeline.snapshot.names import revisions
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.lod.features import WholeImageExtractor
from findling.storage_schemas.io.files import Files
from support import samples
from support.cutting import Killed, dying_write


def change(source):
    """Add pictures that sort first, in the middle and last; change one and remove one."""
    for number, name in enumerate(["!.jpg", "0030b.jpg", "z.jpg", "0001.jpg"], 900):
        samples.picture(number)[0].save(source / name)
    (source / "0005.jpg").unlink()
    return {"!.jpg", "0030b.jpg", "z.jpg", "0001.jpg", "0005.jpg"}


def without(objects, keys):
    return {key: found for key, found in objects.items() if key not in keys}


def best_categories(store):
    return {key: found[0][2] for key, found in samples.objects_by_key(store).items()}


def renumber(store, source):
    """Save every picture anew, so that no object is recognised and every category vanishes."""
    for path in source.iterdir():
        path.write_bytes(path.read_bytes() + b"\0")
    findling.resume(store, workers=0)
    findling.clean(store)


def test_frozen_then_unfrozen_growth(store, source, expected, tiny, tmp_path, monkeypatch):
    touched, before, described = change(source), best_categories(store), []
    describe = WholeImageExtractor.begin
    monkeypatch.setattr(
        WholeImageExtractor, "begin", lambda *a: described.append(1) or describe(*a)
    )
    outcome = findling.discover(source, store, frozen=True, workers=0)
    assert (outcome.state, outcome.frozen, outcome.images.ok) == ("complete", True, 72)
    assert {"scale", "ranking", "calibration"} <= {
        stage.name for stage in outcome.stages if stage.kept
    }
    frozen = samples.objects_by_key(store)
    assert without(frozen, touched) == without(expected, touched)
    assert "0005.jpg" not in frozen
    assert frozen["0001.jpg"] != expected["0001.jpg"]
    assert frozen["!.jpg"][0][2] in {before[f"{number:04d}.jpg"] for number in range(0, 70, 3)}
    assert findling.inspect_image(store, "z.jpg", tmp_path / "z.png").exists()

    findling.clean(store)
    files = samples.files_below(store)
    assert findling.resume(store).frozen
    assert samples.files_below(store) == files

    outcome = findling.discover(source, store, settings=tiny, workers=0)
    assert not outcome.frozen
    assert not any(stage.kept for stage in outcome.stages)
    assert without(samples.objects_by_key(store), touched) != without(expected, touched)
    assert len(described) == 4
    now = without(best_categories(store), touched)
    assert sum(now[key] == before[key] for key in now) > 0.9 * len(now)


def test_blocks_read_in_parts_are_those_read_whole(store, source, tiny, tmp_path, monkeypatch):
    samples.write_pictures(source, range(100, 112))
    (source / "0105.jpg").write_bytes(b"broken")
    with monkeypatch.context() as patched:
        patched.setattr(Placement, "is_parallel", True)
        grown = findling.resume(store, until="features", workers=0)
    whole = findling.discover(source, tmp_path / "new", settings=tiny, until="features", workers=0)
    assert (grown.stages[2].rounds, whole.stages[2].rounds) == (3, 2)
    assert (grown.images, grown.images.failed) == (whole.images, 1)
    ours, theirs = (Snapshot.of(each).images for each in (store, tmp_path / "new"))
    assert ours.record.digest == theirs.record.digest
    assert not list(store.glob("features/*/parts-*"))


def test_ids_outlive_settings_and_clean_and_are_never_reused(store, source):
    first = best_categories(store)
    findling.resume(store, settings={"categories.seed": 1, "categories.fit": 0.55}, workers=0)
    assert best_categories(store) == first
    renumber(store, source)
    assert max(first.values()) < min(set(best_categories(store).values()) - {-1})


def test_a_name_is_reported_rather_than_put_on_other_objects(
    store, source, finished, tmp_path, caplog
):
    names, out = tmp_path / "names.json", tmp_path / "out.csv"
    names.write_text(
        json.dumps({"names": {"0": "dog"}, "revision": revisions(Snapshot.of(store))[-1]})
    )
    findling.export(store, out, names=names)
    assert ("dog" in out.read_text(), caplog.text) == (True, "")
    renumber(store, source)
    findling.export(store, out, names=names)
    assert "dog" not in out.read_text()
    assert "category 0 (dog) has vanished" in caplog.text
    names.write_text(
        json.dumps({"names": {"0": "dog"}, "revision": revisions(Snapshot.of(store))[-1]})
    )
    with pytest.raises(findling.UsageError, match="saved from another store"):
        findling.export(finished, out, names=names)


@pytest.mark.parametrize("lost", ["*/zarr.json", "*/ledger-*/witness_box/c/0/0"])
def test_ids_outlive_damage(store, source, lost):
    renumber(store, source)
    before = best_categories(store)
    assert 0 not in before.values()
    next((store / "categories").glob(lost)).unlink()
    assert findling.verify(store).damaged
    assert findling.resume(store, workers=0).state == "complete"
    assert best_categories(store) == before


def test_what_cannot_be_frozen_is_refused_before_any_work(store, pictures, tmp_path):
    def refused(message, where=store, **options):
        before = samples.files_below(tmp_path)
        with pytest.raises(findling.FindlingError, match=message):
            findling.discover(pictures, where, frozen=True, workers=0, **options)
        assert samples.files_below(tmp_path) == before

    refused("needs a finished store", tmp_path / "new")
    refused("context cannot be frozen", method="context")
    refused("other settings of categories", settings={"categories.count": 2})
    refused("other settings of .*calibration", seed=3)
    for copy in list(store.glob("**/calibration/*/scorer-*/calibration/c/0")):
        copy.unlink()
    findling.verify(store)
    refused("calibration stage learnt is damaged")
    findling.resume(store, until="calibration", settings={"calibration.seed": 1}, workers=0)
    refused("has not finished learning")


def test_a_run_that_stopped_before_learning_can_be_finished_frozen(store, source, expected):
    touched = change(source)
    findling.resume(store, until="features", workers=0)
    findling.clean(store)
    assert findling.resume(store, frozen=True, workers=0).state == "complete"
    assert without(samples.objects_by_key(store), touched) == without(expected, touched)


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [True, False])
def test_growth_that_is_cut_and_cleaned_again_and_again_ends_the_same(
    store, source, tmp_path, monkeypatch, frozen
):
    renumber(store, source)
    change(source)
    whole = shutil.copytree(store, tmp_path / "whole")
    findling.resume(whole, frozen=frozen, workers=0)
    findling.resume(store, frozen=frozen, until="catalog")
    cut_in = set()
    for allowance in [9, 40, 17] * 50:
        write = dying_write(allowance, cut_in)
        try:
            with monkeypatch.context() as patched:
                patched.setattr(Files, "write", write)
                outcome = findling.resume(store, workers=0)
            break
        except Killed:
            findling.clean(store)
    else:
        pytest.fail("some unit has more files than any run may write")
    assert cut_in >= {"features", "categories"}
    assert outcome.frozen == frozen
    assert samples.objects_by_key(store) == samples.objects_by_key(whole)
    assert findling.verify(store).damaged == []
