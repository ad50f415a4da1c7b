"""An export's folder, on a disk or in object storage, and names that are valid anywhere.

Files are written to a hidden folder, and moved into place when all are there. A list of
checksums records the files that findling wrote. Only those are ever replaced or deleted, and only
if they are unchanged.
"""

import contextlib
import hashlib
import os
import posixpath
import re
import sqlite3
import threading
import unicodedata
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import IO

import numpy as np

from findling.pipeline.output.files import STAGING, claim, keep_access, open_output, replacing
from findling.pipeline.snapshot.objects import FoundImage
from findling.stages.decoding.images import IMAGE_SUFFIXES
from findling.storage_schemas.errors import DiskFullError, FindlingError, UsageError
from findling.storage_schemas.fingerprint import hash64
from findling.storage_schemas.io.files import Files, concurrently, explained, filesystem
from findling.storage_schemas.io.locations import OUTPUT_MARKER, Location, absolute, is_url

CHECKSUMS = ".findling-files"
"""In the format of `sha256sum`. While files are being moved, it lists both the old and the new."""
_BACKUP_PREFIX = ".findling-earlier-"
"""A top-level file is kept under this prefix while it is being replaced."""

_CHECKSUM_LINE = re.compile(r"([0-9a-f]{64})  ([^./\\][^/\\]*(?:/[^./\\][^/\\]*)*)")
# On disk, so that memory does not grow with the number of files.
_TABLES = """
    CREATE TABLE earlier (folded, name, digest, PRIMARY KEY (folded, name, digest)) WITHOUT ROWID;
    CREATE TABLE new (name PRIMARY KEY, digest, staged) WITHOUT ROWID;
"""
_STALE = "SELECT DISTINCT name FROM earlier WHERE name NOT IN (SELECT name FROM new)"
_STAGED = "SELECT name FROM new WHERE staged"
_NEW_BELOW = "SELECT 1 FROM new WHERE name > :folder || '/' AND name < :folder || '0' LIMIT 1"

MAX_NAME_BYTES = 150
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


@contextlib.contextmanager
def open_folder(out: Location, format: str) -> Iterator["Folder"]:
    """Yield a folder whose files appear at `out` if the `with` body succeeds."""
    files = Files(absolute(out, "The output"))
    is_new = claim(Files(files.url, patient=False), f"{format} export")
    with contextlib.closing(sqlite3.connect("", check_same_thread=False)) as index:
        folder = Folder(files, index)
        try:
            folder.begin()
            yield folder
            folder.publish()
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_FULL:
                raise
            raise DiskFullError(
                "The temporary folder is full.", "Free some space, or set TMPDIR, and run it again."
            ) from None
        finally:
            with contextlib.suppress(FindlingError):  # the next export tidies up too
                folder.discard()
                if is_new and files.names() == [OUTPUT_MARKER]:
                    files.remove(OUTPUT_MARKER)


