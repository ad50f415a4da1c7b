"""The report's folder, and what may be deleted from it."""

import shutil
from pathlib import Path

from findling.pipeline.output_folder import claiming

PAGE = "index.html"
PICTURES = "pictures"


def claim(folder: Path) -> None:
    """Make `folder` ready, removing an earlier report's own files and nothing else."""
    with claiming(folder, "report"):
        (folder / PAGE).unlink(missing_ok=True)
        if (folder / PICTURES).exists():
            shutil.rmtree(folder / PICTURES)
        (folder / PICTURES).mkdir()
