"""Lists a source: a folder, a prefix, a key list or a single image."""

import contextlib
import hashlib
import os
import posixpath
import re
import stat
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple

from findling.stages.decoding.images import IMAGE_SUFFIXES
from findling.stages.sources.columns import BATCH, Columns, ColumnsBuilder
from findling.stages.sources.key_list import parse_key_list
from findling.storage_schemas.errors import StorageError, UnreachableError, UsageError
from findling.storage_schemas.io.files import (
    Entry,
    concurrently,
    explained,
    filesystem,
    objects_below,
)
from findling.storage_schemas.io.locations import OUTPUT_MARKER, is_url, refuse_secret
from findling.storage_schemas.records import GROUP_FILE
from findling.storage_schemas.schemas.common import Status

MAX_KEY_LIST_BYTES = 2 << 30
STAT_SECONDS = 30
MIN_KEYS_TO_LIST = 50
"""With this many keys under one prefix, listing it is quicker than a request for each."""

# Anything else may be an image under an unusual name, and is judged by its content.
_NOT_IMAGES = re.compile(
    r"\.(txt|csv|tsv|jsonl?|xml|xmp|aae|ya?ml|toml|ini|md|html|log|py|db|pdf|svg|mat|np[yz]|pkl"
    r"|parquet|xlsx|docx|zip|tar|gz|mp[34]|mov|avi|mkv|wav"
    r"|cr[23]|nef|arw|dng|orf|raf|rw2)"  # raw files begin like a TIFF, and would give a thumbnail
)


class ListedFile(NamedTuple):
    key: str
    size: int
    tag: str


class UnreadFile(NamedTuple):
    key: str
    status: Status
    reason: str


def _unread_file(key: str, status: int, reason: str) -> UnreadFile:
    return UnreadFile(key, Status(status), reason)


class Listing:
    """The files of a source: those to read and those left unread, each sorted by key."""

    def __init__(
        self, base: str, files: Sequence[ListedFile], unread: Sequence[UnreadFile] = ()
    ) -> None:
        self.base = base
        """The folder or prefix that keys are relative to."""
        self.files: Columns[ListedFile] = Columns.of(ListedFile, files)
        self.unread: Columns[UnreadFile] = Columns.of(_unread_file, unread)

    @cached_property
    def digest(self) -> str:
        running = hashlib.sha256()
        for entries in (self.files, self.unread):
            for key, number, text in entries:
                running.update(f"{key}\0{number:d}\0{text}\0".encode())
        return running.hexdigest()


class _Collector:
    def __init__(self) -> None:
        self._files = ColumnsBuilder(ListedFile)
        self._unread = ColumnsBuilder(_unread_file)

    def add(self, found: ListedFile | UnreadFile, *, from_key_list: bool = False) -> None:
        key = found.key
        printable = key.encode(errors="backslashreplace").decode()
        parts = key.split("/")[-1 if from_key_list else 0 :]
        if any(part.startswith(".") or part in ("__MACOSX", "@eaDir") for part in parts):
            found = UnreadFile(printable, Status.SKIPPED, "hidden or system file")
        elif _NOT_IMAGES.fullmatch(suffix(key)):
            found = UnreadFile(printable, Status.SKIPPED, f"not an image type ({suffix(key)})")
        elif printable != key:
            found = UnreadFile(printable, Status.FAILED, "its name is not UTF-8; rename it")
        if isinstance(found, ListedFile):
            self._files.append(found)
        else:
            self._unread.append(found)

    def listing(
        self, base: str, left_out: Sequence[str] = (), notes: Sequence[UnreadFile] = ()
    ) -> Listing:
        """Return the listing without the folders in `left_out`, and with `notes` as unread."""
        unread = self._unread.finish(left_out)
        if notes:
            unread = ColumnsBuilder(_unread_file, chain(unread, notes)).finish()
        return Listing(base, self._files.finish(left_out), unread)


