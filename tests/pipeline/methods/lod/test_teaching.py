import json
import shutil
from pathlib import Path

import pytest
import yaml

import findling
from findling.pipeline.progress import Observer
from findling.stages.ingest.reading import SourceImages
from support import samples
from support.command import findling_command
from support.labels import CLASSES, true_label, write_coco, write_labels
from support.whole_arrays import assert_declared_arrays_are_whole

TAUGHT, PICTURES = range(9), range(24)


@pytest.fixture(scope="module")
def made(tmp_path_factory, tiny):
    """A source, its store, and a copy of that which has been taught."""
    folder = tmp_path_factory.mktemp("teaching")
    source, settings = samples.write_pictures(folder / "source", PICTURES), {"teaching.views": 36}
    findling.discover(source, folder / "plain", settings=tiny | settings, workers=0)
    shutil.copytree(folder / "plain", folder / "taught")
    labels = write_labels(folder / "labels.json", TAUGHT)
    return folder, findling.teach(folder / "taught", labels, workers=0)


@pytest.fixture
def plain(made, tmp_path):
    return Path(shutil.copytree(made[0] / "plain", tmp_path / "plain"))


@pytest.fixture
def taught(made, tmp_path):
    return Path(shutil.copytree(made[0] / "taught", tmp_path / "taught"))


@pytest.fixture
def no_reading(monkeypatch):
    def read(self, ids, sides):
        assert not len(ids), "an image was read again"
        return iter(())

    monkeypatch.setattr(SourceImages, "read", read)


def exported(store):
    """Return each image's default objects, as (box, class)."""
    results = findling.open(store)
    return {
        image.key: [(list(each.box), results.names.name(each.category)) for each in image.objects]
        for image in results.images(results.label_score)
    }


def classes_found(store, numbers):
    found = exported(store)
    return [[name for _, name in found[f"{number:04d}.jpg"]] for number in numbers]


def right_classes(numbers, names=CLASSES):
    return [[true_label(number, names)[1]] for number in numbers]


def yolo_names(store, out):
    findling.export(store, out, format="yolo")
    return yaml.safe_load((out / "data.yaml").read_text())["names"]


def test_own_boxes_come_back_exactly_and_the_rest_get_their_classes(taught, tmp_path):
    found = exported(taught)
    assert all(found[f"{number:04d}.jpg"] == [true_label(number)] for number in TAUGHT)
    assert classes_found(taught, PICTURES) == right_classes(PICTURES)
    rest = write_labels(tmp_path / "rest.json", PICTURES[len(TAUGHT) :])
    assert findling.evaluate(taught, rest).map50 > 95
    assert yolo_names(taught, tmp_path / "yolo") == dict(enumerate(sorted(CLASSES)))
    assert findling.verify(taught).damaged == []


def test_every_array_of_a_taught_store_opens_whole(made):
    absent = assert_declared_arrays_are_whole(made[0] / "taught")
    assert all(name.startswith("unread") for name in absent - {"group"})  # classes replace groups


def test_each_class_is_reported_from_held_back_labels(made):
    report = [(each.name, each.boxes, each.held_back, each.right) for each in made[1]]
    assert report == [(name, 3, 3, 100) for name in sorted(CLASSES)]
    assert all(each.needs_more and each.ap50 > 50 for each in made[1])


def test_classes_that_cannot_be_told_apart_score_badly(taught, tmp_path, no_reading):
    """Each name is given to one picture of each colour."""
    labels = {number: [(true_label(number)[0], f"day {number // 3}")] for number in TAUGHT}
    classes = findling.teach(taught, write_coco(tmp_path / "days.json", labels), workers=0)
    assert [each.name for each in classes] == ["day 0", "day 1", "day 2"]
    assert max(each.right for each in classes) < 50


def test_a_change_of_classes_reads_no_image(taught, tmp_path, no_reading):
    names = ("warm", "cold", "warm")
    findling.teach(taught, write_labels(tmp_path / "two.json", TAUGHT, names), workers=0)
    assert classes_found(taught, PICTURES) == right_classes(PICTURES, names)
    assert list(yolo_names(taught, tmp_path / "yolo").values()) == ["cold", "warm"]


def test_a_finished_store_has_nothing_to_resume(taught):
    before = samples.files_below(taught)
    findling.resume(taught, workers=0)
    after = samples.files_below(taught)
    assert {path for path in after if after[path] != before.get(path)} <= set(
        taught.glob("*lease*")
    )


