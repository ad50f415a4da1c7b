"""Makes an instance head from any collection of photographs, with no labels."""

import hashlib
import heapq
import importlib.metadata
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace

from PIL import Image

from findling.pipeline.config import Configuration, configure, flatten
from findling.pipeline.output.files import open_binary_output
from findling.stages.decoding.blank import is_blank
from findling.stages.decoding.images import NotAnImageError, TooLargeError, UndecodableError, decode
from findling.stages.ingest.catalog import Catalog
from findling.stages.lod.features import Features
from findling.stages.sources.fetching import fetch
from findling.stages.sources.listing import list_source
from findling.storage_schemas.errors import FindlingError, UsageError
from findling.storage_schemas.fingerprint import hash64
from findling.storage_schemas.io.locations import Location, absolute

MAX_PHOTOGRAPHS = 1000
MAX_SCENES = 20_000
LONGER_SIDE = 640
_SIGNATURE = re.compile(rb'\A.{8}\{"__metadata__":\{"backbone":', re.DOTALL)


def learn_head(
    source: Location,
    out: Location,
    *,
    scenes: int = 3600,
    seed: int = 0,
    settings: Mapping[str, object] | None = None,
) -> None:
    """Write a file for the setting `features.head`. It runs in this process, on one core.

    It learns from up to 1,000 photographs, and holds about 1 MB for each, and for each scene.
    """
    configuration = configure("lod", flatten(settings or {}), seed)
    if not 10 <= scenes <= MAX_SCENES:
        raise UsageError(f"There cannot be {scenes} scenes.", f"Give 10 to {MAX_SCENES:,}.")
    features = configuration.stage(Features)
    with open_binary_output(out, _SIGNATURE) as file:
        found = list(_pictures(absolute(source, "The source"), configuration))
        if not found:
            raise UsageError(f"No picture in {source} could be read.")
        from findling.stages.lod.training.distillation import TRAINING, distil

        digests, pictures = zip(*found, strict=True)
        teacher = Features().detector()
        student = replace(teacher, model=features.model, checksum=features.weights.checksum)
        head = distil(pictures, teacher, student, scenes, seed)
        provenance = {
            "method": "learn-head",
            "version": importlib.metadata.version("findling"),
            "images": len(pictures),
            "images_sha256": hashlib.sha256(b"".join(sorted(digests))).hexdigest(),
            "seed": seed,
            "scenes": scenes,
            "teacher": teacher.head_checksum,
            "training": asdict(TRAINING),
        }
        file.write(replace(head, provenance=provenance).to_bytes())


def _pictures(source: str, configuration: Configuration) -> Iterator[tuple[bytes, Image.Image]]:
    """Yield the SHA-256 of each usable file, and its picture."""
    limits = configuration.stage(Catalog)
    listing = list_source(source, settings=limits)
    fitting = (file for file in listing.files if file.size <= limits.max_megabytes * 1e6)
    files = heapq.nsmallest(MAX_PHOTOGRAPHS, fitting, key=lambda file: hash64(file.key.encode()))
    for content in fetch(listing.base, files, configuration.run.read_seconds):
        try:
            if isinstance(content, FindlingError):
                raise content
            image = decode(content.data, at_least=LONGER_SIDE, max_pixels=limits.max_pixels).image
        except (NotAnImageError, TooLargeError, UndecodableError):
            continue
        image.thumbnail((LONGER_SIDE, LONGER_SIDE))
        if not is_blank(image):
            yield hashlib.sha256(content.data).digest(), image
