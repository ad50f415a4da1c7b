"""Lists a source: a folder, a prefix, a key list or a single image."""

import contextlib
import hashlib
import os
import posixpath
import re
import stat
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from findling.stages.decoding import IMAGE_SUFFIXES
from findling.stages.key_list import parse_key_list
from findling.storage_schemas.arrays import Status
from findling.storage_schemas.errors import StorageError, UnreachableError, UsageError
from findling.storage_schemas.files import concurrently, explained, filesystem
from findling.storage_schemas.locations import OUTPUT_MARKER, is_url, refuse_secret
from findling.storage_schemas.records import GROUP_FILE

MOST_KEY_LIST_BYTES = 2 << 30
SIBLINGS_WORTH_LISTING = 50
"""With this many listed keys under one prefix, listing it beats asking for each."""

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


@dataclass
class Listing:
    """Both lists are sorted by key."""

    base: str
    """The folder or prefix that keys are relative to."""
    files: list[ListedFile] = field(default_factory=list)
    unread: list[UnreadFile] = field(default_factory=list)

    def add(self, found: ListedFile | UnreadFile, *, asked_for: bool = False) -> None:
        key = found.key
        printable = key.encode(errors="backslashreplace").decode()
        parts = key.split("/")[-1 if asked_for else 0 :]
        if any(part.startswith(".") or part in ("__MACOSX", "@eaDir") for part in parts):
            found = UnreadFile(printable, Status.SKIPPED, "hidden or system file")
        elif _NOT_IMAGES.fullmatch(suffix(key)):
            found = UnreadFile(printable, Status.SKIPPED, f"not an image type ({suffix(key)})")
        elif printable != key:
            found = UnreadFile(printable, Status.FAILED, "its name is not UTF-8; rename it")
        if isinstance(found, ListedFile):
            self.files.append(found)
        else:
            self.unread.append(found)

    @cached_property
    def digest(self) -> str:
        running = hashlib.sha256()
        for entries in (self.files, self.unread):
            for entry in entries:
                running.update(repr(entry).encode())
        return running.hexdigest()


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
    listing.files.sort()
    listing.unread.sort()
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
    opened, path = filesystem(source, patient=False)
    with explained("list", source):
        if is_url(source) and not source.startswith("http"):
            # Before `info`, whose HEAD request cannot say why it was refused.
            try:
                below = opened.find(f"{path}/", detail=True)
            except PermissionError:
                if not suffix(source):
                    raise
                below = {}  # a key list may be readable where listing is not allowed
            if any(name.startswith(f"{path}/") for name in below):
                return _collect(
                    source, _below_prefix(below, f"{path}/", store.removeprefix(f"{source}/"))
                )
        info = opened.info(path)
        if not is_url(source) and os.path.isdir(source):
            return _collect(source, _walk(source, store))
        base = source.rpartition("/")[0]
        if suffix(source) in IMAGE_SUFFIXES:
            return _list_entries(base, [posixpath.basename(source)])
        if (info["size"] or 0) > MOST_KEY_LIST_BYTES:
            raise UsageError(f"{source} is over the 2 GB limit for a key list.", "Give a folder.")
        return _list_entries(base, parse_key_list(opened.cat_file(path), source))


def _collect(base: str, found: Iterator[ListedFile | UnreadFile]) -> Listing:
    listing = Listing(base)
    for file in found:
        listing.add(file)
    return listing


def _remote_file(key: str, info: Mapping[str, Any]) -> ListedFile:
    marks = ("ETag", "etag", "md5Hash", "LastModified", "mtime", "Last-Modified", "created")
    tag = next((str(info[mark]) for mark in marks if info.get(mark)), "")
    return ListedFile(key, int(info.get("size") or 0), tag)


def _zarr_store(folder: str) -> UnreadFile:
    return UnreadFile(folder + GROUP_FILE, Status.SKIPPED, "a Zarr store: its folder is left out")


def _below_prefix(
    found: Mapping[str, Mapping[str, Any]], prefix: str, store: str
) -> Iterator[ListedFile | UnreadFile]:
    """`store` is the run's own store, relative to the prefix if it lies below it."""
    keys = {name.removeprefix(prefix): info for name, info in found.items()}
    left_out: tuple[str, ...] = (f"{store}/",)
    markers = [key for key in keys if posixpath.basename(key) in (OUTPUT_MARKER, GROUP_FILE)]
    for key in sorted(markers, key=len):
        if not key.startswith(left_out):
            left_out += (key.removesuffix(posixpath.basename(key)),)
            if key.endswith(GROUP_FILE):
                yield _zarr_store(left_out[-1])
    for key, info in keys.items():
        if info["type"] != "file" or not key or key.endswith("/") or key.startswith(left_out):
            continue
        if is_url(key):  # only a key list may send us elsewhere
            yield UnreadFile(key, Status.FAILED, "its key is itself a URL; rename it")
        else:
            yield _remote_file(key, info)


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
    """Visit each folder once. Links come last, so that a folder's real name gives the keys."""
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
    listing = Listing(base)
    remote: dict[str, list[str]] = defaultdict(list)
    for key in dict.fromkeys(_as_key(base, entry) for entry in entries):
        location = locate(base, key)
        if is_url(location):
            remote[posixpath.dirname(location)].append(key)
        else:
            listing.add(_local_file(key, location), asked_for=True)
    singles: list[str] = []
    for parent, keys in remote.items():
        known = _siblings(parent) if len(keys) >= SIBLINGS_WORTH_LISTING else {}
        for key in keys:
            if info := known.get(posixpath.basename(key)):
                listing.add(_remote_file(key, info), asked_for=True)
            else:
                singles.append(key)
    for found in concurrently(lambda key: _ask_for(key, locate(base, key)), singles):
        listing.add(found, asked_for=True)
    return listing


def _as_key(base: str, entry: str) -> str:
    refuse_secret(entry, "An entry of the key list")
    path = entry.removeprefix("file://")
    if not is_url(path):
        path = posixpath.normpath(path if is_url(base) else os.path.expanduser(path))
    return path.removeprefix(f"{base}/")


def _siblings(parent: str) -> dict[str, Mapping[str, Any]]:
    if not parent.startswith("http"):
        opened, path = filesystem(parent)
        with contextlib.suppress(StorageError, FileNotFoundError), explained("list", parent):
            files = [info for info in opened.ls(path, detail=True) if info["type"] == "file"]
            return {posixpath.basename(info["name"]): info for info in files}
    return {}


def _ask_for(key: str, url: str) -> ListedFile | UnreadFile:
    opened, path = filesystem(url)
    try:
        with explained("read", url):
            return _remote_file(key, opened.info(path))
    except FileNotFoundError:
        return UnreadFile(key, Status.FAILED, "no such file")
    except StorageError as error:
        if isinstance(error, UnreachableError) and not url.startswith("http"):
            raise  # a bucket that is down has not lost its files
        return UnreadFile(key, Status.FAILED, error.cause)
