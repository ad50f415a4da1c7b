"""TIFF files of several pages, and the planes and channels of ImageJ and OME files."""

import io
import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property, reduce
from itertools import chain, starmap
from typing import Any

import numpy as np

from findling.stages.decoding.tiff_pages import open_tiff, own_pages, page_at, page_file
from findling.stages.sources.containers import Container, Content, Named, SourceSettings
from findling.stages.sources.rows import Part, Refusal
from findling.storage_schemas.fingerprint import hash64
from findling.storage_schemas.schemas.common import Status

_KEPT_TAGS = (274, 42113)
"""The orientation, and GDAL's value for no data."""

Plane = tuple[int, int]
"""Where a page's header is, and how far the plane's pixels lie beyond that page's own."""


class Stack(Container):
    """A part's address is its first plane, and any bands that make up each of its colours."""

    @cached_property
    def _tiff(self) -> Any:
        return open_tiff(self.file)

    def parts(self, settings: SourceSettings) -> Iterator[Named]:
        self.file.seek(self._tiff.pages.next_page_offset)
        is_whole = not any(self.file.read(self._tiff.tiff.offsetsize))
        may_share_header = self._tiff.is_imagej or "truncated" in self._tiff.pages.first.description
        if is_whole and len(self._tiff.pages) == 1 and not (may_share_header or settings.channels):
            return
        merged = "CZIQ" if settings.planes == "max" else "C"  # I and Q are axes with no name
        pictures: dict[object, list[tuple[int, Plane]]] = defaultdict(list)
        for count, (series, place, plane) in enumerate(self._planes(), 1):
            settings.check_parts(count)
            picture = (series, *(index for axis, index in place if axis not in merged))
            pictures[picture].append((dict(place).get("C", 0), plane))
        for number, planes in enumerate(pictures.values()):
            part = self._part(planes, settings)
            if len(pictures) > 1 or not is_whole:
                yield str(number), part
            elif not isinstance(part, Part) or part.address[1]:
                yield "", part
        if not is_whole:
            yield str(len(pictures)), (Status.FAILED, "damaged or cut short from here on")

    def _planes(self) -> Iterator[tuple[object, list[tuple[str, int]], Plane]]:
        """Yield each plane with its series, and its index along each axis of that series."""
        if not (self._tiff.is_imagej or self._tiff.is_ome or self._tiff.is_shaped):
            for page in own_pages(self._tiff):
                yield page.shape, [("I", page.index)], (page.offset, 0)
            return
        for number, series in enumerate(self._tiff.series):
            first, shape = series.keyframe, series.shape
            if number and first.is_reduced:  # a thumbnail
                continue
            depth = next(n for n in range(len(shape)) if math.prod(shape[n:]) == first.size)
            for index, place in enumerate(np.ndindex(shape[:depth])):
                indices = list(zip(series.axes, place, strict=False))
                if series.is_truncated:  # as ImageJ saves over 4 GB: one header for all planes
                    yield number, indices, (first.offset, index * first.nbytes)
                elif (page := series[index]) is not None:  # OME may have it in another file
                    yield number, indices, (page.offset, 0)

    def _part(self, planes: list[tuple[int, Plane]], settings: SourceSettings) -> Part | Refusal:
        header, shift = first = planes[0][1]
        page, chosen = page_at(self._tiff, header), settings.channels
        offset, samples = page.dataoffsets[0] + shift, page.samplesperpixel
        if len(planes) == 1 and not (chosen and samples > 1):
            return Part(sum(page.databytecounts), offset, [first, []])
        width, height = page.imagewidth, page.imagelength
        if width * height > settings.max_pixels:  # `read` decodes these before `decode` sees them
            return Status.SKIPPED, f"{width} × {height} pixels (catalog.max_pixels)"
        by_channel = defaultdict(list)
        for channel, plane in planes:
            for sample in range(samples if chosen else 3 if samples >= 3 else 1):
                by_channel[channel, sample].append((*plane, sample))
        channels = list(by_channel.values())
        if chosen and len(channels) > 1:
            numbers = [int(number) for number in chosen.split(",")]
            if max(numbers) > len(channels):
                return Status.FAILED, f"has only {len(channels)} channels; see catalog.channels"
            channels = [channels[number - 1] for number in numbers]
        colours = [[*chain(*channels[colour::3])] for colour in range(min(len(channels), 3))]
        return Part(page.nbytes // samples * max(samples, len(colours)), offset, [first, colours])

    def read(self, part: Part) -> Content:
        import tifffile

        (header, shift), colours = part.address
        page, out = page_at(self._tiff, header), io.BytesIO()
        if not colours:
            return Content(data := page_file(page, shift), hash64(data))
        values = np.stack([reduce(np.fmax, starmap(self._band, each)) for each in colours])
        tags = [page.tags[code].astuple() for code in _KEPT_TAGS if code in page.tags]
        layout = "separate" if len(values) > 1 else None
        greys = "miniswhite" if page.photometric == 0 else "minisblack"
        tifffile.imwrite(out, values, photometric=greys, planarconfig=layout, extratags=tags)
        return Content(out.getvalue(), hash64(values.tobytes()))

    def _band(self, header: int, shift: int, sample: int) -> Any:
        page = open_tiff(io.BytesIO(page_file(page_at(self._tiff, header), shift))).pages.first
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # plane, row, column, sample
        return planes[0, ..., sample] if len(planes) == 1 else planes[sample, ..., 0]
