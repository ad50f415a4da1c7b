"""The report's folder, and what may be deleted from it."""

import contextlib
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from findling.pipeline.output.files import DRAFT, claiming, keep_access

PAGE = "index.html"
PICTURES = "pictures"
DETAILS = "details.js"
"""Lies among the pictures, and like them is loaded only when a view needs it."""

_OWN_PICTURE = re.compile(rf"(method-|zoomed-)?\d+\.jpg|\d+\.webp|{re.escape(DETAILS)}")


@contextlib.contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """Yield a folder to fill, which then replaces an earlier report's own files and no others.

    If the block fails, the earlier report stays as it was.
    """
    draft = folder / DRAFT
    with claiming(folder, "report"):
        shutil.rmtree(draft, ignore_errors=True)
        try:
            draft.mkdir(0o700)  # the files that these replace may be private
            (draft / PICTURES).mkdir()
            yield draft
            made = [*(draft / PICTURES).iterdir(), draft / PAGE]
            for file in made:
                keep_access(folder / file.relative_to(draft), file)
            (folder / PICTURES).mkdir(exist_ok=True)
            (folder / PAGE).unlink(missing_ok=True)
            for file in list((folder / PICTURES).iterdir()):
                if _OWN_PICTURE.fullmatch(file.name):
                    file.unlink()
            for file in made:
                file.replace(folder / file.relative_to(draft))
        finally:
            shutil.rmtree(draft, ignore_errors=True)
