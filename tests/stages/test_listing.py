import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from findling.stages.sources.listing import ListedFile, Listing, list_source
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.io.files import concurrently


def make(folder, *keys):
    for key in keys:
        (folder / key).parent.mkdir(parents=True, exist_ok=True)
        (folder / key).write_bytes(b"x")
    return str(folder)


def keys(listing):
    return [file.key for file in listing.files]


def unread(listing):
    return {file.key: file.status.name.lower() for file in listing.unread}


def test_a_folder_is_sorted_into_candidates_and_the_rest(tmp_path):
    images = ["A.JPG", "a/0.jpg", "a/0.png", "b/0.jpg", "l'església #1 [x]::y.Jpeg", "no suffix"]
    others = ["._A.JPG", ".git/x.png", "__MACOSX/a.jpg", "a/0.XML"]
    os.mkfifo(tmp_path / "pipe.jpg")
    (tmp_path / "dangling.jpg").symlink_to("nowhere")
    (tmp_path / os.fsdecode(b"caf\xe9.jpg")).touch()
    listing = list_source(make(tmp_path, *images, *others))
    assert keys(listing) == images
    failed = {"dangling.jpg": "failed", "caf\\udce9.jpg": "failed"}
    assert unread(listing) == dict.fromkeys([*others, "pipe.jpg"], "skipped") | failed


def test_links_are_followed_once_and_output_is_left_out(tmp_path):
    make(tmp_path, "beside.jpg", "elsewhere/e.jpg")
    output = ["report/.findling-output", "report/p/0.jpg", "old/zarr.json", "old/c/0", "new/lease"]
    source = make(tmp_path / "source", "z/real.jpg", *output)
    for name, target in {"a": "z", "z/loop": "..", "up": "..", "more": "../elsewhere"}.items():
        (tmp_path / "source" / name).symlink_to(target)
    listing = list_source(source, store=f"{source}/new")
    assert keys(listing) == ["more/e.jpg", "z/real.jpg"]
    assert unread(listing) == {"old/zarr.json": "skipped"}


def test_a_key_list_resolves_against_its_own_folder(tmp_path):
    make(tmp_path, "lists/a.jpg", "lists/sub/b.jpg", "up.jpg")
    lines = ["a.jpg", f"{tmp_path}/lists/a.jpg", "sub/./b.jpg", "../up.jpg", "", "gone.jpg"]
    (tmp_path / "lists/keys.txt").write_text("\ufeff" + "\r\n".join(lines))
    listing = list_source(f"{tmp_path}/lists/keys.txt")
    assert keys(listing) == ["../up.jpg", "a.jpg", "sub/b.jpg"]
    assert unread(listing) == {"gone.jpg": "failed"}


def test_accents_in_a_key_list_match_however_the_disk_stores_them(tmp_path):
    make(tmp_path, "cafe\u0301.jpg", "M\u00fcller.jpg")
    (tmp_path / "keys.txt").write_text("caf\u00e9.jpg\nMu\u0308ller.jpg\n\u00e9.jpg", "utf-8")
    listing = list_source(f"{tmp_path}/keys.txt")
    assert keys(listing) == ["M\u00fcller.jpg", "cafe\u0301.jpg"]
    assert unread(listing) == {"\u00e9.jpg": "failed"}


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("a.parquet", "is a Parquet table"),
        ("a.tar.gz", "a compressed archive; unpack it"),
        ("a.zip", "damaged or unsupported zip file"),
        ("a.mp4", "damaged or unsupported video"),
    ],
)
def test_a_source_that_is_no_text_is_named_for_what_it_is(tmp_path, name, cause):
    (tmp_path / name).write_bytes(b"PAR1\xff\0" * 9)
    with pytest.raises(UsageError, match=cause):
        list_source(str(tmp_path / name))


def test_one_image_is_a_source(tmp_path):
    listing = list_source(make(tmp_path, "a.jpg", "b.jpg") + "/b.jpg")
    assert (listing.base, keys(listing)) == (str(tmp_path), ["b.jpg"])


def test_signed_urls_are_refused_without_being_shown(tmp_path):
    (tmp_path / "keys.txt").write_bytes(
        b"a.jpg\r\n\r\nhttp://127.0.0.1:1/a?X-Amz-Signature=hunter2"
    )
    with pytest.raises(
        UsageError, match=r"Line 3 of .*keys.txt has a password or a signature"
    ) as raised:
        list_source(f"{tmp_path}/keys.txt")
    assert "hunter2" not in str(raised.value)


def test_a_prefix_lists_past_one_page_and_only_below_itself(bucket, s3_service):
    names = [f"{number:04d}.jpg" for number in range(1003)]
    others = ["ab/x.jpg", "a/store/zarr.json", "a/store/f/zarr.json", "a/store/f/c/0", "a/sub/"]
    write = s3_service.filesystem().pipe_file
    concurrently(lambda key: write(f"{bucket}/{key}", b""), [*(f"a/{n}" for n in names), *others])
    assert keys(list_source(f"{bucket}/a")) == names

    write(
        f"{bucket}/keys.txt",
        "\n".join(["gone.jpg", "ab/x.jpg", *(f"a/{n}" for n in names)]).encode(),
    )
    listing = list_source(f"{bucket}/keys.txt")
    assert (len(listing.files), unread(listing)) == (1004, {"gone.jpg": "failed"})


def test_output_below_a_prefix_is_left_out(bucket, s3_service):
    names = [
        "r.jpg",
        "r/.findling-output",
        "r/0.jpg",
        "r0.jpg",
        "z/a.jpg",
        "z/zarr.json",
        "é +.jpg",
    ]
    for name in [*names, "own/c/0"]:
        s3_service.filesystem().pipe_file(f"{bucket}/{name}", b"x")
    listing = list_source(bucket, store=f"{bucket}/own")
    assert keys(listing) == ["r.jpg", "r0.jpg", "é +.jpg"]
    assert unread(listing) == {"z/zarr.json": "skipped"}


@given(st.lists(st.text("ab/é\U0001f600", max_size=20)), st.text("ab/", max_size=2))
def test_rows_behave_like_a_sorted_list(names, other):
    rows = [ListedFile(name, len(name), name * 2) for name in names]
    plain, built = sorted(set(rows)), Listing("", rows).files
    assert list(built) == plain
    assert [built.find(name) for name in names] == list(map(plain.index, rows))
    assert (built.find(other) is None) == (other not in names)
