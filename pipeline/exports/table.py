"""One row for each object, as CSV or Parquet."""

from itertools import islice
from typing import IO

import numpy as np

from findling.pipeline.exports.dataset import Dataset
from findling.pipeline.exports.labels import Label
from findling.pipeline.exports.output import open_binary_output, open_output
from findling.pipeline.exports.text import csv_header, csv_rows, name_cell, path_cell
from findling.pipeline.object_table import embedding_channels

COLUMNS = {
    "object_id": "int64",
    "image_id": "int64",
    "key": "string",
    "image_width": "int32",
    "image_height": "int32",
    **dict.fromkeys(("x0", "y0", "x1", "y1", "score"), "float64"),
    "category": "int32",
    "name": "string",
}
ROW_GROUP = 8192

_MARK = b"findling"


def _row(label: Label, key: str, name: str) -> tuple[object, ...]:
    found, image = label.found, label.image
    place = (image.width, image.height, *label.box)
    return found.id, image.id, key, *place, found.score, label.found.category, name


def csv_row(label: Label) -> tuple[object, ...]:
    return _row(label, path_cell(label.image.key), name_cell(label.name))


def write_csv(dataset: Dataset, out: str) -> None:
    with open_output(out, csv_header(list(COLUMNS))) as file:
        rows = (csv_row(label) for _, labels in dataset for label in labels)
        csv_rows(file, list(COLUMNS))(rows)


def write_parquet(dataset: Dataset, out: str) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    channels = embedding_channels(dataset.results.snapshot)
    schema = pa.schema(
        [*COLUMNS.items(), ("mask", "string"), ("embedding", pa.list_(pa.float32(), channels))]
    )

    def row(label: Label) -> tuple[object, ...]:
        masked = dataset.shapes == "masks" and label.has_mask
        mask = label.run_lengths()[0]["counts"] if masked else None
        return *_row(label, label.image.key, label.name), mask, label.found.embedding

    rows = (row(label) for _, labels in dataset for label in labels)
    with (
        open_binary_output(out, _is_our_parquet) as file,
        parquet.ParquetWriter(file, schema, compression="zstd") as writer,
    ):
        while group := list(islice(rows, ROW_GROUP)):
            *columns, embeddings = zip(*group, strict=True)
            vectors = pa.FixedSizeListArray.from_arrays(np.concatenate(embeddings), channels)
            writer.write_table(pa.table([*columns, vectors], schema=schema))
        # Not in the schema, which a table made from this one would inherit.
        writer.add_key_value_metadata({_MARK: b"objects"})


def _is_our_parquet(file: IO[bytes]) -> bool:
    from pyarrow import ArrowInvalid, parquet

    try:
        return _MARK in (parquet.read_metadata(file).metadata or {})
    except ArrowInvalid:
        return False
