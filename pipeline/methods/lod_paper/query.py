"""Embeds a search query for LOD as published."""

from PIL.Image import Image

from findling.pipeline.method import Box
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.lod_paper.features import PaperFeatures
from findling.storage_schemas.schemas.common import BACKBONE
from findling.storage_schemas.schemas.spec import Array


def paper_query(snapshot: Snapshot, picture: Image, box: Box | None) -> Array:
    features = PaperFeatures(**snapshot.record.settings["features"])
    checksum = str(snapshot.table("features", "backbone")[0].read(BACKBONE)[0])
    return features.embed_query(picture, box or (0, 0, *picture.size), checksum)