def suffix(key: str) -> str:
    return posixpath.splitext(key)[1].lower()


def locate(base: str, key: str) -> str:
    """Return the path or URL of a key. A key list may also hold absolute ones."""
    if is_url(key) or (os.path.isabs(key) and not is_url(base)):
        return key
    return f"{base}/{key}"


def list_source(source: str, store: str = "") -> Listing:
    """List an absolute source, leaving out the store and any other output of findling's."""
    try:
        listing = _list(source, store)
    except FileNotFoundError:
        raise UsageError(
            f"The source {source} does not exist, or is empty.",
            "Give a folder of images, a URL such as s3://bucket/prefix, or a text file of paths.",
        ) from None
    except StorageError as error:
        raise error.at_start() from None
    if not listing.files:
        first = min(listing.unread, key=lambda file: -file.status, default=None)
        example = f"{first.key}: {first.reason.rstrip('.')}" if first else ""
        others = f" It lists {len(listing.unread)} file(s), such as {example}." if first else ""
        raise UsageError(
            f"The source {source} has no images.{others}",
            "Check the path, its mount and your credentials.",
        )
    return listing


def _list(source: str, store: str) -> Listing:
    fs, path = filesystem(source, patient=False)
    with explained("list", source):
        if is_url(source) and not source.startswith("http"):
            # Before `info`, whose HEAD request cannot say why it was refused.
            try:
                below = objects_below(source, recursive=True, patient=False)
                first = list(islice(below, 1))
            except PermissionError:
                if not suffix(source):
                    raise
                first = []  # a key list may be readable where listing is not allowed
            if first:
                return _list_prefix(source, chain(first, below), store.removeprefix(f"{source}/"))
        info = fs.info(path)
        if not is_url(source) and os.path.isdir(source):
            collector = _Collector()
            for file in _walk(source, store):
                collector.add(file)
            return collector.listing(source)
        base = source.rpartition("/")[0]
        if suffix(source) in IMAGE_SUFFIXES:
            return _list_entries(base, [posixpath.basename(source)])
        if (info["size"] or 0) > MAX_KEY_LIST_BYTES:
            raise UsageError(f"{source} is over the 2 GB limit for a key list.", "Give a folder.")
        return _list_entries(base, parse_key_list(fs.cat_file(path), source))


def _remote_file(key: str, info: Mapping[str, Any]) -> ListedFile:
    fields = ("ETag", "etag", "md5Hash", "LastModified", "mtime", "Last-Modified", "created")
    tag = next((str(info[field]) for field in fields if info.get(field)), "")
    return ListedFile(key, int(info.get("size") or 0), tag)


def _zarr_store(folder: str) -> UnreadFile:
    return UnreadFile(folder + GROUP_FILE, Status.SKIPPED, "a Zarr store: its folder is left out")


def _list_prefix(base: str, found: Iterator[Entry], store: str) -> Listing:
    """List object storage, skipping `store`: the run's store, relative to `base` if below it."""
    collector, markers = _Collector(), []
    left_out: tuple[str, ...] = (f"{store}/",)
    for key, info in found:
        if not key or key.endswith("/") or key.startswith(left_out):
            continue
        if posixpath.basename(key) in (OUTPUT_MARKER, GROUP_FILE):
            markers.append(key)
        elif is_url(key):  # only a key list may send us elsewhere
            collector.add(UnreadFile(key, Status.FAILED, "its key is itself a URL; rename it"))
        else:
            collector.add(_remote_file(key, info))
    stores = []
    for key in sorted(markers, key=len):
        if not key.startswith(left_out):
            left_out += (key.removesuffix(posixpath.basename(key)),)
            if key.endswith(GROUP_FILE):
                stores.append(_zarr_store(left_out[-1]))
    return collector.listing(base, left_out, stores)


