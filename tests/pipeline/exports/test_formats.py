"""Each format, with awkward names, read by the light readers. See also test_other_readers.py."""

import json
import re
import zipfile
from urllib.parse import unquote
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from PIL import Image
from pyarrow import parquet
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

import findling
from findling.pipeline.exports import labelling_tools, table
from findling.stages.annotations.pairing import pair_names
from findling.stages.annotations.truth import read_truth
from findling.storage_schemas.errors import UsageError
from support import samples
from support.awkward import BLANK, CLASSES, COPY, KEYS, NAMES, TURNED, keys_by_file, read_csv
from support.made_store import File, Thing, write_store

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")

CORNERS = ("x0", "y0", "x1", "y1")


def by_key(rows):
    grouped = {key: [] for key in KEYS}
    for key, value in rows:
        grouped[key].append(value)
    return grouped


@pytest.mark.parametrize("shapes", ["masks", "polygons", "boxes"])
def test_coco(awkward, tmp_path, shapes):
    count = awkward.export(tmp_path / "a.json", shapes=shapes)
    coco = COCO(tmp_path / "a.json")
    assert set(coco.dataset) == {"info", "licenses", "images", "annotations", "categories"}
    assert list(coco.anns) == list(range(1, count + 1))
    assert {id - 2: each["name"] for id, each in coco.cats.items()} == NAMES
    read = {image["file_name"]: coco.imgToAnns[id] for id, image in coco.imgs.items()}

    def label(annotation):
        x, y, width, height = annotation["bbox"]
        return coco.cats[annotation["category_id"]]["name"], (x, y, x + width, y + height)

    awkward.assert_boxes({key: list(map(label, each)) for key, each in read.items()})
    if shapes == "polygons":
        awkward.assert_masks({key: map(coco.annToMask, each) for key, each in read.items()}, 0.9)
        return
    for key, image in awkward.images().items():
        for found, annotation in zip(image.objects, read[key], strict=True):
            assert (annotation["object_id"], annotation["score"]) == (found.id, found.score)
            if shapes == "boxes" or found.box_mask is None:
                assert annotation["segmentation"] == []
            else:
                mask = found.mask(image.width, image.height)
                np.testing.assert_array_equal(coco.annToMask(annotation), mask)
                assert annotation["area"] == mask.sum()


def test_the_default_coco_export_has_polygons_for_loaders_and_the_exact_masks(awkward, tmp_path):
    awkward.export(tmp_path / "a.json")
    by_id = {each["object_id"]: each for each in COCO(tmp_path / "a.json").anns.values()}
    for image in awkward.images().values():
        for found in image.objects:
            annotation, mask = by_id[found.id], found.mask(image.width, image.height)
            polygons = annotation["segmentation"]
            assert isinstance(polygons, list)
            assert min(map(len, polygons)) >= 6
            drawn = coco_mask.merge(coco_mask.frPyObjects(polygons, image.height, image.width))
            assert (coco_mask.decode(drawn) != mask).sum() < 0.1 * mask.sum()
            if found.box_mask is None:
                assert "mask_rle" not in annotation
            else:
                np.testing.assert_array_equal(coco_mask.decode(annotation["mask_rle"]), mask)
                assert annotation["area"] == mask.sum()


def test_min_score_keeps_the_best(awkward, tmp_path):
    awkward.export(tmp_path / "a.csv", min_score=0.87)
    assert {int(row["object_id"]) % 100 for row in read_csv(tmp_path / "a.csv")} == {0, 1}


def test_yolo(awkward, tmp_path):
    awkward.export(tmp_path, format="yolo", val_fraction=0.5)
    description = yaml.safe_load((tmp_path / "data.yaml").read_bytes())
    assert description["names"] == dict(enumerate(CLASSES))
    files = {key: file for file, key in keys_by_file(tmp_path).items()}
    assert len({file.casefold() for file in files.values()}) == len(KEYS)
    sides = {key: file.rpartition("/")[0] for key, file in files.items()}
    assert set(sides.values()) == {description["train"], description["val"]}
    read = {}
    for key, file in files.items():
        text = (tmp_path / file.replace("images", "labels", 1)).with_suffix(".txt").read_text()
        rows = np.array(text.split(), float).reshape(-1, 5)
        centres, sizes = np.hsplit(rows[:, 1:] * (Image.open(tmp_path / file).size * 2), 2)
        boxes = np.hstack([centres - sizes / 2, centres + sizes / 2])
        read[key] = [(description["names"][n], b) for n, b in zip(rows[:, 0], boxes, strict=True)]
    awkward.assert_boxes(read)

    assert (tmp_path / files["a/0.png"]).read_bytes() == (awkward.source / "a/0.png").read_bytes()
    turned = Image.open(tmp_path / files[TURNED])
    assert not turned.getexif()
    assert np.abs(np.asarray(turned, int) - np.asarray(samples.picture(50)[0])).mean() < 4


