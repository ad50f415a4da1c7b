"""Renders each sampled image and its objects' cut-outs, reading its source file once."""

import math
import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from PIL import Image

from findling.pipeline.progress import LOG_SECONDS, log
from findling.pipeline.results.results import Results
from findling.pipeline.snapshot.drawing import cut_out, outline
from findling.pipeline.snapshot.objects import FoundImage
from findling.storage_schemas.errors import SourceFileError

IMAGE_SIDE = 960
CUT_OUT_SIDE = 176
MAX_FAILED_SECONDS = 120
"""After failed reads have taken this long in total, the source is assumed to be down."""
_MAX_THREADS = 4
_BATCH = 64


@dataclass(frozen=True)
class RenderedImage:
    """Its files are IMAGE_ID.jpg and OBJECT_ID.webp, so that no key is ever part of a URL."""

    image: FoundImage
    """Without its masks."""
    outlines: list[str]
    """An SVG path for each object."""
    note: str
    problem: str
    """Why there are no files; empty if there are."""


def draw_pictures(
    results: Results, images: Iterable[tuple[FoundImage, str]], count: int, folder: Path
) -> list[RenderedImage]:
    renderer, waiting = _Renderer(results, folder), iter(images)
    rendered: list[RenderedImage] = []
    logged = time.monotonic()
    pool = ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1))
    try:
        while batch := list(islice(waiting, _BATCH)):
            rendered += pool.map(lambda pair: renderer.draw(*pair), batch)
            if time.monotonic() - logged > LOG_SECONDS:
                log.info("report: %d of %d images drawn", len(rendered), count)
                logged = time.monotonic()
    finally:
        pool.shutdown(cancel_futures=True)
    return rendered


@dataclass
class _Renderer:
    results: Results
    folder: Path
    failed_seconds: float = 0.0

    def draw(self, image: FoundImage, note: str) -> RenderedImage:
        outlines = [outline(found.box_mask) for found in image.objects]
        bare = replace(image, objects=tuple(replace(o, box_mask=None) for o in image.objects))
        try:
            picture = self._load(image)
        except SourceFileError as error:
            return RenderedImage(bare, outlines, note, error.cause)
        for found in image.objects:
            crop = cut_out(picture, image, found, CUT_OUT_SIDE)
            crop.save(self.folder / f"{found.id}.webp", quality=75, method=0)
        picture.thumbnail((IMAGE_SIDE, IMAGE_SIDE), Image.Resampling.BICUBIC)
        picture.save(self.folder / f"{image.id}.jpg", quality=80)
        return RenderedImage(bare, outlines, note, "")

    def _load(self, image: FoundImage) -> Image.Image:
        if self.failed_seconds > MAX_FAILED_SECONDS:
            raise SourceFileError("Not tried: the source had stopped answering.")
        started = time.monotonic()
        try:
            return self.results.picture(image, _side_needed(image))
        except SourceFileError:
            self.failed_seconds += time.monotonic() - started
            raise


def _side_needed(image: FoundImage) -> int:
    """Return the shorter side at which neither the image nor a cut-out loses detail."""
    scales = [IMAGE_SIDE / max(image.width, image.height)]
    for x0, y0, x1, y1 in (found.box for found in image.objects):
        scales.append(CUT_OUT_SIDE / max(x1 - x0, y1 - y0, 1))
    return math.ceil(min(1, max(scales)) * min(image.width, image.height))
