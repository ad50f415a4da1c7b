"""Lists a source: a folder, a prefix, a key list or a single file."""

import contextlib
import os
import posixpath
import re
import stat
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, islice
from typing import Any

from findling.stages.decoding.images import IMAGE_SUFFIXES, TooLargeError, UndecodableError
from findling.stages.sources.containers import SourceSettings, Tar
from findling.stages.sources.delimited import parse_key_list
from findling.stages.sources.fetching import CONTAINERS, open_container
from findling.stages.sources.rows import ListedFile, Row, UnreadFile, locate, suffix
from findling.stages.sources.rows import Listing as Listing
from findling.stages.sources.stacks import Stack
from findling.stages.sources.video import Video
from findling.storage_schemas.errors import StorageError, UnreachableError, UsageError
from findling.storage_schemas.io.connections import is_s3, is_web
from findling.storage_schemas.io.files import concurrently, explained, filesystem, objects_below
from findling.storage_schemas.io.locations import OUTPUT_MARKER, is_url
from findling.storage_schemas.records import GROUP_FILE
from findling.storage_schemas.schemas.common import Status

MAX_KEY_LIST_BYTES = 2 << 30
STAT_SECONDS = 30
STAT_BATCH = 16_384
OPEN_AT_ONCE = 16
STREAMING_BYTES, MAX_HEADER_BYTES = 8_000_000, 256_000_000
MIN_KEYS_TO_LIST = 50
"""With this many keys under one prefix, listing it is quicker than a request for each."""

_HIDDEN = re.compile(r"(^|/)(\.(?!\.?/)|(__MACOSX|@eaDir)(/|$))")
# Anything else may be an image under an unusual name, and is judged by its content.
_NOT_IMAGES = re.compile(
    r"\.(txt|csv|tsv|jsonl?|xml|xmp|aae|ya?ml|toml|ini|md|html|log|py|db|pdf|svg|mat|np[yz]|pkl"
    r"|parquet|xlsx|docx|mp3|wav|cls2?|id|index|pth|pyd|pickle|msgpack"
    r"|cr[23]|nef|arw|dng|orf|raf|rw2)"  # raw files begin like a TIFF, and would give a thumbnail
)
_COMPRESSED = (".gz", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".rar")
_ZARR_STORE = "a Zarr store: its folder is left out"


def _judged(row: Row, name: str | None = None) -> Row:
    """Return the row, or why its `name`, which is by default its key, rules the file out."""
    key = row.key.encode(errors="backslashreplace").decode()
    ending = suffix(name := key if name is None else name)
    if _HIDDEN.search(name):
        return UnreadFile(key, Status.SKIPPED, "hidden or system file")
    if _NOT_IMAGES.fullmatch(ending):
        return UnreadFile(key, Status.SKIPPED, f"not an image type ({ending})")
    if ending in _COMPRESSED:
        return UnreadFile(key, Status.SKIPPED, "a compressed archive; unpack it, to a tar at least")
    if key != row.key:
        return UnreadFile(key, Status.FAILED, "its name is not UTF-8; rename it")
    return row


def list_source(
    source: str, store: str = "", settings: SourceSettings | None = None, known: Iterable[Row] = ()
) -> Listing:
    """List an absolute source, leaving out the store and any other output of findling's.

    `known` is the last listing with these settings, which spares opening unchanged containers.
    """
    try:
        with explained("list", source):
            listing = _list(source, store)
        if any(suffix(file.key) in CONTAINERS for file in listing.files):
            rows = _with_parts(listing, settings or SourceSettings(), known)
            listing = Listing(listing.base, rows)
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
        remedy = "" if first else "Check the path, its mount and your credentials."
        raise UsageError(f"The source {source} has no images.{others}", remedy)
    return listing


def _list(source: str, store: str) -> Listing:
    if os.path.isdir(source):
        return Listing(source, map(_judged, _walk(source, store)))
    if is_url(source) and not source.startswith("http"):
        # Before `info`, whose HEAD request cannot say why it was refused.
        try:
            if listing := _list_prefix(source, store.removeprefix(f"{source}/")):
                return listing
        except PermissionError:
            if not suffix(source):  # a key list may be readable where listing is not allowed
                raise
    fs, path = filesystem(source, patient=False)
    size, (base, _, name) = fs.info(path)["size"] or 0, source.rpartition("/")
    if suffix(source) in (*IMAGE_SUFFIXES, *_COMPRESSED, *CONTAINERS):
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
    return ListedFile(key, int(info.get("size") or 0), tag.replace("\t", " "))


