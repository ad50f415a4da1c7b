"""What a method tells the rest of findling: its stages, and what it adds to pictures and scores.

A subclass imports its modules only when they are used, so that `--help`, and commands
that only read a store, do not wait for them.
"""

from __future__ import annotations

import importlib
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from PIL.Image import Image
    from xarray import Dataset

    from findling.pipeline.output.plot import PurityCoverage
    from findling.pipeline.output.sheet import Row
    from findling.pipeline.snapshot.snapshot import Snapshot
    from findling.stages.annotations.records import LabelledImage
    from findling.stages.instances import Instances
    from findling.stages.protocol import Stage
    from findling.storage_schemas.schemas.spec import Array

Box = tuple[float, float, float, float]


def lazy(path: str) -> staticmethod[..., Any]:
    """Return the function "MODULE:NAME", which is imported when it is first called."""
    return staticmethod(lambda *given: pkgutil.resolve_name(path)(*given))


class Method(ABC):
    worker_bytes: ClassVar[float]
    """The memory to allow for each worker."""
    label_score: ClassVar[float]
    """Objects that score at least this are exported and shown by default."""
    presets: ClassVar[Mapping[str, Mapping[str, object]]] = {}
    """Sets of settings by name, beside "default"."""
    retired_stages: ClassVar[tuple[str, ...]] = ()
    """Stages of earlier releases, whose folders `clean` deletes once they are superseded."""
    node_boxes: ClassVar[tuple[str, str]] = ("", "")
    """The stage and the array that hold the boxes of the graph's nodes, if there is a graph."""
    commands: ClassVar[str | None] = None
    """The module that adds this method's own commands to the command line."""

    # Optional hooks. Give them with `lazy`.
    inspection_rows: Callable[[Snapshot, int, Image], Iterable[Row]] | None = None
    """The rows of pictures that `inspect --image` draws, given an image's id and picture."""
    report_figures: Callable[[Snapshot], Iterable[tuple[str, Image]]] | None = None
    """Further titled pictures for the gallery."""
    purity_coverage: Callable[[Snapshot, Sequence[LabelledImage], int], PurityCoverage] | None = (
        None
    )
    """The scores of so many of the best clusters, if the method ranks its clusters."""
    detect: Callable[[Snapshot, Image, int], Instances] | None = None
    """A picture's objects as a frozen run would find them, given the hash of its file too."""
    embed: Callable[[Snapshot, Image, Box | None], Array] | None = None
    """A `search` query as (views, channels): a box in pixels, or else the best object, if any."""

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
