"""Stores as a release made them, with what that release read from them.

To pin a release, run `python -m support.release releases/format-N.tar.xz` in tests/, with that
release installed. The pictures are made up. The default method has its real weights; LOD as
published has a tiny untrained network.
"""

import json
import os
import shutil
import sys
import tarfile
from dataclasses import asdict
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import findling
from findling.storage_schemas.fingerprint import fingerprint
from support import planted, samples

ARCHIVES = sorted((Path(__file__).parents[1] / "releases").glob("*.tar.xz"))
METHODS = ("lod", "lod-paper", "context")
MADE_IN = "/tmp/findling-release"
"""Stores record where their source is, so `unpack` replaces this."""
EXPORTS = {
    "objects.csv": {"min_score": 0},
    "objects.parquet": {"min_score": 0},
    "masks.json": {"shapes": "masks"},
    "boxes.xml": {},
    "yolo": {"format": "yolo", "val_fraction": 0},
}


def shapes_picture(number):
    """Return a ball, a framed window or a striped tent, on a mottled ground."""
    random = np.random.default_rng(number)
    ground = random.normal((150, 160, 140), 6, (15, 20, 3)).astype(np.uint8)
    image = Image.fromarray(ground).resize((200, 150), Image.Resampling.BICUBIC)
    draw, side = ImageDraw.Draw(image), int(random.integers(55, 80))
    x, y = int(random.integers(10, 190 - side)), int(random.integers(10, 140 - side))
    box = (x, y, x + side, y + side)
    if number % 3 == 0:
        draw.ellipse(box, (220, 40, 40), "black", 2)
        draw.ellipse((x + 12, y + 10, x + 26, y + 22), "white")
    elif number % 3 == 1:
        draw.rectangle(box, (120, 190, 250), (90, 50, 20), 6)
        draw.line((x + side // 2, y, x + side // 2, y + side), (90, 50, 20), 4)
        draw.line((x, y + side // 2, x + side, y + side // 2), (90, 50, 20), 4)
    else:
        for step, inset in enumerate(range(0, side // 2, 7)):
            corners = [(x + inset, y + side), (x + side // 2, y), (x + side - inset, y + side)]
            draw.polygon(corners, ("yellow", "navy")[step % 2])
    return image


def write_shapes(folder, numbers):
    folder.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        shapes_picture(number).save(folder / f"{number:02d}.jpg", quality=80)


def _make_lod(source, store):
    """Grown with a removal, named, and then grown again frozen."""
    write_shapes(source, range(3, 14))
    (source / "broken.jpg").write_bytes(b"not a picture")
    (source / "notes.txt").write_text("not an image")
    findling.discover(source, store, settings={"features.cells": 240}, workers=0)
    write_shapes(source, [0, 1, 2])
    (source / "05.jpg").unlink()
    findling.resume(store, workers=0)
    findling.clean(store)
    results = findling.open(store)
    first, second, *_ = (int(each) for each in results.categories().index if each >= 0)
    revision = int(results.snapshot.table("categories", "ledger").total("revision"))
    names = {"names": {first: "étoile", second: "=knight"}, "drop": [-1]}
    (source.parent / "names.json").write_text(json.dumps(names | {"revision": f"{revision:012x}"}))
    write_shapes(source, [14, 15])
    findling.resume(store, frozen=True, workers=0)
    findling.clean(store)


def _make_lod_paper(source, store):
    settings = {
        "features.supervised_model": samples.write_tiny_vgg(source.parent / "vgg"),
        "proposals.most": 20,
        "descriptors.components": 8,
        "neighbours.count": 4,
        "matching.entries": 50,
    }
    samples.write_pictures(source, range(8))
    findling.discover(source, store, method="lod-paper", settings=settings, workers=0)


def _make_context(source, store):
    planted.write_collection(source, 6)
    for path in sorted(source.iterdir()):
        Image.open(path).save(path.with_suffix(".jpg"), quality=85)
        path.unlink()
    # With this ridge the whitening is diagonal, and takes no space; otherwise it takes 4 MB.
    settings = planted.SMALL_RUN | {"whitening.ridge": 1e29}
    settings |= {"seeds.count": 8, "stuff.components": 2}
    findling.discover(source, store, method="context", settings=settings, workers=0)


def names_file(folder):
    return path if (path := folder / "names.json").exists() else None


def export_all(folder, out):
    out.mkdir()
    for name, options in EXPORTS.items():
        findling.export(folder / "store", out / name, names=names_file(folder), **options)


def readings(folder):
    """Return what status, inspect and search say, as JSON would hold it."""
    store, results = folder / "store", findling.open(folder / "store")
    status, key = findling.status(store), results.objects(0).key.iloc[0]
    arrays = {
        f"{stage.name}/{one.name}/{array.name}": array.shape
        for stage in findling.inspect(store)
        for one in stage.rounds
        for array in one.arrays
    }
    matches = findling.search(store, key, count=5, names=names_file(folder))
    found = {
        "status": status.model_dump(include={"method", "state", "images", "frozen", "files"}),
        "units": findling.verify(store).units,
        "arrays": arrays,
        "search": [asdict(match) for match in matches],
    }
    return json.loads(json.dumps(found))


def unpack(archive, folder):
    """Extract the stores, and point each at its pictures, with none of findling's writers."""
    with tarfile.open(archive) as packed:
        packed.extractall(folder, filter="data")
    for path in folder.glob("*/store/zarr.json"):
        here = json.dumps(str(folder))[1:-1]
        group = json.loads(path.read_text().replace(MADE_IN, here))
        group["attributes"]["checksum"] = fingerprint(group["attributes"]["findling"])
        path.write_text(json.dumps(group))
    return folder


def _anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main(archive):
    os.mkdir(MADE_IN)
    try:
        with tarfile.open(archive, "x:xz") as packed:
            makers = (_make_lod, _make_lod_paper, _make_context)
            for method, make in zip(METHODS, makers, strict=True):
                folder = Path(MADE_IN, method)
                make(folder / "images", folder / "store")
                export_all(folder, folder / "exported")
                shutil.rmtree(folder / "exported/yolo/images")
                (folder / "readings.json").write_text(json.dumps(readings(folder), indent=1))
                packed.add(folder, method, filter=_anonymous)
    finally:
        shutil.rmtree(MADE_IN)


if __name__ == "__main__":
    main(sys.argv[1])
