"""Renders each sampled image and its objects' cut-outs, reading its source file once."""

import math
import os
import time
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

import numpy as np
from PIL import Image

from findling.pipeline.progress import LOG_SECONDS, log
from findling.pipeline.snapshot.drawing import cut_out, outline
from findling.pipeline.snapshot.objects import FoundImage
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.storage_schemas.errors import SourceFileError

IMAGE_SIDE = 960
CUT_OUT_SIDE = 176
MAX_ZOOMED_SIDE = 4096
MAX_FAILED_SECONDS = 120
"""After failed reads have taken this long in total, the source is assumed to be down."""
_MAX_THREADS = 4
_BATCH, _RUN = 64, 16


@dataclass(frozen=True)
class RenderedImage:
    """Its files are named by ids, so that no key is ever part of a URL."""

    image: FoundImage
    """Without its masks."""
    outlines: dict[int, str]
    """An SVG path for each object id."""
    problem: str = ""
    """Why there are no files; empty if there are."""


@dataclass
class Renderer:
    snapshot: Snapshot
    examples: Collection[int]
    """Objects that the first page shows. It stays light since they always have cut-outs."""
    folder: Path
    failed_seconds: float = 0.0

    def draw_all(self, images: Iterator[FoundImage], count: int) -> list[RenderedImage]:
        rendered: list[RenderedImage] = []
        logged = time.monotonic()
        with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as pool:
            while batch := list(islice(images, _BATCH)):
                runs = (batch[start : start + _RUN] for start in range(0, len(batch), _RUN))
                rendered += chain(*pool.map(self._draw_run, runs))
                if time.monotonic() - logged > LOG_SECONDS:
                    log.info("report: %d of %d images drawn", len(rendered), count)
                    logged = time.monotonic()
        return rendered

    def _draw_run(self, images: list[FoundImage]) -> list[RenderedImage]:
        ids, sides = np.array([(image.id, _side_needed(image)) for image in images]).T
        pictures = self.snapshot.source().read(ids, sides)
        return [self._draw(image, pictures) for image in images]

    def _draw(
        self, image: FoundImage, pictures: Iterator[Image.Image | SourceFileError]
    ) -> RenderedImage:
        outlines = {found.id: outline(found.box_mask) for found in image.objects}
        bare = replace(image, objects=tuple(replace(o, box_mask=None) for o in image.objects))
        if self.failed_seconds > MAX_FAILED_SECONDS:
            return RenderedImage(bare, outlines, "Not tried: the source had stopped answering.")
        started = time.monotonic()
        if isinstance(picture := next(pictures), SourceFileError):
            self.failed_seconds += time.monotonic() - started
            return RenderedImage(bare, outlines, picture.cause)
        for found in image.objects:
            # The page crops the others from the image's picture, which has all their detail.
            if max(picture.size) > IMAGE_SIDE or found.id in self.examples:
                crop = cut_out(picture, image, found, CUT_OUT_SIDE)
                crop.save(self.folder / f"{found.id}.webp", quality=75, method=0)
        if max(picture.size) > 1.5 * IMAGE_SIDE:  # for the viewer, when it zooms in
            picture.thumbnail((MAX_ZOOMED_SIDE, MAX_ZOOMED_SIDE), Image.Resampling.BICUBIC)
            picture.save(self.folder / f"zoomed-{image.id}.jpg", quality=80)
        picture.thumbnail((IMAGE_SIDE, IMAGE_SIDE), Image.Resampling.BICUBIC)
        picture.save(self.folder / f"{image.id}.jpg", quality=80)
        return RenderedImage(bare, outlines)


def _side_needed(image: FoundImage) -> int:
    """Return the shorter side at which neither the image nor a cut-out loses detail."""
    scales = [IMAGE_SIDE / max(image.width, image.height)]
    for x0, y0, x1, y1 in (found.box for found in image.objects):
        scales.append(CUT_OUT_SIDE / max(x1 - x0, y1 - y0, 1))
    return math.ceil(min(1, max(scales)) * min(image.width, image.height))
