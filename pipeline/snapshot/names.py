"""The names file, which names, merges and drops categories.

    {"names": {"3": "dog", "7": "dog"}, "drop": [9]}

Keys are category ids, and -1 is the uncategorised. Categories with the same name become one, those
not mentioned keep their default name, and dropping wins over naming. The gallery adds "revision",
which identifies the store, and the state of its categories, that the ids refer to.
"""

import json
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from findling.pipeline.snapshot.objects import UNCATEGORISED, FoundImage, category_name
from findling.storage_schemas.errors import StorageError, UsageError
from findling.storage_schemas.io.files import explained, filesystem
from findling.storage_schemas.io.locations import Location, absolute

MAX_BYTES = 10_000_000
MAX_NAME_LENGTH = 200

_REMEDY = 'Save it from the gallery, or write {"names": {"3": "dog"}, "drop": [9]}.'
_ID = re.compile(r"(?:category )?(-1|\+?\d{1,9})(?:\.0+)?", re.ASCII)


@dataclass(frozen=True)
class Names:
    """`Names()` changes nothing."""

    names: Mapping[int, str] = field(default_factory=dict)
    drop: frozenset[int] = frozenset()
    revision: str = ""

    def name(self, category: int) -> str:
        return self.names.get(category) or category_name(category)

    def merged(self, category: int) -> int:
        """Return the lowest id among the kept categories that have this one's name."""
        return self._lowest.get(self.name(category), category)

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
    opened, path = filesystem(address, patient=False)
    try:
        with explained("read", address):
            data = opened.cat_file(path, start=0, end=MAX_BYTES + 1)
    except FileNotFoundError:
        raise UsageError(f"There is no names file {address}.", "Check --names.") from None
    except StorageError as error:
        raise error.at_start() from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"{address} is over the 10 MB limit for a names file.", "Check --names.")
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
    revision = ""
    for key, value in content:
        part = key.strip().lower()
        if part == "revision":
            revision = str(value or "").strip().lower()
            continue
        if part not in ("names", "drop"):
            raise ValueError(f'it has {key[:80]!r}, which is neither "names" nor "drop"')
        if value is None:
            continue
        if part == "drop":
            drop.update(map(_category, value if isinstance(value, list) else [value]))
        elif isinstance(value, tuple):
            for category, name in ((_category(each), _name(text)) for each, text in value):
                if name and names.setdefault(category, name) != name:
                    raise ValueError(f"{category} is named both {names[category]!r} and {name!r}")
        else:
            raise ValueError('"names" does not map ids to names')
    return Names(names, frozenset(drop), revision)


def _as_id(value: object) -> int | None:
    text = str(value).strip().lower()
    if text == category_name(UNCATEGORISED):
        return UNCATEGORISED
    return int(match[1]) if (match := _ID.fullmatch(text)) else None


def _category(value: object) -> int:
    if (category := _as_id(value)) is None:
        raise ValueError(f"{str(value)[:80]!r} is not a category's id")
    return category


def _name(value: object) -> str:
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
