"""Pictures of found objects. A `picture` is the upright image, at full size or reduced."""

import colorsys
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter

from findling.pipeline.snapshot.objects import UNCATEGORISED, FoundImage, FoundObject

_MASK_OPACITY = 0.38
_SMALL_SIDE = 24
"""An object of fewer pixels across is only framed, from outside, so that it stays visible."""
_CONTEXT_OPACITY = 0.16
_MARGIN = 0.06
_MAX_OUTLINE_SIDE = 96
OUTLINE_UNITS = 200
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


def category_colour(category: int) -> tuple[int, int, int]:
    """Return a colour that depends on the category alone; consecutive ids get distant hues."""
    if category == UNCATEGORISED:
        return 255, 196, 0  # not grey: in a small collection, every object is uncategorised
    hue = (0.58 + category * _GOLDEN_RATIO) % 1
    red, green, blue = (round(255 * part) for part in colorsys.hls_to_rgb(hue, 0.58, 0.9))
    return red, green, blue


def overlay(
    picture: Image.Image, image: FoundImage, objects: Sequence[FoundObject], side: int
) -> Image.Image:
    """Return the picture, its longer side at most `side`, with the objects' masks and boxes."""
    size = _scaled(image.width, image.height, min(1, side / max(image.width, image.height)))
    canvas = picture.resize(size, Image.Resampling.BICUBIC, reducing_gap=2)
    whole = (0, 0, image.width, image.height)
    placed = [(found, _place(found, whole, size)) for found in reversed(objects)]  # best on top
    for found, box in placed:
        if found.box_mask is not None and _side(box) >= _SMALL_SIDE:
            tint = _mask(found, box).point(lambda level: round(level * _MASK_OPACITY))
            canvas.paste(category_colour(found.category), box, tint)
    draw, line = ImageDraw.Draw(canvas), max(1, round(max(size) / 200))
    for found, (x0, y0, x1, y1) in placed:
        colour, across = category_colour(found.category), _side((x0, y0, x1, y1))
        if across < _SMALL_SIDE:
            draw.rectangle((x0 - 1, y0 - 1, x1, y1), outline=colour)
            continue
        # The dark rim keeps a box visible on a background of its own colour.
        draw.rectangle((x0 - 1, y0 - 1, x1, y1), outline=(20, 20, 20))
        width = min(line, int(across / _SMALL_SIDE))
        draw.rectangle((x0, y0, x1 - 1, y1 - 1), outline=colour, width=width)
    return canvas


def cut_out(picture: Image.Image, image: FoundImage, found: FoundObject, side: int) -> Image.Image:
    """Return the object as RGBA, its longer side `side`, with what surrounds it faded."""
    x0, y0, x1, y1 = found.box
    margin = max(1, _MARGIN * max(x1 - x0, y1 - y0))
    left, top = max(0, x0 - margin), max(0, y0 - margin)
    right, bottom = min(image.width, x1 + margin), min(image.height, y1 + margin)
    size = _scaled(right - left, bottom - top, side / max(right - left, bottom - top))
    # Divide first, so that an edge of the image never rounds to beyond the picture.
    region = (
        left / image.width * picture.width,
        top / image.height * picture.height,
        right / image.width * picture.width,
        bottom / image.height * picture.height,
    )
    crop = picture.resize(size, Image.Resampling.BICUBIC, box=region, reducing_gap=2)
    alpha = Image.new("L", size, round(255 * _CONTEXT_OPACITY))
    box = _place(found, (left, top, right, bottom), size)
    alpha.paste(255, box, _mask(found, box))
    crop.putalpha(alpha.filter(ImageFilter.BoxBlur(0.5)))
    return crop


def outline(mask: NDArray[np.bool_] | None) -> str:
    """Return a mask as an even-odd SVG path, on a box that is `OUTLINE_UNITS` wide and high."""
    if mask is None:
        return ""
    from scipy.ndimage import label

    from findling.stages.kernels.contours import douglas_peucker, outer_contours

    # Enlarge a coarse mask to smooth its steps, and reduce a fine one to keep the path short.
    size = np.clip(2 * np.array(mask.shape[::-1]), 16, _MAX_OUTLINE_SIDE)
    shades = Image.fromarray(mask).convert("L").resize(size.tolist(), Image.Resampling.BILINEAR)
    inside = np.zeros(size[::-1] + 2, bool)
    inside[1:-1, 1:-1] = np.asarray(shades) > 127
    holes = label(~inside)[0] > 1  # the first region is the one around the mask
    rings = []
    for contour in [*outer_contours(inside), *(outer_contours(holes) if holes.any() else ())]:
        corners = (contour[douglas_peucker(contour, 0.7)][:-1] - 1) / size
        points = np.rint(corners.clip(0, 1) * OUTLINE_UNITS).astype(int)
        if len(points) >= 3:
            steps = np.diff(points, axis=0).ravel().tolist()
            rings.append(f"M{points[0, 0]} {points[0, 1]}l{' '.join(map(str, steps))}z")
    return "".join(rings).replace(" -", "-")


def _scaled(width: float, height: float, scale: float) -> tuple[int, int]:
    return max(1, round(width * scale)), max(1, round(height * scale))


def _side(box: tuple[int, int, int, int]) -> float:
    return math.sqrt((box[2] - box[0]) * (box[3] - box[1]))


def _place(
    found: FoundObject, view: tuple[float, float, float, float], size: tuple[int, int]
) -> tuple[int, int, int, int]:
    """Return the object's box, never empty, on a canvas of `size` that shows `view`."""
    left, top, right, bottom = view
    x0, x1 = (round((x - left) * size[0] / (right - left)) for x in found.box[0::2])
    y0, y1 = (round((y - top) * size[1] / (bottom - top)) for y in found.box[1::2])
    return x0, y0, max(x1, x0 + 1), max(y1, y0 + 1)


def _mask(found: FoundObject, box: tuple[int, int, int, int]) -> Image.Image:
    """Return the object's mask, as 0 and 255, stretched over `box`."""
    return Image.fromarray(found.stretched_mask(box[2] - box[0], box[3] - box[1])).convert("L")
