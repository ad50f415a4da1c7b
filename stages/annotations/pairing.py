"""Decides which names, in two lists from different tools, mean the same image."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from urllib.parse import unquote

from findling.stages.decoding.images import IMAGE_SUFFIXES
from findling.storage_schemas.errors import UsageError

_SUFFIXES = IMAGE_SUFFIXES | {".xml", ".txt"}
# Label Studio puts a hash in front of a name, which a date is not, and Roboflow one behind it.
_UPLOAD_MARKS = re.compile(r"^(?!(19|20)\d{6})[0-9a-f]{8}(-|__)|_[a-z]{3,4}\.rf\.[0-9a-z]{20,}$")

_Forms = Callable[[str], Iterable[str]]


def pair_names(left: Sequence[str], right: Sequence[str]) -> dict[int, int]:
    """Return {index in `left`: index in `right`}, one to one. Ambiguity is a `UsageError`.

    Names pair by relative path; then by path without the suffix; then where one such path ends
    with the other; then by a stem that is unique in both lists; then where one is what an export
    or an upload would have made of the other.
    """
    pairs: dict[int, int] = {}

    def links(on_left: _Forms, on_right: _Forms) -> list[tuple[int, int]]:
        """Return the unpaired names that have a form in common."""
        index, taken = defaultdict(list), set(pairs.values())
        free = [i for i in range(len(left)) if i not in pairs]
        for j in (j for j in range(len(right)) if free and j not in taken):
            for form in on_right(right[j]):
                index[form].append(j)
        return [(i, j) for i in free for form in on_left(left[i]) for j in index.get(form, ())]

    def accept(links: Iterable[tuple[int, int]]) -> None:
        back: dict[int, int] = {}
        for i, j in links:
            if pairs.setdefault(i, j) != j:
                raise _ambiguous(left[i], right[pairs[i]], right[j])
            if back.setdefault(j, i) != i:
                raise _ambiguous(right[j], left[back[j]], left[i])

    accept(links(lambda name: [_path(name)], lambda name: [_path(name)]))
    accept(links(_whole, _whole))
    accept(links(_tails, _whole) + links(_whole, _tails))
    by_stem = links(lambda name: [stem(name)], lambda name: [stem(name)])
    shared = {stem(left[i]) for i, _ in by_stem}
    for names in (left, right) if shared else ():  # paired ones too make a stem ambiguous
        first: dict[str, str] = {}
        for name, own in zip(names, map(stem, names), strict=True):
            if own in shared and first.setdefault(own, name) != name:
                raise _ambiguous(own, first[own], name)
    accept(by_stem)
    accept(links(_as_renamed, _renamings) + links(_renamings, _as_renamed))
    return pairs


def forms(name: str) -> set[str]:
    """Two names can pair only if they have one of these in common."""
    return {stem(name), *_as_renamed(name), *_renamings(name)}


def stem(name: str) -> str:
    return _bare_path(name).rpartition("/")[2]


def _path(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")


def _bare_path(name: str) -> str:
    path = unicodedata.normalize("NFKC", _path(name)).casefold()
    path = re.sub(r"(\.tar|\.zip)#", r"\1/", path)  # an archive is like a folder
    head, dot, suffix = path.rpartition(".")
    return head if dot + suffix in _SUFFIXES else path


def _whole(name: str) -> list[str]:
    return [_bare_path(name)]


def _tails(name: str) -> list[str]:
    parts = _bare_path(name).split("/")
    return ["/".join(parts[start:]) for start in range(1, len(parts))]


def _as_renamed(name: str) -> list[str]:
    """Return the stem without an upload's hash; then `*` stands for any punctuation in it."""
    own = unquote(stem(name)).rpartition("/")[2]
    original, is_upload = _UPLOAD_MARKS.subn("", own)
    return [re.sub(r"[\W_]", "*", original) if is_upload else re.sub(r"[^\w.-]", "_", own)]


def _renamings(name: str) -> set[str]:
    """Return what `_as_renamed` would give for an export of this name, or for an upload."""
    path = _bare_path(name)
    uploads = (re.sub(r"[\W_]", "*", each) for each in (path, stem(name)))
    return {re.sub(r"[^\w.-]", "_", path), *uploads}


def _ambiguous(name: str, one: str, other: str) -> UsageError:
    return UsageError(
        f"The image name {name!r} is ambiguous: it could be {one!r} or {other!r}.",
        "Name each image once, by the same relative path in the predictions and the truth.",
    )
