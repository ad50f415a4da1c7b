"""Reads `images.csv`, which says what each image is called in an export."""

from itertools import zip_longest
from pathlib import Path, PurePosixPath

from findling.stages.sources.delimited import read_rows
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.io.locations import OUTPUT_MARKER

IMAGE_LIST = "images.csv"


def source_keys(folder: Path) -> dict[str, str]:
    """Return each image's key by its stem in the export that `folder` is part of, if any."""
    for place in (folder, *folder.resolve().parents[:2]):
        if (place / OUTPUT_MARKER).is_file() and (path := place / IMAGE_LIST).is_file():
            try:
                with path.open(encoding="utf-8-sig", newline="") as file:
                    rows = [row for _, row in read_rows(file, str(path), ",", padding="") if row]
                images = (dict(zip_longest(rows[0], row, fillvalue="")) for row in rows[1:])
                return {PurePosixPath(image["file"]).stem: image["key"] for image in images}
            except (OSError, ValueError, KeyError, UsageError):
                raise UsageError(
                    f"{path} is not as findling exported it.", "Restore it, or remove it."
                ) from None
    return {}
