"""The main job on a few real photographs that come with scikit-image and scikit-learn.

No object recurs in so few, so the demo also cuts further views from some of them.
"""

import importlib.metadata
import math
import shutil
import tempfile
from pathlib import Path

from PIL import Image, ImageOps

from findling.pipeline.exports.command import export
from findling.pipeline.operations.discover import discover
from findling.pipeline.output.files import claiming
from findling.pipeline.progress import Observer
from findling.pipeline.report.command import report
from findling.storage_schemas.io.locations import Location, local_path

FOLDERS = {"scikit-image": "skimage/data", "scikit-learn": "sklearn/datasets/images"}
SUBJECTS = ("astronaut", "camera", "chelsea", "coffee", "flower", "motorcycle_left")
PHOTOGRAPHS = (*SUBJECTS, "china", "coins", "motorcycle_right", "rocket")
VIEW_ROTATIONS = (-9, 7, -4, 12, 3, -14, 16)
"""Degrees, for each view. Every other one is also mirrored."""


def copy_photographs(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for package, inside in FOLDERS.items():
        installed = importlib.metadata.distribution(package)  # importing either takes a second
        for file in Path(str(installed.locate_file(inside))).iterdir():
            if file.stem in PHOTOGRAPHS:
                shutil.copy(file, folder)
    return folder


def cut_views(photographs: Path) -> None:
    """Write rotated and mirrored views of the subjects, and one near-duplicate."""
    (photographs / "views").mkdir(exist_ok=True)
    with Image.open(photographs / "china.jpg") as photograph:
        photograph.reduce(2).save(photographs / "views" / "china-small.jpg")
    for subject in (file for file in photographs.iterdir() if file.stem in SUBJECTS):
        with Image.open(subject) as photograph:
            for number, degrees in enumerate(VIEW_ROTATIONS, 1):
                view = _rotate_and_crop(photograph, degrees)
                file = photographs / "views" / f"{subject.stem}-{number}.jpg"
                (ImageOps.mirror(view) if number % 2 else view).save(file, quality=90)


def _rotate_and_crop(photograph: Image.Image, degrees: float) -> Image.Image:
    """Rotate, then crop to the largest part of the same aspect ratio with no empty corner."""
    angle, size = math.radians(abs(degrees)), photograph.size
    share = 1 / (math.cos(angle) + max(size) / min(size) * math.sin(angle))
    left, top = (math.ceil(side * (1 - share) / 2) for side in size)
    return ImageOps.crop(photograph.rotate(degrees, Image.Resampling.BICUBIC), (left, top))


def demo(folder: Location = "findling-demo", *, observer: Observer | None = None) -> Path:
    """Leave the photographs, their store and its report in `folder`; return the report's page."""
    root = local_path(folder, "The demo's folder")
    with claiming(root, "demo"):
        images = copy_photographs(root / "images")
        cut_views(images)
    discover(images, root / "store", workers=1, observer=observer)
    return report(root / "store", root / "report")


def prepare() -> None:
    """Fetch the default weights and compile the kernels, for a container or for offline use."""
    with tempfile.TemporaryDirectory(prefix="findling-") as folder:
        images, store = copy_photographs(Path(folder, "images")), Path(folder, "store")
        # These photographs need no tiles, but other collections do.
        discover(images, store, settings={"scale.depth": 1, "tuning.tiles": 0}, workers=0)
        export(store, Path(folder, "objects.json"), shapes="polygons", min_score=0)
        report(store, Path(folder, "report"), max_images=1)
