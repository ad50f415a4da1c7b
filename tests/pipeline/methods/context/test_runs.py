import json
import shutil
import signal

import numpy as np
import psutil
import pytest
from PIL import Image

import findling
from findling.pipeline.registry import load_method
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.context import growth, retrieval, stuff_training
from findling.stages.context.growth import Cluster, ClusterGrower, Verify
from findling.stages.context.pyramid import Pyramids, pyramid
from findling.stages.context.stuff import StuffModel
from findling.stages.context.whitening import Whitening
from findling.storage_schemas.schemas import context as arrays
from findling.storage_schemas.schemas.common import KEY
from support import planted, samples
from support.command import FINDLING, findling_command
from support.processes import background, wait_for

ONE_BOX = {
    "images": [{"id": 1, "file_name": "00.png"}],
    "annotations": [{"image_id": 1, "bbox": [0, 0, 9, 9]}],
}


def discover(source, store, settings=(), **options):
    settings = planted.SMALL_RUN | dict(settings)
    return findling.discover(
        source, store, method="context", settings=settings, workers=0, **options
    )


def test_the_planted_object_is_found(discovered, scenes):
    found = {image.key: image.objects for image in findling.open(discovered).images()}
    located = 0
    for key, (x, y) in scenes[1].items():
        for best in found[key][:1]:
            located += best.mask(208, 176)[y : y + 128, x : x + 128].mean() > 0.6
            assert (best.score > 0.5, best.category >= 0) == (True, True)
    assert located >= 7
    assert found["blank.png"] == found["tiny.png"] == ()
    assert findling.status(discovered).images.failed == 1


def test_of_two_copies_one_is_set_aside(discovered, scenes):
    snapshot = Snapshot.of(discovered)
    used = set(snapshot.catalog.read(KEY)[snapshot.table("duplicates").read(arrays.ROSTER)])
    assert used - set(scenes[1]) in ({"twin.png"}, {"twin.jpg"})
    assert used > set(scenes[1])


def test_every_stored_array_is_declared(discovered):
    snapshot = Snapshot.of(discovered)
    for stage in load_method("context").stages()[1:]:
        kept = {name for unit in snapshot.manifest(stage.name).units for name in unit.shapes}
        assert kept == {spec.name for spec in stage.outputs if spec not in arrays.TOKEN_ARRAYS}
    assert findling.verify(discovered).damaged == []


def test_stored_levels_are_those_of_the_image(discovered, scenes):
    snapshot = Snapshot.of(discovered)
    image = snapshot.catalog.read(KEY).tolist().index("04.png")
    expected = pyramid(Image.open(scenes[0] / "04.png"))
    for ours, theirs in zip(Pyramids(snapshot.images).whole(image), expected, strict=True):
        np.testing.assert_array_equal(ours.codes, theirs.codes)


@pytest.mark.parametrize("harm", ["flip", "cut", "remove"])
def test_damaged_pages_are_noticed(own_store, harm):
    (shard,) = own_store.glob("hog/*/*/pages/c/0/0/0")
    data = shard.read_bytes()
    shard.unlink()
    if harm != "remove":
        shard.write_bytes(data[:9] if harm == "cut" else bytes([data[0] ^ 1]) + data[1:])
    cause = "pages/c/0/0/0 is missing" if harm == "remove" else "pages is corrupt"
    with pytest.raises(findling.DamagedError, match=cause):
        Pyramids(Snapshot.of(own_store).images).whole(0)


def test_rounds_of_1_2_and_4_verifications_equal_7_at_once(discovered):
    snapshot = Snapshot.of(discovered)
    staged = growth.read_unit_clusters(snapshot.table("verification")[0])[0]
    settings = Verify(**snapshot.record.settings["verification"])
    fresh = Cluster(staged.seed, staged.hits, np.zeros(len(staged.hits)))
    stuff = StuffModel.read(snapshot.table("stuff"))
    grower = ClusterGrower(fresh, Pyramids(snapshot.images), stuff, settings)
    whitening = Whitening.read(snapshot.table("whitening"))
    for _ in range(7):
        grower.verify_next(settings.predictors, whitening)
    assert len({place.image for place in staged.hits}) == len(staged.hits)
    for spec, values in growth.cluster_arrays([staged]).items():
        np.testing.assert_array_equal(growth.cluster_arrays([fresh])[spec], values)


def test_estimates_follow_the_sizes_and_not_the_image_count():
    stages = {stage.name: stage() for stage in load_method("context").stages()}
    assert stages["hog"].growth([], 64, 640).seconds == 10
    assert (
        stages["stuff"].growth([], 64, 640).seconds
        == stages["whitening"].growth([], 64, 512).seconds
        == 1
    )
    assert stages["verification"].growth([], 64, 640).seconds == 5280 / 3072
    assert stages["retrieval"].growth([], 64, 640).seconds == pytest.approx(14.8, abs=0.1)


def test_too_few_images_get_a_clear_message(tmp_path):
    planted.write_collection(tmp_path / "few", 3)
    shutil.copy(tmp_path / "few/00.png", tmp_path / "few/copy.png")
    with pytest.raises(findling.UsageError, match=r"at least 4 different .* found 3 .* 1 cop"):
        discover(tmp_path / "few", tmp_path / "store")


