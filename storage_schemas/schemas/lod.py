"""The arrays of the default method.

A *candidate* is an object that the instance head proposes. The candidates are the graph's nodes.
"""

from findling.storage_schemas.schemas.common import OBJECT_COUNT
from findling.storage_schemas.schemas.graph import NODE_COUNT
from findling.storage_schemas.schemas.spec import QUICK, ArraySpec

HEAD = ArraySpec("head", "str", ("model",), "Checksum of the instance head.")

CANDIDATE_COUNT = ArraySpec("candidate_count", "int32", ("image",), "Candidates per image.")
CANDIDATE_BOX = CANDIDATE_COUNT.rows(
    "candidate_box",
    "float32",
    ("edge",),
    "x0, y0, x1, y1, in pixels of the upright, full-size image.",
)
CANDIDATE_CONFIDENCE = CANDIDATE_COUNT.rows(
    "candidate_confidence",
    "float32",
    (),
    "The head's confidence that it is one whole object, from this image alone. Best first.",
)
CANDIDATE_TOKEN = CANDIDATE_COUNT.rows(
    "candidate_token", "int8", ("channel",), "The mean patch token under its mask, up to scale."
)
CANDIDATE_SHAPE = CANDIDATE_COUNT.rows(
    "candidate_shape", "int32", ("rows_columns",), "As `mask_shape`."
)
CANDIDATE_BYTE_COUNT = ArraySpec(
    "candidate_byte_count", "int32", ("image",), "Mask bytes per image."
)
CANDIDATE_BITS = ArraySpec(
    "candidate_bits", "uint8", ("mask_byte",), "As `mask_bits`.", CANDIDATE_BYTE_COUNT
)
CANDIDATE_ARRAYS = (
    CANDIDATE_BOX,
    CANDIDATE_CONFIDENCE,
    CANDIDATE_TOKEN,
    CANDIDATE_SHAPE,
    CANDIDATE_BITS,
)

PROBE_SUMS = ArraySpec(
    "probe_sums",
    "float64",
    ("views_all_small",),
    "Views probed, and the squared confidences of all their candidates and of the small ones.",
)
SAMPLE_IMAGE = ArraySpec(
    "sample_image", "int64", ("sample", "id_width_height"), "An image that may be probed."
)
TOKEN_SUM = ArraySpec(
    "token_sum", "float64", ("channel",), "Of the candidates' tokens, times confidence squared."
)
SAMPLE_DRAW = ArraySpec("sample_draw", "float64", ("sample",), "A draw that follows the key.")
SCALE = ArraySpec(
    "scale",
    "int64",
    ("depth_pixels",),
    "The levels of tiles that the collection needs, and the pixels of its median image.",
)
TUNED_HEAD = ArraySpec(
    "tuned_head", "uint8", ("byte",), "A safetensors file; empty if the head was left as it is."
)

IMAGE_DEPTH = ArraySpec("image_depth", "uint8", ("image",), "The deepest level of its tiles.")
CANDIDATE_CROP = CANDIDATE_COUNT.rows(
    "candidate_crop",
    "int8",
    ("channel",),
    "The token of a crop of it, up to scale; zeros unless it is small and confident.",
)
MADE_FROM = ArraySpec(
    "made_from", "uint64", ("image",), "Hash of the file and the models that made these rows."
)

NODE_SLOTS = ArraySpec(
    "node_slots",
    "uint8",
    ("image", "node_slot", "node_byte"),
    "Each image's nodes as records, so that one image can be read alone; zeros past the last.",
    by_row=True,
)
SHARD_ENTRY = ArraySpec(
    "shard_entry", "uint32", ("image", "offset_length"), "Where its nodes lie in their shard."
)
NODE_IMAGE = ArraySpec("node_image", "int32", ("node",), "The id of the node's image.")
CONFIDENCE = NODE_COUNT.rows(
    "confidence", "float32", (), "As `candidate_confidence`.", zstd_level=QUICK
)
AFFINITY = NODE_COUNT.rows(
    "affinity",
    "float32",
    (),
    "The mean cosine to its links, lowered if it is smaller than they are.",
)
SUPPORT = NODE_COUNT.rows("support", "float32", (), "The weighted mean rank of its links.")

