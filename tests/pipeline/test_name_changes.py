"""Made-up histories of one set of objects, each a list of every object's group."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from findling import UsageError
from findling.pipeline.snapshot.names import Names, changes
from findling.stages.categories import id_registry
from findling.stages.categories.id_registry import IdRegistry
from findling.storage_schemas.schemas.categories import GROUP
from findling.storage_schemas.schemas.common import BOX, HASHES, OBJECT_COUNT, SCORE


class OneUnit:
    """Stands for the tables of images, objects and groups: one object an image."""

    def __init__(self, groups, scores=None, first_file=0, box=(0, 0, 9, 9)):
        self.span = size = len(groups)
        self.read = {
            GROUP: np.array(groups),
            OBJECT_COUNT: np.ones(size, int),
            BOX: np.tile(box, (size, 1)),
            SCORE: np.ones(size) if scores is None else np.array(scores),
            HASHES: np.tile(np.arange(size, dtype=np.uint64) + first_file, (2, 1)).T,
        }.get

    def __getitem__(self, _):
        return self

    def rows(self, _):
        return self.span

    def per_image(self, spec, _):
        return self.read(spec)


def after(*runs):
    ledger = IdRegistry.empty()
    for run in runs:
        table = run if isinstance(run, OneUnit) else OneUnit([int(g, 36) - 10 for g in run])
        census = id_registry.scan_objects(table, table, table, 0.5, ledger.all_exemplars())
        ledger = ledger.revised(census, same_groups=False)
    return ledger


@pytest.mark.parametrize(
    ("runs", "ids"),
    [
        (["aaabbb", "bbbaaa"], [1, 0]),
        (["aaaaab", "bbbaac"], [2, 0, 1]),
        (["aaaa", "aabb"], [1, 2]),
        (["aaaabb", "aaaaaa"], [0]),
        (["aaabbcc", "aaaaaaa"], [3]),
        (["aabb", "aaaa", "aabb"], [0, 1]),
        (["aaaa", "aabb", "aaaa"], [0]),
        (["aaaaa", "aaabb", "aabcc", "aaaaa"], [0]),
        (["aa999", "aaaaa"], [1]),
        (["ab", "baaacccc"], [1, 0, 2]),
    ],
    ids=[
        "swap",
        "split",
        "halves",
        "merge",
        "no majority",
        "back",
        "back whole",
        "back later",
        "swamped",
        "new images",
    ],
)
def test_an_id_follows_the_majority(runs, ids):
    """The groups are a, b and c, and 9 is none."""
    assert after(*runs).ids.tolist() == ids


def test_only_the_same_box_in_the_same_file_carries_an_id():
    assert after("aaa", OneUnit([0] * 3, box=(1, 0, 9, 9))).ids.tolist() == [0]
    assert after("aaa", OneUnit([0] * 3, box=(6, 0, 9, 9))).ids.tolist() == [1]
    assert after("aaa", OneUnit([0] * 3, first_file=100)).ids.tolist() == [1]


def test_confident_objects_outvote_weak_ones_and_samples_stand_for_their_category():
    weak = OneUnit([0] * 7, scores=[1, 1] + [0] * 5)
    assert after(weak, "bbaaaaa").ids.tolist() == [1, 0]
    merged = after("a" * 400 + "b" * 900, "a" * 1300)
    assert merged.ids.tolist() == [1]
    assert {len(rows) for rows in merged.exemplars.values()} == {id_registry.PER_GROUP}


@given(st.lists(st.text("9abcd", min_size=12, max_size=12), min_size=2, max_size=5))
def test_an_id_that_has_gone_returns_only_with_its_objects(runs):
    held, before = {}, set()
    for count, run in enumerate(runs, 1):
        ids = after(*runs[:count]).ids.tolist()
        assert len(set(ids)) == len(ids)
        for group, category in enumerate(ids):
            members = {place for place, letter in enumerate(run) if letter == "abcd"[group]}
            if category in held and category not in before:
                assert any(
                    2 * len(members & old) > max(len(members), len(old)) for old in held[category]
                )
            held.setdefault(category, []).append(members)
        before = set(ids)


@pytest.mark.parametrize(
    ("runs", "names", "told"),
    [
        (["aaabbb", "bbbaaa"], {0: "dog"}, []),
        (["aaaaa", "aaabb"], {0: "dog"}, ["0 (dog) has split", "now in category 1."]),
        (["aaaaa", "aaabb"], {0: "dog", 1: "dog"}, []),
        (["aaaaa", "aaa99"], {0: "dog"}, ["has split", "now in the uncategorised"]),
        (["aaabb", "aaaaa"], {0: "dog"}, ["0 (dog) has taken in many objects of category 1."]),
        (["aaabb", "aaaaa"], {1: "cat"}, ["1 (cat) has vanished", "now in category 0."]),
        (["aaaa", "aabb", "abab"], {0: "dog"}, ["vanished", "now in category 3, category 4."]),
        (["aa"], {7: "dog"}, ["7 (dog) has never been"]),
    ],
)
def test_each_change_to_a_named_category_is_told(runs, names, told):
    messages = list(changes(after(*runs), Names(names)))
    assert len(messages) == bool(told)
    assert all(words in messages[0] for words in told)


@pytest.mark.parametrize("between", ["aaaaaaaa", "abababab", "aaab9999"])
def test_a_change_that_was_undone_is_not_told(between):
    first, ledger = after("aaaabbbb"), after("aaaabbbb", between, "aaaabbbba")
    names = Names({0: "dog", 1: "cat"}, revision=f"{first.revisions[0]:012x}")
    assert (ledger.ids.tolist(), list(changes(ledger, names))) == ([0, 1], [])


def test_dropping_is_watched_too():
    (message,) = changes(after("aaabb", "aaaaa"), Names(drop=frozenset({0})))
    assert "0 (dropped) has taken in" in message


def test_a_revision_hides_what_came_before_it_and_refuses_another_store():
    ledger = after("aaaaa", "aaabb")
    first, second = (Names({0: "dog"}, revision=f"{each:012x}") for each in ledger.revisions)
    assert (len(list(changes(ledger, first))), list(changes(ledger, second))) == (1, [])
    with pytest.raises(UsageError, match="another store"):
        list(changes(after("bbaaa"), first))
