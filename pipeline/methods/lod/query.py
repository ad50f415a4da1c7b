"""Embeds a picture's best object, or a box of it, as the default method embeds its objects."""

from dataclasses import replace

import numpy as np
from PIL import Image

from findling.pipeline.config import configure, recorded_settings
from findling.pipeline.method import Box
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.decoding.blank import is_blank
from findling.stages.lod.calibration import Scorer
from findling.stages.lod.candidates import Candidates, CloserLook, crop_shares, with_crops
from findling.stages.lod.detector import Detector, Picture
from findling.stages.lod.features import Features, WholeImageExtractor
from findling.stages.lod.links import nodes_of
from findling.stages.lod.objects import Objects
from findling.stages.lod.pyramid import Scale
from findling.stages.lod.scale import read_scale
from findling.stages.lod.stored import unpack_candidates
from findling.stages.lod.tiles import Size, Window, windows
from findling.stages.lod.tuning import tuned_head
from findling.storage_schemas.schemas.backbone import BACKBONE
from findling.storage_schemas.schemas.common import GEOMETRY
from findling.storage_schemas.schemas.spec import Array


def lod_query(snapshot: Snapshot, image: Image.Image, box: Box | None) -> Array:
    stages = configure("lod", recorded_settings(snapshot.record)).stages
    features = next(stage for stage in stages if isinstance(stage, Features))
    # For one picture, PyTorch would take longer to load than ONNX takes to answer. With the
    # store's checksum, other weights under the same name are refused.
    checksum = str(snapshot.table("features", "backbone")[0].read(BACKBONE)[0])
    detector = replace(features.detector(), backend="onnx", checksum=checksum)
    picture = Picture(image, image.size)
    if is_blank(image):
        return np.zeros((0, detector.channels))
    # A store of release 0.1.0 has neither tiles nor crops.
    scale = read_scale(snapshot.table("scale")) if "scale" in snapshot.finished else None
    if box is not None:
        return _embed_box(detector, picture, np.array([box]), scale)
    whole = unpack_candidates(WholeImageExtractor(detector).extract(image, image.size))
    if scale is None:
        return whole.embeddings[:1]
    detector = replace(detector, tuned_head=tuned_head(snapshot.table("tuning")))
    found = CloserLook(detector, scale, Candidates().max_objects).look(whole, picture)
    found = {**found, GEOMETRY: np.array([*image.size, 1])}
    scores = Scorer.read(snapshot.table("calibration")[0]).scores_of_new(nodes_of(found))
    return Objects().select(found, scores).embeddings[:1]


def _embed_box(detector: Detector, picture: Picture, box: Array, scale: Scale | None) -> Array:
    window = _tile_around(box[0], picture.size, scale.depth_of(picture.size) if scale else 0)
    tokens = detector.tokens(picture, window)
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