def test_forgetting_returns_to_the_same_objects_and_ids(plain, taught, tmp_path):
    findling.clean(taught)
    assert findling.teach(taught, forget=True, workers=0) == []
    assert samples.objects_by_key(taught) == samples.objects_by_key(plain)
    assert yolo_names(taught, tmp_path / "a") == yolo_names(plain, tmp_path / "b")


def test_one_example_finds_its_kind_and_labels_add_up(plain, tmp_path):
    findling.teach(plain, write_labels(tmp_path / "a.json", [0]), partial=True, workers=0)
    assert classes_found(plain, PICTURES) == [["red"] * (n % 3 == 0) for n in PICTURES]
    (red, green) = sorted(
        findling.teach(plain, write_labels(tmp_path / "b.json", [1]), partial=True, workers=0),
        key=lambda each: each.category,
    )
    assert (red.name, green.name, green.ap50) == ("red", "green", None)
    assert classes_found(plain, PICTURES) == [[CLASSES[n % 3]] * (n % 3 < 2) for n in PICTURES]


def test_an_image_without_boxes_shows_what_is_not_wanted(plain, tmp_path):
    labels = {number: [true_label(number)] * (number % 3 == 0) for number in TAUGHT}
    findling.teach(plain, write_coco(tmp_path / "red.json", labels), workers=0)
    assert classes_found(plain, PICTURES) == [["red"] * (n % 3 == 0) for n in PICTURES]


def test_labels_outlast_growth_renaming_settings_and_a_lost_folder(made, taught, tmp_path, tiny):
    source = samples.write_pictures(tmp_path / "source", range(30))
    (source / "0000.jpg").rename(source / "moved.jpg")
    shutil.rmtree(taught / "labels")
    settings = tiny | {"teaching.views": 36, "matching.entries": 10}
    findling.discover(source, taught, settings=settings, reset=True, workers=0)
    assert exported(taught)["moved.jpg"] == [true_label(0)]
    assert classes_found(taught, range(1, 30)) == right_classes(range(1, 30))


def test_an_interrupted_lesson_resumes_to_the_same_objects(made, plain, taught):
    class Stop(Observer):
        def finish(self, stage, *, reused):
            if stage.name == "teaching":
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        findling.teach(plain, made[0] / "labels.json", workers=0, observer=Stop())
    findling.resume(plain, workers=0)
    assert samples.objects_by_key(plain) == samples.objects_by_key(taught)


def test_a_corrected_export_is_learnt_without_reading_an_image(plain, tmp_path, no_reading):
    findling.export(plain, tmp_path / "out.json")
    coco = json.loads((tmp_path / "out.json").read_text())
    for category in coco["categories"]:
        category["name"] = f"=kind {category['id']}"
    coco["annotations"].pop(0)
    (tmp_path / "out.json").write_text(json.dumps(coco))
    before = exported(plain)
    findling.teach(plain, tmp_path / "out.json", workers=0)
    after = exported(plain)
    assert after.pop("0000.jpg") == before.pop("0000.jpg")[1:]
    assert [box for own in after.values() for box, _ in own] == [
        box for own in before.values() for box, _ in own
    ]
    assert all(name.startswith("=kind") for own in after.values() for _, name in own)


def test_the_gallerys_file_names_drops_and_corrects(plain, tmp_path, no_reading):
    red, green, yellow, other = (
        findling.open(plain).image(f"000{n}.jpg").objects[0] for n in range(4)
    )
    saved = {
        "names": {red.category: "red", green.category: "green"},
        "drop": [yellow.category],
        "objects": [{"key": "0003.jpg", "was": other.box, "box": None}],
    }
    (tmp_path / "names.json").write_text(json.dumps(saved))
    classes = findling.teach(plain, tmp_path / "names.json", workers=0)
    assert {each.name: each.category for each in classes} == {
        "red": red.category,
        "green": green.category,
    }
    wanted = [[CLASSES[n % 3]] * (n % 3 < 2 and n != 3) for n in PICTURES]
    assert classes_found(plain, PICTURES) == wanted

    saved = {"names": {red.category: "rose"}, "drop": [green.category]}
    (tmp_path / "names.json").write_text(json.dumps(saved))
    (rose,) = findling.teach(plain, tmp_path / "names.json", workers=0)
    assert (rose.name, rose.category) == ("rose", red.category)
    assert classes_found(plain, PICTURES) == [["rose"] * (own == ["red"]) for own in wanted]


