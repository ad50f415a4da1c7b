"""Draw the figures of Doersch et al.: masked members, heat maps and warped predictors.

Every `picture` argument is the image at pyramid level 0, not mirrored.
"""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageOps
from scipy import ndimage

from findling.stages.context.alignment import Alignment
from findling.stages.context.keypoints import to_pixels
from findling.stages.context.pyramid import Place, cell_side, patch_box
from findling.stages.kernels.context.hog import CELL

HEAT_LIMIT = 20.0
_GLYPH = 15


def oriented(picture: Image.Image, place: Place) -> Image.Image:
    return ImageOps.mirror(picture) if place.flip else picture


def boxed(picture: Image.Image, places: list[Place]) -> Image.Image:
    drawn = picture.copy()
    for place in places:
        ImageDraw.Draw(drawn).rectangle(patch_box(place).tolist(), outline="red", width=4)
    return drawn


def masked_member(
    picture: Image.Image, place: Place, mask: NDArray[np.float32], side: int
) -> Image.Image:
    """Show three times the patch's box, faded to white by `mask`, and black beyond the image."""
    padded = Image.fromarray(np.rint(255 * np.pad(mask, (1, 2), mode="edge")).astype(np.uint8))
    shrink = 1 / cell_side(place.level)
    alpha = padded.transform(
        picture.size, Image.Transform.AFFINE, (shrink, 0, 0, 0, shrink, 0), Image.Resampling.BICUBIC
    )
    faded = Image.composite(picture, Image.new("RGB", picture.size, "white"), alpha)
    box = patch_box(place)
    margins = (box[2] - box[0]) * np.array([-1, -1, 1, 1])
    x0, y0, x1, y1 = np.rint(box + margins).astype(int).tolist()
    crop = faded.crop((x0, y0, x1, y1)).resize((side - 2, side - 2), Image.Resampling.BICUBIC)
    return ImageOps.expand(oriented(crop, place), 1, "black")


def heat_map(log_ratio: NDArray[np.float64]) -> Image.Image:
    """Show a grid from -20 (blue) through white to 20 (red)."""
    stops = [(30, 255, 200), (70, 255, 0), (200, 255, 20)]
    bands = [np.interp(log_ratio, (-HEAT_LIMIT, 0, HEAT_LIMIT), band) for band in stops]
    return _enlarged(Image.fromarray(np.stack(bands, axis=-1).astype(np.uint8)))


def grey_map(values: NDArray[np.float64]) -> Image.Image:
    """Show a grid from 0 (white) to 1 (black)."""
    return _enlarged(Image.fromarray((255 * (1 - values.clip(0, 1))).astype(np.uint8)))


def _enlarged(grid: Image.Image) -> Image.Image:
    size = grid.width * CELL, grid.height * CELL
    return ImageOps.expand(grid.convert("RGB").resize(size, Image.Resampling.NEAREST), 1, "grey")


def glyphs(features: NDArray[np.float32]) -> Image.Image:
    """Draw (row, column, 31) HOG features as the usual glyphs: a stroke per edge orientation."""
    y, x = np.mgrid[:_GLYPH, :_GLYPH] - _GLYPH // 2
    angles = np.radians(20 * np.arange(9))[:, None, None]
    strokes = np.clip(1 - np.abs(x * np.cos(angles) + y * np.sin(angles)), 0, 1)
    unsigned = features[..., 18:27]
    strength = np.maximum(unsigned - unsigned.mean(axis=-1, keepdims=True), 0)
    drawn = np.einsum("rco,oyx->rycx", strength, strokes).reshape(len(features) * _GLYPH, -1)
    scaled = drawn / max(float(np.percentile(drawn, 99.5)), 1e-6)
    return Image.fromarray((255 * scaled.clip(0, 1)).astype(np.uint8)).convert("RGB")


def warped(
    picture: Image.Image, place: Place, alignment: Alignment, index: int
) -> NDArray[np.float64]:
    """Warp predictor `index` into the query's frame, as (height, width, 3) at 8 pixels per cell.

    The cells' means are interpolated. Pixels of unknown cells, or beyond the predictor, are NaN.
    """
    known = alignment.as_grid(alignment.known)
    inside = known.repeat(CELL, axis=0).repeat(CELL, axis=1)
    wanted = (np.argwhere(inside).T + 0.5) / CELL - 0.5
    # Shifts are interpolated, not positions, so that the map holds out to the rim.
    shifts = alignment.as_grid(alignment.fields[index]).T[:2] - np.indices(known.T.shape)
    *sums, weights = (
        ndimage.map_coordinates(plane.T * known, wanted, order=1, mode="nearest")
        for plane in (*shifts, np.ones(known.T.shape))
    )
    cells = (wanted[::-1] + np.array(sums) / weights).T
    x, y = to_pixels(cells, place, alignment.predictor_shapes[index][1]).T - 0.5
    result = np.full((*inside.shape, 3), np.nan)
    for band, values in enumerate(picture.split()):
        plane = np.asarray(values, dtype=np.float64)
        result[inside, band] = ndimage.map_coordinates(plane, [y, x], order=1, cval=np.nan)
    return result


def average(layers: list[NDArray[np.float64]]) -> Image.Image:
    """Average `warped` predictors where they have pixels; white where none has."""
    counts = np.isfinite(layers).sum(axis=0)
    mean = np.where(counts > 0, np.nansum(layers, axis=0) / np.maximum(counts, 1), 255)
    return ImageOps.expand(Image.fromarray(np.rint(mean).astype(np.uint8)), 1, "grey")
