"""Strips metadata, such as EXIF locations, from a JPEG or PNG without decoding its pixels.

It keeps only segments known to be needed, because camera makers put metadata in many places.
"""

import re
from collections.abc import Iterator

# Restart markers belong to a scan's data, and decoders pass over codes below 0xC0.
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")
_START, _END, _SCAN, _COMMENT = b"\xff\xd8", b"\xff\xd9", b"\xff\xda", b"\xff\xfe"
_JFIF = (b"\xff\xe0", b"JFIF\0")
_COLOUR_SEGMENTS = {(b"\xff\xe2", b"ICC_P"), (b"\xff\xee", b"Adobe")}

_PNG_CHUNKS = {b"IHDR", b"PLTE", b"IDAT", b"tRNS", b"bKGD", b"pHYs", b"sBIT"}
_PNG_CHUNKS |= {b"gAMA", b"cHRM", b"sRGB", b"iCCP", b"cICP", b"mDCV", b"cLLI"}
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"


def without_metadata(data: bytes) -> bytes:
    """`data` is an upright, still JPEG or PNG that can be decoded."""
    return b"".join(_jpeg_parts(data) if data.startswith(_START) else _png_parts(data))


def _jpeg_parts(data: bytes) -> Iterator[bytes]:
    yield _START
    at, in_scan, has_pixels = len(_START), False, False
    while found := _MARKER.search(data, at):
        if in_scan:
            yield data[at : found.start()]
        marker, at = found[0], found.end()
        if marker in (_START, _END):
            if has_pixels:  # previews, depth maps and videos follow, with metadata of their own
                break
            continue
        segment = data[at : at + int.from_bytes(data[at : at + 2])]
        at += len(segment)
        in_scan = marker == _SCAN
        has_pixels |= in_scan
        kind = (marker, segment[2:7])
        is_metadata = marker == _COMMENT or 0xE0 <= marker[1] <= 0xEF
        if kind == _JFIF:  # it tells the colour model, and may end with a thumbnail
            yield marker + (16).to_bytes(2) + segment[2:14].ljust(14, b"\0")
        elif kind in _COLOUR_SEGMENTS or not is_metadata:
            yield marker + segment
    yield _END


def _png_parts(data: bytes) -> Iterator[bytes]:
    at = 8
    yield data[:at]
    while (kind := data[at + 4 : at + 8]) not in (b"IEND", b""):
        end = at + 12 + int.from_bytes(data[at : at + 4])
        if kind in _PNG_CHUNKS:
            yield data[at:end]
        at = end
    yield _PNG_END