def _local_file(key: str, path: str) -> ListedFile | UnreadFile:
    try:
        info = os.stat(path)
    except OSError as error:
        return UnreadFile(key, Status.FAILED, str(error.strerror).lower())
    if not stat.S_ISREG(info.st_mode):
        return UnreadFile(key, Status.SKIPPED, "not a regular file")
    # Copying tools keep the first time; the second cannot be set.
    return ListedFile(key, info.st_size, f"{info.st_mtime_ns}-{info.st_ctime_ns}")


def _walk(root: str, store: str) -> Iterator[ListedFile | UnreadFile]:
    """Walk a local tree. Symbolic links come last, so that keys use a folder's real name."""
    real_root = os.path.realpath(root)
    seen = {os.path.realpath(store)} if store and not is_url(store) else set()
    folders, links = [""], list[str]()
    while folders or links:
        folder = folders.pop() if folders else links.pop(0)
        path = os.path.join(root, folder)
        real = os.path.realpath(path)
        if real in seen or real_root.startswith(real.rstrip("/") + "/"):
            continue
        seen.add(real)
        try:
            entries = sorted(os.scandir(path), key=lambda entry: entry.name)
        except OSError as error:
            if not folder:
                raise
            yield UnreadFile(folder, Status.FAILED, f"folder: {error.strerror}".lower())
            continue
        names = {entry.name for entry in entries}
        if GROUP_FILE in names:
            yield _zarr_store(folder)
        if names & {OUTPUT_MARKER, GROUP_FILE}:
            continue
        for entry in entries:
            if os.path.isdir(entry.path):
                (links if entry.is_symlink() else folders).append(f"{folder}{entry.name}/")
            else:
                yield _local_file(folder + entry.name, entry.path)


def _list_entries(base: str, entries: list[str]) -> Listing:
    """List the entries of a key list. This empties `entries`, since there may be millions."""
    collector = _Collector()
    remote: dict[str, set[str]] = defaultdict(set)
    while entries:
        key = _as_key(base, entries.pop())
        location = locate(base, key)
        if is_url(location):
            remote[key[: key.rfind("/") + 1]].add(key)
        else:
            collector.add(_local_file(key, location), from_key_list=True)
    singles: list[str] = []
    while remote:
        folder, keys = remote.popitem()
        if len(keys) >= MIN_KEYS_TO_LIST:
            for listed in _take_listed(locate(base, folder).rstrip("/"), folder, keys):
                collector.add(listed, from_key_list=True)
        singles += keys
    for start in range(0, len(singles), BATCH):
        some = singles[start : start + BATCH]
        for found in concurrently(lambda key: _stat_remote(key, locate(base, key)), some):
            collector.add(found, from_key_list=True)
    return collector.listing(base)


def _as_key(base: str, entry: str) -> str:
    refuse_secret(entry, "An entry of the key list")
    path = entry.removeprefix("file://")
    if not is_url(path):
        path = posixpath.normpath(path if is_url(base) else os.path.expanduser(path))
    return path.removeprefix(f"{base}/")


def _take_listed(parent: str, folder: str, keys: set[str]) -> Iterator[ListedFile]:
    """Yield those of `keys` that a listing of their parent has, and remove them from the set."""
    if parent.startswith("http"):
        return
    with contextlib.suppress(StorageError, FileNotFoundError), explained("list", parent):
        for name, info in objects_below(parent, recursive=False, patient=False):
            if (key := folder + name) in keys:
                keys.remove(key)
                yield _remote_file(key, info)
                if not keys:
                    return


def _stat_remote(key: str, url: str) -> ListedFile | UnreadFile:
    fs, path = filesystem(url, patient=False, seconds=STAT_SECONDS)
    try:
        with explained("read", url):
            return _remote_file(key, fs.info(path))
    except FileNotFoundError:
        return UnreadFile(key, Status.FAILED, "no such file")
    except StorageError as error:
        if isinstance(error, UnreachableError) and not url.startswith("http"):
            raise  # a bucket that is down has not lost its files
        return UnreadFile(key, Status.FAILED, error.cause)
