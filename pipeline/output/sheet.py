"""Draws a contact sheet: one image with titled rows of captioned panels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from findling.storage_schemas.schemas.spec import Array

SIDE = 260
COLUMNS = 6
_GAP, _TITLE, _CAPTION = 12, 34, 22  # heights in pixels
_BACKGROUND, _BLACK, _GREY = "#fafaf8", "#1c1c1c", "#666666"


@dataclass(frozen=True)
class Panel:
    picture: Image.Image
    caption: str


@dataclass(frozen=True)
class Row:
    title: str
    panels: Sequence[Panel]


def fitted(picture: Image.Image) -> Image.Image:
    return ImageOps.contain(picture, (SIDE, SIDE))


def heat(picture: Image.Image, values: Array) -> Image.Image:
    """Show a grid of values from 0 (dark blue) through red to 1 (yellow)."""
    stops = [(0.02, 0.85, 1.0), (0.02, 0.15, 0.95), (0.3, 0.3, 0.3)]
    colours = np.stack([np.interp(values, (0, 0.5, 1), band) for band in stops], -1)
    grid = Image.fromarray((colours * 255).astype(np.uint8))
    grey = picture.convert("L").convert("RGB")
    return Image.blend(grey, grid.resize(picture.size, Image.Resampling.NEAREST), 0.7)


def draw_sheet(rows: Sequence[Row]) -> Image.Image:
    heights = [max((p.picture.height + _CAPTION for p in row.panels), default=0) for row in rows]
    size = (COLUMNS * (SIDE + _GAP) + _GAP, sum(heights) + len(rows) * (_TITLE + _GAP) + _GAP)
    sheet = Image.new("RGB", size, _BACKGROUND)
    draw = ImageDraw.Draw(sheet)
    large, small = ImageFont.load_default(18), ImageFont.load_default(13)
    top = _GAP
    for row, height in zip(rows, heights, strict=True):
        draw.text((_GAP, top + 4), " ".join(row.title.split()), _BLACK, large)
        for column, panel in enumerate(row.panels[:COLUMNS]):
            left = _GAP + column * (SIDE + _GAP)
            sheet.paste(panel.picture, (left, top + _TITLE))
            caption = " ".join(panel.caption.split())
            while draw.textlength(caption, small) > SIDE:
                caption = "..." + caption[4:]
            draw.text((left, top + _TITLE + panel.picture.height + 3), caption, _GREY, small)
        top += _TITLE + height + _GAP
    return sheet
