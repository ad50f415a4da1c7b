"""A small collection whose files and categories have the names that break exports."""

import csv
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

import findling
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.instances import Instances
from findling.storage_schemas.schemas import common as arrays
from findling.storage_schemas.schemas.spec import pack
from findling.storage_schemas.units import TaskOutput, write_unit
from support import samples

PLAIN_KEYS = [
    "=1+1.jpg",
    '"><b>.jpg',
    "l'església #1.JPG",
    "a/0.jpg",
    "b/0.jpg",
    "a/0.png",
    "a_0.jpg",
    "Case.jpg",
    "case.jpg",
    "images/a, b & c;d%20.webp",
    "two\nlines.jpg",
    "nul.png",
]
TURNED, COPY, BLANK = "turned.jpg", "z copy.jpg", "blank.png"
KEYS = [*PLAIN_KEYS, TURNED, COPY, BLANK]
_NAMES = ["no", "../up: #1", "=SUM(1)", "Dog", "dog", '<b>&"é"', "$5", "crops.csv", "1e3"]
NAMES = {2 * number: name for number, name in enumerate(_NAMES)}
CLASSES = ["uncategorised", *(NAMES.get(each, f"category {each}") for each in range(17))]

_DISC = np.hypot(*np.mgrid[-7.5:8, -7.5:8]) < 8
_TWO_PARTS = np.array([[1, 1, 0, 0, 0], [1, 0, 0, 0, 0], [0, 0, 0, 1, 1], [0, 0, 1, 1, 1]], bool)


@dataclass(frozen=True)
class Collection:
    source: Path
    store: Path
    names: Path

    def export(self, out, **options):
        return findling.export(self.store, out, **({"names": self.names} | options))

    def images(self):
        return {image.key: image for image in findling.open(self.store).images()}

    def assert_boxes(self, read, tolerance=0.02):
        """`read` has each key's list of (name, box), in order."""
        assert sorted(read) == sorted(KEYS)
        for key, image in self.images().items():
            assert [name for name, _ in read[key]] == [NAMES[o.category] for o in image.objects]
            boxes = [box for _, box in read[key]]
            np.testing.assert_allclose(boxes, [o.box for o in image.objects], atol=tolerance)

    def assert_masks(self, read, overlap=1.0):
        """`read` has each key's list of full-size masks, in order."""
        assert sorted(read) == sorted(KEYS)
        for key, image in self.images().items():
            for found, mask in zip(image.objects, read[key], strict=True):
                true, mask = found.mask(image.width, image.height), np.asarray(mask, bool)
                assert (true & mask).sum() >= overlap * (true | mask).sum()


def write_collection(folder, settings):
    source = folder / "source"
    for number, key in enumerate(PLAIN_KEYS):
        (source / key).parent.mkdir(parents=True, exist_ok=True)
        samples.picture(number)[0].save(source / key)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    samples.picture(50)[0].rotate(90, expand=True).save(source / TURNED, exif=exif, quality=95)
    shutil.copy(source / KEYS[0], source / COPY)
    Image.new("RGB", (40, 30), "white").save(source / BLANK)
    (source / "empty.jpg").touch()
    findling.discover(source, folder / "store", settings=settings, workers=0)
    _plant_objects(folder / "store")
    (folder / "names.json").write_text(json.dumps({"names": NAMES}))
    return Collection(source, folder / "store", folder / "names.json")


def _plant_objects(store):
    """Give each image but the blank one a disc, an object in two parts, and one with no mask."""
    snapshot = Snapshot.of(store)
    images = {image.id: image for image in findling.open(store).images() if image.key != BLANK}
    objects, categories = [], []
    for id in range(snapshot.catalog.rows(arrays.KEY)):
        count = 3 * (id in images)
        width, height = (images[id].width, images[id].height) if count else (0, 0)
        boxes = np.array([(10, 20, 90, 80), (40, 0, width, 100), (0.5, 60.25, 70.75, height)])
        parts = boxes, np.array([0.95, 0.9, 0.85]), [_DISC, _TWO_PARTS, None], np.eye(8)
        objects.append(Instances(*(part[:count] for part in parts)).to_arrays())
        categories += [list(NAMES)[(id + rank) % len(NAMES)] for rank in range(count)]
    planted = {"objects": pack(objects), "categories": {arrays.CATEGORY: np.array(categories)}}
    for stage, content in planted.items():
        manifest = snapshot.manifest(stage)
        (real,) = units = manifest.rounds[stage].units
        units[0] = write_unit(
            snapshot.store.files, real.path.rpartition("-")[0], TaskOutput(content), 0
        )
        snapshot.store.write_manifest(manifest)


def read_csv(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def keys_by_file(folder):
    rows = read_csv(folder / "images.csv")
    return {row["file"]: row["key"].removeprefix("./") for row in rows}


def keys_by_stem(folder):
    return {Path(file).stem: key for file, key in keys_by_file(folder).items()}
