"""Truth and predictions that must give the right score or a message, never a wrong score."""

import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask
from typer.testing import CliRunner

import findling
from findling.pipeline.cli import app
from support.made_store import File, Thing, write_store

BOX = "0 0.5 0.5 0.6 0.6"
POINTS = " 0.45 0.35 0.55 0.35 0.5 0.45"
CORNERS = "0 0.5 0.2 0.8 0.5 0.5 0.8 0.2 0.5"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def coco(path, *annotations, keys=("a.jpg",)):
    images = [
        {"id": number, "file_name": key, "width": 100, "height": 100}
        for number, key in enumerate(keys)
    ]
    rows = [{"image_id": 0, "bbox": [20, 20, 60, 60]} | each for each in annotations]
    return write(path, json.dumps({"images": images, "annotations": rows}))


@pytest.fixture
def run(tmp_path):
    return coco(tmp_path / "run.json", {})


def yolo(folder, row, description=None, name="a"):
    write(folder / f"truth/labels/{name}.txt", row)
    if description:
        write(folder / "truth/data.yaml", description)
    return folder / "truth"


@pytest.mark.parametrize(
    ("row", "description"),
    [
        (BOX + POINTS, "kpt_shape: [3, 2]\nnames: [cat]"),
        (BOX + POINTS + " 0.9", "kpt_shape: [3, 2]"),
        (BOX + POINTS, "task: pose"),
        (BOX + " 0.45 0.35 2 0.55 0.35 2 0.5 0.45 2", "kpt_shape: [3, 3]\nnames: [cat]"),
        (BOX + " 0.45 0.35 2 0 0 0", None),
        (BOX + " 0.91", None),
        ("0.000e+00 5.000e-01 5.000e-01 6.000e-01 6.000e-01", None),
        ("0.0 5E-1 +.5 6E-1 0.6 9.1E-1", None),
        ("0 0,5 0,5 0,6 0,6", None),
        ("0;0,5;0,5;0,6;0,6;0,91", None),
        ("0,0.5,0.5, 0.6, 0.6", None),
        (CORNERS, None),
        (CORNERS + " 0.91", None),
        ("0 0.2 0.2 0.8 0.3 0.5 0.8 0.91", None),
        ("0 0.5 0.5 0.8 0.8 0.2 0.8 0.3 0.2", "task: segment"),
    ],
)
def test_every_kind_of_yolo_row_gives_its_box(row, description, run, tmp_path):
    assert findling.evaluate(run, yolo(tmp_path, row, description)).odap == 100


@pytest.mark.parametrize(
    ("row", "description", "cause"),
    [
        (BOX + POINTS, None, "could be a polygon.*task: pose"),
        (BOX + " 0.45 0.35 0.9 0.55 0.35 0.8", None, "could be a polygon"),
        (BOX + " 0.91 1", None, "could be a polygon"),
        (BOX + POINTS, "kpt_shape: [17, 3]", "6 numbers after its box.*51"),
        (BOX + " 45", None, "ends in 45"),
        (BOX, "kpt_shape: three", "no readable `kpt_shape`"),
    ],
)
def test_doubtful_yolo_rows_are_refused(row, description, cause, run, tmp_path):
    with pytest.raises(findling.UsageError, match=cause):
        findling.evaluate(run, yolo(tmp_path, row, description))


def test_a_class_is_one_however_its_accents_are_stored(run, tmp_path):
    truth = yolo(tmp_path, BOX, "names: [cafe\u0301]")
    assert findling.evaluate(run, truth, classes=["caf\u00e9"]).recall == {"caf\u00e9": 100}


def test_labels_named_like_a_licence_are_read(tmp_path):
    run = coco(tmp_path / "run.json", {}, keys=["license_plate_1.jpg"])
    assert findling.evaluate(run, yolo(tmp_path, BOX, name="license_plate_1")).corloc == 100


def test_crowds_are_reported_and_can_be_counted(tmp_path):
    keys, crowd = ["a.jpg", "b.jpg"], {"image_id": 1, "iscrowd": 1}
    run = coco(tmp_path / "run.json", {}, {"image_id": 1}, keys=keys)
    truth = coco(tmp_path / "truth.json", {}, crowd, keys=keys)

    def output(*options):
        return CliRunner().invoke(app, ["evaluate", str(run), f"--truth={truth}", *options]).stdout

    assert "1 annotation(s) with `iscrowd` 1 were left out" in output()
    left_out, counted = (json.loads(output("--json", *more)) for more in ([], ["--count-crowds"]))
    assert (left_out["corloc"], left_out["crowds_left_out"]) == (50, 1)
    assert "--count-crowds" in left_out["notes"][0]
    assert (counted["corloc"], counted["crowds_left_out"], counted["notes"]) == (100, 0, [])
    assert findling.evaluate(truth, run).crowds_left_out == 1
    assert findling.evaluate(truth, run, count_crowds=True).corloc == 100
    coco(truth, crowd, keys=keys)
    for classes in ([], ["object"]):
        with pytest.raises(findling.UsageError, match=r"1 annotation.*--count-crowds"):
            findling.evaluate(run, truth, classes=classes)


def test_a_rotated_box_counts_as_the_box_around_it(tmp_path):
    run = coco(tmp_path / "run.json", {"bbox": [45, 20, 10, 60]})
    truth = coco(tmp_path / "t.json", {"bbox": [20, 45, 60, 10], "attributes": {"rotation": 90}})
    voc = write(
        tmp_path / "voc/a.xml",
        "<annotation><object><bndbox><xmin>21</xmin><ymin>46</ymin><xmax>80</xmax><ymax>55</ymax>"
        "</bndbox><attributes><attribute><name>rotation</name><value>90.0</value></attribute>"
        "</attributes></object></annotation>",
    )
    assert [findling.evaluate(run, each).odap for each in (truth, voc.parent)] == [100, 100]


