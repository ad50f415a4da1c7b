import json
from dataclasses import asdict

import numpy as np
import pytest
from PIL import Image

from findling.pipeline.evaluation.command import evaluate, score_predictions
from findling.pipeline.snapshot.objects import UNCATEGORISED, FoundImage, FoundObject
from findling.storage_schemas.errors import UsageError

WIDTH, HEIGHT = 200, 100
CAT, DOG, MISS = (10, 20, 14, 24), (100, 10, 180, 90), (0, 80, 20, 100)
SCENES = {"1": {"cat": CAT, "dog": DOG}, "2": {"cat": CAT}, "3": {"dog": DOG}}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def found(key, *boxes, category=0, size=(WIDTH, HEIGHT)):
    embedding = np.ones(1, np.float32)
    objects = (
        FoundObject(i, b, 1 - i / 10, category, embedding, None) for i, b in enumerate(boxes)
    )
    return FoundImage(0, key, *size, tuple(objects))


def voc(folder, scenes=SCENES):
    for name, objects in scenes.items():
        body = "".join(
            f"<object><name>{label}</name><difficult>1</difficult><part><name>ear</name><bndbox>"
            "<xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part><bndbox>"
            f"<xmin>{x0 + 1}</xmin><ymin>{y0 + 1}</ymin><xmax>{x1}</xmax><ymax>{y1}</ymax>"
            "</bndbox></object>"
            for label, (x0, y0, x1, y1) in objects.items()
        )
        size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
        head = f"<filename>stale.jpg</filename>{size}"
        write(folder / f"{name}.xml", f"<annotation>{head}{body}</annotation>")
    write(folder / "._1.xml", "\0")
    return folder


def coco(folder, scenes=SCENES):
    ids = {"cat": 17, "dog": 18}
    content = {
        "images": [{"id": 10 + int(name), "file_name": f"{name}.jpg"} for name in scenes],
        "categories": [{"id": number, "name": name} for name, number in ids.items()],
        "annotations": [
            {"image_id": 10 + int(name), "category_id": ids[label], "bbox": [x, y, u - x, v - y]}
            for name, objects in scenes.items()
            for label, (x, y, u, v) in objects.items()
        ],
    }
    return write(folder / "truth.json", json.dumps(content))


def yolo(folder, scenes=SCENES):
    def row(label, box):
        x0, y0, x1, y1 = np.divide(box, (WIDTH, HEIGHT) * 2)
        if label == "dog":
            return f"1 {x0} {y0} {x1} {y0} {x1} {y1}\r\n"
        return f"0\t{(x0 + x1) / 2} {(y0 + y1) / 2} {x1 - x0} {y1 - y0}\n\n"

    for name, objects in scenes.items():
        write(folder / f"labels/{name}.txt", "".join(row(*each) for each in objects.items()))
    write(folder / "data.yaml", "names: {0: cat, 1: dog}")
    write(folder / "train.txt", "images/1.jpg")
    return folder


def pictures(folder, *keys):
    for key in keys:
        (folder / key).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (WIDTH, HEIGHT)).save(folder / key)
    return folder


def table(folder, *rows):
    lines = [",".join(map(str, (key, *box))) for key, box in rows]
    return write(folder / "boxes.csv", "\n".join(["image,x0,y0,x1,y1", *lines]))


@pytest.mark.parametrize("truth", [voc, coco, yolo])
def test_every_format_gives_the_same_scores(truth, tmp_path):
    run = iter([found("x/1.jpg", CAT, MISS, DOG), found("x/2.jpg", MISS, CAT), found("x/9.jpg")])
    scores = json.loads(json.dumps(asdict(score_predictions(run, [truth(tmp_path)]))))
    assert ["9.jpg" in note for note in scores.pop("notes")] == [True, False]
    assert scores == {
        "crowds_left_out": 0,
        "corloc": 50,
        "map50": None,
        "ap50_by_class": {},
        "mask_ap50": None,
        "ap50_where_masks": None,
        "ap50": pytest.approx((34 + 67 * 3 / 5) / 1.01),
        "odap50": pytest.approx(160 / 3),
        "odap": pytest.approx(160 / 3),  # so the small box is read to the pixel
        "precision": 60,
        "overall_recall": 100,
        "f1": 75,
        "named_f1": 50,  # the one category is named "cat"
        "best_f1": 75,
        "recall": {"cat": 100, "dog": 100},
        "purity": None,
        "categories": None,
        "purity_coverage": None,
        "images": {
            "scored": 2,
            "without_prediction": 0,
            "without_true_box": 0,
            "of_another_size": 0,
            "with_true_masks": 0,
            "only_in_predictions": 1,
            "only_in_truth": 1,
            "of_other_classes": 0,
        },
    }


