import json
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

from findling.stages.decoding.images import TooLargeError, decode

WIDTH, HEIGHT = 11_900, 10_000
PROGRAM = """
import json, pathlib, re, sys
from findling.stages.decoding.images import TooLargeError, decode
from findling.stages.ingest.reading import thumbnail

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

def read(path):
    try:
        decoded = decode(path.read_bytes(), at_least=448, max_pixels=120_000_000)
    except TooLargeError:
        return "skipped"
    thumbnail(decoded.image)
    return [decoded.width, decoded.height, *decoded.image.getpixel((-1, -1))]

before = peak()
files = sorted(pathlib.Path(sys.argv[1]).iterdir())
print(json.dumps({path.name: [read(path), peak() - before] for path in files}))
"""


def flat_png(depth, kind, pixel, *extras, height=HEIGHT):
    """Build the file from one compressed row, which takes no time."""
    packer, row = zlib.compressobj(wbits=-15), b"\0" + pixel * WIDTH
    packed, checksum = packer.compress(row) + packer.flush(zlib.Z_FULL_FLUSH), 1
    for _ in range(height):
        checksum = zlib.adler32(row, checksum)
    pixels = b"IDAT\x78\x9c" + packed * height + packer.flush() + checksum.to_bytes(4)
    header = b"IHDR" + struct.pack(">IIBBBBB", WIDTH, HEIGHT, depth, kind, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
        for chunk in (header, *extras, pixels, b"IEND")
    )


def write_flat_tiff(path, pixel, **options):
    strips = iter([zlib.compress(pixel.tobytes() * WIDTH * 100)] * (HEIGHT // 100))
    layout = {"shape": (HEIGHT, WIDTH, *pixel.shape), "dtype": pixel.dtype, "rowsperstrip": 100}
    tifffile.imwrite(path, strips, compression="zlib", **layout, **options)


def test_what_cannot_fit_is_refused_from_its_header_with_the_limit_that_admits_it():
    data = flat_png(16, 6, bytes(8), height=0)
    with pytest.raises(TooLargeError, match=r"1\.04 GB to decode; .* limit to 140000000$"):
        decode(data, at_least=448, max_pixels=120_000_000)


@pytest.mark.slow
def test_every_mode_at_the_pixel_limit_fits_in_a_worker(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    pngs = {
        "rgba": (8, 6, b"\xff\0\0\x80"),
        "la-turned": (8, 4, b"\0\x80", b"eXIf" + exif.tobytes()[6:]),
        "palette": (8, 3, b"\0", b"PLTE\xff\0\0", b"tRNS\x80"),
        "grey-16": (16, 0, b"\x40\x40"),
        "rgb-16": (16, 2, b"\x40\x40" * 3),
        "rgba-16": (16, 6, b"\x40\x40" * 4),
    }
    for name, layout in pngs.items():
        (tmp_path / name).write_bytes(flat_png(*layout))
    write_flat_tiff(tmp_path / "cmyk", np.uint8([0, 255, 255, 0]), photometric="separated")
    write_flat_tiff(tmp_path / "float", np.array(0.2, "f4"))
    write_flat_tiff(tmp_path / "float-rgb", np.float32([0, 0, 1]), photometric="rgb")

    found = json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM, tmp_path]))
    assert {name: peak for name, (_, peak) in found.items() if peak > 0.9e9} == {}
    assert {name: outcome for name, (outcome, _) in found.items()} == {
        "rgba": [WIDTH, HEIGHT, 255, 127, 127],
        "la-turned": [HEIGHT, WIDTH, 127, 127, 127],
        "palette": [WIDTH, HEIGHT, 255, 127, 127],
        "grey-16": [WIDTH, HEIGHT, 64, 64, 64],
        "rgb-16": [WIDTH, HEIGHT, 64, 64, 64],
        "rgba-16": "skipped",
        "cmyk": [WIDTH, HEIGHT, 255, 0, 0],
        "float": [WIDTH, HEIGHT, 51, 51, 51],
        "float-rgb": "skipped",
    }
