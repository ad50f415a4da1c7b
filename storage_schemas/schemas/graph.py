"""The arrays of the kNN graph of images, of the graph of matches, and of its ranking.

A *node* is a part of an image that takes part in the graph of matches.
"""

from findling.storage_schemas.schemas.spec import QUICK, ArraySpec

NODE_COUNT = ArraySpec("node_count", "int32", ("image",), "Nodes per image.")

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

PAIR_IMAGE = ArraySpec("pair_image", "int32", ("pair",), "Id of the image whose rows these are.")
PAIR_PARTNER = ArraySpec(
    "pair_partner", "int32", ("pair",), "Id of the image it is matched with; ascending."
)
ENTRY_COUNT = ArraySpec("entry_count", "uint16", ("pair",), "Entries per pair, which follow on.")
WIDE_ENTRY_ROW = ArraySpec("wide_entry_row", "uint16", ("entry",), "Node within the pair's image.")
WIDE_ENTRY_COLUMN = ArraySpec("wide_entry_column", "uint16", ("entry",), "Node within the partner.")
WIDE_ENTRY_WEIGHT = ArraySpec(
    "wide_entry_weight", "float32", ("entry",), "The match's score.", zstd_level=QUICK
)
DEGREE = NODE_COUNT.rows("degree", "float64", (), "Sum of the node's weights.", zstd_level=QUICK)

RANK = NODE_COUNT.rows("rank", "float32", (), "The ranker's score; higher is better.")

CHECKPOINT_SLICE = ArraySpec(
    "sweep_part", "float64", ("node",), "A block's part of a checkpoint.", zstd_level=QUICK
)
CHECKPOINT_SUMS = ArraySpec("sweep_sums", "float64", ("sum",), "What the block adds to the totals.")
