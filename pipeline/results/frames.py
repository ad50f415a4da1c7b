"""Objects and categories as pandas DataFrames."""

import numpy as np
import pandas as pd

from findling.pipeline.snapshot.names import Names
from findling.pipeline.snapshot.object_table import select
from findling.pipeline.snapshot.objects import image_and_rank
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.storage_schemas.schemas.common import BOX, GEOMETRY, KEY


def object_frame(snapshot: Snapshot, names: Names, min_score: float) -> pd.DataFrame:
    objects = snapshot.table("objects")
    chosen = [select(snapshot, index, names, min_score) for index in range(len(objects))]
    ids = np.concatenate([each.ids for each in chosen])
    boxes = np.concatenate([objects[at].read(BOX, each.rows) for at, each in enumerate(chosen)])
    categories = np.concatenate([each.categories for each in chosen])
    images, which = np.unique(image_and_rank(ids)[0], return_inverse=True)
    sizes = snapshot.images.at(GEOMETRY, images)[which]
    distinct, named = np.unique(categories, return_inverse=True)
    columns = {
        "key": snapshot.catalog.at(KEY, images).astype(object)[which],
        **dict(zip(("x0", "y0", "x1", "y1"), boxes.T, strict=True)),
        "score": np.concatenate([each.scores for each in chosen]),
        "category": categories,
        "name": np.array([names.name(each) for each in distinct.tolist()], object)[named],
        "image_id": images[which],
        "image_width": sizes[:, 0],
        "image_height": sizes[:, 1],
    }
    return pd.DataFrame(columns, index=pd.Index(ids, name="id"))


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
