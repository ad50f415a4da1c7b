"""Decides which names, in two lists from different tools, mean the same image."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from findling.stages.decoding.images import IMAGE_SUFFIXES
from findling.storage_schemas.errors import UsageError

_SUFFIXES = IMAGE_SUFFIXES | {".xml", ".txt"}


def pair_names(left: Sequence[str], right: Sequence[str]) -> dict[int, int]:
    """Return {index in `left`: index in `right`}, one to one. Ambiguity is a `UsageError`.

    Names pair by relative path; then by path without the suffix; then where one such path ends
    with the other; then by a stem that is unique in both lists.
    """
    pairs: dict[int, int] = {}

    def unpaired() -> tuple[list[int], list[int]]:
        taken = set(pairs.values())
        return (
            [i for i in range(len(left)) if i not in pairs],
            [j for j in range(len(right)) if j not in taken],
        )

    def accept(links: Iterable[tuple[int, int]]) -> None:
        back: dict[int, int] = {}
        for i, j in links:
            if pairs.setdefault(i, j) != j:
                raise _ambiguous(left[i], right[pairs[i]], right[j])
            if back.setdefault(j, i) != i:
                raise _ambiguous(right[j], left[back[j]], left[i])

    for normalise in (_path, _bare_path):
        lefts, rights = unpaired()
        index = _index(right, rights, normalise)
        accept((i, j) for i in lefts for j in index.get(normalise(left[i]), ()))

    lefts, rights = unpaired()
    left_index, right_index = _index(left, lefts, _bare_path), _index(right, rights, _bare_path)
    accept(
        [(i, j) for i in lefts for tail in _tails(left[i]) for j in right_index.get(tail, ())]
        + [(i, j) for j in rights for tail in _tails(right[j]) for i in left_index.get(tail, ())]
    )

    # Paired names are indexed too, because a stem that they share is not unique.
    lefts, rights = unpaired()
    left_index, right_index = (_index(names, range(len(names)), stem) for names in (left, right))
    shared = sorted({stem(left[i]) for i in lefts} & {stem(right[j]) for j in rights})
    for name in shared:
        for names, same in ((left, left_index[name]), (right, right_index[name])):
            if len(same) > 1:
                raise _ambiguous(name, names[same[0]], names[same[1]])
        pairs[left_index[name][0]] = right_index[name][0]
    return pairs


def stem(name: str) -> str:
    return _bare_path(name).rpartition("/")[2]


def _path(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")


def _bare_path(name: str) -> str:
    path = unicodedata.normalize("NFKC", _path(name)).casefold()
    head, dot, suffix = path.rpartition(".")
    return head if dot + suffix in _SUFFIXES else path


def _tails(name: str) -> list[str]:
    parts = _bare_path(name).split("/")
    return ["/".join(parts[start:]) for start in range(1, len(parts))]


def _index(
    names: Sequence[str], chosen: Iterable[int], normalise: Callable[[str], str]
) -> dict[str, list[int]]:
    index = defaultdict(list)
    for position in chosen:
        index[normalise(names[position])].append(position)
    return index


def _ambiguous(name: str, one: str, other: str) -> UsageError:
    return UsageError(
        f"The image name {name!r} is ambiguous: it could be {one!r} or {other!r}.",
        "Name each image once, by the same relative path in the predictions and the truth.",
    )