def test_an_image_of_the_run_with_no_box_on_either_side_is_a_miss(tmp_path):
    truth = voc(tmp_path, SCENES | {"4": {}})
    run = [found("1.jpg", CAT), found("2.jpg"), found("3.jpg", DOG), found("4.jpg", CAT)]
    scores = score_predictions(run, [truth])
    assert scores.corloc == 50
    assert (scores.images.without_prediction, scores.images.without_true_box) == (1, 1)


def test_a_table_is_scored_on_all_the_truth_or_on_the_folder_of_images(tmp_path):
    boxes, truth = table(tmp_path, ("1.jpg", CAT)), [voc(tmp_path / "truth")]
    assert score_predictions(boxes, truth).corloc == pytest.approx(100 / 3)
    scores = score_predictions(boxes, truth, images=pictures(tmp_path / "run", "1.jpg", "2.jpg"))
    assert (scores.corloc, scores.images.only_in_truth) == (50, 1)


def test_a_whole_coco_file_is_matched_by_name_and_scored_on_its_own_images(tmp_path):
    run = coco(tmp_path / "run", {"1": {"cat": DOG}, "2": {}})
    scores = score_predictions(run, [voc(tmp_path / "truth")])
    assert (scores.corloc, scores.images.scored) == (50, 2)


@pytest.mark.parametrize(
    ("truth", "image_id"), [(coco, 13), (coco, 13.0), (voc, 3), (voc, "003"), (voc, "3.jpg")]
)
def test_a_results_list_is_matched_by_id(truth, image_id, tmp_path):
    results = json.dumps([{"image_id": image_id, "bbox": [100, 10, 80, 80], "score": 0.3}])
    scores = score_predictions(write(tmp_path / "run.json", results), [truth(tmp_path / "truth")])
    assert scores.corloc == pytest.approx(100 / 3)


def test_an_empty_results_list_scores_zero(tmp_path):
    scores = score_predictions(write(tmp_path / "run.json", "[]"), [coco(tmp_path)])
    assert (scores.corloc, scores.ap50, scores.images.without_prediction) == (0, 0, 3)


def test_only_corloc_rounds_cocos_corners(tmp_path):
    truth = coco(tmp_path, {"1": {"cat": (0, 0, 10.4, 10)}})
    scores = score_predictions([found("1.jpg", (0, 0, 5, 10))], [truth])
    assert (scores.corloc, scores.ap50) == (100, 0)


def test_equal_scores_rank_in_key_order_not_file_order(tmp_path):
    truth = [voc(tmp_path / "truth", {"2": {"cat": CAT}, "3": {"dog": DOG}})]
    boxes = table(tmp_path, ("3.jpg", MISS), ("2.jpg", CAT))
    assert score_predictions(boxes, truth).ap50 == pytest.approx(51 / 1.01)


def test_yolo_takes_sizes_from_the_images(tmp_path):
    boxes, truth = table(tmp_path, ("3.jpg", DOG)), [yolo(tmp_path / "truth")]
    with pytest.raises(UsageError, match=r"size of 3\.jpg.*--images"):
        score_predictions(boxes, truth)
    assert score_predictions(boxes, truth, images=pictures(tmp_path / "run", "3.jpg")).odap == 100


def test_classes_filter_objects_and_images(tmp_path):
    run = [found("1.jpg", CAT), found("2.jpg", CAT), found("3.jpg", DOG)]
    scores = score_predictions(run, [voc(tmp_path)], classes=["Dog"])
    assert (scores.corloc, scores.recall, scores.images.of_other_classes) == (50, {"dog": 50}, 1)
    with pytest.raises(UsageError, match=r"no class 'dgo'\. It has: cat, dog"):
        score_predictions(run, [tmp_path], classes=["dgo"])


