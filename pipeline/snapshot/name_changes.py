"""What has become of the categories in a names file since it was saved."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from findling.pipeline.progress import log
from findling.pipeline.snapshot.names import Names, read_names
from findling.pipeline.snapshot.objects import UNCATEGORISED
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.categories.id_registry import NOTABLE_SHARE, IdRegistry, Move
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.io.locations import Location
from findling.storage_schemas.schemas.categories import CLASS_ID, CLASS_NAME


def read_registry(snapshot: Snapshot) -> IdRegistry:
    return IdRegistry.read(snapshot.table("categories", "ledger")[0])


def revisions(snapshot: Snapshot) -> list[str]:
    """Return each "revision" that a names file for this store may give; the present one is last."""
    return list(map(_as_text, read_registry(snapshot).revisions))


def names_for(snapshot: Snapshot, location: Location | None) -> Names:
    """Lay a names file over the taught names. Warn of what is no longer as it was named."""
    names, taught = read_names(location), {}
    if "labels" in snapshot.finished and (labels := snapshot.table("labels")).total("classes"):
        taught = dict(zip(*(labels.read(s).tolist() for s in (CLASS_ID, CLASS_NAME)), strict=True))
    # This also refuses a file from another store.
    warnings = [] if location is None else list(changes(read_registry(snapshot), names))
    if taught:
        own = {each: names.names.get(each, name) for each, name in taught.items()}
        lost = {name for each, name in names.names.items() if each not in names.drop}
        said = "In the names file, {} is of a category that the taught classes have replaced."
        warnings = [said.format(name) for name in sorted(lost - set(own.values()))]
        names = replace(names, names=own, drop=names.drop.intersection(own), is_taught=True)
    for warning in warnings:
        log.warning("%s", warning)
    return names


def changes(registry: IdRegistry, names: Names) -> Iterator[str]:
    """Yield a warning for each named or dropped category that has vanished, split or merged.

    Changes count from the file's revision, or from the store's first if the file gives none.
    """
    history = {_as_text(each): index for index, each in enumerate(registry.revisions)}
    if names.revision and names.revision not in history:
        raise UsageError(
            "The names file was saved from another store, or from one since deleted and made "
            "again. Here the same ids may be other objects.",
            'Name them in this store\'s gallery. To apply the file anyway, delete its "revision".',
        )
    moves = registry.moves_since(history.get(names.revision, 0))
    live = {UNCATEGORISED, *registry.ids.tolist()}

    def label(category: int) -> str | None:
        return None if category in names.drop else names.name(category)

    def describe(category: int) -> str:
        given = "dropped" if category in names.drop else names.names.get(category)
        plain = "the uncategorised" if category == UNCATEGORISED else f"category {category}"
        return f"{plain} ({given})" if given else plain

    def listed(categories: Collection[int]) -> str:
        return ", ".join(map(describe, sorted(categories)))

    for category in sorted({*names.names, *names.drop}):
        subject = f"In the names file, {describe(category)}"
        successors = _successors(category, moves) & live
        split_into = {each for each in successors if label(each) != label(category)}
        joined = (f for _, f in moves if f.target == category and f.of_target >= NOTABLE_SHARE)
        merged_from = {flow.source for flow in joined if label(flow.source) != label(category)}
        if category >= registry.next_id:
            yield f"{subject} has never been in this store."
        elif category not in live:
            where = f" Its objects are now in {listed(successors)}." if successors else ""
            yield f"{subject} has vanished.{where}"
        else:
            if split_into:
                yield f"{subject} has split. Some of its objects are now in {listed(split_into)}."
            if merged_from:
                yield f"{subject} has taken in many objects of {listed(merged_from)}."


def _successors(category: int, moves: Sequence[Move]) -> set[int]:
    """Return the categories that a notable share of this one's objects have since moved to."""
    reached = {category}
    for _, together in groupby(moves, key=lambda move: move.revision):
        followed = reached - {UNCATEGORISED} | {category}
        reached |= {
            flow.target
            for _, flow in together
            if flow.source in followed and flow.of_source >= NOTABLE_SHARE
        }
    return reached - {category}


def _as_text(number: int) -> str:
    return f"{number:012x}"
