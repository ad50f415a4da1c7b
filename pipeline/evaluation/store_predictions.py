"""Turns the objects of a store into predictions that can be scored."""

from dataclasses import replace
from functools import partial

import numpy as np
from pycocotools import mask as coco_mask

from findling.pipeline.exports.labels import labels_of
from findling.pipeline.snapshot.names import Names
from findling.pipeline.snapshot.objects import UNCATEGORISED, FoundImage, FoundObject, category_name
from findling.stages.annotations.masks import LazyMask, Rle, encode_rle
from findling.stages.annotations.records import PredictedImage


def as_prediction(image: FoundImage, names: Names, with_masks: bool) -> PredictedImage:
    named = [names.name(found.category) for found in image.objects]
    return PredictedImage.ranked(
        image.key,
        [found.box for found in image.objects],
        [found.score for found in image.objects],
        [None if name == category_name(UNCATEGORISED) else name for name in named],
        [_lazy_mask(found) if with_masks else None for found in image.objects],
        size=(image.width, image.height),
    )


def _lazy_mask(found: FoundObject) -> LazyMask | None:
    if found.box_mask is None:
        return None
    # A store has millions of objects, so keep only the box and the compressed mask of each.
    bare = replace(found, embedding=np.zeros(0, np.float32), box_mask=None)
    return partial(_draw, bare, encode_rle(found.box_mask))


def _draw(found: FoundObject, rle: Rle, width: int, height: int) -> Rle:
    found = replace(found, box_mask=coco_mask.decode(rle) > 0)
    # As exports do, draw only the box: a large image may have thousands of objects.
    for label in labels_of(FoundImage(0, "", width, height, (found,)), Names()):
        return label.run_lengths()[0]
    return encode_rle(np.zeros((height, width), bool))
