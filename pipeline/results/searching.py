"""The `search` and `duplicates` functions, which open a store and ask its `Results`."""

from collections.abc import Sequence

from findling.pipeline.results import results
from findling.pipeline.search.nearest import Match
from findling.storage_schemas.io.locations import Location


def search(
    store: Location,
    image: Location,
    *,
    box: Sequence[float] | None = None,
    count: int = 20,
    min_score: float = 0,
    names: Location | None = None,
) -> list[Match]:
    """Return the objects most like the image's best one, or like what is in `box`; best first.

    `image` is a key in the store, or any file or URL. Its own objects are included.
    `box` is x0, y0, x1, y1 in pixels of the upright image.
    """
    return results.open(store, names=names).search(image, box=box, count=count, min_score=min_score)


def duplicates(store: Location) -> list[list[str]]:
    """Return the keys of each group of near-duplicate images, the most pixels first in each."""
    return results.open(store).duplicates()
