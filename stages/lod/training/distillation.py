"""Adapts the built-in head to another backbone, by what it finds in some photographs."""

import logging
from collections.abc import Sequence
from itertools import chain

import numpy as np
from PIL import Image

from findling.stages.lod.detector import Detector, Picture
from findling.stages.lod.head.model import Head
from findling.stages.lod.training import self_training
from findling.stages.lod.training.examples import LEVELS, FeatureScaler
from findling.stages.lod.training.scenes import Scene
from findling.stages.lod.training.training import TrainingSettings, train
from findling.storage_schemas.errors import UsageError

TRAINING = TrainingSettings(epochs=2, learning_rate=1e-3)
TYPICAL_CONFIDENCE = 0.5
STITCHED_PICTURES, RIDGE = 100, 0.01


def distil(
    pictures: Sequence[Image.Image], teacher: Detector, student: Detector, scenes: int, seed: int
) -> Head:
    """Return a head for the student's backbone."""
    logging.getLogger("findling").info("Learning from %d photographs.", len(pictures))
    views = (teacher.training_view(Picture(one, one.size), (0, 0, *one.size)) for one in pictures)
    tiles = (self_training.ScoredTile(*view) for view in views)
    labelled = [self_training.label_tile(tile, TYPICAL_CONFIDENCE) for tile in tiles]
    if not any(each.cut_outs for each in labelled):
        cause = "No photograph has an object that stands clear of its background."
        raise UsageError(cause, "Give some hundreds of ordinary photographs.")
    scaler = FeatureScaler.fit(student.forward(each, 19, 25).layers for each in pictures[:40])
    plain = (Scene(each.image, np.array(each.labels)) for each in labelled)
    every = chain(plain, self_training.collection_scenes(labelled, scenes, seed))
    examples = list(self_training.scene_examples(every, student.forward, scaler))

    # Model stitching (Lenc and Vedaldi 2015): a new first layer gives what the teacher's does.
    tensors, products, wanted = teacher.loaded_head.tensors, np.zeros(()), np.zeros(())
    for photo, example in zip(labelled[:STITCHED_PICTURES], examples, strict=False):
        own = example.features.reshape(-1, len(scaler.mean)) / LEVELS
        own = np.pad(own, ((0, 0), (0, 1)), constant_values=1)
        theirs = teacher.forward(photo.image, *example.targets.grid).layers.reshape(len(own), -1)
        products = products + own.T @ own + RIDGE * len(own) * np.eye(own.shape[1])
        wanted = wanted + own.T @ (theirs @ tensors["layers.weight"].T + tensors["layers.bias"])
    *weight, bias = np.linalg.solve(products, wanted).astype(np.float32)
    start = scaler.for_raw(tensors | {"layers.weight": np.transpose(weight), "layers.bias": bias})
    return train(Head(student.checksum, start), examples, scaler, TRAINING, seed)
