"""The arrays of the LOD method.

An image is a grid of *cells*, numbered row by row. A *region* is a set of cells from the image's
tree, and a *node* is a region that takes part in the graph.
"""

from findling.storage_schemas.schemas.backbone import CELL_COUNT
from findling.storage_schemas.schemas.graph import NODE_COUNT
from findling.storage_schemas.schemas.spec import ArraySpec

HEAD = ArraySpec("head", "str", ("model",), "Checksum of the instance head; empty if none.")
GRID = ArraySpec(
    "grid", "int16", ("image", "rows_columns"), "Size in cells; 0, 0 if blank or not read."
)
TOKENS = ArraySpec(
    "tokens",
    "uint8",
    ("cell", "channel_pair"),
    "Each cell's token, up to scale. A byte holds channel i in its low four bits and channel "
    "i + half in its high four; subtract 8 from each.",
    CELL_COUNT,
)
CANDIDATE_COUNT = ArraySpec("candidate_count", "int32", ("image",), "Candidates per image.")
CANDIDATE_BOX = ArraySpec(
    "candidate_box",
    "float32",
    ("candidate", "edge"),
    "x0, y0, x1, y1, as shares of the image's sides.",
    CANDIDATE_COUNT,
)
CANDIDATE_CONFIDENCE = ArraySpec(
    "candidate_confidence",
    "float32",
    ("candidate",),
    "The head's belief that it is one whole object, from this image alone.",
    CANDIDATE_COUNT,
)
CANDIDATE_SHAPE = ArraySpec(
    "candidate_shape", "int32", ("candidate", "rows_columns"), "As `mask_shape`.", CANDIDATE_COUNT
)
CANDIDATE_BYTE_COUNT = ArraySpec(
    "candidate_byte_count", "int32", ("image",), "Mask bytes per image."
)
CANDIDATE_BITS = ArraySpec(
    "candidate_bits", "uint8", ("mask_byte",), "As `mask_bits`.", CANDIDATE_BYTE_COUNT
)
CANDIDATE_ARRAYS = (CANDIDATE_BOX, CANDIDATE_CONFIDENCE, CANDIDATE_SHAPE, CANDIDATE_BITS)

CELL_ORDER = ArraySpec(
    "cell_order", "uint16", ("cell",), "Cells, ordered so that each region is a run.", CELL_COUNT
)
REGION_COUNT = ArraySpec("region_count", "int32", ("image",), "Regions per image.")
REGION_RANGE = ArraySpec(
    "region_range",
    "uint16",
    ("region", "start_stop"),
    "The region's run in its image's `cell_order`.",
    REGION_COUNT,
)
INWARD_SUM = ArraySpec(
    "inward_sum",
    "float64",
    ("channel",),
    "Mean inner token minus mean border token, summed over the block's images.",
)

INWARD = ArraySpec(
    "inward",
    "float32",
    ("channel",),
    "The direction from the collection's borders to its interiors, of unit length.",
)

NODE_REGION = ArraySpec(
    "node_region", "uint8", ("node",), "Which of its image's regions a node is.", NODE_COUNT
)
DESCRIPTORS = ArraySpec(
    "descriptors",
    "int8",
    ("image", "node_slot", "channel"),
    "Mean token inside minus outside, weighted by area and scaled; zeros past the last node.",
    by_row=True,
)

SHARD_ENTRY = ArraySpec(
    "shard_entry", "uint32", ("image", "offset_length"), "Where its descriptors lie in their shard."
)

SAMPLE_TOKENS = ArraySpec("sample_tokens", "uint8", ("sample", "channel_pair"), "As `tokens`.")
SAMPLE_INSIDE = ArraySpec("sample_inside", "bool", ("sample",), "Whether in the top region.")
SAMPLE_EMBEDDING = ArraySpec(
    "sample_embedding", "int8", ("candidate", "channel"), "A candidate's mean token."
)
SAMPLE_CONFIDENCE = ArraySpec("sample_confidence", "float32", ("candidate",), "The head's.")
FAMILIARITY_MODEL = ArraySpec(
    "familiarity_model",
    "float64",
    ("channel_then_bias",),
    "Linear regression from a unit-length embedding to the log of the head's confidence.",
)
FOREGROUND_MODEL = ArraySpec(
    "foreground_model",
    "float64",
    ("channel_then_bias",),
    "Logistic regression from a unit-length token to foreground.",
)
