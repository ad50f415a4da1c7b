"""Embed a search query in the same way as LOD as published embeds its objects."""

import numpy as np
from PIL import Image

from findling.pipeline.method import Box
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.backbone.weights import find_weights
from findling.stages.decoding.blank import is_blank
from findling.stages.lod_paper.affinity import Regions
from findling.stages.lod_paper.features import PaperFeatures
from findling.stages.lod_paper.proposals import seen_boxes
from findling.storage_schemas.errors import FindlingError
from findling.storage_schemas.schemas.backbone import BACKBONE
from findling.storage_schemas.schemas.spec import Array


def paper_query(snapshot: Snapshot, picture: Image.Image, box: Box | None) -> Array:
    """Return the (1, channel) embedding of `box`, or of the whole image if there is no box."""
    features = PaperFeatures(**snapshot.record.settings["features"])
    network = features.networks[0]
    checksum = str(snapshot.table("features", "backbone")[0].read(BACKBONE)[0])
    if not find_weights(network.model).are_called(checksum):
        raise FindlingError("The network's weights have changed.", "Run `findling resume`.")
    if is_blank(picture):
        return np.zeros((1, network.summary_channels))
    seen = features.seen(picture, picture.size)
    edges = np.array([box or (0, 0, *picture.size)])
    boxes = seen_boxes(edges, np.array(picture.size), np.array(seen.size))
    regions = Regions(network.layers(seen)[-1].cells, boxes)
    return network.embed(regions.with_margins().descriptors())
