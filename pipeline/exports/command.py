"""`findling export`: checks what was asked, and hands it to the format's writer."""

import posixpath
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Unpack

from findling.pipeline.exports import coco, table
from findling.pipeline.exports.dataset import VAL_FRACTION, Dataset
from findling.pipeline.exports.labelling_tools import write_cvat, write_label_studio
from findling.pipeline.exports.labels import Shape
from findling.pipeline.exports.training_sets import write_crops, write_voc, write_yolo
from findling.pipeline.options import ExportOptions, takes_options
from findling.pipeline.progress import log
from findling.pipeline.results import results
from findling.storage_schemas.errors import UsageError, unknown
from findling.storage_schemas.io.locations import Location, absolute, refuse_secret


@dataclass(frozen=True)
class Format:
    write: Callable[[Dataset, str], None] | None
    """None for zarr, which holds arrays as they are stored, and not labels."""
    shapes: tuple[Shape, ...]
    """The first is the default."""
    options: tuple[str, ...] = ()


_KEEP = "--keep-metadata"

FORMATS = {
    "coco": Format(coco.write, ("polygons", "masks", "boxes")),
    "yolo": Format(write_yolo, ("boxes", "polygons"), ("--val-fraction", _KEEP)),
    "voc": Format(write_voc, ("boxes",), ("--val-fraction", _KEEP)),
    "cvat": Format(write_cvat, ("boxes", "polygons", "masks"), (_KEEP,)),
    "label-studio": Format(write_label_studio, ("boxes", "polygons"), ("--image-url", _KEEP)),
    "parquet": Format(table.write_parquet, ("masks", "boxes")),
    "csv": Format(table.write_csv, ("boxes",)),
    "counts": Format(table.write_counts, ("boxes",)),
    "crops": Format(write_crops, ("boxes", "masks")),
    "zarr": Format(None, ("masks",), ("--stage",)),
}
_BY_SUFFIX = {".json": "coco", ".xml": "cvat", ".zip": "cvat"}
_BY_SUFFIX |= {f".{name}": name for name in ("parquet", "csv", "zarr")}


@takes_options
def export(store: Location, out: Location, **options: Unpack[ExportOptions]) -> int:
    """Write the objects that score at least `min_score`, and return how many there were.

    `format` is one of `FORMATS`; by default the one that the suffix of `out` suggests. `names` is a
    file that names, merges and drops categories. `shapes` is "boxes", "polygons" or "masks".
    `val_fraction` of the images are held out of training in yolo and voc. `image_url` is where
    Label Studio will find the exported images. With `keep_metadata`, the images that need no
    conversion are copied byte for byte, with any location that they hold. With `stage`, zarr holds
    that stage's arrays instead of the results, and their number is returned.
    """
    address = absolute(out, "The output")
    chosen = _format(options["format"], address)
    shape, names = _shape(chosen, options["shapes"]), options["names"]
    for key, value in options.items():
        flag = f"--{key.replace('_', '-')}"
        formats = [name for name, each in FORMATS.items() if flag in each.options]
        if formats and chosen not in formats and value is not None and value is not False:
            remedy = f"It is for {' and '.join(formats)}."
            raise UsageError(f"{flag} does not apply to {chosen}.", remedy)
    if (write := FORMATS[chosen].write) is None:
        from findling.pipeline.exports import whole_arrays  # xarray is slow to import

        if names is not None or options["min_score"] is not None:
            option = "--min-score" if names is None else "--names"
            raise UsageError(f"{option} does not apply to zarr.", "It holds every candidate.")
        return whole_arrays.write(store, options["stage"], address)
    fraction = VAL_FRACTION if options["val_fraction"] is None else options["val_fraction"]
    if not 0 <= fraction < 1:
        raise UsageError(f"--val-fraction cannot be {fraction}.", "Give a share such as 0.2.")
    refuse_secret(options["image_url"] or "", "--image-url")
    found = results.open(store, names=names)
    least = found.threshold(options["min_score"])
    dataset = Dataset(found, least, shape, fraction, options["image_url"], options["keep_metadata"])
    if names is not None:
        _warn_about_spelling(dataset)
    write(dataset, address)
    if not dataset.written:
        log.warning("No object is left to export. Try a lower --min-score, or drop fewer.")
    return dataset.written


def _format(given: str | None, address: str) -> str:
    if given is None and not (given := _BY_SUFFIX.get(posixpath.splitext(address)[1].lower())):
        remedy = f"Add --format, with one of: {', '.join(FORMATS)}."
        raise UsageError(f"The name {address} does not tell the format.", remedy)
    name = given.strip().lower().replace("_", "-")
    if name not in FORMATS:
        raise unknown("format", given, FORMATS)
    return name


def _shape(format: str, given: str | None) -> Shape:
    shapes = FORMATS[format].shapes
    for shape in shapes:
        if given is None or given.strip().lower() == shape:
            return shape
    raise UsageError(f"--shapes cannot be {given!r} for {format}.", f"Give {' or '.join(shapes)}.")


def _warn_about_spelling(dataset: Dataset) -> None:
    spellings = defaultdict(list)
    for name in dataset.classes.values():
        spellings[name.casefold()].append(name)
    for clash in (" and ".join(names) for names in spellings.values() if len(names) > 1):
        log.warning("%s differ only in letter case, and are not merged.", clash)
