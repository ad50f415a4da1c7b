"""Objects and categories as pandas DataFrames."""

from collections.abc import Iterable

import pandas as pd

from findling.pipeline.snapshot.names import Names
from findling.pipeline.snapshot.object_table import select
from findling.pipeline.snapshot.objects import FoundImage, FoundObject
from findling.pipeline.snapshot.snapshot import Snapshot

_COLUMNS = {
    "id": "int64",
    "key": "str",
    **dict.fromkeys(("x0", "y0", "x1", "y1"), "float32"),
    "score": "float64",
    "category": "int64",
    "name": "str",
    "image_id": "int64",
    **dict.fromkeys(("image_width", "image_height"), "int32"),
    **dict.fromkeys(("area", "centroid_x", "centroid_y", "time"), "float64"),
}


def object_frame(images: Iterable[FoundImage], names: Names) -> pd.DataFrame:
    def row(image: FoundImage, found: FoundObject) -> tuple[object, ...]:
        own = (*found.box, found.score, found.category, names.name(found.category))
        size = image.width, image.height
        return found.id, image.key, *own, image.id, *size, *found.area_and_centroid(), image.time

    rows = [row(image, found) for image in images for found in image.objects]
    return pd.DataFrame(rows, columns=list(_COLUMNS)).astype(_COLUMNS).set_index("id")


def category_frame(snapshot: Snapshot, names: Names, min_score: float) -> pd.DataFrame:
    """Aggregate unit by unit, so that memory stays small for a store of any size."""
    parts = []
    for index in range(len(snapshot.table("objects"))):
        rows = pd.DataFrame(select(snapshot, index, names, min_score))
        is_first = ~rows.duplicated(["images", "categories"])
        parts.append(_summed(rows.assign(objects=1, images=is_first, mean_score=rows["scores"])))
    frame = _summed(pd.concat(parts).reset_index()).drop(columns="scores")
    frame["mean_score"] /= frame["objects"]
    frame.insert(0, "name", [names.name(category) for category in frame.index])
    frame = frame.rename(columns={"ids": "best_object"}).rename_axis("category")
    return frame.sort_values("objects", ascending=False, kind="stable")


def _summed(rows: pd.DataFrame) -> pd.DataFrame:
    """Add up each category's rows, and keep its best object. The result can be summed again."""
    groups = rows.sort_values("scores", ascending=False, kind="stable").groupby("categories")
    sums = dict.fromkeys(("objects", "images", "mean_score"), "sum")
    return groups.agg(sums | {"scores": "first", "ids": "first"})
