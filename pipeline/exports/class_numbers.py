"""Assigns class numbers, which must stay stable because a trained model depends on them.

They follow from the category ids and the names file, never from which categories have objects now.
When an export replaces an earlier one, the earlier names keep their numbers.
"""

from collections.abc import Iterable, Mapping
from itertools import count

from findling.pipeline.exports.dataset import Dataset
from findling.pipeline.progress import log
from findling.pipeline.snapshot.names import Names
from findling.pipeline.snapshot.objects import UNCATEGORISED, category_name


def class_list(dataset: Dataset, earlier: Iterable[str]) -> dict[str, int]:
    """Number the names from 0 without gaps. Every id that is not dropped counts, even if unused."""
    names, next_id = dataset.results.names, dataset.results.snapshot.next_category_id
    last = max([*dataset.classes, *(each for each in names.names if each < next_id)])
    every = sorted(names.names) if names.is_taught else range(UNCATEGORISED, last + 1)
    ids = (each for each in every if each not in names.drop)
    fresh = dict(zip(dict.fromkeys(map(names.name, ids)) or dataset.classes.values(), count()))
    numbers = _inherited(dict(zip(earlier, count())), names)
    for name in fresh:
        numbers.setdefault(name, len(numbers))
    return _in_order(numbers, fresh)


def class_ids(dataset: Dataset, earlier: Mapping[str, int]) -> dict[str, int]:
    """Number the names for a format that allows gaps: uncategorised is 1, category c is c + 2."""
    fresh = {name: category - UNCATEGORISED + 1 for category, name in dataset.classes.items()}
    numbers = _inherited(earlier, dataset.results.names)
    taken = set(numbers.values())
    spare = count(max([*taken, *fresh.values()]) + 1)
    for name, number in fresh.items():
        if name not in numbers:
            numbers[name] = next(spare) if number in taken else number
    return _in_order(numbers, fresh)


def _inherited(earlier: Mapping[str, int], names: Names) -> dict[str, int]:
    """Return the earlier numbers. A newly named category takes the number of its default name."""
    numbers, given = dict(earlier), set(names.names.values())
    for category in sorted(names.names.keys() - names.drop):
        name, default = names.name(category), category_name(category)
        if name not in numbers and default in numbers and default not in given:
            numbers[name] = numbers.pop(default)
    return numbers


def _in_order(numbers: Mapping[str, int], fresh: Mapping[str, int]) -> dict[str, int]:
    if any(numbers[name] != number for name, number in fresh.items()):
        log.warning(
            "The classes keep their numbers from the export that this one replaces. "
            "An export to a new place would number them differently."
        )
    return dict(sorted(numbers.items(), key=lambda each: each[1]))
