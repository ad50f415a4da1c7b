"""What a method tells the rest of findling: its stages, and what it adds to pictures and scores.

A subclass imports its modules inside the functions that use them, so that `--help`, and commands
that only read a store, do not wait for them.
"""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from pathlib import Path

    from PIL.Image import Image
    from xarray import Dataset

    from findling.pipeline.output.curves import PurityCoverage
    from findling.pipeline.output.sheet import Row
    from findling.pipeline.snapshot.snapshot import Snapshot
    from findling.stages.instances import Instances
    from findling.stages.protocol import Stage
    from findling.storage_schemas.schemas.encodings import Mask
    from findling.storage_schemas.schemas.spec import Array

Box = tuple[float, float, float, float]


class Method(ABC):
    worker_bytes: ClassVar[float]
    """The memory to allow for each worker."""
    label_score: ClassVar[float]
    """Objects that score at least this are exported and shown by default."""
    ranks_clusters: ClassVar[bool] = False
    """Whether `purity_coverage` returns curves."""
    presets: ClassVar[Mapping[str, Mapping[str, object]]] = {}
    """Sets of settings by name, beside "default"."""
    retired_stages: ClassVar[tuple[str, ...]] = ()
    """Stages of earlier releases, whose folders `clean` deletes once they are superseded."""
    node_boxes: ClassVar[tuple[str, str]] = ("", "")
    """The stage and the array that hold the boxes of the graph's nodes, if there is a graph."""
    commands: ClassVar[str | None] = None
    """The module that adds this method's own commands to the command line."""

    @abstractmethod
    def stages(self) -> tuple[type[Stage], ...]:
        """Return the stages in order.

        They include `Catalog`, one that `reads_images`, and two named "objects" and "categories",
        whose results are the table of objects that all readers use.
        """

    def warm_up(self) -> None:
        """Load what every worker needs, once, before the local ones are forked. Start no thread."""
        from numba.core.registry import cpu_target

        self.stages()
        for library in ("zarr", "scipy.ndimage"):
            importlib.import_module(library)
        cpu_target.target_context.refresh()  # as each process's first kernel would

    def post_stages(self) -> tuple[type[Stage], ...]:
        """Return the stages that other commands add to a finished store."""
        return ()

    def migrate_settings(self, values: Mapping[str, object]) -> Mapping[str, object]:
        """Return a store's settings, keyed "stage.key", as this release understands them."""
        return values

    def machine_settings(self) -> Mapping[str, Callable[[], object]]:
        """Return functions that choose hardware-dependent settings, once, for a new store."""
        return {}

    def decoded(self, image: Dataset) -> Dataset:
        """Return one image's rows of a stage, with the method's own packed features unpacked."""
        return image

    def inspection_rows(self, snapshot: Snapshot, image_id: int, picture: Image) -> Iterable[Row]:
        """Return the rows of pictures that `inspect --image` draws for one image."""
        return ()

    def report_figures(self, snapshot: Snapshot) -> Iterable[tuple[str, Image]]:
        """Return further titled pictures for the gallery."""
        return ()

    def purity_coverage(
        self,
        snapshot: Snapshot,
        truth: Sequence[Path],
        classes: Sequence[str],
        clusters: int,
        count_crowds: bool,
    ) -> PurityCoverage | None:
        """Return the scores of the best `clusters`, if the method ranks its clusters."""
        return None

    def detect(self, snapshot: Snapshot, picture: Image, content: int) -> Instances[Mask] | None:
        """Return a picture's objects as a frozen run would find them; None if it cannot be.

        `content` is the hash of its file.
        """
        return None

    def embed(self, snapshot: Snapshot, picture: Image, box: Box | None) -> Array | None:
        """Embed a `search` query: `box` (x0, y0, x1, y1 in pixels), or else the best object.

        The result is (views, channels), with a row for each view of the query, and no rows if no
        object was found. None means that the method cannot embed a new picture.
        """
        return None