class Folder:
    """Stages an export's files and then publishes them. Several threads may write at once."""

    def __init__(self, files: Files, index: sqlite3.Connection) -> None:
        self.url, self._is_remote = files.url, is_url(files.url)
        self._files, self._index, self._lock = files, index, threading.Lock()
        self._opened, self._root = filesystem(files.url)
        self._staging = f"{STAGING}/{uuid.uuid4().hex}"
        self._occupied: set[str] = set()

    def write(self, name: str, data: bytes) -> None:
        if self._add(name, hashlib.sha256(data).hexdigest()):
            staged = f"{self._root}/{self._staging}/{name}"
            with explained("write", f"{self.url}/{name}"):
                self._make_parent(staged)
                self._opened.pipe_file(staged, data)  # need not be atomic: it is hidden until moved

    @contextlib.contextmanager
    def text(self, name: str) -> Iterator[IO[str]]:
        """Yield a UTF-8 file, for what is too long to hold in memory."""
        staged = f"{self._staging}/{name}"
        with open_output(f"{self.url}/{staged}", "") as text:
            yield text
        self._add(name, self._digest(staged))

    def earlier(self, name: str) -> bytes | None:
        """Return a top-level file as the previous export wrote it, or None."""
        return self._files.read(name if self._own_digest(name) else _BACKUP_PREFIX + name)

    def begin(self) -> None:
        self._files.remove_folder(STAGING)  # of an export that was killed
        if not self._is_remote:  # the files that these replace may be private
            with explained("write", self.url):
                Path(self._root, self._staging).mkdir(0o700, parents=True)
        self._files.write(f"{self._staging}/.begun", b"")
        self._occupied = set(map(folded, self._files.names()))
        self._index.executescript(_TABLES)
        with (
            contextlib.suppress(FileNotFoundError),
            explained("read", f"{self.url}/{CHECKSUMS}"),
            self._opened.open(f"{self._root}/{CHECKSUMS}", "r", encoding="utf-8") as checksums,
        ):
            lines = (_CHECKSUM_LINE.fullmatch(line.rstrip()) for line in checksums)
            rows = ((folded(line[2]), line[2], line[1]) for line in lines if line)
            self._index.executemany("INSERT OR IGNORE INTO earlier VALUES (?, ?, ?)", rows)

    def publish(self) -> None:
        """Move the files into place. If interrupted, the next export still knows them."""
        if self._files.read(f"{self._staging}/.begun") is None:
            raise FindlingError(f"Another export to {self.url} has begun.", "Run one at a time.")
        self._occupied = set(map(folded, self._files.names()))
        self._each(f"{_STALE} UNION {_STAGED}", self._own_digest)  # check again for edits
        self._write_checksums("SELECT digest, name FROM new UNION SELECT digest, name FROM earlier")
        # Top-level files describe the rest, so they are absent while old and new files are mixed.
        self._each(f"{_STAGED} AND name NOT LIKE '%/%'", self._back_up)
        self._each(_STALE, self._delete)
        self._each(f"{_STAGED} AND name LIKE '%/%'", self._move)
        self._each(f"{_STAGED} AND name NOT LIKE '%/%'", self._move)
        self._write_checksums("SELECT digest, name FROM new")
        for name in self._files.names():
            if name.startswith(_BACKUP_PREFIX):
                self._files.remove(name)

    def discard(self) -> None:
        self._files.remove_folder(self._staging)
        if not self._is_remote:
            with contextlib.suppress(OSError):  # another export is using it
                os.rmdir(f"{self._root}/{STAGING}")

    def _add(self, name: str, digest: str) -> bool:
        """Record a file, and return whether it differs from the one that is there."""
        differs = self._own_digest(name) != digest or (name, digest) not in self._earlier(name)
        with self._lock:
            self._index.execute("INSERT INTO new VALUES (?, ?, ?)", (name, digest, differs))
        return differs

    def _earlier(self, name: str) -> list[tuple[str, str]]:
        with self._lock:
            query = "SELECT name, digest FROM earlier WHERE folded = ?"
            return self._index.execute(query, (folded(name),)).fetchall()

    def _occupies(self, name: str) -> bool:
        """Say whether the file, or its top folder, was there before."""
        return folded(name.partition("/")[0]) in self._occupied

    def _digest(self, name: str) -> str:
        """Return the file's checksum, or "" if it is absent."""
        with (
            contextlib.suppress(FileNotFoundError),
            explained("read", f"{self.url}/{name}"),
            self._opened.open(f"{self._root}/{name}") as file,
        ):
            return hashlib.file_digest(file, "sha256").hexdigest()
        return ""

    def _own_digest(self, name: str) -> str:
        """As `_digest`, but raise if the file is foreign or edited."""
        digest = self._digest(name) if self._occupies(name) else ""
        known = [each for _, each in self._earlier(name)]
        if digest and digest not in known:
            cause = "was changed after it was exported" if known else "is not findling's"
            raise UsageError(
                f"{self.url}/{name} {cause}, and would be lost.",
                "Export to another folder, or move that file away.",
            )
        return digest

    def _each(self, query: str, action: Callable[[str], object]) -> None:
        names = (name for (name,) in self._index.execute(query))
        while batch := list(islice(names, 1024)):
            list((concurrently if self._is_remote else map)(action, batch))

    def _write_checksums(self, query: str) -> None:
        with replacing(f"{self.url}/{CHECKSUMS}") as checksums:
            checksums.writelines(
                "{}  {}\n".format(*row).encode() for row in self._index.execute(query)
            )

    def _back_up(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._rename(name, _BACKUP_PREFIX + name)

    def _move(self, name: str) -> None:
        staged = f"{self._staging}/{name}"
        if not self._is_remote and self._occupies(name):
            old = name if "/" in name else _BACKUP_PREFIX + name
            keep_access(Path(self._root, old), Path(self._root, staged))
        self._rename(staged, name)

    def _rename(self, old: str, new: str) -> None:
        source, target = f"{self._root}/{old}", f"{self._root}/{new}"
        with explained("write", f"{self.url}/{new}"):
            self._make_parent(target)
            if self._is_remote:
                self._opened.cp_file(source, target)
                self._opened.rm_file(source)
            else:
                os.replace(source, target)

    def _make_parent(self, path: str) -> None:
        if not self._is_remote and not os.path.isdir(parent := os.path.dirname(path)):
            os.makedirs(parent, exist_ok=True)

    def _delete(self, name: str) -> None:
        """Remove a file, and its folders if they will stay empty: a loader sees one as a class."""
        self._files.remove(name)
        folder = posixpath.dirname(name)
        with contextlib.suppress(OSError):
            while folder and not self._is_remote:
                with self._lock:  # a folder that is about to be refilled must keep its permissions
                    if self._index.execute(_NEW_BELOW, {"folder": folder}).fetchone():
                        return
                os.rmdir(f"{self._root}/{folder}")
                folder = posixpath.dirname(folder)


def sanitise(text: str) -> str:
    """Keep letters, digits, and inner dots and dashes; anything else, `/` too, becomes `_`."""
    text = unicodedata.normalize("NFC", text)
    # Combining marks belong to their letters, but `\w` leaves them out.
    kept = re.sub(r"[^-.\w]", lambda c: c[0] if unicodedata.category(c[0])[0] == "M" else "_", text)
    name = kept.encode()[-MAX_NAME_BYTES:].decode(errors="ignore")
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
