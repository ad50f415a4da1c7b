"""The arrays that keep category ids stable from run to run, in every method.

A *group* is a cluster found in one run, numbered from 0. A *category* is a group with a lasting id.
A run that changes the categories makes a *revision*. Stores call an exemplar a "witness".
"""

from findling.storage_schemas.schemas.common import CATEGORY
from findling.storage_schemas.schemas.spec import ArraySpec

SAMPLE_ORDER = ArraySpec(
    "sample_order", "float64", ("object",), "A draw that follows its image's key."
)
SAMPLE_IMAGE_ID = ArraySpec("sample_image_id", "int64", ("object",), "The id of its image.")
GROUP_CENTRES = ArraySpec(
    "group_centres",
    "float32",
    ("group", "channel"),
    "Mean embedding of each group, of unit length, largest group first.",
)
GROUP_REACH = ArraySpec(
    "group_reach", "float32", ("group",), "The least cosine between a member and the centre."
)

GROUP = ArraySpec("group", "int32", ("object",), "This run's number for its category; -1 if none.")
GROUP_CATEGORY = ArraySpec("group_category", "int32", ("group",), "Each group's lasting id.")

CLASS_ID = ArraySpec("class_id", "int32", ("class",), "The category id of a taught class.")
CLASS_NAME = ArraySpec("class_name", "str", ("class",), "Its name.")

EXEMPLAR_CONTENT = ArraySpec(
    "witness_content",
    "uint64",
    ("witness",),
    "A sampled object, by which the next run recognises its category: the hash of its file.",
)
EXEMPLAR_BOX = ArraySpec("witness_box", "float32", ("witness", "edge"), "Its box.")
EXEMPLAR_CATEGORY = ArraySpec("witness_category", "int32", ("witness",), "Its category.")
EXEMPLAR_WEIGHT = ArraySpec(
    "witness_weight", "float64", ("witness",), "How many confident objects it stands for."
)

REVISIONS = ArraySpec(
    "revisions", "int64", ("revision",), "A hash of each state of the categories, oldest first."
)
MOVE = ArraySpec(
    "move",
    "int32",
    ("move", "revision_from_to"),
    "Many objects went from one category to another, in this row of `revisions`.",
)
MOVE_SHARE = ArraySpec(
    "move_share",
    "float32",
    ("move", "from_to"),
    "Their share of the category that they left, and of the one that they joined.",
)

PAST_CONTENT = ArraySpec(
    "past_content", "uint64", ("past",), "A witness of an earlier revision: the hash of its file."
)
PAST_BOX = ArraySpec("past_box", "float32", ("past", "edge"), "Its box.")
PAST_CATEGORY = ArraySpec("past_category", "int32", ("past",), "Its category then.")
PAST_WEIGHT = ArraySpec("past_weight", "float64", ("past",), "How many objects it stood for.")
PAST_REVISION = ArraySpec("past_revision", "int32", ("past",), "Its row of `revisions`.")
PAST_NOW = ArraySpec("past_now", "int32", ("past",), "Its category now; -2 if it is not found.")

PAST_ARRAYS = (PAST_CONTENT, PAST_BOX, PAST_CATEGORY, PAST_WEIGHT, PAST_REVISION, PAST_NOW)
EXEMPLAR_ARRAYS = (EXEMPLAR_CONTENT, EXEMPLAR_BOX, EXEMPLAR_CATEGORY, EXEMPLAR_WEIGHT)
CATEGORY_ID_ARRAYS = (
    GROUP,
    GROUP_CATEGORY,
    *EXEMPLAR_ARRAYS,
    *PAST_ARRAYS,
    REVISIONS,
    MOVE,
    MOVE_SHARE,
    CATEGORY,
)
