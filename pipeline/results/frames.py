"""Objects and categories as pandas DataFrames."""

from collections.abc import Iterable

import pandas as pd

from findling.pipeline.snapshot.names import Names
from findling.pipeline.snapshot.object_table import select
from findling.pipeline.snapshot.objects import FoundImage, FoundObject, image_and_rank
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
        chosen = select(snapshot, index, names, min_score)
        columns = {"category": chosen.categories, "score": chosen.scores, "id": chosen.ids}
        frame = pd.DataFrame(columns | {"image": image_and_rank(chosen.ids)[0]})
        parts.append(
            _best_first(frame).agg(
                objects=("id", "size"),
                images=("image", "nunique"),
                total=("score", "sum"),
                score=("score", "first"),
                id=("id", "first"),
            )
        )
    frame = _best_first(pd.concat(parts).reset_index()).agg(
        objects=("objects", "sum"),
        images=("images", "sum"),
        mean_score=("total", "sum"),
        best_object=("id", "first"),
    )
    frame["mean_score"] /= frame["objects"]
    frame.insert(0, "name", [names.name(category) for category in frame.index])
    return frame.sort_values("objects", ascending=False, kind="stable")


def _best_first(frame: pd.DataFrame) -> "pd.api.typing.DataFrameGroupBy":
    return frame.sort_values("score", ascending=False, kind="stable").groupby("category")
