"""Lists a source: a folder, a prefix, a key list or a single file."""

import contextlib
import os
import posixpath
import re
import stat
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from typing import Any

from findling.stages.decoding.images import IMAGE_SUFFIXES
from findling.stages.sources.key_list import parse_key_list
from findling.stages.sources.rows import ListedFile as ListedFile
from findling.stages.sources.rows import Listing as Listing
from findling.stages.sources.rows import Row, UnreadFile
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
STAT_BATCH = 16_384
MIN_KEYS_TO_LIST = 50
"""With this many keys under one prefix, listing it is quicker than a request for each."""

_HIDDEN = re.compile(r"(^|/)(\.|(__MACOSX|@eaDir)(/|$))")
# Anything else may be an image under an unusual name, and is judged by its content.
_NOT_IMAGES = re.compile(
    r"\.(txt|csv|tsv|jsonl?|xml|xmp|aae|ya?ml|toml|ini|md|html|log|py|db|pdf|svg|mat|np[yz]|pkl"
    r"|parquet|xlsx|docx|zip|tar|gz|mp[34]|mov|avi|mkv|wav"
    r"|cr[23]|nef|arw|dng|orf|raf|rw2)"  # raw files begin like a TIFF, and would give a thumbnail
)
_ZARR_STORE = "a Zarr store: its folder is left out"


def suffix(key: str) -> str:
    return posixpath.splitext(key)[1].lower()


def locate(base: str, key: str) -> str:
    """Return the path or URL of a key. A key list may also hold absolute ones."""
    if is_url(key) or (os.path.isabs(key) and not is_url(base)):
        return key
    return f"{base}/{key}"


def _judged(row: Row, name: str = "") -> Row:
    """Return the row, or why its `name`, which is by default its key, rules the file out."""
    key = row.key.encode(errors="backslashreplace").decode()
    if _HIDDEN.search(name or key):
        return UnreadFile(key, Status.SKIPPED, "hidden or system file")
    if _NOT_IMAGES.fullmatch(suffix(key)):
        return UnreadFile(key, Status.SKIPPED, f"not an image type ({suffix(key)})")
    if key != row.key:
        return UnreadFile(key, Status.FAILED, "its name is not UTF-8; rename it")
    return row


def list_source(source: str, store: str = "") -> Listing:
    """List an absolute source, leaving out the store and any other output of findling's."""
    try:
        with explained("list", source):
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
    if os.path.isdir(source):
        return Listing(source, map(_judged, _walk(source, store)))
    if is_url(source) and not source.startswith("http"):
        # Before `info`, whose HEAD request cannot say why it was refused.
        try:
            below = objects_below(source, recursive=True, patient=False)
            if first := list(islice(below, 1)):
                return _list_prefix(source, chain(first, below), store.removeprefix(f"{source}/"))
        except PermissionError:
            if not suffix(source):  # a key list may be readable where listing is not allowed
                raise
    fs, path = filesystem(source, patient=False)
    size, (base, _, name) = fs.info(path)["size"] or 0, source.rpartition("/")
    if suffix(source) in IMAGE_SUFFIXES:
        entries = [name]
    elif size > MAX_KEY_LIST_BYTES:
        raise UsageError(f"{source} is over the 2 GB limit for a key list.", "Give a folder.")
    else:
        entries = parse_key_list(fs.cat_file(path), source)
    rows = _list_entries(base, entries)
    return Listing(base, (_judged(row, posixpath.basename(row.key)) for row in rows))


def _remote_file(key: str, info: Mapping[str, Any]) -> Row:
    fields = ("ETag", "etag", "md5Hash", "LastModified", "mtime", "Last-Modified", "created")
    tag = next((str(info[field]) for field in fields if info.get(field)), "")
    return ListedFile(key, int(info.get("size") or 0), tag)


def _list_prefix(base: str, found: Iterator[Entry], store: str) -> Listing:
    """List object storage, skipping `store`: the run's store, relative to `base` if below it."""
    markers = []

    def rows() -> Iterator[Row]:
        for key, info in found:
            if not key or key.endswith("/") or key.startswith(f"{store}/"):
                continue
            if posixpath.basename(key) in (OUTPUT_MARKER, GROUP_FILE):
                markers.append(key)
            elif is_url(key):  # only a key list may send us elsewhere
                yield UnreadFile(key, Status.FAILED, "its key is itself a URL; rename it")
            else:
                yield _remote_file(key, info)

    listing, left_out, stores = Listing(base, map(_judged, rows())), tuple[str, ...](), []
    for key in sorted(markers, key=len):
        if not key.startswith(left_out):
            left_out += (key.removesuffix(posixpath.basename(key)),)
            if key.endswith(GROUP_FILE):
                stores.append(UnreadFile(key, Status.SKIPPED, _ZARR_STORE))
    kept = (row for row in listing if not row.key.startswith(left_out))
    return Listing(base, chain(kept, stores)) if markers else listing


def _local_file(key: str, path: str) -> Row:
    try:
        info = os.stat(path)
    except OSError as error:
        return UnreadFile(key, Status.FAILED, str(error.strerror).lower())
    if not stat.S_ISREG(info.st_mode):
        return UnreadFile(key, Status.SKIPPED, "not a regular file")
    # Copying tools keep the first time; the second cannot be set.
    return ListedFile(key, info.st_size, f"{info.st_mtime_ns}-{info.st_ctime_ns}")


def _walk(root: str, store: str) -> Iterator[Row]:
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
            yield UnreadFile(folder + GROUP_FILE, Status.SKIPPED, _ZARR_STORE)
        if names & {OUTPUT_MARKER, GROUP_FILE}:
            continue
        for entry in entries:
            if os.path.isdir(entry.path):
                (links if entry.is_symlink() else folders).append(f"{folder}{entry.name}/")
            else:
                yield _local_file(folder + entry.name, entry.path)


def _list_entries(base: str, entries: list[str]) -> Iterator[Row]:
    """List the entries of a key list. This empties `entries`, since there may be millions."""
    remote: dict[str, set[str]] = defaultdict(set)
    while entries:
        key = _as_key(base, entries.pop())
        if is_url(location := locate(base, key)):
            remote[key[: key.rfind("/") + 1]].add(key)
        else:
            yield _local_file(key, location)
    singles: list[str] = []
    while remote:
        folder, keys = remote.popitem()
        if len(keys) >= MIN_KEYS_TO_LIST:
            yield from _take_listed(locate(base, folder).rstrip("/"), folder, keys)
        singles += keys
    for start in range(0, len(singles), STAT_BATCH):
        some = singles[start : start + STAT_BATCH]
        yield from concurrently(lambda key: _stat_remote(key, locate(base, key)), some)


def _as_key(base: str, entry: str) -> str:
    refuse_secret(entry, "An entry of the key list")
    path = entry.removeprefix("file://")
    if not is_url(path):
        path = posixpath.normpath(path if is_url(base) else os.path.expanduser(path))
    return path.removeprefix(f"{base}/")


def _take_listed(parent: str, folder: str, keys: set[str]) -> Iterator[Row]:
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


def _stat_remote(key: str, url: str) -> Row:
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
