"""Draws each image's objects from the foreground model."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import Field

from findling.stages.kernels.regions import measure_regions, suppress_overlaps
from findling.stages.lod.foreground import Model, probability
from findling.stages.lod.trees import Tree, read_trees
from findling.stages.protocol import Stage, Work
from findling.stages.sampling import span_for
from findling.storage_schemas.arrays import BOX, GEOMETRY, MADE_FROM, OBJECT_ARRAYS
from findling.storage_schemas.encodings import Mask, object_arrays
from findling.storage_schemas.lod_arrays import FOREGROUND_MODEL
from findling.storage_schemas.spec import Arrays, ArraySpec, pack
from findling.storage_schemas.tables import Table
from findling.storage_schemas.units import Piece, Unit

ZOOM = 4
MOST_OBJECTS = 100
OTHER_CUTS = (0.5, 0.85)
RING_WEIGHT = 0.75
AREA_POWER = 0.15
DOUBT = 0.7
"""Scales the score of every candidate that is not a component at the main cut."""
PART_DOUBT = 0.5
"""The same, for one that lies mostly within such a component's box, and so may be a part."""
MOSTLY = 0.7

Share = Annotated[float, Field(gt=0, lt=1)]


@dataclass(frozen=True)
class Objects(Stage):
    """Cut the foreground into boxes and masks, and score them."""

    name: ClassVar[str] = "objects"
    version: ClassVar[int] = 1
    applies: ClassVar[bool] = True
    inputs: ClassVar[tuple[str, ...]] = ("features", "proposals", "foreground")
    outputs: ClassVar[tuple[ArraySpec, ...]] = (*OBJECT_ARRAYS, MADE_FROM)

    smoothing: Annotated[
        float, Field(ge=0.02, le=1, description="Higher evens foreground out among alike cells.")
    ] = 0.15
    cut: Annotated[Share, Field(description="Share of the image's peak where objects end.")] = 0.7
    overlap: Annotated[Share, Field(description="Most IoU between two objects.")] = 0.4
    least_score: Annotated[Share, Field(description="Weaker candidates are not kept.")] = 0.1

    def run(self, work: Work) -> None:
        features = work.table("features")
        span = span_for(features.rows(GEOMETRY))
        sources = (features, work.table("proposals"), work.table("foreground")[0])
        work.map_each_image("objects", partial(_find_in_span, self, *sources), span=span)

    def foreground(self, tree: Tree, model: Model) -> NDArray[np.float32]:
        """Return each cell's probability, averaged over the cells that resemble it.

        The model judges cells one by one; the averaging makes an object stand or fall whole.
        """
        likeness = tree.tokens @ tree.tokens.T
        likeness /= np.float32(self.smoothing)
        np.exp(likeness, out=likeness)
        smooth = likeness @ probability(tree.tokens, model) / likeness.sum(axis=1)
        return np.asarray(smooth.reshape(tree.grid), dtype=np.float32)

    def find(self, tree: Tree, model: Model, width: int, height: int) -> Arrays:
        """The first object is the foreground's largest component. Other candidates are its other
        components, those at other cuts, and the tree's regions; all score by how far they stand
        out from a ring around them.
        """
        if not len(tree.tokens):
            return object_arrays(np.zeros((0, 4)), np.zeros(0), tree.tokens, [])
        rows, columns = tree.grid
        foreground = self.foreground(tree, model)
        size = (columns * ZOOM, rows * ZOOM)
        fine = np.asarray(Image.fromarray(foreground).resize(size, Image.Resampling.BILINEAR))
        main = list(_components(fine, self.cut))
        components = main + [found for cut in OTHER_CUTS for found in _components(fine, cut)]
        cells = np.concatenate(
            [[c.cells for c in components], tree.masks.reshape(-1, rows, columns)]
        )

        inside, ring, cell_boxes = measure_regions(cells, foreground)
        boxes = cell_boxes.astype(np.float64)
        boxes[: len(components)] = [component.box for component in components]
        scores = np.sqrt(np.maximum(inside - RING_WEIGHT * ring, 0))
        scores *= cells.mean(axis=(1, 2)) ** AREA_POWER
        is_part = _share_within(boxes[len(main) :], boxes[: len(main)]) > MOSTLY
        scores[len(main) :] *= np.where(is_part, PART_DOUBT, DOUBT)
        scores[0] = min(scores.max() + 1e-4, 1)

        order = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores >= self.least_score)]
        kept = order[suppress_overlaps(boxes[order], self.overlap, MOST_OBJECTS)]
        masks = [
            components[index].mask if index < len(components) else cells[index, y0:y1, x0:x1]
            for index, (x0, y0, x1, y1) in zip(kept, cell_boxes[kept], strict=True)
        ]
        embeddings = cells[kept].reshape(-1, rows * columns).astype(np.float32) @ tree.tokens
        pixels = np.rint(boxes[kept] * np.tile([width / columns, height / rows], 2))
        # An image can have fewer pixels than cells.
        pixels[:, :2] = np.minimum(pixels[:, :2], [width - 1, height - 1])
        pixels[:, 2:] = np.maximum(pixels[:, 2:], pixels[:, :2] + 1)
        return object_arrays(pixels, scores[kept], embeddings, masks)


def _share_within(boxes: NDArray[np.float64], others: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return, for each box, the greatest share of it that any one of the others covers."""
    ends = np.minimum(boxes[:, None, 2:], others[:, 2:])
    shared = (ends - np.maximum(boxes[:, None, :2], others[:, :2])).clip(0).prod(axis=2)
    return np.asarray(shared.max(axis=1) / (boxes[:, 2:] - boxes[:, :2]).prod(axis=1))


@dataclass(frozen=True)
class _Component:
    box: tuple[float, ...]
    """In cells."""
    mask: Mask
    """Over the box, at `ZOOM` times the grid."""
    cells: Mask
    """Over the grid: the cells that it half covers, or else those that it covers most."""


def _components(fine: NDArray[np.float32], cut: float) -> Iterator[_Component]:
    """Yield the components above a share of the peak, the greatest total first."""
    from scipy import ndimage

    labels, _ = ndimage.label(fine >= cut * fine.max())
    windows = ndimage.find_objects(labels)
    totals = np.bincount(labels.ravel(), fine.ravel())[1:]
    for index in np.argsort(-totals, kind="stable"):
        ys, xs = windows[index]
        mask = labels == index + 1
        cover = mask.reshape(-1, ZOOM, fine.shape[1] // ZOOM, ZOOM).sum(axis=1).sum(axis=2)
        box = tuple(edge / ZOOM for edge in (xs.start, ys.start, xs.stop, ys.stop))
        yield _Component(box, mask[ys, xs], cover >= min(ZOOM**2 / 2, cover.max()))


def _find_in_span(
    stage: Objects, features: Table, proposals: Table, foreground: Unit, ids: range
) -> Piece:
    model = foreground.read(FOREGROUND_MODEL)
    images = zip(
        read_trees(features, proposals, ids), features.per_image(GEOMETRY, ids), strict=True
    )
    arrays = pack([stage.find(tree, model, width, height) for tree, (width, height, _) in images])
    return Piece(arrays, {"objects": len(arrays[BOX])})