SAMPLE_NODE = ArraySpec("sample_node", "uint8", ("sample", "node_byte"), "A node, as a record.")
SAMPLE_EVIDENCE = ArraySpec(
    "sample_evidence", "float32", ("sample", "rank_support_affinity_weight"), "For the threshold."
)
EXEMPLAR_NODE = ArraySpec(
    "exemplar_node",
    "uint8",
    ("exemplar", "node_byte"),
    "A node that new images link to: its token, then as float32 the token's length, its "
    "confidence, the logarithm of its side, and its box.",
)
EXEMPLAR_RANK = ArraySpec("exemplar_rank", "float32", ("exemplar",), "Its rank.")
TYPICAL_TOKEN = ArraySpec(
    "typical_token", "float32", ("channel",), "The mean token of the best nodes, of unit length."
)
CALIBRATION = ArraySpec(
    "calibration",
    "float64",
    ("trust_threshold",),
    "The power of the graph's evidence in a candidate's strength; the strength that scores 0.5.",
)
SCORER_ARRAYS = (EXEMPLAR_NODE, EXEMPLAR_RANK, TYPICAL_TOKEN, CALIBRATION)

LABEL_CONTENT = ArraySpec("label_content", "uint64", ("label",), "The hash of its image's file.")
LABEL_BOX = ArraySpec("label_box", "float32", ("label", "edge"), "As `box`.")
LABEL_CLASS = ArraySpec("label_class", "int32", ("label",), "Its `class_id`; -1 if it is unwanted.")
LABEL_KIND = ArraySpec(
    "label_kind",
    "uint8",
    ("label",),
    "0 drawn, 1 found and then judged, 2 a member of a judged category, 3 a crowd, 4 no box: the "
    "image has all the boxes of this class.",
)
LABEL_SHAPE = ArraySpec("label_shape", "int32", ("label", "rows_columns"), "As `mask_shape`.")
LABEL_BITS = ArraySpec("label_bits", "uint8", ("mask_byte",), "As `mask_bits`.")
LABEL_ARRAYS = (LABEL_CONTENT, LABEL_BOX, LABEL_CLASS, LABEL_KIND, LABEL_SHAPE, LABEL_BITS)

EXAMPLE_CONTENT = ArraySpec(
    "example_content", "uint64", ("example",), "A candidate to learn from: the hash of its file."
)
EXAMPLE_BOX = ArraySpec("example_box", "float32", ("example", "edge"), "Its box.")
EXAMPLE_CONFIDENCE = ArraySpec("example_confidence", "float32", ("example",), "Its confidence.")
EXAMPLE_FEATURES = ArraySpec(
    "example_features", "int8", ("example", "feature"), "What the classifier sees, up to scale."
)
EXAMPLE_ARRAYS = (EXAMPLE_CONTENT, EXAMPLE_BOX, EXAMPLE_CONFIDENCE, EXAMPLE_FEATURES)

CLASSIFIER_WEIGHTS = ArraySpec(
    "classifier_weights",
    "float32",
    ("example", "wanted_and_class"),
    "The example's coefficients in the kernel regression.",
)
CLASSIFIER_CENTRE = ArraySpec(
    "classifier_centre", "float32", ("token_crop_image", "channel"), "The mean of each token."
)
HELD_BACK = ArraySpec(
    "held_back",
    "float32",
    ("class", "boxes_tried_right_ap50"),
    "The user's boxes; those that were held back; the percentage of these that got the right "
    "class; and the AP50 on fully labelled images, or -1.",
)
CLASSIFIER_ARRAYS = (CLASSIFIER_CENTRE, CLASSIFIER_WEIGHTS)
OBJECT_CLASS = OBJECT_COUNT.rows("object_class", "int32", (), "Its `class_id`; -1 without labels.")
