"""The `teach` function."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from findling.pipeline.config import configure, recorded_settings
from findling.pipeline.methods.lod.user_labels import with_files
from findling.pipeline.operations.discover import choose_placement
from findling.pipeline.options import ClusterOptions, takes_options
from findling.pipeline.progress import LogObserver
from findling.pipeline.runner.launch import launch
from findling.pipeline.snapshot.name_changes import names_for
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.lod.teaching.labels import KeepLabels, Labels
from findling.storage_schemas.errors import FindlingError, UsageError
from findling.storage_schemas.io.locations import Location
from findling.storage_schemas.schemas.lod import HELD_BACK
from findling.storage_schemas.store import Store
from findling.storage_schemas.tables import Table
from findling.storage_schemas.units import TaskOutput

ENOUGH_BOXES, GOOD_ENOUGH = 5, 60
"""A class needs more examples if fewer of its boxes could be held back, or it scores less."""


@dataclass(frozen=True)
class TaughtClass:
    """The scores are in percent, and of labels that the models had not seen."""

    name: str
    category: int
    boxes: int
    """The user's own."""
    held_back: int
    right: float | None
    """The share of the held-back boxes that were found, and given this class."""
    ap50: float | None
    """None without two fully labelled images, since wrong objects cannot then be counted."""
    needs_more: bool


@takes_options
def teach(
    store: Location,
    labels: Location | Sequence[Location] = (),
    *,
    partial: bool = False,
    forget: bool = False,
    **options: Unpack[ClusterOptions],
) -> list[TaughtClass]:
    """Learn from `labels`, bring the store's objects up to date, and say how each class does.

    `labels` are anything that `evaluate` reads as truth, or the gallery's saved file. They add to
    those that the store has. An image counts as fully labelled for their classes, unless they are
    `partial`. With `forget`, the earlier labels go, so alone it returns to discovery.
    """
    given = [labels] if isinstance(labels, str | os.PathLike) else labels
    paths = [Path(each).expanduser() for each in given]
    if not paths and not forget:
        raise UsageError("There is nothing to teach.", "Give --labels, or --forget.")
    snapshot = Snapshot.of(store)
    record, output = snapshot.record, Labels().to_output()
    if record.method != "lod":
        cause = f"A store of --method {record.method} cannot be taught."
        raise UsageError(cause, "Make one with the default method.")
    stored = None if forget else _stored_labels(snapshot.store)
    if paths:
        before = Labels.read(stored[0]) if stored else Labels()
        output = with_files(snapshot, before, paths, partial).to_output()

    def replacing(current: Table | None) -> TaskOutput:
        if stored and current and current.record.digest != stored.record.digest:
            raise FindlingError(f"{snapshot.store.url} changed meanwhile.", "Teach it again.")
        return output

    launch(
        record.source,
        Store.at(store),
        configure(record.method, recorded_settings(record)),
        choose_placement(options),
        options["observer"] or LogObserver(),
        command="teach",
        given={KeepLabels.name: replacing},
    )
    return _taught_classes(Snapshot.of(store))


def _stored_labels(store: Store) -> Table | None:
    """They outlast an interrupted run, whose record may not have reached them."""
    for holder in (store, store.backup):
        manifest = holder.find_manifest(KeepLabels().planned())
        if manifest and not holder.table(manifest)[0].damage():
            return holder.table(manifest)
    return None


def _taught_classes(snapshot: Snapshot) -> list[TaughtClass]:
    names, classes = names_for(snapshot, None).names, []
    rows = snapshot.table("classes").read(HELD_BACK).tolist() if names else []
    for (category, name), (boxes, tried, right, ap50) in zip(names.items(), rows, strict=True):
        scores = (right if tried else None, ap50 if ap50 >= 0 else None)
        is_weak = any(score is not None and score < GOOD_ENOUGH for score in scores)
        needs_more = is_weak or (boxes > 0 and tried < ENOUGH_BOXES)
        classes.append(TaughtClass(name, category, int(boxes), int(tried), *scores, needs_more))
    return classes
