"""The names file, which names, merges and drops categories, and corrects single objects.

    {"names": {"3": "dog", "7": "dog"}, "drop": [9]}

Keys are category ids, and -1 is the uncategorised. Categories with the same name become one, those
not mentioned keep their default name, and dropping wins over naming. The gallery adds "revision",
which identifies the store, and the state of its categories, that the ids refer to, and
"objects", a list of `Edit`.
"""

import json
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby

from findling.pipeline.progress import log
from findling.pipeline.snapshot.objects import UNCATEGORISED, FoundImage, category_name
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.categories.id_registry import NOTABLE_SHARE, IdRegistry, Move
from findling.storage_schemas.errors import StorageError, UsageError
from findling.storage_schemas.io.files import Files
from findling.storage_schemas.io.locations import Location, absolute
from findling.storage_schemas.schemas.categories import CLASS_ID, CLASS_NAME

MAX_BYTES = 50_000_000
MAX_NAME_LENGTH = 200

_REMEDY = 'Save it from the gallery, or write {"names": {"3": "dog"}, "drop": [9]}.'
_FAR = 1e9
_ID = re.compile(r"(?:category )?(-1|\+?\d{1,9})(?:\.0+)?", re.ASCII)

Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class Edit:
    """A correction to one object. It holds no id, since ids move as a store learns or grows."""

    key: str
    content: int | None
    """The hash of the image's file, by which it is found even under another key."""
    was: Box | None
    """The box of the object that was found; None for a drawn box."""
    box: Box | None
    """The right box; None for a rejected object."""
    name: str


@dataclass(frozen=True)
class Names:
    """`Names()` changes nothing."""

    names: Mapping[int, str] = field(default_factory=dict)
    drop: frozenset[int] = frozenset()
    revision: str = ""
    edits: tuple[Edit, ...] = ()
    is_taught: bool = False
    """If so, the store has no categories but those in `names`."""

    def name(self, category: int) -> str:
        return self.names.get(category) or category_name(category)

    def merged(self, category: int) -> int:
        """Return the lowest id among the kept categories that have this one's name."""
        return self._lowest.get(self.name(category), category)

    def category(self, name: str) -> int | None:
        """Return the lowest id among the kept categories that have this name, if any does."""
        own = _as_id(name)
        is_default = own is not None and own not in self.drop and self.name(own) == name
        return self._lowest.get(name, own if is_default else None)

    def apply(self, image: FoundImage) -> FoundImage:
        """Return the image without its dropped objects, and the rest in their merged categories."""
        kept = (found for found in image.objects if found.category not in self.drop)
        objects = (replace(found, category=self.merged(found.category)) for found in kept)
        return replace(image, objects=tuple(objects))

    @cached_property
    def _lowest(self) -> dict[str, int]:
        # Calling a category "category 5" merges it with that one.
        by_default_name = {_as_id(name) for name in self.names.values()}
        involved = {*self.names, *(each for each in by_default_name if each is not None)}
        return {self.name(each): each for each in sorted(involved - self.drop, reverse=True)}


def read_names(location: Location | None) -> Names:
    """Return the names file at a path or URL; for None, the default names."""
    if location is None:
        return Names()
    address = absolute(location, "The names file")
    try:
        data = Files(address, patient=False).read("", 0, MAX_BYTES + 1)
    except StorageError as error:
        raise error.at_start() from None
    if data is None:
        raise UsageError(f"There is no names file {address}.", "Check --names.")
    if len(data) > MAX_BYTES:
        raise UsageError(f"{address} is over the 50 MB limit for a names file.", "Check --names.")
    try:
        # As pairs, since a dict would hide an id that is given twice.
        return _parse(json.loads(data, object_pairs_hook=tuple))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{address} is not a names file: {error}.", _REMEDY) from None


def _parse(content: object) -> Names:
    if not isinstance(content, tuple):
        raise ValueError("it is not a JSON object")
    names: dict[int, str] = {}
    drop: set[int] = set()
    edits: list[Edit] = []
    revision = ""
    for key, value in content:
        part = key.strip().lower()
        if part not in ("names", "drop", "objects", "revision"):
            raise ValueError(f'it has {key[:80]!r}, which is not "names", "drop" or "objects"')
        if value is None:
            continue
        listed = value if isinstance(value, list) else [value]
        if part == "revision":
            revision = str(value or "").strip().lower()
        elif part == "drop":
            drop.update(map(_category, listed))
        elif part == "objects":
            edits += (_edit(entry, number) for number, entry in enumerate(listed, 1))
        elif isinstance(value, tuple):
            for category, name in ((_category(each), checked_name(text)) for each, text in value):
                if name and names.setdefault(category, name) != name:
                    raise ValueError(f"{category} is named both {names[category]!r} and {name!r}")
        else:
            raise ValueError('"names" does not map ids to names')
    return Names(names, frozenset(drop), revision, tuple(edits))


def _edit(entry: object, number: int) -> Edit:
    subject = f'entry {number} of "objects"'
    given = {key.strip().lower(): each for key, each in entry} if isinstance(entry, tuple) else {}
    if not {"key", "box"} <= given.keys() <= {"key", "content", "was", "box", "name"}:
        raise ValueError(f'{subject} needs "key" and "box", and may add "content", "was", "name"')
    key, content = given["key"], given.get("content")
    if not isinstance(key, str) or (content and not re.fullmatch("[0-9a-fA-F]{16}", str(content))):
        raise ValueError(f'{subject} needs a path as "key", and 16 hex digits as any "content"')
    was, box = (_box(given.get(part), subject) for part in ("was", "box"))
    name = checked_name(given.get("name"))
    if not (name if box else was):
        raise ValueError(f'{subject} needs a "box" with a "name", or "was" with a null "box"')
    return Edit(key, int(str(content), 16) if content else None, was, box, name)


def _box(value: object, subject: str) -> Box | None:
    if value is None:
        return None
    if isinstance(value, list) and len(value) == 4 and {*map(type, value)} <= {int, float}:
        x0, y0, x1, y1 = value
        if -_FAR < x0 < x1 < _FAR and -_FAR < y0 < y1 < _FAR:  # also false for NaN
            return float(x0), float(y0), float(x1), float(y1)
    raise ValueError(f"{subject} has {str(value)[:80]}, which is not a box [x0, y0, x1, y1]")


def _as_id(value: object) -> int | None:
    text = str(value).strip().lower()
    if text == category_name(UNCATEGORISED):
        return UNCATEGORISED
    return int(match[1]) if (match := _ID.fullmatch(text)) else None


def _category(value: object) -> int:
    if (category := _as_id(value)) is None:
        raise ValueError(f"{str(value)[:80]!r} is not a category's id")
    return category


def checked_name(value: object) -> str:
    """Normalise whitespace and Unicode (NFC), so that names which look alike are equal."""
    if value is None:
        return ""
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError(f"the name {str(value)[:80]} is not text in quotes")
    name = unicodedata.normalize("NFC", " ".join(str(value).split()))
    if len(name) > MAX_NAME_LENGTH:
        raise ValueError(f"the name {name[:40]!r}… is over {MAX_NAME_LENGTH} characters")
    if any(unicodedata.category(c) in ("Cc", "Cs") or c in "\ufffe\uffff" for c in name):
        raise ValueError(f"the name {name!r} holds a control character")
    return name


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
