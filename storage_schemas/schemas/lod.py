"""The arrays of the LOD method.

An image is a grid of *cells*, numbered row by row. A *region* is a set of cells from the image's
tree, and a *node* is a region that takes part in the graph.
"""

from findling.storage_schemas.schemas.spec import QUICK, ArraySpec

BACKBONE = ArraySpec("backbone", "str", ("model",), "Checksum of the network's weights.")
HEAD = ArraySpec("head", "str", ("model",), "Checksum of the instance head; empty if none.")
GRID = ArraySpec(
    "grid", "int16", ("image", "rows_columns"), "Size in cells; 0, 0 if blank or not read."
)
CELL_COUNT = ArraySpec("cell_count", "int32", ("image",), "Rows times columns.")
TOKENS = ArraySpec(
    "tokens",
    "uint8",
    ("cell", "channel_pair"),
    "Each cell's token, up to scale. A byte holds channel i in its low four bits and channel "
    "i + half in its high four; subtract 8 from each.",
    CELL_COUNT,
)
CLASS_TOKEN = ArraySpec(
    "class_token", "int8", ("image", "channel"), "The whole image's token, up to scale."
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

NODE_COUNT = ArraySpec("node_count", "int32", ("image",), "Nodes per image.")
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

NEIGHBOURS = ArraySpec(
    "neighbours", "int32", ("image", "rank"), "Ids of the most similar images; -1 past the last."
)
NEIGHBOUR_COSINE = ArraySpec(
    "neighbour_cosine", "float16", ("image", "rank"), "Cosine of the two class tokens."
)

PLACE = ArraySpec(
    "place", "int32", ("image",), "In an order that keeps neighbours close; if few, the id."
)
IMAGE_ID = ArraySpec("image_id", "int32", ("image",), "For rows that are in another order.")
LIST_CENTRES = ArraySpec("list_centres", "float32", ("list", "channel"), "Of the inverted file.")
LIST = ArraySpec("list", "int32", ("image",), "The list with the nearest centre.")
LIST_STARTS = ArraySpec("list_starts", "int64", ("edge",), "Each list's first place, and the end.")
PLACES_BY_UNIT = ArraySpec("places", "int32", ("unit", "row"), "Each image's place.", by_row=True)
SHARD_ENTRY = ArraySpec(
    "shard_entry", "uint32", ("image", "offset_length"), "Where its descriptors lie in their shard."
)

PAIR_IMAGE = ArraySpec("pair_image", "int32", ("pair",), "Id of the image whose rows these are.")
PAIR_PARTNER = ArraySpec(
    "pair_partner", "int32", ("pair",), "Id of the image it is matched with; ascending."
)
ENTRY_COUNT = ArraySpec("entry_count", "uint16", ("pair",), "Entries per pair, which follow on.")
ENTRY_ROW = ArraySpec("entry_row", "uint8", ("entry",), "Node within the pair's image.")
ENTRY_COLUMN = ArraySpec("entry_column", "uint8", ("entry",), "Node within the partner.")
ENTRY_WEIGHT = ArraySpec(
    "entry_weight", "uint16", ("entry",), "The descriptors' dot product.", zstd_level=QUICK
)
WIDE_ENTRY_ROW = ArraySpec("wide_entry_row", "uint16", ("entry",), "Node within the pair's image.")
WIDE_ENTRY_COLUMN = ArraySpec("wide_entry_column", "uint16", ("entry",), "Node within the partner.")
WIDE_ENTRY_WEIGHT = ArraySpec(
    "wide_entry_weight", "float32", ("entry",), "The match's score.", zstd_level=QUICK
)
DEGREE = ArraySpec(
    "degree", "float64", ("node",), "Sum of the node's weights.", NODE_COUNT, zstd_level=QUICK
)

SWEEP_PART = ArraySpec(
    "sweep_part", "float64", ("node",), "A block's part of a checkpoint.", zstd_level=QUICK
)
SWEEP_SUMS = ArraySpec("sweep_sums", "float64", ("sum",), "What the block adds to the totals.")
EIGENVECTOR = ArraySpec(
    "eigenvector", "float64", ("node",), "Q: the graph's leading eigenvector.", NODE_COUNT
)
BEST_NODE = ArraySpec("best_node", "int64", ("best",), "An image's best node by Q.")
BEST_SCORE = ArraySpec("best_score", "float64", ("best",), "Its value in the eigenvector.")
BEST_KEY = ArraySpec("best_key", "uint64", ("best",), "Hash of its image's key.")
START_NODES = ArraySpec(
    "start_nodes", "int64", ("start",), "Q's most confident nodes, where PageRank starts."
)
RANK = ArraySpec(
    "rank", "float32", ("node",), "The ranker's score; PageRank sums to 1.", NODE_COUNT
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

SAMPLE_ORDER = ArraySpec(
    "sample_order", "float64", ("object",), "A draw that follows its image's key."
)
GROUP_CENTRES = ArraySpec(
    "group_centres",
    "float32",
    ("group", "channel"),
    "Mean embedding of each group, of unit length, largest group first.",
)
GROUP_REACH = ArraySpec(
    "group_reach", "float32", ("group",), "The least cosine between a member and the centre."
)
