"""The arrays that every method shares: the catalog, the images as read, and the objects.

Boxes are 0-based pixel edges (x0, y0, x1, y1) of the upright, full-size image.
An image's id is its row in the catalog, and ids are never reused.
"""

from enum import IntEnum

from findling.storage_schemas.schemas.spec import ArraySpec

BLOCK_IMAGES = 64
"""The size of a block: consecutive image ids that are read, and redone, together."""


class Status(IntEnum):
    OK = 0
    SKIPPED = 1
    FAILED = 2
    REMOVED = 3


KEY = ArraySpec("key", "str", ("image",), "Path relative to the source, with `/`; or FILE#PART.")
FILE_BYTES = ArraySpec("bytes", "int64", ("image",), "File size; -1 once it has left the source.")
TAG = ArraySpec(
    "tag", "str", ("image",), "The file's ETag or times on disk, and where a part lies."
)

UNREAD_KEY = ArraySpec("unread_key", "str", ("file",), "A listed file that got no image id.")
UNREAD_STATUS = ArraySpec("unread_status", "uint8", ("file",), "1 skipped by rule, 2 failed.")
UNREAD_REASON = ArraySpec("unread_reason", "str", ("file",), "Why it is not read.")

STATUS = ArraySpec("status", "uint8", ("image",), "0 read, 1 skipped, 2 failed, 3 removed.")
REASON = ArraySpec("reason", "str", ("image",), "Why it was not read, or a note on how it was.")
GEOMETRY = ArraySpec(
    "geometry",
    "int32",
    ("image", "width_height_orientation"),
    "Width and height of the upright, full-size image, and its EXIF orientation tag.",
)
HASHES = ArraySpec(
    "hashes",
    "uint64",
    ("image", "key_content"),
    "Hash of the key, which seeds samples and breaks ties, and hash of the image's content.",
)
THUMBNAIL_SIDE, TINT_SIDE = 32, 8
THUMBNAIL = ArraySpec(
    "thumbnail",
    "uint8",
    ("image", "thumbnail_row", "thumbnail_column"),
    "Brightness, squeezed to 32 × 32, by which near-duplicates are found.",
)
TINT = ArraySpec(
    "tint",
    "uint8",
    ("image", "tint_row", "tint_column", "cb_cr"),
    "The thumbnail's colour, at 8 × 8.",
)
IMAGE_ARRAYS = (STATUS, REASON, GEOMETRY, HASHES, THUMBNAIL, TINT)

OBJECT_COUNT = ArraySpec("object_count", "int32", ("image",), "Objects per image, best first.")
BOX = OBJECT_COUNT.rows(
    "box",
    "float32",
    ("edge",),
    "x0, y0, x1, y1: 0-based pixel edges of the upright, full-size image.",
)
SCORE = OBJECT_COUNT.rows("score", "float32", (), "From 0 to 1; compares across images.")
EMBEDDING = OBJECT_COUNT.rows(
    "embedding",
    "int8",
    ("channel",),
    "Appearance, up to scale: divide by the length, then compare by dot product.",
)
MASK_SHAPE = OBJECT_COUNT.rows(
    "mask_shape",
    "int32",
    ("rows_columns",),
    "Size of the object's mask, which is stretched over its box; 0, 0 if it has none.",
)
MASK_BYTE_COUNT = ArraySpec("mask_byte_count", "int32", ("image",), "Mask bytes per image.")
MASK_BITS = MASK_BYTE_COUNT.rows(
    "mask_bits",
    "uint8",
    (),
    "Each object's mask in turn, row by row, as `numpy.packbits` gives it.",
)
OBJECT_ARRAYS = (OBJECT_COUNT, BOX, SCORE, EMBEDDING, MASK_SHAPE, MASK_BYTE_COUNT, MASK_BITS)
MASKS_OF_BOXES = {
    "box": ("mask_shape", "mask_bits"),
    "candidate_box": ("candidate_shape", "candidate_bits"),
}
"""The names of the arrays that hold the packed masks of some boxes."""

CATEGORY = ArraySpec(
    "category",
    "int32",
    ("object",),
    "A lasting id from 0, with gaps; -1 if in no group. Units and rows match those of the objects.",
)

BACKBONE = ArraySpec("backbone", "str", ("model",), "Checksum of the network's weights.")
CELL_COUNT = ArraySpec("cell_count", "int32", ("image",), "Rows times columns.")
CLASS_TOKEN = ArraySpec(
    "class_token", "int8", ("image", "channel"), "The whole image's token, up to scale."
)
