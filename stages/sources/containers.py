"""Containers are files that hold several images, their *parts*. Here are the base, tar and ZIP."""

import contextlib
import tarfile
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

from fsspec.spec import AbstractBufferedFile
from pydantic import Field

from findling.stages.decoding.images import TooLargeError, UndecodableError
from findling.stages.sources.rows import Part, Refusal
from findling.storage_schemas.errors import FindlingError, StorageError
from findling.storage_schemas.fingerprint import hash64
from findling.storage_schemas.schemas.common import Status

MAX_RATIO, ANY_RATIO_BYTES = 200, 2_000_000_000
"""A ZIP may unpack to this many times its size, plus that many bytes."""
_SEARCH_BYTES, _MAGIC_AT = 1 << 20, 257
_ENCRYPTED, _UTF_8 = 0x1, 0x800
_IRREGULAR = Status.SKIPPED, "not a regular file"

Named = tuple[str, Part | Refusal]
"""A part under its name, which is "" if the part stands for the whole file."""


@dataclass(frozen=True)
class SourceSettings:
    """Which images a source's files give. They are the settings of the catalog."""

    max_pixels: Annotated[int, Field(ge=1, description="Larger images are skipped.")] = 120_000_000
    max_megabytes: Annotated[float, Field(gt=0, description="Larger files are skipped.")] = 500.0
    max_parts: Annotated[
        int, Field(ge=1, description="A file with more members, planes or frames is skipped.")
    ] = 1_000_000
    frame_rate: Annotated[float, Field(gt=0, description="Frames for each second of video.")] = 1.0
    planes: Annotated[
        Literal["each", "max", "first"],
        Field(description="Of a TIFF stack: every plane, their maximum, or the first page."),
    ] = "each"
    channels: Annotated[
        str,
        Field(
            pattern=r"^([1-9]\d*(, ?[1-9]\d*){0,2})?$",
            coerce_numbers_to_str=True,
            description="A TIFF's channels or bands to show, from 1: `2`, or `4,3,2` as RGB.",
        ),
    ] = ""

    def check_parts(self, count: int) -> None:
        if count > self.max_parts:
            raise TooLargeError(f"over {self.max_parts:,} parts (catalog.max_parts)")


class Content(NamedTuple):
    data: bytes
    """An image file of its own, for `decode`."""
    hash: int


class RangedFile(AbstractBufferedFile):  # type: ignore[misc]
    """A source file that is read by ranges, each of over `ahead` bytes. It keeps the last two."""

    def __init__(self, read_range: Callable[[int, int], bytes], size: int) -> None:
        super().__init__(None, "", cache_type="none", size=size)
        self.ahead, self.max_read = 0, size
        self.failure: StorageError | None = None
        self._read_range, self._held = read_range, deque[tuple[int, bytes]](maxlen=2)

    def _fetch_range(self, start: int, end: int) -> bytes:
        if (end := min(end, self.size)) - start > self.max_read:
            raise TooLargeError(f"a header of over {self.max_read / 1e6:.0f} MB")
        for first, data in self._held:
            if first <= start and end <= first + len(data):
                return data[start - first : end - first]
        try:
            data = self._read_range(start, min(max(end, start + self.ahead + 16_384), self.size))
        except StorageError as error:
            self.failure = error
            raise
        first = 0 if len(data) == self.size else start  # some web servers ignore ranges
        self._held.append((first, data))
        return data[start - first : end - first]


@dataclass
class Container(ABC):
    file: RangedFile

    @abstractmethod
    def parts(self, settings: SourceSettings) -> Iterator[Named]:
        """Yield each part, or why it cannot be read. A file of one plain image has none."""

    @abstractmethod
    def read(self, part: Part) -> Content:
        """Return one part. It is quickest if they are asked for in order."""

    def close(self) -> None:
        self.file.close()

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        """Tell failed reads from damage. Parsers raise anything for either, or hide the first."""
        self.file.failure = None
        try:
            yield
        except (FindlingError, MemoryError):
            raise
        except Exception as error:
            kind = type(self).__name__.lower()
            raise UndecodableError(f"damaged or unsupported {kind} file") from error
        finally:
            if self.file.failure:
                raise self.file.failure


class Tar(Container):
    def parts(self, settings: SourceSettings) -> Iterator[Named]:
        """Where `tarfile` stops, as it does at any damage, look for the next header."""
        start, is_lost, files = 0, False, dict[str, Part]()
        while self.file.seek(start) < self.file.size:
            with (
                contextlib.suppress(tarfile.TarError),
                tarfile.TarFile(fileobj=self.file, errors="backslashreplace") as archive,
            ):
                while member := archive.next():
                    archive.members.clear()  # type: ignore[attr-defined]
                    start, is_lost = archive.offset, False
                    if member.isreg() and not member.issparse():
                        files[member.name] = Part(member.size, member.offset_data, [])
                    if not member.isdir():
                        original = member.linkname if member.islnk() else member.name
                        yield member.name, files.get(original, _IRREGULAR)
            self.file.seek(start)
            if not (rest := self.file.read(_SEARCH_BYTES)):
                break
            if not rest.strip(b"\0") and self.file.tell() == self.file.size:
                return
            found = rest.find(b"ustar", _MAGIC_AT + 1)
            skipped = found - _MAGIC_AT if found > 0 else len(rest)
            if rest[:skipped].strip(b"\0") and not is_lost:
                reason, is_lost = "no tar header here: the archive is damaged, or compressed", True
                yield f"byte {start}", (Status.FAILED, reason)
            start += skipped
        if not is_lost:
            yield f"byte {self.file.size}", (Status.FAILED, "the archive is cut short")

    def read(self, part: Part) -> Content:
        self.file.seek(part.offset)
        return Content(data := self.file.read(part.size), hash64(data))


class Zip(Container):
    def parts(self, settings: SourceSettings) -> Iterator[Named]:
        # The public interface gives the count only after it has loaded every entry.
        settings.check_parts(zipfile._EndRecData(self.file)[zipfile._ECD_ENTRIES_TOTAL])  # type: ignore[attr-defined]
        members = [member for member in zipfile.ZipFile(self.file).filelist if not member.is_dir()]
        unpacked = sum(m.file_size for m in members if m.file_size <= settings.max_megabytes * 1e6)
        if unpacked > MAX_RATIO * self.file.size + ANY_RATIO_BYTES:
            raise TooLargeError(f"unpacks to over {MAX_RATIO} times its size; unpack it yourself")
        for member in members:
            name, method = member.filename, member.compress_type
            if not member.flag_bits & _UTF_8:  # macOS writes UTF-8 without saying so
                with contextlib.suppress(UnicodeError):
                    name = name.encode("cp437").decode()
            if member.flag_bits & _ENCRYPTED:
                yield name, (Status.FAILED, "encrypted; unpack the archive")
            elif method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                yield name, (Status.FAILED, "not packed with Deflate; unpack the archive")
            else:
                address = [member.compress_size, method, member.CRC]
                yield name, Part(member.file_size, member.header_offset, address)

    def read(self, part: Part) -> Content:
        packed_size, is_deflated, checksum = part.address
        self.file.seek(part.offset + 26)  # the lengths of the header's name and extra field
        self.file.seek(sum(int.from_bytes(self.file.read(2), "little") for _ in range(2)), 1)
        data = self.file.read(min(packed_size, 2 * part.size + 64))
        if is_deflated:
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, part.size + 1)
        if (len(data), zlib.crc32(data)) != (part.size, checksum):
            raise UndecodableError("damaged in its archive: the checksum is wrong")
        return Content(data, hash64(data))
