import json
import os
import signal
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import findling
from findling.pipeline.config import configure
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.storage_schemas.io.files import Files
from findling.storage_schemas.schemas import lod_paper as paper_arrays
from findling.storage_schemas.schemas.graph import NEIGHBOURS, NODE_COUNT
from support import samples
from support.command import FINDLING, findling_command
from support.processes import background, wait_for


def discover(source, store, settings, **options):
    findling.discover(source, store, method="lod-paper", settings=settings, workers=0, **options)
    return Snapshot.of(store)


def boxes_by_key(store):
    images = findling.open(store).images()
    return {image.key: [found.box for found in image.objects] for image in images}


def test_a_store_works_with_the_other_commands(paper_finished, tmp_path):
    images = list(findling.open(paper_finished).images())
    assert [bool(image.objects) for image in images] == [True] * 12 + [False]
    for image in images[:12]:
        scores = [found.score for found in image.objects]
        assert scores == sorted(scores, reverse=True)
        assert 0 <= scores[-1] <= scores[0] < 1
        assert np.linalg.norm(image.objects[0].embedding) == pytest.approx(1)
        assert image.objects[0].box_mask is None
    total = sum(len(image.objects) for image in images)
    assert findling.export(paper_finished, tmp_path / "all.json", min_score=0) == total > 12
    assert findling.report(paper_finished, tmp_path / "report").exists()
    heights = [
        Image.open(findling.inspect_image(paper_finished, key, tmp_path / "sheet.png")).height
        for key in ("blank.png", "0003.jpg")
    ]
    assert heights[1] > heights[0] + 5 * 150


def test_estimates_allow_for_the_pairs_that_a_sample_lacks():
    stages = configure("lod-paper", {}).stages
    matching = next(stage for stage in stages if stage.name == "matching")
    assert matching.pairs_per_image(stages, 64) == 63 / 2  # every pair, once
    assert matching.pairs_per_image(stages, 1_700_000) == pytest.approx(75, abs=0.01)


def test_search_describes_a_box_of_a_new_image_as_discovery_would(paper_finished, dozen, tmp_path):
    Image.open(dozen / "0004.jpg").save(tmp_path / "copy.png")
    found = list(findling.open(paper_finished).images())[4].objects[0]
    best = findling.search(paper_finished, tmp_path / "copy.png", box=found.box)[0]
    assert (best.key, tuple(best.box)) == ("0004.jpg", found.box)
    assert best.similarity > 0.98


def test_the_cap_keeps_the_whole_image_and_follows_the_seed(paper_store):
    def nodes():
        return (
            Snapshot.of(paper_store).table("proposals").per_image(paper_arrays.NODE_BOX, range(12))
        )

    before = nodes()
    findling.resume(paper_store, settings={"proposals.seed": 1}, until="proposals", workers=0)
    assert max(map(len, before)) == 20
    assert any(not np.array_equal(*both) for both in zip(before, nodes(), strict=True))
    for number, boxes in enumerate(nodes()):
        assert [0, 0, *samples.picture(number)[0].size] in boxes.tolist()


def test_the_search_for_neighbours_follows_its_settings(paper_store):
    def found(probes):
        settings = {
            "neighbours.count": 11,
            "neighbours.exact_up_to": 0,
            "neighbours.probes": probes,
        }
        findling.resume(paper_store, settings=settings, until="neighbours", workers=0)
        return np.count_nonzero(Snapshot.of(paper_store).table("neighbours").read(NEIGHBOURS) >= 0)

    assert found(probes=1) < found(probes=64) == 12 * 11


def test_large_and_thin_images_get_boxes_in_their_own_pixels(paper, tmp_path):
    source = samples.write_pictures(tmp_path / "source", range(2))
    sizes = {"large.png": (900, 600), "strip.png": (800, 17), "tiny.png": (16, 16)}
    for name, size in sizes.items():
        samples.picture(0)[0].resize(size).save(source / name)
    snapshot = discover(source, tmp_path / "store", paper | {"features.longest_side": 150})
    seen = snapshot.table("features").read(paper_arrays.SEEN_SIZE)[2:]
    assert seen.tolist() == [[150, 100], [150, 16], [16, 16]]
    nodes = snapshot.table("proposals").per_image(paper_arrays.NODE_BOX, range(2, 5))
    assert [tuple(boxes[:, 2:].max(axis=0)) for boxes in nodes] == list(sizes.values())
    assert boxes_by_key(tmp_path / "store")["strip.png"] == [(0, 0, 800, 17)]