def test_copies_share_a_side_of_the_split(awkward, tmp_path):
    seen = set()
    for fraction in np.linspace(0.05, 0.95, 5):
        awkward.export(tmp_path, format="yolo", val_fraction=fraction)
        sides = {key: file.split("/")[1] for file, key in keys_by_file(tmp_path).items()}
        assert sides[COPY] == sides[KEYS[0]]
        assert len(list(tmp_path.glob("labels/*/*"))) == len(KEYS)
        seen.add(sides[COPY])
    assert seen == {"train", "val"}


@pytest.mark.parametrize(
    ("copies", "others", "cause"),
    [(34, 16, "their largest group has 34 images"), (0, 22, "chance"), (0, 30, None)],
)
def test_the_split_is_near_its_share_or_says_why_not(tmp_path, caplog, copies, others, cause):
    files = [File(f"copy {number}.jpg", copy_of="board") for number in range(copies)]
    files += [File(f"{number}.jpg") for number in range(others)]
    findling.export(write_store(tmp_path, files, size=(8, 8)), tmp_path / "out", format="yolo")
    held = len(list(tmp_path.glob("out/images/val/*")))
    assert (0.15 <= held / len(files) <= 0.25) == (cause is None)
    assert (f"{held} of {len(files)} images are held out" in caplog.text) == (cause is not None)
    assert (cause or "") in caplog.text


def test_voc(awkward, tmp_path):
    awkward.export(tmp_path, format="voc")
    keys, read = keys_by_file(tmp_path), {}
    for split in ("train", "val"):
        for stem in (tmp_path / f"ImageSets/Main/{split}.txt").read_text().split():
            root = ElementTree.parse(tmp_path / f"Annotations/{stem}.xml")
            picture = Image.open(tmp_path / "JPEGImages" / root.findtext("filename"))
            size = tuple(int(root.findtext(f"size/{side}")) for side in ("width", "height"))
            assert (picture.format, picture.size) == ("JPEG", size)
            read[keys.pop(f"JPEGImages/{stem}.jpg")] = [
                (
                    each.findtext("name"),
                    np.array([int(edge.text) for edge in each.find("bndbox")]) - (1, 1, 0, 0),
                )
                for each in root.findall("object")
            ]
    awkward.assert_boxes(read, tolerance=0.5)


def cvat_boxes(root):
    return {
        image.get("name"): [
            (box.get("label"), [float(box.get(edge)) for edge in ("xtl", "ytl", "xbr", "ybr")])
            for box in image
        ]
        for image in root.iter("image")
    }


def test_cvat(awkward, tmp_path, caplog):
    awkward.export(tmp_path / "a.xml")
    root = ElementTree.parse(tmp_path / "a.xml")
    assert [label.findtext("name") for label in root.iter("label")] == list(NAMES.values())
    awkward.assert_boxes(cvat_boxes(root))
    assert "differ from another only in their suffix" in caplog.text

    awkward.export(tmp_path / "a.zip")
    zipfile.ZipFile(tmp_path / "a.zip").extractall(tmp_path)
    keys = keys_by_file(tmp_path)
    assert all((tmp_path / file).is_file() for file in keys)
    boxes = cvat_boxes(ElementTree.parse(tmp_path / "annotations.xml"))
    awkward.assert_boxes({keys[f"images/{name}"]: each for name, each in boxes.items()})


def test_a_cvat_archive_lists_the_labels_and_attributes_that_its_shapes_need(awkward, tmp_path):
    """CVAT drops an attribute that its label does not declare, and finds images by their names."""
    awkward.export(tmp_path / "a.zip", shapes="masks")
    zipfile.ZipFile(tmp_path / "a.zip").extractall(tmp_path)
    labels = {each["name"]: each for each in json.loads((tmp_path / "labels.json").read_bytes())}
    images = list(ElementTree.parse(tmp_path / "annotations.xml").iter("image"))
    assert {each.get("name") for each in images} == {p.name for p in tmp_path.glob("images/*")}
    shapes = [shape for image in images for shape in image]
    assert {shape.tag for shape in shapes} == {"mask", "box"}
    for shape in shapes:
        label, (score,) = labels[shape.get("label")], shape
        (declared,) = label["attributes"]
        assert (label["type"], declared["name"]) == ("any", score.get("name"))
        assert (declared["input_type"], declared["mutable"]) == ("number", False)
        assert float(declared["values"][0]) < float(score.text) < float(declared["values"][1])