def test_a_store_without_a_stuff_model_cannot_lend_one(scenes, tmp_path):
    discover(scenes[0], tmp_path / "early", until="catalog")
    with pytest.raises(findling.UsageError, match="no finished stuff model"):
        discover(scenes[0], tmp_path / "store", {"stuff.reuse": str(tmp_path / "early")})
    assert not (tmp_path / "store").exists()


def test_purity_and_coverage_are_scored_and_drawn(discovered, scenes, tmp_path):
    for key in [*scenes[1], "blank.png"]:
        folder = tmp_path / "truth" / ("thing" if key in scenes[1] else "other")
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(scenes[0] / key, folder)
    scores = findling.evaluate(discovered, tmp_path / "truth", plot=tmp_path / "plot.svg")
    curves = scores.purity_coverage
    assert curves.clusters == 4  # with under 13 hits, none can repeat another
    assert curves.verified.purity[-1] == 100
    assert 70 <= curves.verified.area == pytest.approx(curves.verified.coverage[-1])
    assert curves.shuffled_area < curves.verified.area
    assert (tmp_path / "plot.svg").read_text().count('id="curve-') == 4


def test_pictures_show_the_clusters_a_verification_and_generative_mode(discovered, tmp_path):
    page = findling.report(discovered, tmp_path / "report")
    for number, title in enumerate(["masked members", "ring by ring", "Generative mode"]):
        assert title in page.read_text()
        assert np.std(Image.open(page.parent / f"pictures/method-{number}.jpg")) > 10
    best = max(findling.open(discovered).images(), key=lambda image: len(image.objects))
    heights = [
        Image.open(findling.inspect_image(discovered, key, tmp_path / f"{key}.png")).height
        for key in (best.key, "blank.png", "tiny.png", "twin.png", "twin.jpg")
    ]
    assert heights[0] > 2000 > 1000 > heights[1]


def test_a_borrowed_stuff_model_gives_the_same_objects(discovered, scenes, tmp_path):
    discover(scenes[0], tmp_path / "store", {"stuff.reuse": str(discovered), "stuff.components": 1})
    assert samples.objects_by_key(tmp_path / "store") == samples.objects_by_key(discovered)


def test_ids_and_units_do_not_change_the_objects(discovered, scenes, tmp_path, monkeypatch):
    source = shutil.copytree(
        scenes[0], tmp_path / "source", ignore=shutil.ignore_patterns("0[03]*")
    )
    discover(source, tmp_path / "store", until="hog")
    shutil.copytree(scenes[0], source, dirs_exist_ok=True)  # these two now get the last ids
    monkeypatch.setattr(retrieval, "_UNIT_IMAGES", 2)
    monkeypatch.setattr(retrieval, "_MERGED_AT_ONCE", 2)
    monkeypatch.setattr(stuff_training, "_TASK_WORK", 1)  # a checkpoint after every iteration
    discover(source, tmp_path / "store")
    assert samples.objects_by_key(tmp_path / "store") == samples.objects_by_key(discovered)


def test_exemplar_lda_and_the_papers_rules_find_the_object_too(own_store, scenes):
    papers = {"own_texture": 0, "saturation": 0, "sweep_depth": 0, "grow_above": 0.05}
    options = [f"--set=verification.{name}={value}" for name, value in papers.items()]
    run = findling_command(
        "resume", own_store, "--workers=0", "--set=whitening.metric=lda", *options
    )
    assert run.returncode == 0, run.stderr
    found = [image.key for image in findling.open(own_store).images() if image.objects]
    assert len(set(found) & set(scenes[1])) >= 7


def test_a_run_in_which_nothing_verifies_has_no_objects(own_store, tmp_path):
    # On the first ring, trust is at most ½.
    settings = {"verification.max_cells": 1, "verification.mimic_below": 0.5}
    findling.resume(own_store, settings=settings, workers=0)
    assert not any(image.objects for image in findling.open(own_store).images())
    (tmp_path / "truth.json").write_text(json.dumps(ONE_BOX))
    assert findling.evaluate(own_store, tmp_path / "truth.json").purity_coverage.verified.area == 0
    assert '"categories":[]' in findling.report(own_store, tmp_path / "report").read_text()
    findling.export(own_store, tmp_path / "labels.json")
    assert json.loads((tmp_path / "labels.json").read_text())["annotations"] == []


@pytest.mark.parametrize("preset", ["default", "dinov2"])
def test_killed_on_s3_and_resumed_with_other_workers_it_gives_the_same(
    request, preset, scenes, bucket, tmp_path
):
    store, has_tokens = f"{bucket}/store", preset == "dinov2"
    discovered = request.getfixturevalue("with_tokens" if has_tokens else "discovered")
    command = [*FINDLING, "discover", scenes[0], store, "--method=context", f"--preset={preset}"]
    command += samples.set_options(planted.SMALL_TOKEN_RUN if has_tokens else planted.SMALL_RUN)
    for workers, moment in ((2, "retrieval: done"), (1, "verification: ")):
        log = tmp_path / f"{workers}.log"
        with background([*command, f"--workers={workers}"], log) as run:
            wait_for(lambda at=moment, log=log: at in log.read_text(), moment, process=run, log=log)
            family = psutil.Process(run.pid).children(recursive=True)
            run.send_signal(signal.SIGKILL)
            run.wait()
        psutil.wait_procs(family, 10)
        assert findling.status(store).state == "interrupted"
    findling.resume(store, workers=2)
    assert samples.objects_by_key(store) == samples.objects_by_key(discovered)
