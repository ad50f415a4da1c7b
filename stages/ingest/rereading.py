"""Reads images from the source again, for a stage that needs their pixels a second time."""

from collections.abc import Iterator
from dataclasses import dataclass

from PIL import Image

from findling.stages.decoding.images import TooLargeError, decode
from findling.stages.ingest.catalog import Catalog
from findling.stages.protocol import StageContext
from findling.stages.sources.fetching import fetch
from findling.stages.sources.listing import locate
from findling.storage_schemas.errors import FindlingError, SourceFileError
from findling.storage_schemas.fingerprint import hash64
from findling.storage_schemas.schemas.common import FILE_BYTES, HASHES, KEY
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

    @classmethod
    def of(cls, ctx: StageContext) -> "SourceImages":
        """The stage's inputs must include the catalog, and the stage that reads the images."""
        limit, seconds = (
            ctx.settings(Catalog.name)["max_pixels"],
            ctx.settings("run")["read_seconds"],
        )
        return cls(ctx.listing.base, ctx.table(Catalog.name), ctx.images, limit, seconds)

    def read(self, ids: Array, shorter_sides: Array) -> Iterator[Image.Image | SourceFileError]:
        """Yield each upright image, reduced at most to its shorter side if memory allows, or why it
        is not there.
        """
        keys, contents = self.catalog.at(KEY, ids).tolist(), self.images.at(HASHES, ids)[:, 1]
        locations = [locate(self.base, key) for key in keys]
        files = fetch(locations, self.catalog.at(FILE_BYTES, ids).tolist(), self.read_seconds)
        for key, data, content, side in zip(keys, files, contents, shorter_sides, strict=True):
            if isinstance(data, FindlingError):
                yield SourceFileError(data.cause, "When it is back, run `findling resume`.")
            elif hash64(data) != content:
                yield SourceFileError(
                    f"{key} has changed since it was read.", "Run `findling resume`."
                )
            else:
                yield self._decode(data, int(side))

    def _decode(self, data: bytes, side: int) -> Image.Image:
        try:
            return decode(data, at_least=side, max_pixels=self.max_pixels).image
        except (TooLargeError, MemoryError):
            if side < 2:
                raise
        return self._decode(data, side // 2)  # it did fit at the size of its first reading
