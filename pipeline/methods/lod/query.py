"""Finds the objects of one picture, or embeds a box of it, with a store's models."""

from dataclasses import replace

import numpy as np
from PIL import Image

from findling.pipeline.config import Configuration, configure, recorded_settings
from findling.pipeline.method import Box
from findling.pipeline.snapshot.names import read_registry
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.categories.clustering import Groups
from findling.stages.decoding.blank import is_blank
from findling.stages.instances import Instances
from findling.stages.lod.candidates import Candidates, CloserLook, crop_shares, with_crops
from findling.stages.lod.detector import Detector, Picture
from findling.stages.lod.features import Features, WholeImageExtractor
from findling.stages.lod.objects import Models, Objects
from findling.stages.lod.pyramid import Scale
from findling.stages.lod.stored import unpack_candidates
from findling.stages.lod.tiles import Size, Window, windows
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.schemas.categories import GROUP_CENTRES, GROUP_REACH
from findling.storage_schemas.schemas.common import BACKBONE, GEOMETRY, HASHES
from findling.storage_schemas.schemas.spec import Array


def lod_objects(snapshot: Snapshot, image: Image.Image, content: int) -> Instances:
    if "classes" not in snapshot.finished:
        cause = f"{snapshot.store.url} was made by an earlier release, with other models."
        raise UsageError(cause, "Run `findling resume --no-frozen` first.")
    configuration = configure("lod", recorded_settings(snapshot.record))
    detector, selecting = _detector(snapshot, configuration), configuration.stage(Objects)
    whole = WholeImageExtractor(detector).extract(image, image.size)
    closer = CloserLook.of(snapshot.table, detector, configuration.stage(Candidates).max_objects)
    seen = closer.look(unpack_candidates(whole), Picture(image, image.size))
    about = {GEOMETRY: np.array([*image.size, 1]), HASHES: np.array([0, content], np.uint64)}
    found = Models.of(snapshot.table).objects(selecting, {**whole, **seen, **about})
    if snapshot.table("classes"):
        return found
    centres = snapshot.table("categories", "centres")
    groups = Groups(centres.read(GROUP_CENTRES), centres.read(GROUP_REACH)).assign(found.embeddings)
    return replace(found, categories=np.append(read_registry(snapshot).ids, -1)[groups])


def lod_query(snapshot: Snapshot, image: Image.Image, box: Box | None) -> Array:
    is_current, blank = "classes" in snapshot.finished, is_blank(image)
    if is_current and box is None and not blank:
        return lod_objects(snapshot, image, 0).embeddings[:1]
    detector = _detector(snapshot, configure("lod", recorded_settings(snapshot.record)))
    if blank:
        return np.zeros((0, detector.channels))
    if box is not None:
        # A store of release 0.1.0 has neither tiles nor crops.
        scale = CloserLook.of(snapshot.table, detector, 0).scale if is_current else None
        return _embed_box(detector, Picture(image, image.size), np.array([box]), scale)
    whole = WholeImageExtractor(detector).extract(image, image.size)
    return unpack_candidates(whole).embeddings[:1]


def _detector(snapshot: Snapshot, configuration: Configuration) -> Detector:
    # For one picture, PyTorch would take longer to load than ONNX takes to answer. With the
    # store's checksum, other weights under the same name are refused.
    checksum = str(snapshot.table("features", "backbone")[0].read(BACKBONE)[0])
    return replace(configuration.stage(Features).detector(), backend="onnx", checksum=checksum)


def _embed_box(detector: Detector, picture: Picture, box: Array, scale: Scale | None) -> Array:
    window = _tile_around(box[0], picture.size, scale.depth_of(picture.size) if scale else 0)
    output = detector.pass_over(picture, window)
    tokens = output.tokens.reshape(*output.grid, -1)
    x0, y0, x1, y1 = (box[0] - window[:2] * 2) / np.tile(np.subtract(window[2:], window[:2]), 2)
    down, across = _arch(y0, y1, tokens.shape[0]), _arch(x0, x1, tokens.shape[1])
    pooled = np.einsum("y,x,yxc->c", down, across, tokens)[None]
    if scale is None or not crop_shares(box, picture.size).any():
        return np.asarray(pooled)
    return with_crops(pooled, detector.embed_crops(picture, box), box, picture.size)


def _tile_around(box: Array, size: Size, depth: int) -> Window:
    """Return the smallest tile that holds the box with room to spare, or else the picture."""
    reach = (box[2:] - box[:2]) / 2
    roomy = (box + np.hstack([-reach, reach])).clip(0, size * 2)
    tiles = (tile for level in range(depth, -1, -1) for tile in windows(size, level))
    holding = (t for t in tiles if (roomy[:2] >= t[:2]).all() and (roomy[2:] <= t[2:]).all())
    return next(holding, (0, 0, *size))


def _arch(start: float, stop: float, patches: int) -> Array:
    """Return each patch's part of an arch over the range, since a box's rim is mostly ground."""
    edges = (np.linspace(0, 1, patches + 1) - start) / (stop - start)
    return np.asarray(-np.diff(np.cos(np.pi * edges.clip(0, 1))))
