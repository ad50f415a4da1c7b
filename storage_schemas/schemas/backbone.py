"""The arrays of the methods that run a pretrained network."""

from findling.storage_schemas.schemas.spec import ArraySpec

BACKBONE = ArraySpec("backbone", "str", ("model",), "Checksum of the network's weights.")
CELL_COUNT = ArraySpec("cell_count", "int32", ("image",), "Rows times columns.")
CLASS_TOKEN = ArraySpec(
    "class_token", "int8", ("image", "channel"), "The whole image's token, up to scale."
)
