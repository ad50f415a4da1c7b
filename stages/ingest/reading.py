"""Reads images: first in blocks, giving each file a status and a reason, and later by their ids."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
from PIL import Image

from findling.stages.decoding import images as decoding
from findling.stages.decoding.images import decode
from findling.stages.ingest.catalog import REMOVED, Catalog, rows_at
from findling.stages.protocol import AsyncExtractor, FeatureExtractor, StageContext, Table
from findling.stages.sources.fetching import Outcome, fetch
from findling.stages.sources.rows import ListedFile, Refusal, locate, suffix
from findling.storage_schemas import errors
from findling.storage_schemas.errors import FindlingError, SourceFileError, StorageError
from findling.storage_schemas.fingerprint import hash64
from findling.storage_schemas.schemas import common as arrays
from findling.storage_schemas.schemas.common import GEOMETRY, HASHES, REASON, STATUS, Status
from findling.storage_schemas.schemas.spec import Array, Arrays, ArraySpec, pack, unpack
from findling.storage_schemas.units import TaskOutput, Unit

MIN_SIDE = 16
OUTAGE_READS = 4
"""The source counts as down once this many files in a row time out or have vanished."""
POISON_REASON = "it killed its worker (a crash, or lack of memory); see `resume --retry-failed`"
STRETCH_VERSION = "2"
"""The version of the rule that scales images of over 8 bits. No other image depends on it."""
_EIGHT_BIT_SUFFIXES = (".jpg", ".jpeg", ".webp", ".gif", ".bmp")


def is_read_in_part(note: str) -> bool:
    return note.startswith(("first ", "truncated"))


def may_be_deep(files: Iterable[ListedFile]) -> bool:
    """Whether any file is in a format that can have over 8 bits a channel."""
    return not all(file.key.lower().endswith(_EIGHT_BIT_SUFFIXES) for file in files)


@dataclass(frozen=True)
class ImageBlock:
    index: int
    files: tuple[ListedFile, ...]
    earlier: Unit | None = None
    """An older form of this block. Images whose bytes are the same are copied from it."""
    poison: frozenset[str] = frozenset()
    """Keys of the images that have been shown to kill a worker."""
    unchanged: frozenset[str] = frozenset()
    """Keys of the files that are listed as before. One that cannot be read keeps its results."""
    current: frozenset[str] = frozenset()
    """Keys of the files that `earlier` read just as they are now, and that need no fetching."""


Pending = Callable[[], Arrays]
"""Returns an image's arrays. It may have to wait for the network that extracts them."""