def test_one_setting_needs_no_supervised_weights_and_another_mixes(dozen, paper, tiny, tmp_path):
    settings = paper | {"features.self_supervised_model": tiny["features.model"]}
    absent = settings | {"features.supervised_model": str(tmp_path / "absent")}
    with pytest.raises(findling.UsageError, match=r"--set features\.supervised_model="):
        discover(dozen, tmp_path / "self", absent)
    alone = discover(dozen, tmp_path / "self", absent | {"features.network": "self-supervised"})
    assert len(next(findling.open(tmp_path / "self").images()).objects[0].embedding) == 32
    settings["features.proposal_network"] = "self-supervised"
    mixed = discover(dozen, tmp_path / "mixed", settings, until="features").table("features")
    found = alone.table("features").read(paper_arrays.FOUND_BOX)
    assert len(found) > 24
    assert np.array_equal(mixed.read(paper_arrays.FOUND_BOX), found)
    assert mixed.read(paper_arrays.ACTIVATIONS).shape[1] == 16


def test_another_network_is_refused(dozen, paper, tiny, tmp_path):
    with pytest.raises(findling.UsageError, match="not VGG16"):
        discover(dozen, tmp_path, paper | {"features.supervised_model": tiny["features.model"]})


def test_boxes_from_files_are_clipped_and_keep_their_order(paper_store, tmp_path, caplog):
    folder = tmp_path / "boxes"
    folder.mkdir()
    rows = [
        "60,60,100,100",
        "0,0,50.5,40",
        "0,0,50,44",
        "60,60,100,100",
        "5,5,6,90",
        "-9,99,20,999",
    ]
    lines = ["image,x0,y0,x1,y1", *(f"0000.jpg,{row}" for row in rows), "other.jpg,0,0,9,9"]
    (folder / "a.csv").write_text("\n".join(lines))
    results = [{"image_id": 1, "bbox": [x, 10, 40, 40], "score": x} for x in (10, 70)]
    (folder / "b.json").write_text(json.dumps(results))
    settings = {"proposals.file": folder, "ranking.ranker": "none"}
    findling.resume(paper_store, settings=settings, workers=0)
    found, height = boxes_by_key(paper_store), samples.picture(0)[0].height
    assert Snapshot.of(paper_store).table("proposals").read(NODE_COUNT)[:3].tolist() == [4, 2, 0]
    assert found["0000.jpg"] == [(60, 60, 100, 100), (0, 0, 50.5, 40), (0, 99, 20, height)]
    assert found["0001.jpg"] == [(70, 10, 110, 50), (10, 10, 50, 50)]
    assert "11 images are not in" in caplog.text

    (folder / "b.json").unlink()
    (folder / "a.csv").write_text("image,x0,y0,x1,y1\nother.jpg,0,0,9,9")
    with pytest.raises(findling.UsageError, match="no box for any image"):
        findling.resume(paper_store, workers=0)
    with pytest.raises(findling.UsageError, match=r"Cannot read .*c\.csv"):
        findling.resume(paper_store, settings={"proposals.file": folder / "c.csv"}, workers=0)


def test_a_given_count_clusters_the_first_boxes(paper_store):
    findling.resume(paper_store, settings={"categories.count": 3}, workers=0)
    images = list(findling.open(paper_store).images())[:12]
    categories = [image.objects[0].category for image in images]
    assert categories == categories[:3] * 4  # the pictures' colours go round
    assert len(set(categories) - {-1}) == 3


def write_truth(path):
    images = [{"id": n, "file_name": f"{n:04d}.jpg"} for n in range(12)]
    annotations = [
        {"image_id": n, "category_id": int(n < 4), "bbox": [x0, y0, x1 - x0, y1 - y0]}
        for n, (x0, y0, x1, y1) in ((n, samples.picture(n)[1]) for n in range(12))
    ]
    categories = [{"id": 0, "name": "common"}, {"id": 1, "name": "<rare>"}]
    path.write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    return path


