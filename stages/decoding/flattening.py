"""Converts an image of any mode to upright RGB tile by tile, so that only one copy is in memory."""

import tempfile
from collections.abc import Callable
from itertools import product

from PIL import Image

Box = tuple[int, int, int, int]

TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""The transposition that undoes each EXIF orientation."""
TILE_SIDE = 1024
HELD_PIXELS = 16_000_000
"""The tiles of a larger image wait in a temporary file."""


class Tiles:
    """An image's RGB pixels, set aside so that it can be freed before `upright` is called."""

    def __init__(self, size: tuple[int, int], crop: Callable[[Box], Image.Image]) -> None:
        self._size = width, height = size
        self._boxes = [
            (x, y, min(x + TILE_SIDE, width), min(y + TILE_SIDE, height))
            for y, x in product(range(0, height, TILE_SIDE), range(0, width, TILE_SIDE))
        ]
        # It goes to disk at the first write, or never.
        spool = 1 if width * height > HELD_PIXELS else 0
        self._file = tempfile.SpooledTemporaryFile(spool)  # noqa: SIM115
        for box in self._boxes:
            pixels = _to_rgb(crop(box)).tobytes()
            try:
                self._file.write(pixels)
            except OSError as error:  # no fault of the image's, so it is worth another try
                raise MemoryError("no room for a temporary file") from error

    def upright(self, orientation: int) -> Image.Image:
        width, height = self._size
        image = Image.new("RGB", (height, width) if orientation >= 5 else self._size)
        with self._file as file:
            file.seek(0)
            for left, top, right, bottom in self._boxes:
                size = right - left, bottom - top
                tile = Image.frombytes("RGB", size, file.read(3 * size[0] * size[1]))
                if orientation in TO_UPRIGHT:
                    tile = tile.transpose(TO_UPRIGHT[orientation])
                x = width - right if orientation in (2, 3, 7, 8) else left
                y = height - bottom if orientation in (3, 4, 6, 7) else top
                image.paste(tile, (y, x) if orientation >= 5 else (x, y))
        return image


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        coloured = image.convert("RGBA")
        white = Image.new("RGB", image.size, "white")
        white.paste(coloured, mask=coloured)
        return white
    return image if image.mode == "RGB" else image.convert("RGB")
