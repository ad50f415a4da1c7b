import pytest

from findling.stages.sources.delimited import parse_key_list
from findling.storage_schemas.errors import UsageError


@pytest.mark.parametrize(
    "text",
    [
        "b/1.jpg\na 2.jpg\n",
        "\ufeffb/1.jpg\r\na 2.jpg",
        "b/1.jpg\ra 2.jpg\r",
        "\n  b/1.jpg \t\n\n\na 2.jpg\nb/1.jpg\n",
        "\"b\\1.jpg\"\n'a 2.jpg'\n",
        "./b/1.jpg\n.\\a 2.jpg\nb/1.jpg\n",
        'Photos to check;;\n;;\npath;;\nb/1.jpg;;\n"a 2.jpg";;\n',
        'Survey 3.1\n\nid,File name,note\n1,b/1.jpg,"x, y"\nid,File name,note\n2, "a 2.jpg"\n,,',
        "key\tURL\n1\tb/1.jpg\n2\ta 2.jpg",
        "```csv\nb/1.jpg\na 2.jpg\n```",
    ],
)
def test_lists_as_people_save_them(text):
    assert parse_key_list(text.encode(), "list.txt") == ["b/1.jpg", "a 2.jpg"]


def test_awkward_names_survive():
    names = [
        "#1.jpg",
        'l\'església, "nova".JPG',
        "a\u2028b.png",
        "a.jpg,b.jpg",
        "s3://bucket/a b.jpg",
        "https://example.org/a.jpg?size=1,2",
        "no suffix",
    ]
    assert parse_key_list("\n".join(names).encode(), "list.txt") == names


def test_a_spreadsheets_doubled_quotes_are_undone():
    assert parse_key_list(b'"a ""b"", c.jpg"', "list.csv") == ['a "b", c.jpg']


def test_names_without_suffixes_are_not_taken_for_a_heading():
    assert parse_key_list(b"one\ntwo.jpg\nthree\n", "list.txt") == ["one", "two.jpg", "three"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("a.jpg\né.jpg".encode("cp1252"), r"not UTF-8 text \(line 2\)"),
        ("a.jpg".encode("utf-16"), "not UTF-8"),
        ("a.jpg".encode("utf-16-le"), "not UTF-8"),
        (b"\xff\xd8\xff\xe0\0\x10JFIF", "not UTF-8"),
        (b"\n \n", "lists no files"),
        (b"what,label\na.jpg,cat\n", "several columns, as in 'a.jpg,cat'"),
    ],
)
def test_what_is_no_list_is_refused(data, cause):
    with pytest.raises(UsageError, match=f"list.txt .*{cause}"):
        parse_key_list(data, "list.txt")
