"""Stage: choose the graph's nodes, from the network's boxes or from another tool's file."""

import hashlib
import logging
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import AfterValidator, Field

from findling.stages.annotations.pairing import pair_names
from findling.stages.annotations.records import LabelledImage, as_boxes
from findling.stages.annotations.truth import files_under, read_predictions
from findling.stages.lod_paper.affinity import Regions, on_grid, seen_boxes
from findling.stages.protocol import Stage, StageContext, Table, TaskOutput, Unit, spans
from findling.stages.sampling import generator
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.io.locations import local_path
from findling.storage_schemas.schemas import lod_paper as stored
from findling.storage_schemas.schemas.common import CELL_COUNT, GEOMETRY, HASHES, KEY
from findling.storage_schemas.schemas.graph import NODE_COUNT
from findling.storage_schemas.schemas.lod_paper import NODE_BOX, NODE_GROUP, SEEN_SIZE
from findling.storage_schemas.schemas.spec import Array, Arrays, offsets, pack, unpack

MAX_MEGABYTES = 250
"""The limit for one file, which is parsed whole. A folder may hold any number of files."""
SUFFIXES = {".csv", ".tsv", ".json"}
_BOX_BYTES = 32

log = logging.getLogger("findling")


class PaperProposals(Stage):
    """Cap each image's proposals, or take them from a file."""

    name = "proposals"
    version = 1
    inputs = ("catalog", "features")
    outputs = (NODE_COUNT, NODE_BOX, NODE_GROUP)

    most: Annotated[int, Field(ge=1, le=5000, description="Proposals an image.")] = 2000
    seed: Annotated[int, Field(ge=0, description="Follows --seed.")] = 0
    file: Annotated[
        str,
        Field(description="Boxes to use instead: a box CSV or COCO JSON, or a folder of them."),
        AfterValidator(lambda file: file and str(local_path(file, "proposals.file"))),
    ] = ""

    def identity(self) -> Mapping[str, object]:
        return asdict(self) | {"file": [_digest(path) for path in self._paths()]}

    def run(self, ctx: StageContext) -> Table:
        features = ctx.table("features")
        if self.file:
            blocks = self._supplied_blocks(ctx.table("catalog"), features)
            return ctx.put("boxes", blocks, span=features.span)
        return ctx.map(
            "boxes",
            partial(_sampled, self.most, self.seed),
            list(features),
            span=features.span,
            depends_on=lambda block: block.metadata.digest,
        )

    def _paths(self) -> list[Path]:
        if not self.file:
            return []
        root = Path(self.file)
        paths = files_under(root, SUFFIXES) if root.is_dir() else [root]
        if not paths:
            raise UsageError(f"{root} holds no CSV or JSON file.", "Check proposals.file.")
        return paths

    def _supplied_blocks(self, catalog: Table, features: Table) -> Iterator[TaskOutput]:
        """Spool the boxes to disk, so that memory holds only one file's or one block's."""
        keys = catalog.read(KEY).tolist()
        known = [LabelledImage(key, ()) for key in keys]
        names, counts = [], []
        with tempfile.TemporaryFile() as spool:
            for path in self._paths():
                for image in read_predictions(path, known)[0]:
                    names.append(image.key)
                    counts.append(len(image.classes))
                    spool.write(image.pixel_boxes().tobytes())
            matches, starts = pair_names(keys, names), offsets(np.array(counts))
            if not any(counts[place] for place in matches.values()):
                raise UsageError(
                    f"{self.file} has no box for any image of the source, such as {keys[0]!r}.",
                    "Images are matched by relative path, then by file name without its suffix.",
                )
            if (absent := features.total("ok") - len(matches)) > 0:
                log.warning("%d images are not in %s, so have no objects.", absent, self.file)

            def boxes_of(image_id: int) -> Array:
                if image_id not in matches:
                    return as_boxes()
                spool.seek(_BOX_BYTES * starts[matches[image_id]])
                return as_boxes(np.frombuffer(spool.read(_BOX_BYTES * counts[matches[image_id]])))

            for block, ids in zip(features, spans(len(keys), features.span), strict=True):
                yield _supplied(self.most, block, [boxes_of(image_id) for image_id in ids])


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_MEGABYTES * 1e6:
                raise UsageError(
                    f"{path} is over {MAX_MEGABYTES} MB.",
                    "Split it by image into smaller files, and give their folder.",
                )
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        cause = f"Cannot read {path}: {error.strerror}."
        raise UsageError(cause, "Check proposals.file.") from None


def _sampled(most: int, seed: int, block: Unit) -> TaskOutput:
    """Keep at most `most` boxes per image: the whole-image box and a uniform sample of the rest."""
    specs = (stored.FOUND_COUNT, stored.FOUND_BOX, stored.FOUND_GROUP, SEEN_SIZE, GEOMETRY, HASHES)
    images = []
    for image in unpack({spec: block.read(spec) for spec in specs}):
        boxes, seen, full = image[stored.FOUND_BOX], image[SEEN_SIZE], image[GEOMETRY][:2]
        is_whole = (boxes == [0, 0, *seen]).all(axis=1)
        draws = np.where(is_whole, -1, generator(image[HASHES][0], seed).random(len(boxes)))
        kept = np.sort(np.argsort(draws)[:most])
        pixels = np.rint(boxes[kept] * np.tile(full / np.maximum(seen, 1), 2))
        images.append({NODE_BOX: pixels, NODE_GROUP: image[stored.FOUND_GROUP][kept]})
    return _node_output(images)


def _supplied(most: int, block: Unit, given: Sequence[Array]) -> TaskOutput:
    """Clip each image's given boxes, drop repeats and those under 2 input pixels, and cap them."""
    images = []
    sizes = zip(block.read(GEOMETRY)[:, :2], block.read(SEEN_SIZE), strict=True)
    for boxes, (full, seen) in zip(given, sizes, strict=True):
        clipped = boxes.clip(0, np.tile(full, 2)).astype(np.float32)
        whole = seen_boxes(clipped, full, seen)
        first = np.sort(np.unique(whole, axis=0, return_index=True)[1])
        kept = first[(whole[first, 2:] - whole[first, :2]).min(axis=1) >= 2][:most]
        images.append({NODE_BOX: clipped[kept], NODE_GROUP: np.arange(len(kept))})
    return _node_output(images, is_supplied=True)


def _node_output(images: Sequence[Arrays], is_supplied: bool = False) -> TaskOutput:
    arrays = pack(images)
    return TaskOutput(arrays, {"nodes": len(arrays[NODE_BOX]), "supplied": is_supplied})


def block_regions(features: Unit, proposals: Unit) -> Iterator[Regions]:
    """Yield each image's feature map, with its nodes' boxes."""
    read = [(features, spec) for spec in (CELL_COUNT, stored.ACTIVATIONS, SEEN_SIZE, GEOMETRY)]
    read += [(proposals, NODE_COUNT), (proposals, NODE_BOX)]
    for image in unpack({spec: unit.read(spec) for unit, spec in read}):
        seen = image[SEEN_SIZE]
        boxes = seen_boxes(image[NODE_BOX], image[GEOMETRY][:2], seen)
        yield Regions(on_grid(image[stored.ACTIVATIONS], seen), boxes)
