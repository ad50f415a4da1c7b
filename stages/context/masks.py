"""Object masks of verified hits, and the removal of clusters that duplicate a better one."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.special import expit

from findling.stages.boxes import pairwise_iou
from findling.stages.context.growth import Cluster
from findling.stages.context.pyramid import PATCH, Level, Place, cell_side, cells_box, patch_box
from findling.stages.kernels.context.hog import CELL
from findling.stages.kernels.context.rings import BLUR_TAPS
from findling.storage_schemas.schemas.encodings import Mask
from findling.storage_schemas.schemas.spec import Array, Doubles, Floats

_PATCH_LOG_RATIO = 20.0
_MASK_THRESHOLD = 0.9  # where thing and stuff predict equally well, a mask is already 0.4 to 0.7


def blur(values: Doubles, present: Mask) -> Doubles:
    """Return the Gaussian-weighted mean of the `present` cells about each cell; NaN if none."""
    sums = np.stack([np.where(present, values, 0.0), present])
    for axis in (1, 2):
        sums = ndimage.correlate1d(sums, BLUR_TAPS, axis, mode="constant")
    return np.asarray(sums[0] / np.where(sums[1] > 0, sums[1], np.nan))


def member_mask(place: Place, maps: Floats) -> Floats:
    """Return a soft object mask, from 0 to 1, on the cells of the level as stored (unmirrored)."""
    stored = (maps[:, ::-1] if place.flip else maps).astype(np.float64)
    stored[place.y : place.y + PATCH, place.x : place.x + PATCH] = _PATCH_LOG_RATIO, 1
    log_ratio, support = stored[..., 0], stored[..., 1]
    present = support > 0
    log_support = np.log(support, out=np.zeros_like(support), where=present)
    strength = expit(blur(log_ratio, present)) * np.exp(blur(log_support, present))
    return np.asarray(np.nan_to_num(3.5 * strength - 0.5).clip(0, 1), dtype=np.float32)


def box_and_mask(place: Place, mask: Floats) -> tuple[Doubles, Mask]:
    """Return an object's box, in pixels of level 0, and its binary mask on the cells of that box.

    The object is the patch, and every cell connected to it where `mask` is at least 0.9.
    """
    inside = mask >= _MASK_THRESHOLD
    inside[place.y : place.y + PATCH, place.x : place.x + PATCH] = True
    labels, _ = ndimage.label(inside)
    own = labels == labels[place.y, place.x]
    rows, columns = ndimage.find_objects(own.astype(np.uint8))[0]
    box = cells_box(place.level, columns.start, rows.start, columns.stop, rows.stop)
    return box, own[rows, columns]


def on_foreground(box: Array, mask: Mask, finest: Level) -> tuple[Array, Mask]:
    """Cut a `box_and_mask` down to its largest piece of foreground, if it has any.

    A token has seen the whole picture, so verification predicts an object's surroundings too.
    """
    down, across = (
        np.floor(((np.arange(cells) + 1.5) * CELL - start) / (stop - start) * length).astype(int)
        for cells, start, stop, length in zip(
            finest.shape, box[1::-1], box[:1:-1], mask.shape, strict=True
        )
    )
    # The first and last cells of a coarser level stand for its missing border too.
    inside = np.pad(mask, 1, "edge")
    inside = np.pad(inside, 1)[(down + 2).clip(0, len(mask) + 3)][
        :, (across + 2).clip(0, mask.shape[1] + 3)
    ]
    labels, count = ndimage.label(inside & (finest.texture > 0))
    if not count:
        return box, mask
    own = labels == 1 + np.bincount(labels.ravel())[1:].argmax()
    rows, columns = ndimage.find_objects(own.astype(np.uint8))[0]
    return cells_box(0, columns.start, rows.start, columns.stop, rows.stop), own[rows, columns]


@dataclass(frozen=True, eq=False)
class HitRegion:
    """The region that a hit covers: its soft mask if it was verified, or else its patch's box."""

    place: Place
    mask: Floats | None

    def sample(self, x: Doubles, y: Doubles) -> Floats:
        """Sample the mask at the level-0 pixels `y` × `x`, repeating the edge cells outside it."""
        assert self.mask is not None
        side = cell_side(self.place.level)
        rows, columns = (
            (pixels // side - 1).astype(int).clip(0, length - 1)
            for pixels, length in zip((y, x), self.mask.shape, strict=True)
        )
        return np.asarray(self.mask[rows[:, None], columns])


def hit_regions(cluster: Cluster) -> list[HitRegion]:
    maps = {member.hit: member.maps for member in cluster.members}
    return [
        HitRegion(place, member_mask(place, maps[hit]) if hit in maps else None)
        for hit, place in enumerate(cluster.hits)
    ]


def overlap(a: HitRegion, b: HitRegion) -> float:
    """Return the overlap, from 0 to 1, of two hits in the same image.

    That is the soft IoU of two masks, the mean of one mask inside the other's box, or box IoU.
    """
    if a.mask is None or (b.mask is not None and b.place.level < a.place.level):
        a, b = b, a
    if a.mask is None:
        return float(pairwise_iou(patch_box(a.place)[None], patch_box(b.place)[None])[0, 0])
    if b.mask is None:
        x0, y0, x1, y1 = patch_box(b.place)
        steps = (np.arange(20) + 0.5) / 20
        return float(a.sample(x0 + steps * (x1 - x0), y0 + steps * (y1 - y0)).mean())
    cell = cell_side(a.place.level)
    y, x = ((np.arange(length + 2) + 0.5) * cell for length in a.mask.shape)
    return mask_overlap(a.sample(x, y), b.sample(x, y))


def mask_overlap(a: Floats, b: Floats) -> float:
    return float(np.minimum(a, b).sum() / max(np.maximum(a, b).sum(), 1e-30))


def find_originals(
    clusters: Iterable[Sequence[HitRegion]], min_overlap: float, max_shared: int
) -> Iterator[int]:
    """Yield, for each cluster in order, its own index or that of the earlier one it duplicates.

    A cluster duplicates the first kept one with which more than `max_shared` of its hits overlap by
    more than `min_overlap`.
    """
    kept: defaultdict[int, list[tuple[int, HitRegion]]] = defaultdict(list)
    for index, cluster in enumerate(clusters):
        candidates = Counter(other for hit in cluster for other, _ in kept[hit.place.image])
        shared = Counter(
            other
            for hit in cluster
            for other, theirs in kept[hit.place.image]
            if candidates[other] > max_shared and overlap(hit, theirs) > min_overlap
        )
        original = min((other for other, n in shared.items() if n > max_shared), default=index)
        if original == index:
            for hit in cluster:
                kept[hit.place.image].append((index, hit))
        yield original


def suppress(clusters: Iterable[Cluster], scores: Array, max_overlap: float) -> Array:
    """Return (cluster, member) `scores`, with 0 where a better member covers the same object."""
    regions = [(hit_regions(cluster), cluster) for cluster in clusters]
    kept, scores = defaultdict[int, list[HitRegion]](list), scores.copy()
    for row, turn in sorted(np.argwhere(scores > 0).tolist(), key=lambda at: -scores[*at]):
        hits, cluster = regions[row]
        region = hits[cluster.members[turn].hit]
        if any(overlap(region, other) > max_overlap for other in kept[region.place.image]):
            scores[row, turn] = 0
        else:
            kept[region.place.image].append(region)
    return scores