def test_label_studio(awkward, tmp_path, monkeypatch):
    monkeypatch.setattr(labelling_tools, "TASKS_PER_FILE", 6)
    awkward.export(tmp_path, format="label-studio")
    files = [json.loads(path.read_bytes()) for path in tmp_path.glob("tasks*.json")]
    assert sorted(map(len, files)) == [3, 6, 6]
    read = {}
    for task in (task for tasks in files for task in tasks):
        path = re.fullmatch(r"/data/local-files/\?d=([\w/.%~-]+)", task["data"]["image"], re.ASCII)
        percent = np.array(Image.open(tmp_path / unquote(path[1])).size * 2) / 100
        read[task["data"]["key"]] = [
            (
                *v["rectanglelabels"],
                percent * (v["x"], v["y"], v["x"] + v["width"], v["y"] + v["height"]),
            )
            for v in (result["value"] for result in task["predictions"][0]["result"])
        ]
    awkward.assert_boxes(read)
    labels = list(ElementTree.parse(tmp_path / "config.xml").iter("Label"))
    assert [label.get("alias", label.get("value")) for label in labels] == list(NAMES.values())


def test_parquet(awkward, tmp_path, monkeypatch):
    monkeypatch.setattr(table, "ROW_GROUP", 10)
    awkward.export(tmp_path / "a.parquet")
    rows = parquet.read_table(tmp_path / "a.parquet").to_pylist()
    awkward.assert_boxes(by_key((r["key"], (r["name"], [r[c] for c in CORNERS])) for r in rows))
    objects = [found for image in awkward.images().values() for found in image.objects]
    for row, found in zip(rows, objects, strict=True):
        assert (row["object_id"], row["embedding"]) == (found.id, found.embedding.tolist())
        assert (row["mask"] is None) == (found.box_mask is None)
        if row["mask"]:
            size = [row["image_height"], row["image_width"]]
            mask = coco_mask.decode({"size": size, "counts": row["mask"]})
            np.testing.assert_array_equal(mask, found.mask(*size[::-1]))


def csv_boxes(rows):
    assert not any(cell.startswith(tuple("=+-@")) for row in rows for cell in row.values())
    return by_key(
        (r["key"].removeprefix("./"), (r["name"].removeprefix("'"), [float(r[c]) for c in CORNERS]))
        for r in rows
    )


def test_csv(awkward, tmp_path):
    awkward.export(tmp_path / "a.csv")
    awkward.assert_boxes(csv_boxes(read_csv(tmp_path / "a.csv")))


@pytest.mark.parametrize("shapes", ["boxes", "masks"])
def test_crops(awkward, tmp_path, shapes):
    count = awkward.export(tmp_path, format="crops", shapes=shapes)
    rows = read_csv(tmp_path / "crops.csv")
    awkward.assert_boxes(csv_boxes(rows))
    assert len({str(path).casefold() for path in tmp_path.glob("*/*")}) == count
    folders = {(row["name"], row["file"].split("/")[0].casefold()) for row in rows}
    assert len(folders) == len({folder for _, folder in folders}) == len(NAMES)
    image = awkward.images()["a/0.png"]
    crop = Image.open(tmp_path / next(row["file"] for row in rows if row["key"] == image.key))
    assert crop.convert("RGB").tobytes() == samples.picture(5)[0].crop((10, 20, 90, 80)).tobytes()
    if shapes == "masks":
        mask = image.objects[0].mask(image.width, image.height)[20:80, 10:90]
        np.testing.assert_array_equal(crop.getchannel("A"), mask * 255)


def test_names_merge_and_drop_and_unknown_ids_are_reported(awkward, tmp_path, caplog):
    names = {"names": {"4": "dog", "0": "dog", "77": "cat"}, "drop": [6, 8, 10, 12, 14, 16, 99]}
    (tmp_path / "names.json").write_text(json.dumps(names))
    count = awkward.export(tmp_path / "a.json", names=tmp_path / "names.json")
    coco = COCO(tmp_path / "a.json")
    assert {id: each["name"] for id, each in coco.cats.items()} == {2: "dog", 4: "category 2"}
    categories = [o.category for image in awkward.images().values() for o in image.objects]
    assert len(coco.catToImgs[2]) == categories.count(0) + categories.count(4)
    assert count == len(coco.catToImgs[2]) + categories.count(2)
    assert "77 (cat) has never been in this store" in caplog.text


