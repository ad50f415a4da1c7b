"""`images.csv`, which maps each image's id and key to its file in an export."""

from findling.pipeline.output.text import path_cell
from findling.pipeline.snapshot.objects import FoundImage

IMAGE_COLUMNS = ("image_id", "key", "file")


def image_row(image: FoundImage, file: str) -> tuple[int, str, str]:
    return image.id, path_cell(image.key), file
