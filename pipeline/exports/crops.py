"""A cropped image of each object, in a folder for each category."""

from findling.pipeline.exports.dataset import Dataset
from findling.pipeline.exports.file_names import class_folders
from findling.pipeline.exports.folder import open_folder
from findling.pipeline.exports.pictures import Picture, map_pictures
from findling.pipeline.exports.table import COLUMNS, csv_row
from findling.pipeline.output.text import csv_rows
from findling.pipeline.snapshot.objects import image_and_rank

INDEX = "crops.csv"


def write(dataset: Dataset, out: str) -> None:
    with open_folder(out, "crops") as folder, folder.text(INDEX) as index:
        folders = class_folders(dataset.classes, reserved=INDEX)

        def write_crops(picture: Picture) -> list[tuple[object, ...]]:
            crops, rows = picture.crops(cut_out=dataset.shapes == "masks"), []
            for label, (suffix, data) in zip(picture.labels, crops, strict=True):
                _, rank = image_and_rank(label.found.id)
                name = f"{folders[label.found.category]}/{picture.stem}-{rank}{suffix}"
                folder.write(name, data)
                rows.append((*csv_row(label), name))
            return rows

        write_rows = csv_rows(index, [*COLUMNS, "file"])
        for rows in map_pictures(write_crops, dataset, out, skip_empty=True):
            write_rows(rows)
