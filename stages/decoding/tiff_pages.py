"""Finds the pages of a TIFF file, and copies one into a file of its own without decoding it."""

import logging
import struct
from collections.abc import Iterator
from typing import IO, Any

_OFFSETS, _BYTE_COUNTS, _LONG = (273, 324), (279, 325), 4
_LAYOUT = {256, 257, 258, 259, 262, 266, 274, 277, 278, 284, 292, 293, 317, 320, 322, 323, 332}
_LAYOUT |= {338, 339, 347, 529, 530, 531, 532, 42113, 50674}
"""The tags that say how the pixels are stored and shown."""

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # a file's reason tells of damage


def open_tiff(file: IO[bytes]) -> Any:
    import tifffile

    return tifffile.TiffFile(file, _multifile=False)


def own_pages(tiff: Any) -> Iterator[Any]:
    """Yield the pages, less the thumbnails, overviews and masks of earlier ones."""
    return (page for page in tiff.pages if not (page.index and (page.is_reduced or page.is_mask)))


def page_at(tiff: Any, offset: int) -> Any:
    """Return the page whose header is at `offset`, without a walk through those before it."""
    import tifffile

    tiff.filehandle.seek(offset)
    return tifffile.TiffPage(tiff, index=0)


def page_file(page: Any, shift: int = 0) -> bytes:
    """Return a classic TIFF with the page's layout, and the pixels `shift` bytes after its own."""
    source, order, out = page.parent.filehandle, page.parent.byteorder, bytearray(8)

    def read(offset: int, size: int) -> bytes:
        source.seek(offset)
        if len(data := source.read(size)) < size:
            raise EOFError("the file ends within the page")
        return bytes(data)

    def append(data: bytes) -> bytes:
        out.extend(bytes(len(out) % 2) + data)
        return struct.pack(f"{order}I", len(out) - len(data))

    sizes, entries = page.databytecounts, []
    starts = [append(read(at + shift, n)) for at, n in zip(page.dataoffsets, sizes, strict=True)]
    for tag in sorted(page.tags, key=lambda tag: tag.code):
        if tag.code in _OFFSETS:
            kind, count, value = _LONG, len(sizes), b"".join(starts)
        elif tag.code in _BYTE_COUNTS:
            kind, count, value = _LONG, len(sizes), struct.pack(f"{order}{len(sizes)}I", *sizes)
        elif tag.code in _LAYOUT:
            kind, count, value = tag.dtype, tag.count, read(tag.valueoffset, tag.valuebytecount)
        else:
            continue
        field = value if len(value) <= 4 else append(value)
        entries.append(struct.pack(f"{order}HHI4s", tag.code, kind, count, field))
    directory = append(struct.pack(f"{order}H", len(entries)) + b"".join(entries) + bytes(4))
    out[:8] = (b"II*\0" if order == "<" else b"MM\0*") + directory
    return bytes(out)