def test_the_table_has_a_row_for_each_ranker_and_two_plots(dozen, paper, paper_finished, tmp_path):
    truth, out = write_truth(tmp_path / "truth.json"), tmp_path / "out"
    options = {"boxes": truth, "sizes": [6], "settings": paper, "workers": 0}
    made = findling.table(dozen, out, truth, **options)
    rows = {(row.ranker, row.proposals): row for row in made.rows}
    assert len(rows) == 9
    scores = findling.evaluate(paper_finished, truth)
    assert (rows["lod", "supervised"].corloc, rows["lod", "supervised"].odap) == (
        scores.corloc,
        scores.odap,
    )
    assert rows["none", "supplied"].corloc == rows["lod", "supplied"].odap50 == 100
    assert rows["-", "one fixed box"].corloc == 0  # its area is 2.8 times the ellipses' boxes'
    assert {name: each.objects for name, each in made.classes.items()} == {"common": 8, "<rare>": 4}
    assert len(made.core_seconds) == 2
    assert "<rare>" in ElementTree.parse(out / "recall.svg").getroot().itertext()
    assert (out / "time.svg").read_text().count('id="curve-') == 4

    built = samples.files_below(out / "stores" / "supervised_supervised" / "matching")
    words = ["--truth", truth, "--sizes=6", "--workers=0", *samples.set_options(paper)]
    words += ["--seed=1", "--set=proposals.seed=0"]  # the same graph, but another part to time
    run = findling_command("table", dozen, out, *words)
    assert run.returncode == 0, run.stderr
    assert f"{scores.odap50:.2f}" in next(x for x in run.stdout.splitlines() if x.startswith("lod"))
    assert samples.files_below(out / "stores" / "supervised_supervised" / "matching") == built
    assert len(list((out / "stores").glob("part-6-*"))) == 2


def test_the_table_refuses_before_any_work(dozen, paper, tmp_path):
    truth, out = write_truth(tmp_path / "truth.json"), tmp_path / "out"
    for options, message in [
        ({"sizes": [99]}, "between 2 and"),
        ({"boxes": tmp_path / "absent.csv"}, "Cannot read"),
        ({"boxes": truth, "settings": paper | {"proposals.file": truth}}, "only one"),
        ({"truth": tmp_path / "absent"}, "does not exist"),
    ]:
        with pytest.raises(findling.UsageError, match=message):
            findling.table(dozen, out, **{"truth": truth, "settings": paper} | options)
    assert not out.exists()


def test_the_table_lists_its_source_with_the_catalogs_settings(paper, tmp_path):
    first, *others = (samples.picture(number)[0] for number in range(3))
    first.save(tmp_path / "a.tif", save_all=True, append_images=others)
    options = {"sizes": [99], "settings": paper | {"catalog.planes": "first"}}
    with pytest.raises(findling.UsageError, match="the source's 1 images"):
        findling.table(tmp_path / "a.tif", tmp_path / "out", tmp_path / "truth.json", **options)


def test_killed_and_resumed_on_s3_with_one_or_two_workers(bucket, pictures, paper, tmp_path):
    discover(pictures, tmp_path / "unbroken", paper)
    store, log = f"{bucket}/store", tmp_path / "log"
    words = ["discover", pictures, store, "--method=lod-paper", *samples.set_options(paper)]
    for workers, stage, marker in [(1, "features", "images-"), (2, "matching", "pairs-")]:

        def has_a_unit(stage=stage, marker=marker):
            keys = Files(store).sizes(stage)
            return any(marker in key and key.count("/") == 3 for key in keys)

        command = [*FINDLING, *words, f"--workers={workers}"]
        with background(command, log, start_new_session=True) as process:
            wait_for(has_a_unit, f"a unit of {stage}", process=process, log=log)
            os.killpg(process.pid, signal.SIGKILL)
        assert findling.status(store).state == "interrupted"
    run = findling_command("resume", store, "--workers=2")
    assert run.returncode == 0, run.stderr
    assert samples.objects_by_key(store) == samples.objects_by_key(tmp_path / "unbroken")
