"""Tables: a row for each object, as CSV or Parquet, or for each image and category."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from io import RawIOBase
from itertools import islice
from typing import IO, Any, cast

import numpy as np

from findling.pipeline.exports.dataset import Dataset
from findling.pipeline.exports.labels import Label
from findling.pipeline.output.files import open_binary_output, open_output
from findling.pipeline.output.text import csv_header, csv_rows, name_cell, path_cell
from findling.pipeline.snapshot.object_table import embedding_channels

COLUMNS = {
    "object_id": "int64",
    "image_id": "int64",
    "key": "string",
    "image_width": "int32",
    "image_height": "int32",
    **dict.fromkeys(("x0", "y0", "x1", "y1", "score"), "float64"),
    "category": "int32",
    "name": "string",
    **dict.fromkeys(("area", "centroid_x", "centroid_y", "time"), "float64"),
}
ROW_GROUP = 8192

_WRITER = "findling export"
_SIGNATURE = re.compile(_WRITER.encode() + rb".*PAR1\Z", re.DOTALL)  # the end of a Parquet footer


def _row(label: Label, key: str, name: str) -> tuple[object, ...]:
    found, image = label.found, label.image
    geometry = image.width, image.height, *label.box
    measures = *found.area_and_centroid(), image.time
    return found.id, image.id, key, *geometry, found.score, found.category, name, *measures


def csv_row(label: Label) -> tuple[object, ...]:
    return _row(label, path_cell(label.image.key), name_cell(label.name))


def write_csv(dataset: Dataset, out: str) -> None:
    signature = csv_header(list(COLUMNS)[:12]).rstrip()  # which earlier releases share
    with open_output(out, signature) as file:
        rows = (csv_row(label) for _, labels in dataset for label in labels)
        csv_rows(file, list(COLUMNS))(rows)


def write_counts(dataset: Dataset, out: str) -> None:
    """A named category has its rows of zeros even if no image holds it."""
    names, columns = dataset.results.names, ("key", "name", "count")
    named = {names.merged(each): names.name(each) for each in names.names.keys() - names.drop}
    classes = [name for _, name in sorted((dataset.classes | named).items())]
    timed = bool(dataset.results.snapshot.catalog.total("frames"))
    with open_output(out, csv_header(columns).rstrip()) as file:
        write_rows = csv_rows(file, [*columns, "time"] if timed else columns)
        for image, labels in dataset:
            key, counts = path_cell(image.key), Counter(label.name for label in labels)
            time = [image.time] if timed else []
            write_rows((key, name_cell(name), counts[name], *time) for name in classes)


@dataclass
class _Sink(RawIOBase):
    """Records a failed write in `raised`, because the Parquet writer would panic on it."""

    file: IO[bytes]
    raised: list[BaseException]

    def write(self, data: Any) -> int:
        try:
            if not self.raised:
                self.file.write(data)
        except BaseException as error:
            self.raised.append(error)
        return len(data)


def write_parquet(dataset: Dataset, out: str) -> None:
    """Write with arro3, which is a fifth of pyarrow's size to install."""
    from arro3 import core, io

    kinds = {name: getattr(core.DataType, kind)() for name, kind in COLUMNS.items()}
    kinds["mask"] = core.DataType.string()
    channels = embedding_channels(dataset.results.snapshot)
    vector = core.DataType.list(core.Field("item", core.DataType.float32()), channels)
    schema = core.Schema(
        [core.Field(*column) for column in (*kinds.items(), ("embedding", vector))]
    )
    raised: list[BaseException] = []

    def row(label: Label) -> tuple[object, ...]:
        masked = dataset.shapes == "masks" and label.has_mask
        mask = label.run_lengths()[0]["counts"] if masked else None
        return *_row(label, label.image.key, label.name), mask, label.found.embedding

    def batches() -> Iterator[core.RecordBatch]:
        rows = (row(label) for _, labels in dataset for label in labels)
        try:
            while not raised and (group := list(islice(rows, ROW_GROUP))):
                *columns, embeddings = zip(*group, strict=True)
                arrays = [*map(core.Array, columns, kinds.values())]
                flat = core.Array.from_numpy(np.concatenate(embeddings))
                arrays.append(core.fixed_size_list_array(flat, channels, type=vector))
                yield core.RecordBatch.from_arrays(arrays, schema=schema)
        except BaseException as error:  # the writer would turn it into one of its own
            raised.append(error)

    with open_binary_output(out, _SIGNATURE) as file:
        reader = core.RecordBatchReader.from_batches(schema, batches())
        sink = cast("IO[bytes]", _Sink(file, raised))
        io.write_parquet(
            reader, sink, compression="zstd(3)", created_by=_WRITER, max_row_group_size=ROW_GROUP
        )
        if raised:
            raise raised[0]
