"""File names that are valid and distinct on any file system, in URLs and in lists of stems."""

import posixpath
import re
import unicodedata
from collections.abc import Iterable, Mapping

import numpy as np

from findling.pipeline.snapshot.objects import FoundImage
from findling.stages.decoding.images import IMAGE_SUFFIXES
from findling.storage_schemas.fingerprint import hash64

MAX_BYTES = 150

_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


def sanitise(text: str) -> str:
    """Keep letters, digits, and inner dots and dashes; anything else, `/` too, becomes `_`."""
    text = unicodedata.normalize("NFC", text)
    # Combining marks belong to their letters, but `\w` leaves them out.
    kept = re.sub(r"[^-.\w]", lambda c: c[0] if unicodedata.category(c[0])[0] == "M" else "_", text)
    name = kept.encode()[-MAX_BYTES:].decode(errors="ignore")
    name = re.sub(r"^[-.]|\.$|^$", "_", name)
    return f"_{name}" if _WINDOWS_DEVICE.fullmatch(name) else name


def folded(name: str) -> str:
    """Return the form in which a case-insensitive file system compares a name."""
    return unicodedata.normalize("NFD", name).upper().casefold()


def _stem(key: str) -> str:
    stem, suffix = posixpath.splitext(key)
    return sanitise(stem if suffix.lower() in IMAGE_SUFFIXES else key)


class Stems:
    """Gives each image a unique file stem. On a clash, all but the first get `~` and their id.

    `keys` are all that the store has ever held, by image id, so stems survive changes of source.
    """

    def __init__(self, keys: Iterable[str]) -> None:
        hashes = np.fromiter((hash64(folded(_stem(key)).encode()) for key in keys), np.uint64)
        self._is_first = np.zeros(len(hashes), dtype=bool)
        self._is_first[np.unique(hashes, return_index=True)[1]] = True

    def __call__(self, image: FoundImage) -> str:
        return _stem(image.key) + ("" if self._is_first[image.id] else f"~{image.id}")


def class_folders(classes: Mapping[int, str], reserved: str) -> dict[int, str]:
    """Return a folder name for each category. On a clash, all but the first get `~` and the id."""
    taken, folders = {folded(reserved)}, {}
    for category, name in classes.items():
        folder = sanitise(name)
        folders[category] = f"{folder}~{category}" if folded(folder) in taken else folder
        taken.add(folded(folder))
    return folders
