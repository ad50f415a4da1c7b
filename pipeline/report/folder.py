"""The report's folder: whose it is, and what may be deleted from it."""

import shutil
from pathlib import Path

from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.locations import OUTPUT_MARKER

PAGE = "index.html"
PICTURES = "pictures"
_KIND = b"report\n"


def claim(folder: Path) -> None:
    """Make `folder` ready, removing an earlier report's own files and nothing else."""
    marker = folder / OUTPUT_MARKER
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()) and not (marker.is_file() and marker.read_bytes() == _KIND):
            raise UsageError(
                f"{folder} is not empty, and is not an earlier findling report.",
                "Choose a new or an empty folder.",
            )
        marker.write_bytes(_KIND)
        (folder / PAGE).unlink(missing_ok=True)
        if (folder / PICTURES).exists():
            shutil.rmtree(folder / PICTURES)
        (folder / PICTURES).mkdir()
    except OSError as error:
        raise UsageError(
            f"Cannot write the report to {folder}: {error.strerror or error}.",
            "Choose a folder that you may write to.",
        ) from None