def test_class_folders_name_each_images_best_object(made, plain, tmp_path, no_reading):
    for number in TAUGHT:
        (folder := tmp_path / "sorted" / CLASSES[number % 3]).mkdir(parents=True, exist_ok=True)
        shutil.copy(made[0] / "source" / f"{number:04d}.jpg", folder)
    findling.teach(plain, tmp_path / "sorted", workers=0)
    assert classes_found(plain, PICTURES) == right_classes(PICTURES)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"elsewhere.jpg": [true_label(0)]}, "lacks 1 of the labelled images"),
        ({0: [([500, 500, 600, 600], "red")]}, "has no area within 0000.jpg"),
        ({0: [([5, 5, 60, 60], "a\x07b")]}, "control character"),
        ({0: [([5, 5, 60, 60], f"class {n}") for n in range(201)]}, "over 200 classes"),
        ({0: []}, "no object that is wanted"),
    ],
)
def test_bad_labels_change_nothing(plain, tmp_path, labels, message):
    before = samples.files_below(plain)
    with pytest.raises(findling.UsageError, match=message):
        findling.teach(plain, write_coco(tmp_path / "bad.json", labels), workers=0)
    assert samples.files_below(plain) == before


def test_labels_of_a_resized_image_are_refused(plain, tmp_path):
    coco = json.loads(write_labels(tmp_path / "small.json", [0]).read_text())
    coco["images"][0] |= {"width": 640, "height": 640}
    (tmp_path / "small.json").write_text(json.dumps(coco))
    with pytest.raises(findling.UsageError, match=r"labelled at \(640, 640\)"):
        findling.teach(plain, tmp_path / "small.json", workers=0)


@pytest.mark.parametrize("model", ["plain", "taught"])
def test_like_labels_another_collection_the_same_way(made, tmp_path, model):
    model, others = made[0] / model, samples.write_pictures(tmp_path / "others", range(30, 39))
    before = samples.files_below(model)
    findling.discover(others, tmp_path / "new", like=model, workers=0)
    assert samples.files_below(model) == before
    known = classes_found(model, range(9, 18))
    assert classes_found(tmp_path / "new", range(30, 39)) == known
    assert yolo_names(tmp_path / "new", tmp_path / "a") == yolo_names(model, tmp_path / "b")
    assert findling.verify(tmp_path / "new").damaged == []

    alone = findling.open(model).label(others / "0031.jpg", min_score=0)
    stored = findling.open(tmp_path / "new").image("0031.jpg")
    assert (alone.width, alone.height) == (stored.width, stored.height)
    assert [(each.box, each.category) for each in alone.objects] == [
        (each.box, each.category) for each in stored.objects
    ]
    (best,) = findling.open(model).label(samples.picture(31)[0]).objects
    assert best.category == alone.objects[0].category


def test_a_store_made_like_another_follows_it_and_can_be_taught_more(taught, tmp_path):
    others, new = samples.write_pictures(tmp_path / "others", range(30, 39)), tmp_path / "new"
    findling.discover(others, new, like=taught, workers=0)
    names = ("rose", "green", "yellow")
    findling.teach(taught, write_labels(tmp_path / "rose.json", TAUGHT, names), workers=0)
    findling.discover(others, new, like=taught, workers=0)
    assert classes_found(new, range(30, 39)) == right_classes(range(30, 39), names)

    findling.teach(new, write_labels(tmp_path / "more.json", [30], names), workers=0)
    assert classes_found(new, range(30, 39)) == right_classes(range(30, 39), names)
    with pytest.raises(findling.UsageError, match="models of its own"):
        findling.discover(others, new, like=taught, workers=0)


@pytest.mark.slow
def test_the_command_teaches_on_workers_and_estimate_takes_like(made, plain, taught):
    done = findling_command("teach", plain, "--labels", made[0] / "labels.json", "--workers", 2)
    assert done.returncode == 0, done.stderr
    assert "needs more examples" in done.stdout
    assert samples.objects_by_key(plain) == samples.objects_by_key(taught)
    cost = findling.estimate(made[0] / "source", like=taught)
    assert cost.core_hours > 0
    assert "your boxes" in cost.summaries["teaching"]