@pytest.mark.parametrize("name", ["a.json", "a.xml", "a.zip", "a.csv", "a.parquet"])
def test_a_file_replaces_only_its_own_kind(awkward, tmp_path, name):
    out = tmp_path / name
    assert awkward.export(out, min_score=1) == 0
    assert awkward.export(out) == 3 * len(set(KEYS) - {BLANK})
    if name == "a.parquet":
        parquet.write_table(parquet.read_table(out).slice(3), out)
    elif name == "a.csv":
        out.write_bytes(out.read_bytes().replace(b'"', b""))  # as a spreadsheet saves it
    else:
        out.write_bytes(out.read_bytes()[1:-1])
    theirs = out.read_bytes()
    with pytest.raises(UsageError, match="not an earlier findling export"):
        awkward.export(out)
    assert out.read_bytes() == theirs


@pytest.mark.parametrize(("format", "part"), [("yolo", ""), ("yolo", "labels"), ("voc", "")])
def test_a_dataset_serves_as_truth_although_its_files_were_renamed(awkward, tmp_path, format, part):
    awkward.export(tmp_path / "out", format=format)
    awkward.export(tmp_path / "a.csv")
    for predictions in (awkward.store, tmp_path / "a.csv")[: 2 if format == "voc" else 1]:
        scores = findling.evaluate(predictions, tmp_path / "out" / part)
        assert (scores.images.scored, scores.ap50) == (len(KEYS), pytest.approx(100))


@pytest.mark.parametrize(
    ("format", "name", "shapes"),
    [
        ("coco", "a.json", None),
        ("csv", "a.csv", None),
        ("cvat", "a.xml", "polygons"),
        ("cvat", "a.zip", "masks"),
        ("yolo", "out", None),
        ("voc", "out", None),
    ],
)
def test_an_export_is_read_back_with_its_names_and_keys(awkward, tmp_path, format, name, shapes):
    awkward.export(path := tmp_path / name, format=format, shapes=shapes)
    if name == "a.zip":
        zipfile.ZipFile(path).extractall(tmp_path)
        path = tmp_path / "annotations.xml"
    truth, images, read = read_truth([path]), awkward.images(), {BLANK: []}
    for at, to in pair_names([image.key for image in truth], KEYS).items():
        image = images[KEYS[to]]
        boxes = truth[at].pixel_boxes((image.width, image.height))
        read[image.key] = list(zip(truth[at].classes, boxes, strict=True))
    awkward.assert_boxes(read, tolerance=0.5)


def test_every_table_has_each_masks_area_and_centroid(awkward, tmp_path):
    expected = []
    for image in awkward.images().values():
        for found in image.objects:
            ys, xs = np.nonzero(found.mask(image.width, image.height))
            x0, y0, x1, y1 = found.box
            of_box = ((x1 - x0) * (y1 - y0), (x0 + x1) / 2, (y0 + y1) / 2)
            of_mask = (len(xs), xs.mean() + 0.5, ys.mean() + 0.5)
            expected.append(of_box if found.box_mask is None else of_mask)
    for name, format in (("a.csv", None), ("a.parquet", None), ("crops", "crops")):
        awkward.export(tmp_path / name, format=format)
    for rows in (
        read_csv(tmp_path / "a.csv"),
        read_csv(tmp_path / "crops/crops.csv"),
        parquet.read_table(tmp_path / "a.parquet").to_pylist(),
        findling.open(awkward.store).objects().to_dict("records"),
    ):
        measures = [[float(row[c]) for c in ("area", "centroid_x", "centroid_y")] for row in rows]
        np.testing.assert_allclose(measures, expected, atol=0.0051)


def test_counts_have_a_row_for_each_image_and_category(tmp_path):
    things = (Thing(0), Thing(1), Thing(2), Thing(3), Thing(4, score=0.1), Thing(5, score=0.1))
    store = write_store(tmp_path, [File("=a.jpg", things), File("b.jpg")])
    names = {"names": {0: "=cat", 1: "=cat", 4: "rare"}, "drop": [2]}
    (tmp_path / "names.json").write_text(json.dumps(names))
    for _ in range(2):  # the second replaces the first
        findling.export(store, tmp_path / "n.csv", format="counts", names=tmp_path / "names.json")
    assert [list(row.items()) for row in read_csv(tmp_path / "n.csv")] == [
        [("key", key), ("name", name), ("count", count)]
        for key, counts in (("./=a.jpg", "210"), ("b.jpg", "000"))
        for name, count in zip(("'=cat", "category 3", "rare"), counts, strict=True)
    ]
