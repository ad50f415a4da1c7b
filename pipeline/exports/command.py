"""`findling export`: checks what was asked, and hands it to the format's writer."""

import posixpath
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from findling.pipeline.exports import coco, crops, cvat, label_studio, table, voc, yolo
from findling.pipeline.exports.dataset import VAL_FRACTION, Dataset
from findling.pipeline.exports.labels import Shape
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
    suffixes: tuple[str, ...] = ()
    """File suffixes that select this format when --format is not given."""
    options: tuple[str, ...] = ()


_KEEP = "--keep-metadata"

FORMATS = {
    "coco": Format(coco.write, ("polygons", "masks", "boxes"), (".json",)),
    "yolo": Format(yolo.write, ("boxes", "polygons"), options=("--val-fraction", _KEEP)),
    "voc": Format(voc.write, ("boxes",), options=("--val-fraction", _KEEP)),
    "cvat": Format(cvat.write, ("boxes", "polygons", "masks"), (".xml", ".zip"), (_KEEP,)),
    "label-studio": Format(
        label_studio.write, ("boxes", "polygons"), options=("--image-url", _KEEP)
    ),
    "parquet": Format(table.write_parquet, ("masks", "boxes"), (".parquet",)),
    "csv": Format(table.write_csv, ("boxes",), (".csv",)),
    "counts": Format(table.write_counts, ("boxes",)),
    "crops": Format(crops.write, ("boxes", "masks")),
    "zarr": Format(None, ("masks",), (".zarr",), ("--stage",)),
}


def export(
    store: Location,
    out: Location,
    *,
    format: str | None = None,
    names: Location | None = None,
    min_score: float | None = None,
    shapes: str | None = None,
    val_fraction: float | None = None,
    image_url: str | None = None,
    keep_metadata: bool = False,
    stage: str | None = None,
) -> int:
    """Write the objects that score at least `min_score`, and return how many there were.

    `format` is one of `FORMATS`; by default the one that the suffix of `out` suggests. `names` is a
    file that names, merges and drops categories. `shapes` is "boxes", "polygons" or "masks".
    `val_fraction` of the images are held out of training in yolo and voc. `image_url` is where
    Label Studio will find the exported images. With `keep_metadata`, the images that need no
    conversion are copied byte for byte, with any location that they hold. With `stage`, zarr holds
    that stage's arrays instead of the results, and their number is returned.
    """
    address = absolute(out, "The output")
    chosen = _format(format, address)
    shape = _shape(chosen, shapes)
    given = {"--val-fraction": val_fraction, "--image-url": image_url, _KEEP: keep_metadata or None}
    for option, value in (given | {"--stage": stage}).items():
        if value is not None and option not in FORMATS[chosen].options:
            formats = " and ".join(name for name, each in FORMATS.items() if option in each.options)
            raise UsageError(f"{option} does not apply to {chosen}.", f"It is for {formats}.")
    if (write := FORMATS[chosen].write) is None:
        from findling.pipeline.exports import whole_arrays  # xarray is slow to import

        if names is not None or min_score is not None:
            option = "--min-score" if names is None else "--names"
            raise UsageError(f"{option} does not apply to zarr.", "It holds every candidate.")
        return whole_arrays.write(store, stage, address)
    fraction = VAL_FRACTION if val_fraction is None else val_fraction
    if not 0 <= fraction < 1:
        raise UsageError(f"--val-fraction cannot be {fraction}.", "Give a share such as 0.2.")
    refuse_secret(image_url or "", "--image-url")
    found = results.open(store, names=names)
    dataset = Dataset(found, found.threshold(min_score), shape, fraction, image_url, keep_metadata)
    if names is not None:
        _warn_about_spelling(dataset)
    write(dataset, address)
    if not dataset.written:
        log.warning("No object is left to export. Try a lower --min-score, or drop fewer.")
    return dataset.written


def _format(given: str | None, address: str) -> str:
    if given is None:
        suffix = posixpath.splitext(address)[1].lower()
        for name, each in FORMATS.items():
            if suffix in each.suffixes:
                return name
        raise UsageError(
            f"The name {address} does not tell the format.",
            f"Add --format, with one of: {', '.join(FORMATS)}.",
        )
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
