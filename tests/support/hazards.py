"""A method for which images of certain widths are poison: they kill, hang or fail a worker."""

import os
import signal
import time
from typing import ClassVar

import numpy as np

from findling.pipeline.method import Method
from findling.stages.ingest.catalog import Catalog
from findling.stages.protocol import Stage
from findling.storage_schemas.schemas.spec import ArraySpec

WIDTH = ArraySpec("width", "int32", ("image",), "The image's width.")
KILLS, HANGS, RAISES = 31, 32, 33  # widths


class _Extractor:
    shorter_side = 16

    def extract(self, image, full_size):
        if image.width == KILLS:
            os.kill(os.getpid(), signal.SIGKILL)
        if image.width == HANGS:
            time.sleep(600)
        if image.width == RAISES:
            raise ArithmeticError("a bug")
        return {WIDTH: np.array(image.width)}

    def blank(self):
        return {WIDTH: np.array(0)}


class Widths(Stage):
    name: ClassVar = "widths"
    version: ClassVar = 1
    inputs: ClassVar = ("catalog",)
    reads_images: ClassVar[bool] = True
    outputs: ClassVar = (WIDTH,)

    def run(self, ctx):
        return ctx.map_images(_Extractor())


class Hazards(Method):
    worker_bytes, label_score = 5e8, 0.5

    def stages(self):
        return Catalog, Widths