def test_cvats_shapes_count_as_the_boxes_around_them(run, tmp_path):
    parts = '<polygon group_id="1" points="20,20;30,20;30,30"/>'
    parts += '<mask group_id="1" left="70" top="70" width="10" height="10"/><tag label="x"/>'
    for shapes in (
        parts,
        '<ellipse cx="50" cy="50" rx="30" ry="30"/>',
        '<box xtl="20" ytl="20" xbr="80,0" ybr="8e1" rotation="90"/>',
    ):
        image = f'<image name="a.jpg" width="100" height="100">{shapes}</image>'
        truth = write(tmp_path / "a.xml", f"<annotations>{image}</annotations>")
        scores = findling.evaluate(run, truth)
        assert (scores.odap, len(scores.notes)) == (100, shapes == parts)


def test_doubts_are_noted(run, tmp_path):
    def notes(predictions, truth):
        return " ".join(findling.evaluate(predictions, truth).notes)

    corners = coco(tmp_path / "corners.json", {"bbox": [50, 50, 90, 90]})
    assert "true boxes that reach far outside" in notes(run, corners)
    assert "predicted boxes that reach far outside" in notes(corners, run)
    assert "same `score`, or none" in notes(coco(tmp_path / "two.json", {}, {}), run)
    assert "taken as a confidence" in notes(run, yolo(tmp_path, BOX + " 0.5"))
    table = write(tmp_path / "run.csv", "image,x0,y0,x1,y1\na.jpg,1,1,9,9\nb (1).jpg,1,1,9,9")
    said = notes(table, coco(tmp_path / "truth.json", {}, keys=["a.jpg", "b.jpg"]))
    assert "were not scored, such as 'b (1).jpg'" in said
    assert "count as misses, such as 'b.jpg'" in said


def test_other_units_are_refused(run, tmp_path):
    with pytest.raises(findling.UsageError, match="no coordinate is above 1"):
        findling.evaluate(run, coco(tmp_path / "truth.json", {"bbox": [0.2, 0.2, 0.6, 0.6]}))
    table = write(tmp_path / "run.csv", "image,x,y,w,h,angle\na.jpg,20,20,60,60,30")
    with pytest.raises(findling.UsageError, match="line 2: angle is not 0"):
        findling.evaluate(table, run)


def test_splits_are_not_taken_for_classes(run, tmp_path):
    for key in ("train/a.jpg", "valid/b.jpg"):
        write(tmp_path / "truth" / key, "")
    with pytest.raises(findling.UsageError, match="not classes: train, valid"):
        findling.evaluate(run, tmp_path / "truth")
    coco(tmp_path / "truth/train/labels.json", {})
    with pytest.raises(findling.UsageError, match=r"Give .*labels\.json"):
        findling.evaluate(run, tmp_path / "truth")


def _runs(mask):
    runs = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    return runs | {"counts": runs["counts"].decode()}


def test_the_exact_mask_is_scored_until_its_polygons_are_corrected(tmp_path):
    frame, half = np.zeros((2, 100, 100), bool)
    frame[20:80, 20:80] = half[20:80, 20:45] = True
    frame[24:76, 24:76] = False

    def both_ways(right, mask):
        polygon = [20, 20, right, 20, right, 80, 20, 80]
        export = coco(tmp_path / "a.json", {"segmentation": [polygon], "mask_rle": _runs(frame)})
        other = coco(tmp_path / "b.json", {"segmentation": _runs(mask)})
        return [findling.evaluate(*pair).mask_ap50 for pair in ((export, other), (other, export))]

    assert both_ways(80.5, frame) == [100, 100]
    assert both_ways(45, half) == [100, 100]
    assert both_ways(99, frame) == [0, 0]


def test_the_default_export_scores_as_its_store(tmp_path):
    ring = np.abs(np.hypot(*np.ogrid[-1:1:24j, -1:1:24j]) - 0.9) < 0.1
    store = write_store(tmp_path, [File("a.jpg", (Thing(0, mask=ring),))])
    findling.export(store, tmp_path / "labels.json")
    numbers = findling.open(store).mask(0).astype(np.uint8)
    (tmp_path / "masks").mkdir()
    Image.fromarray(numbers).save(tmp_path / "masks/a.png")
    assert findling.evaluate(tmp_path / "labels.json", tmp_path / "masks").mask_ap50 == 100
    assert findling.evaluate(store, tmp_path / "labels.json").mask_ap50 == 100


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(20))
DEEP = {
    "flow": ("data.yaml", "names: " + "[" * 5000 + "]" * 5000, "nested too deeply"),
    "block": ("data.yaml", "names:\n" + "- " * 5000 + "x", "nested too deeply"),
    "aliases": ("data.yaml", BOMB + "names: *a20", "no readable `names`"),
    "xml": ("a.xml", f"<annotation>{'<a>' * 5000}{'</a>' * 5000}</annotation>", "a true object"),
    "json": ("a.json", "[" * 100_000 + "]" * 100_000, "nested too deeply"),
    "digits": ("a.json", "[" + "1" * 5000 + "]", "not valid JSON"),
}


@pytest.mark.parametrize("kind", DEEP)
def test_endless_nesting_is_refused(kind, run, tmp_path):
    name, text, cause = DEEP[kind]
    path = write(yolo(tmp_path, BOX) / name, text)
    with pytest.raises(findling.UsageError, match=cause):
        findling.evaluate(run, path if path.suffix == ".json" else path.parent)
