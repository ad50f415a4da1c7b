"""Reads images from the source again, for the stages and readers that need their pixels."""

from collections.abc import Iterator
from dataclasses import dataclass

from PIL import Image

from findling.stages.decoding.images import TooLargeError, decode
from findling.stages.ingest.catalog import Catalog, rows_at
from findling.stages.protocol import StageContext
from findling.stages.sources.fetching import fetch
from findling.storage_schemas.errors import FindlingError, SourceFileError
from findling.storage_schemas.schemas.common import HASHES
from findling.storage_schemas.schemas.spec import Array
from findling.storage_schemas.tables import Table


@dataclass(frozen=True)
class SourceImages:
    """Holds only addresses, so it can go into a task."""

    base: str
    catalog: Table
    images: Table
    max_pixels: int
    read_seconds: float
    patient: bool = True

    @classmethod
    def of(cls, ctx: StageContext) -> "SourceImages":
        """The stage's inputs must include the catalog, and the stage that reads the images."""
        limit = ctx.settings(Catalog.name)["max_pixels"]
        seconds = ctx.settings("run")["read_seconds"]
        return cls(ctx.listing.base, ctx.table(Catalog.name), ctx.images, limit, seconds)

    def files(self, ids: Array) -> Iterator[bytes | SourceFileError]:
        """Yield each image's bytes, or why they are no longer those that the run read."""
        files, hashes = rows_at(self.catalog, ids), self.images.at(HASHES, ids)[:, 1]
        contents = fetch(self.base, files, self.read_seconds, patient=self.patient)
        for file, content, expected in zip(files, contents, hashes, strict=True):
            if isinstance(content, FindlingError):
                remedy = "Run `findling resume`, with --source if the source has moved."
                yield SourceFileError(content.cause, remedy)
            elif content.hash != expected:
                cause = f"{file.key} has changed since it was read."
                yield SourceFileError(cause, "Run `findling resume`.")
            else:
                yield content.data

    def read(self, ids: Array, shorter_sides: Array) -> Iterator[Image.Image | SourceFileError]:
        """Yield each upright image, reduced at most to its shorter side if memory allows."""
        for data, side in zip(self.files(ids), shorter_sides, strict=True):
            yield self._decode(data, int(side)) if isinstance(data, bytes) else data

    def _decode(self, data: bytes, side: int) -> Image.Image:
        try:
            return decode(data, at_least=side, max_pixels=self.max_pixels).image
        except (TooLargeError, MemoryError):
            if side < 2:
                raise
        return self._decode(data, side // 2)  # it did fit at the size of its first reading
