import numpy as np
import pytest

from findling.pipeline.snapshot.names import MAX_BYTES, Names, read_names
from findling.pipeline.snapshot.objects import UNCATEGORISED, FoundImage, FoundObject
from findling.storage_schemas.errors import UsageError

CLEAN = '{"names": {"3": "chien é", "7": "chien é", "-1": "747"}, "drop": [9]}'


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "names.json").write_text(text, encoding)
        return read_names(tmp_path / "names.json")

    return read


def labels(names, *categories):
    objects = [FoundObject(0, (0, 0, 1, 1), 1, each, np.ones(1), None) for each in categories]
    applied = names.apply(FoundImage(0, "a.jpg", 9, 9, tuple(objects)))
    return [(found.category, names.name(found.category)) for found in applied.objects]


def test_it_names_merges_and_drops(read):
    assert labels(read(CLEAN), 7, 9, 3, 4, UNCATEGORISED) == [
        (3, "chien é"),
        (3, "chien é"),
        (4, "category 4"),
        (UNCATEGORISED, "747"),
    ]


def test_a_dropped_category_takes_no_other_with_it():
    assert labels(Names({3: "dog", 7: "dog"}, frozenset({3})), 3, 7) == [(7, "dog")]


def test_a_default_name_merges_with_its_owner_unless_that_is_renamed():
    names = Names({7: "category 5", 8: "uncategorised", 1: "category 2", 2: "cat", 6: "4"})
    assert [names.merged(each) for each in (7, 5, 8, 1, 2, 6, 4)] == [5, 5, -1, 1, 2, 6, 4]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_is_read_as_people_type_it(read, encoding):
    typed = """{\r\n"Drop": ["9", 9.0], "Names": {" 3": " chien  é", "category 7": "chien e\u0301",
        "uncategorised": 747, "4": "", "5": null}}"""
    assert read(typed, encoding) == read(CLEAN)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "line 1"),
        ("[3]", "not a JSON object"),
        ('{"dorp": [9]}', "'dorp'"),
        ('{"names": ["dog"]}', "does not map"),
        ('{"names": {"dog": 3}}', "'dog' is not a category's id"),
        ('{"drop": [true]}', "not a category's id"),
        ('{"names": {"3": "dog", "3": "cat"}}', "both 'dog' and 'cat'"),
        ('{"names": {"3": ["dog"]}}', "not text"),
        ('{"names": {"3": "a\\u0007"}}', "control character"),
        pytest.param('{"names": {"3": "%s"}}' % ("a" * 201), "over 200", id="long"),
        pytest.param("[" * 100_000, "recursion", id="deep"),
        pytest.param(" " * MAX_BYTES + "{}", "50 MB limit", id="large"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(read, text, cause):
    with pytest.raises(UsageError, match=cause):
        read(text)


def test_a_missing_file_or_a_folder_is_a_usage_error(tmp_path):
    for path in (tmp_path / "absent.json", tmp_path):
        with pytest.raises(UsageError, match=tmp_path.name):
            read_names(path)
