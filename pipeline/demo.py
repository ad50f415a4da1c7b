"""The main job on a few real photographs that come with scikit-image and scikit-learn."""

import importlib.metadata
import shutil
import tempfile
from pathlib import Path

from findling.pipeline.api import discover
from findling.pipeline.output_folder import claiming
from findling.pipeline.outputs import report
from findling.pipeline.progress import Observer
from findling.storage_schemas.locations import Location, local_path

PHOTOGRAPHS = {
    "scikit-image": (
        "skimage/data/astronaut.png",
        "skimage/data/camera.png",
        "skimage/data/chelsea.png",
        "skimage/data/coffee.png",
        "skimage/data/coins.png",
        "skimage/data/motorcycle_left.png",
        "skimage/data/motorcycle_right.png",
        "skimage/data/rocket.jpg",
    ),
    "scikit-learn": ("sklearn/datasets/images/china.jpg", "sklearn/datasets/images/flower.jpg"),
}


def copy_photographs(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for package, names in PHOTOGRAPHS.items():
        installed = importlib.metadata.distribution(package)  # importing either takes a second
        for name in names:
            shutil.copy(str(installed.locate_file(name)), folder)
    return folder


def demo(folder: Location = "findling-demo", *, observer: Observer | None = None) -> Path:
    """Leave the photographs, their store and its report in `folder`; return the report's page."""
    root = local_path(folder, "The demo's folder")
    with claiming(root, "demo"):
        images = copy_photographs(root / "images")
    discover(images, root / "store", workers=1, observer=observer)
    return report(root / "store", root / "report")


def prepare() -> None:
    """Fetch the default weights, and build what a first run would: for images and offline use."""
    with tempfile.TemporaryDirectory(prefix="findling-") as folder:
        discover(copy_photographs(Path(folder, "images")), Path(folder, "store"), workers=0)
