"""Draws and saves the pictures that the page shows, loading each source image once."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from findling.pipeline.found import FoundImage, FoundObject
from findling.pipeline.report.drawing import cut_out, overlay
from findling.pipeline.report.folder import PICTURES
from findling.pipeline.report.survey import Survey, accepted
from findling.storage_schemas.errors import SourceFileError

OVERLAY_SIDE = 800
CUT_OUT_SIDE = 192

Load = Callable[[FoundImage, int], Image.Image]
"""(key, least length of the shorter side) -> the upright RGB image, possibly reduced."""


@dataclass(frozen=True)
class Drawn:
    """One image on the page. Files are named by number, so no key needs escaping in a URL."""

    categories: list[tuple[int, int]]
    """(category, how many objects), commonest first."""
    overlay: str = ""
    cut_outs: dict[int, str] = field(default_factory=dict)
    """By the object's rank in the image."""
    problem: str = ""
    """Why there are no pictures."""


def draw_pictures(
    images: Iterable[FoundImage], survey: Survey, load: Load, folder: Path, min_score: float
) -> dict[str, Drawn]:
    """Return the drawn images by key: those in the gallery, and those that gave a cut-out."""
    ranks = defaultdict(list)
    for category in survey.shown_categories:
        for _, _, key, rank in category.examples:
            ranks[key].append(rank)
    numbers = {key: number for number, key in enumerate(sorted({*survey.shown_keys, *ranks}))}
    drawn = {}
    for image in images:
        if image.key in numbers:
            name = f"{PICTURES}/{numbers[image.key]}"
            objects = accepted(image, min_score)
            drawn[image.key] = _draw(image, objects, ranks[image.key], load, folder, name)
    return drawn


def _draw(
    image: FoundImage,
    objects: Sequence[FoundObject],
    ranks: Sequence[int],
    load: Load,
    folder: Path,
    name: str,
) -> Drawn:
    categories = Counter(found.category for found in objects).most_common()
    try:
        picture = load(image, _side_needed(image, [objects[rank] for rank in ranks]))
    except SourceFileError as error:
        return Drawn(categories, problem=error.cause)
    drawn = Drawn(categories, f"{name}.jpg", {rank: f"{name}-{rank}.webp" for rank in ranks})
    overlay(picture, image, objects, OVERLAY_SIDE).save(folder / drawn.overlay, quality=82)
    for rank, file in drawn.cut_outs.items():
        cut_out(picture, image, objects[rank], CUT_OUT_SIDE).save(folder / file, method=1)
    return drawn


def _side_needed(image: FoundImage, examples: Sequence[FoundObject]) -> int:
    """Return the shorter side at which neither the overlay nor a cut-out loses detail."""
    scales = [OVERLAY_SIDE / max(image.width, image.height)]
    for x0, y0, x1, y1 in (found.box for found in examples):
        scales.append(CUT_OUT_SIDE / max(x1 - x0, y1 - y0, 1))
    return math.ceil(min(1, max(scales)) * min(image.width, image.height))
