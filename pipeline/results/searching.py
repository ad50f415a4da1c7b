"""The `search` and `duplicates` functions, which open a store and ask its `Results`."""

from findling.pipeline.results import results
from findling.pipeline.search.nearest import Boxes, Images, Match
from findling.storage_schemas.io.locations import Location


def search(
    store: Location,
    image: Images,
    *,
    box: Boxes = None,
    count: int | None = None,
    min_similarity: float | None = None,
    min_score: float = 0,
    names: Location | None = None,
) -> list[Match]:
    """Return the objects most like an image's best one, or like what is in `box`; best first.

    `image` is a key in the store, or any file or URL, and `box` is x0, y0, x1, y1 in its upright
    pixels. For several examples give a list of images, of boxes, or of both. `count` is 20 by
    default, and unlimited with `min_similarity`.
    """
    return results.open(store, names=names).search(
        image, box=box, count=count, min_similarity=min_similarity, min_score=min_score
    )


def duplicates(store: Location) -> list[list[str]]:
    """Return the keys of each group of near-duplicate images, the most pixels first in each."""
    return results.open(store).duplicates()
