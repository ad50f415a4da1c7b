"""The arrays of LOD as published, beyond those that it shares with the default method.

An image's *seen* size is the size at which it enters the networks: its own, or less if it is large.
Feature maps have a cell for every 16 of those pixels. A *node* is a proposal in the graph.
"""

from findling.storage_schemas.schemas.common import CELL_COUNT
from findling.storage_schemas.schemas.graph import NODE_COUNT
from findling.storage_schemas.schemas.spec import ArraySpec

SEEN_SIZE = ArraySpec(
    "seen_size", "int32", ("image", "width_height"), "As the networks saw it; 0, 0 if they did not."
)
ACTIVATIONS = CELL_COUNT.rows(
    "activations",
    "float32",
    ("channel",),
    "relu5_3, or the positive part of DINOv2's tokens; cells go row by row.",
)
SALIENCY = CELL_COUNT.rows("saliency", "float16", (), "The proposal network's, over its greatest.")
SUMMARY = ArraySpec(
    "summary", "int8", ("image", "summary_channel"), "fc6, or DINOv2's class token, up to scale."
)
FOUND_COUNT = ArraySpec("found_count", "int32", ("image",), "Boxes that the network proposed.")
FOUND_BOX = FOUND_COUNT.rows("found_box", "uint16", ("edge",), "x0, y0, x1, y1, in seen pixels.")
FOUND_GROUP = FOUND_COUNT.rows("found_group", "int32", (), "The layer and cell that it grew from.")

NODE_BOX = NODE_COUNT.rows("node_box", "float32", ("edge",), "x0, y0, x1, y1, in full-size pixels.")
NODE_GROUP = NODE_COUNT.rows(
    "node_group",
    "int32",
    (),
    "An image gives at most one object per group. A box from a file has a group to itself.",
)

SCALED_ACTIVATIONS = ArraySpec(
    "scaled_activations",
    "float32",
    ("image", "cell_slot", "channel"),
    "Over the largest entry of the image's descriptors; zeros past the last cell.",
    by_row=True,
)
SEEN_BOX = ArraySpec(
    "seen_box",
    "uint16",
    ("image", "node_slot", "edge"),
    "Each node's box in seen pixels; zeros past the last.",
    by_row=True,
)
BASIS = ArraySpec(
    "basis",
    "float16",
    ("image", "node_slot", "component"),
    "Each node's descriptor along its image's leading directions; absent if matching is exact.",
    by_row=True,
)

PARTNERS = ArraySpec(
    "partners", "int32", ("image", "rank"), "Neighbours; -1 where the other image does the work."
)

EIGENVECTOR = NODE_COUNT.rows("eigenvector", "float64", (), "Q: the graph's leading eigenvector.")
BEST_NODE = ArraySpec("best_node", "int64", ("best",), "An image's best node by Q.")
BEST_SCORE = ArraySpec("best_score", "float64", ("best",), "Its value in the eigenvector.")
BEST_KEY = ArraySpec("best_key", "uint64", ("best",), "Hash of its image's key.")
START_NODES = ArraySpec(
    "start_nodes", "int64", ("start",), "Q's most confident nodes, where PageRank starts."
)
TOP_RANK = ArraySpec("top_rank", "float32", ("image",), "The rank of the image's best node.")