@dataclass(frozen=True)
class BlockReader:
    """Fetches and decodes a block's files, and extracts their features. It runs in a task."""

    extractor: FeatureExtractor
    base: str
    limits: Catalog
    read_seconds: float

    @property
    def specs(self) -> list[ArraySpec]:
        """Every array of a block's unit."""
        specs = [*self.extractor.blank(), *arrays.IMAGE_ARRAYS]
        return [*specs, *{spec.counts for spec in specs if spec.counts}]

    def __call__(self, block: ImageBlock) -> TaskOutput:
        counts = Counter("deadly" for _ in block.poison)
        started = self._start_images(block, counts)
        ahead = self.extractor.ahead if isinstance(self.extractor, AsyncExtractor) else 0
        images, pending = [], deque(islice(started, ahead))
        for finish in started:
            pending.append(finish)
            images.append(pending.popleft()())
        images += [finish() for finish in pending]
        counts.update(Status(int(image[STATUS])).name.lower() for image in images)
        counts.update("in_part" for image in images if is_read_in_part(str(image[REASON])))
        is_provisional = bool(counts.keys() & {"passing_failures", "kept_unread", "no_decoder"})
        return TaskOutput(pack(images), dict(counts), provisional=is_provisional)

    def _start_images(self, block: ImageBlock, counts: Counter[str]) -> Iterator[Pending]:
        by_key = self._earlier_images(block.earlier)
        earlier = {int(image[HASHES][1]): image for image in by_key.values()}
        current = {key for key in block.current if hash64(key.encode()) in by_key}
        wanted = (file for file in block.files if file.key not in current)
        contents = self._contents([file for file in wanted if not self._refusal(file, block)])
        for file in block.files:
            known = by_key.get(hash64(file.key.encode()), {})
            if file.key in current:
                counts["reused"] += 1
                yield partial(dict, known)
            elif refusal := self._refusal(file, block):
                yield self._unread(file.key, *refusal)
            elif not isinstance(content := next(contents), StorageError):
                yield self._start_image(file.key, content, earlier, counts)
            elif known and file.key in block.unchanged:
                counts["kept_unread"] += 1
                yield partial(dict, known)
            else:
                counts["passing_failures"] += 1
                # Without the address, so that the store does not depend on where the source is.
                cause = content.cause.rpartition(f"{locate(self.base, file.file.key)}: ")[2]
                reason = f"could not be read: {cause.rstrip('.')}"
                yield self._unread(file.key, Status.FAILED, reason)

    def _refusal(self, file: ListedFile, block: ImageBlock) -> Refusal | None:
        if file.size == REMOVED:
            return Status.REMOVED, "no longer in the source"
        if file.size > self.limits.max_megabytes * 1e6:
            return Status.SKIPPED, f"{file.size / 1e6:.4g} MB, over catalog.max_megabytes"
        return (Status.FAILED, POISON_REASON) if file.key in block.poison else None

    def _contents(self, files: list[ListedFile]) -> Iterator[Outcome]:
        unanswered = 0
        for file, content in zip(files, fetch(self.base, files, self.read_seconds), strict=True):
            # A list of web addresses has many hosts, and some are always down.
            is_web = locate(self.base, file.key).startswith("http")
            is_down = isinstance(content, errors.UnreachableError) and not is_web
            unanswered = unanswered + 1 if is_down else 0
            if isinstance(content, errors.UnreachableError) and unanswered == OUTAGE_READS:
                raise StorageError(
                    f"The source has stopped answering, or has gone. {content.cause}",
                    "When it is back, run `findling resume`. If it is only slow, raise "
                    "run.read_seconds.",
                )
            yield content

    def _start_image(
        self, key: str, outcome: Outcome, earlier: dict[int, Arrays], counts: Counter[str]
    ) -> Pending:
        try:
            if isinstance(outcome, FindlingError):
                raise outcome
            data, content = outcome
            hashes = {HASHES: _hashes(key, content)}
            # Release 0.1.0 scaled deep images by their brightest pixel, and left no note of it.
            same = earlier.get(content)
            if same and ("stretched" in str(same[REASON]) or not decoding.is_deep(data)):
                counts["reused"] += 1
                return partial(dict, {**same, **hashes})
            side = self.extractor.shorter_side
            decoded = decode(data, at_least=side, max_pixels=self.limits.max_pixels)
        except decoding.TooLargeError as error:
            return self._unread(key, Status.SKIPPED, f"{error.cause} (catalog.max_pixels)")
        except FindlingError as error:
            counts.update(["no_decoder"] * isinstance(error, decoding.MissingDecoderError))
            claims_to_be = suffix(key) in decoding.IMAGE_SUFFIXES
            is_other = isinstance(error, decoding.NotAnImageError) and not claims_to_be
            return self._unread(key, Status.SKIPPED if is_other else Status.FAILED, error.cause)
        except MemoryError:
            counts["passing_failures"] += 1
            return self._unread(key, Status.FAILED, "not enough memory to decode it")
        size = (decoded.width, decoded.height)
        if min(size) < MIN_SIDE:
            return self._unread(key, Status.SKIPPED, f"too small: {size[0]} × {size[1]} pixels")
        if isinstance(self.extractor, AsyncExtractor):
            finish = self.extractor.begin(decoded.image, size)
        else:
            finish = partial(self.extractor.extract, decoded.image, size)
        known = {
            **thumbnail(decoded.image),
            STATUS: np.array(Status.OK),
            REASON: np.array(decoded.note),
            GEOMETRY: np.array([*size, decoded.orientation]),
        }
        counts["described"] += 1
        return lambda: {**finish(), **known, **hashes}

    def _unread(self, key: str, status: Status, reason: str) -> Pending:
        return lambda: {
            **self.extractor.blank(),
            arrays.THUMBNAIL: np.zeros((arrays.THUMBNAIL_SIDE, arrays.THUMBNAIL_SIDE), np.uint8),
            arrays.TINT: np.zeros((arrays.TINT_SIDE, arrays.TINT_SIDE, 2), np.uint8),
            STATUS: np.array(status),
            REASON: np.array(reason),
            GEOMETRY: np.zeros(3, np.int32),
            HASHES: _hashes(key, 0),
        }

    def _earlier_images(self, unit: Unit | None) -> dict[int, Arrays]:
        """Return the arrays of the images that were read before, by the hash of their keys."""
        if unit is None:
            return {}
        try:
            images = unpack({spec: unit.read(spec) for spec in self.specs})
        except errors.DamagedError:
            return {}  # it is being replaced anyway
        return {
            int(image[HASHES][0]): image
            for image in images
            if image[STATUS] == Status.OK
            and image[GEOMETRY][:2].prod(dtype=np.int64) <= self.limits.max_pixels
        }


def thumbnail(image: Image.Image) -> Arrays:
    """Return the luma and the coarser chroma by which near-duplicates are found."""
    side = arrays.THUMBNAIL_SIDE
    small = image.resize((side, side), Image.Resampling.BILINEAR, reducing_gap=4).convert("YCbCr")
    tint = np.asarray(small.reduce(side // arrays.TINT_SIDE))[..., 1:]
    return {arrays.THUMBNAIL: np.asarray(small)[..., 0], arrays.TINT: tint}


def _hashes(key: str, content: int) -> np.ndarray:
    return np.array([hash64(key.encode()), content], dtype=np.uint64)


@dataclass(frozen=True)
class SourceImages:
    """Reads a store's images again. It holds only addresses, so it can go into a task."""

    base: str
    catalog: Table
    images: Table
    max_pixels: int
    read_seconds: float
    patient: bool = True

    @classmethod
    def of(cls, ctx: StageContext) -> "SourceImages":
        """The stage's inputs must include the catalog, and the stage that reads the images."""
        limit, seconds = ctx.stage(Catalog).max_pixels, ctx.read_seconds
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
        except (decoding.TooLargeError, MemoryError):
            if side < 2:
                raise
        return self._decode(data, side // 2)  # it did fit at the size of its first reading