def test_truths_add_up(tmp_path):
    first, second = voc(tmp_path / "a", {"2": {"cat": CAT}}), coco(tmp_path, {"3": {"dog": DOG}})
    scores = score_predictions([found("2.jpg", CAT), found("3.jpg")], [first, second, first])
    assert (scores.corloc, scores.images.scored) == (50, 2)


def test_truth_drawn_on_a_turned_picture_is_counted(tmp_path):
    scores = score_predictions([found("1.jpg", CAT, size=(HEIGHT, WIDTH))], [voc(tmp_path)])
    assert scores.images.of_another_size == 1


def test_class_folders_give_purity(tmp_path):
    truth = pictures(tmp_path / "truth", "a/0.jpg", "a/1.jpg", "b/0.jpg", "b/1.jpg", "b/2.jpg")
    write(truth / "credits.txt", "Photographs of 2020, by us.")
    run = [
        found("a/0.jpg", CAT, category=4),
        found("a/1.jpg", CAT, category=UNCATEGORISED),
        found("b/0.jpg", CAT, category=7),
        found("b/1.jpg", CAT, category=7),
        found("b/2.jpg"),
    ]
    scores = score_predictions(run, [truth])
    assert (scores.purity, scores.categories, scores.corloc, scores.ap50) == (80, 3, None, None)
    with pytest.raises(UsageError, match="Add a `category` column"):
        score_predictions(table(tmp_path, ("a/0.jpg", CAT)), [truth])


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("t/1.xml", "<annotation>", r"1\.xml is not VOC XML"),
        ("t/1.xml", "<annotations/>", "root is <annotations>"),
        ("t/1.xml", "<annotation><object/></annotation>", "lacks a <bndbox>"),
        ("t/1.xml", "<annotation/>", "No image of the run has a true object"),
        ("t/other.xml", "<annotation/>", "no image in common.*'1.jpg'.*'other.xml'"),
        ("t/1.txt", "0 50 50 20 20", r"line 1 has a value outside 0\.\.1"),
        ("t/1.txt", "0 .5 .5 .2 .2\n0 .5 .5 .2", "line 2 is neither a box nor a polygon"),
        ("t/1.txt", "0 .5 .5 .2 .2\n0 half .5 .2 .2", "line 2 is not numbers"),
        ("t/images/1.jpg", "", "Found no truth"),
        ("t.json", "{", "not valid JSON"),
        ("t.json", "[]", "lists no `images`"),
        ("t.json", '[{"image_id": 1, "bbox": [1, 2, -3, 4]}]', r"annotations\.0\.bbox\.2"),
        ("t.json", '{"images": [], "annotations": [{"image_id": 1, "bbox": [1,2,3,4]}]}', "not in"),
        ("t.csv", "", "no header row"),
        ("t.zip", "", "Unpack it"),
        ("t.xml", '<annotations><image name="1.jpg"><box/></image></annotations>', "lacks one of"),
    ],
)
def test_bad_truth_is_named(name, text, cause, tmp_path):
    write(tmp_path / name, text)
    with pytest.raises(UsageError, match=cause):
        score_predictions([found("1.jpg", CAT)], [tmp_path / name.split("/")[0]])


def test_missing_paths_are_named(tmp_path):
    with pytest.raises(UsageError, match="nowhere does not exist"):
        score_predictions([], [tmp_path / "nowhere"])
    with pytest.raises(UsageError, match=r"Cannot read .*nothing\.csv"):
        score_predictions(tmp_path / "nothing.csv", [voc(tmp_path)])


def test_the_published_lost_boxes(shared_data):
    scores = score_predictions(shared_data / "voc/lost_boxes.csv", [shared_data / "voc/truth"])
    assert (scores.corloc, scores.images.scored) == (63.3, 1000)


def test_a_plot_is_refused_before_the_truth_is_read(finished, tmp_path):
    with pytest.raises(UsageError, match="--plot needs"):
        evaluate(finished, tmp_path / "absent.json", plot=tmp_path / "plot.svg")