def _list_prefix(base: str, store: str) -> Listing | None:
    """List object storage, skipping `store`: the run's store, relative to `base` if below it."""
    found, markers = objects_below(base, recursive=True), list[str]()
    if not (first := list(islice(found, 1))):
        return None

    def rows() -> Iterator[Row]:
        for key, info in chain(first, found):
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
        path = entries.pop().removeprefix("file://")
        if not is_url(path):
            path = posixpath.normpath(path if is_url(base) else os.path.expanduser(path))
        key = path.removeprefix(f"{base}/")
        if is_url(locate(base, key)):
            remote[key[: key.rfind("/") + 1]].add(key)
        else:
            yield _in_any_form(_local_file, base, key)
    singles: list[str] = []
    while remote:
        folder, keys = remote.popitem()
        parent = locate(base, folder).rstrip("/")
        if len(keys) >= MIN_KEYS_TO_LIST and not parent.startswith("http"):
            yield from _take_listed(parent, folder, keys)
        singles += keys
    for start in range(0, len(singles), STAT_BATCH):
        some = singles[start : start + STAT_BATCH]
        yield from concurrently(partial(_in_any_form, _stat_remote, base), some)


def _in_any_form(look_up: Callable[[str, str], Row], base: str, key: str) -> Row:
    """Look a key up as it was typed, or else with its accents stored otherwise, as macOS does."""
    row = look_up(key, locate(base, key))
    if isinstance(row, UnreadFile):
        for other in {unicodedata.normalize(form, key) for form in ("NFD", "NFC")} - {key}:
            if isinstance(found := look_up(other, locate(base, other)), ListedFile):
                return found
    return row


def _take_listed(parent: str, folder: str, keys: set[str]) -> Iterator[Row]:
    """Yield those of `keys` that a listing of their parent has, and remove them from the set."""
    with contextlib.suppress(StorageError, FileNotFoundError), explained("list", parent):
        for name, info in objects_below(parent, recursive=False):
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
        reason = "no such file (404)" if is_web(url) else "no such file"
        return UnreadFile(key, Status.FAILED, reason)
    except StorageError as error:
        if isinstance(error, UnreachableError) and not url.startswith("http"):
            raise  # a bucket that is down has not lost its files
        return UnreadFile(key, Status.FAILED, error.cause)


def _with_parts(listing: Listing, settings: SourceSettings, known: Iterable[Row]) -> Iterator[Row]:
    """`known` are the last listing's files, then its unread rows. What they cover is not opened."""
    taken = {row.key for row in listing if "#" in row.key}
    # A file that is named like one of a container's parts takes that key, so the parts may change.
    shadowed = {start for key in taken for start in _before_each_hash(key)}
    unchanged: set[str] = set()
    for row in known:
        if isinstance(row, UnreadFile):
            if unchanged.intersection(_before_each_hash(row.key)):
                yield row
        elif suffix((file := row.file).key) in CONTAINERS and file.key not in shadowed:
            position = listing.files.find(file.key)
            if position is not None and listing.files[position] == file:
                unchanged.add(file.key)
                yield row
    yield from listing.unread
    waiting, not_opened = [], (None, Stack) if settings.planes == "first" else (None,)
    for file in (file for file in listing.files if file.key not in unchanged):
        if CONTAINERS.get(suffix(file.key)) in not_opened:
            yield file
        else:
            waiting.append(file)
    for start in range(0, len(waiting), OPEN_AT_ONCE):
        some = waiting[start : start + OPEN_AT_ONCE]
        yield from chain(*concurrently(partial(_rows_of, listing.base, settings, taken), some))


def _before_each_hash(key: str) -> list[str]:
    return [key[: found.start()] for found in re.finditer("#", key)]


def _rows_of(base: str, settings: SourceSettings, taken: set[str], file: ListedFile) -> list[Row]:
    location, rows, uses = locate(base, file.key), list[Row](), Counter[str]()
    container = open_container(base, file, STAT_SECONDS, patient=False)
    container.file.max_read = MAX_HEADER_BYTES
    if is_url(location) and isinstance(container, Tar | Video):
        container.file.ahead = STREAMING_BYTES  # these have no index to read
    try:
        with contextlib.closing(container), container.explained():
            for name, found in container.parts(settings):
                settings.check_parts(len(rows) + 1)
                name = name.removeprefix("./").replace("\0", "\\0")
                key = wanted = f"{file.key}#{name}" if name else file.key
                while uses[key] or (name and key in taken):
                    uses[wanted] += 1
                    key = f"{wanted}~{max(uses[wanted], 2)}"
                uses[key] += 1
                if CONTAINERS.get(suffix(name)) not in (None, Stack):
                    found = Status.SKIPPED, "an archive or a video within an archive; unpack it"
                rows.append(_judged(file.with_part(key, found), name))
    except (TooLargeError, MemoryError) as error:
        return [UnreadFile(file.key, Status.SKIPPED, str(error) or "too many parts for memory")]
    except (StorageError, UndecodableError) as error:
        if isinstance(error, UnreachableError) and is_s3(location):
            raise  # a bucket that is down has not lost its files
        if isinstance(error, UndecodableError) and isinstance(container, Stack):
            return [file]  # Pillow may make more of it
        return [UnreadFile(file.key, Status.FAILED, error.cause)]
    empty = UnreadFile(file.key, Status.SKIPPED, "an empty archive")
    return rows or [file if isinstance(container, Stack) else empty]
