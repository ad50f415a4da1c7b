"""DINOv2's patch tokens as cells, which take HOG's place in a pyramid that keeps its layout."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image

from findling.stages.backbone.runtime import grid_for, load_backbone
from findling.stages.context.pyramid import CODES, STEPS, Level, level_shapes, level_windows
from findling.stages.kernels.context.hog import CHANNELS, MIRRORED_CHANNELS
from findling.storage_schemas.schemas import context as arrays
from findling.storage_schemas.schemas.encodings import l2_normalise, quantise
from findling.storage_schemas.schemas.spec import Array, Arrays
from findling.storage_schemas.tables import Table, spans
from findling.storage_schemas.units import TaskOutput

COMPONENT_OF = np.unique(np.minimum(range(CHANNELS), MIRRORED_CHANNELS), return_inverse=True)[1]
"""(channel,): a token hardly changes in a mirror, so channels that HOG swaps hold one component."""
MIDDLE, SPREAD = 0.2, 0.05
"""The cells' mean and typical deviation. They are like HOG's, so that the same ridges serve."""
BORDER = 0.25
"""Of a side. The tokens this near to their picture's edge show what background is like."""
FOREGROUND = 0.6
"""Standard deviations away from that. The foreground takes the place of HOG's texture."""
FOREGROUND_CODE = 80
"""The texture of such a cell: a patch that has 30% of them counts as textured."""
POSE_TAP = 1
"""The last layer knows best what a thing is, and this earlier one where its parts are."""
_LEVELS = 12


@dataclass(frozen=True)
class Tokeniser:
    model: str
    checksum: str
    tap: int
    patches: int
    channels: int

    def __call__(self, image: Image.Image) -> Array:
        """Return (row, column, 2, channel): the quantised tokens for cells, and for poses."""
        backbone = load_backbone(self.model, self.checksum, "int8")
        output = backbone.forward(image, *grid_for(*image.size, self.patches))
        taps = output.layers.reshape(*output.grid, -1, self.channels)
        return quantise(l2_normalise(taps[:, :, [self.tap, POSE_TAP]]), _LEVELS)

    def arrays(self, image: Image.Image | None) -> Arrays:
        tokens = self(image) if image else np.zeros((0, 0, 2, self.channels), np.int8)
        flat = tokens.reshape(-1, 2, self.channels)
        return {arrays.TOKENS: flat, arrays.TOKEN_GRID: np.array(tokens.shape[:2])}


def stored_tokens(images: Table, ids: range, use: int = 0) -> Iterator[Array]:
    """Yield each image's (row, column, channel) tokens for cells, or with `use` 1 for poses."""
    for image in images.each_image((arrays.TOKENS, arrays.TOKEN_GRID), ids):
        tokens = image[arrays.TOKENS][:, use]
        yield tokens.reshape(*image[arrays.TOKEN_GRID], tokens.shape[1])


def token_moments(images: Table, blocks: range) -> TaskOutput:
    """Sum the outer products of [token, distance from the border, 1].

    They are whole numbers, so the order of the images does not matter.
    """
    moments = np.zeros((images.shapes(arrays.TOKENS.name)[0, 2] + 2,) * 2)
    for ids in spans(images.rows(arrays.TOKEN_GRID), images.span)[blocks.start : blocks.stop]:
        for tokens in stored_tokens(images, ids):
            y, x = (0.5 - np.abs((np.arange(n) + 0.5) / n - 0.5) for n in tokens.shape[:2])
            inwards = np.rint(100 * np.minimum.outer(y, x).clip(0, BORDER))
            rows = np.dstack([tokens, inwards, np.ones_like(inwards)]).reshape(-1, len(moments))
            moments += rows.T @ rows
    return TaskOutput({arrays.TOKEN_MOMENTS: moments})


def fit_projection(sums: Table) -> TaskOutput:
    """Find the tokens' principal components, and the direction from the borders to the middles."""
    moments = np.asarray(sum(unit.read(arrays.TOKEN_MOMENTS) for unit in sums))
    moments /= max(moments[-1, -1], 1)
    centred, mean = moments - np.outer(moments[-1], moments[-1]), moments[-1, :-2]
    covariance, inwards = centred[:-2, :-2], centred[-2, :-2]
    variances, axes = np.linalg.eigh(covariance)
    variances, axes = variances[~COMPONENT_OF].clip(1e-6), axes[:, ~COMPONENT_OF]
    # Whitened half way, so that the weaker components count too.
    axes *= SPREAD * variances**-0.25 / np.sqrt(np.mean(variances**0.5))
    axes = np.column_stack([axes, inwards / max(np.sqrt(inwards @ covariance @ inwards), 1e-6)])
    offsets = np.append([MIDDLE] * CHANNELS, 0) - mean @ axes
    return TaskOutput({arrays.TOKEN_PROJECTION: np.vstack([axes, offsets])})


def token_levels(tokens: Array, projection: Array, size: tuple[int, int]) -> Iterator[Level]:
    """Yield the pyramid of an image that has this size at level 0.

    Tokens change little with scale, so one pass of the network is resampled for every level.
    """
    projected = tokens @ projection[:-1] + projection[-1]
    planes = [Image.fromarray(projected[..., code]) for code in range(CODES)]
    for (rows, columns), window in zip(level_shapes(*size), level_windows(*size), strict=True):
        right, bottom = np.divide(window, size) * planes[0].size
        resizing = (columns + 2, rows + 2), Image.Resampling.BILINEAR, (0, 0, right, bottom)
        cells = np.dstack([np.asarray(plane.resize(*resizing)) for plane in planes])[1:-1, 1:-1]
        codes = np.dstack(
            [cells[..., :-1] / STEPS, FOREGROUND_CODE * (cells[..., -1] > FOREGROUND)]
        )
        yield Level(np.rint(codes).clip(0, 255).astype(np.uint8))
