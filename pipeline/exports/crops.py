"""A cropped image of each object, in a folder for each category."""

from collections.abc import Sequence

from findling.pipeline.exports.dataset import Dataset
from findling.pipeline.exports.file_names import class_folders
from findling.pipeline.exports.folder import open_folder
from findling.pipeline.exports.labels import Label
from findling.pipeline.exports.pictures import ImageEncoder
from findling.pipeline.exports.table import COLUMNS, csv_row
from findling.pipeline.output.text import csv_rows
from findling.pipeline.snapshot.objects import FoundImage, image_and_rank

INDEX = "crops.csv"


def write(dataset: Dataset, out: str) -> None:
    with open_folder(out, "crops") as folder, folder.text(INDEX) as index:
        encoder = ImageEncoder(dataset)
        folders = class_folders(dataset.classes, reserved=INDEX)

        def write_crops(image: FoundImage, labels: Sequence[Label]) -> list[Sequence[object]]:
            crops = encoder.crops(image, labels, cut_out=dataset.shapes == "masks")
            rows: list[Sequence[object]] = []
            for label, (suffix, data) in zip(labels, crops, strict=True):
                _, rank = image_and_rank(label.found.id)
                name = f"{folders[label.found.category]}/{encoder.stem(image)}-{rank}{suffix}"
                folder.write(name, data)
                rows.append((*csv_row(label), name))
            return rows

        write_rows = csv_rows(index, [*COLUMNS, "file"])
        for rows in dataset.map(write_crops):
            write_rows(rows)
