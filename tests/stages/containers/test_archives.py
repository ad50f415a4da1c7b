import gzip
import os
import struct
import tarfile
import tracemalloc
import zipfile

import pytest

from findling.stages.sources import containers
from findling.stages.sources.listing import list_source
from findling.storage_schemas.errors import UsageError
from support.containers import read_all, write_tar, write_zip

WRITERS = {"a.tar": write_tar, "a.zip": write_zip}
MEMBERS = [(f"{number}.jpg", bytes([65 + number]) * 700) for number in range(4)]
each_kind = pytest.mark.parametrize("name", WRITERS)


def contents(source, **settings):
    found = read_all(source, **settings)
    return {key: getattr(outcome, "data", outcome) for key, outcome in found.items()}


@each_kind
@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_awkward_and_repeated_names_stay_distinct(tmp_path, name):
    names = ["x.jpg", "../x.jpg", "/x.jpg", "x.jpg", "./x.jpg", "x.jpg~2", "é #1/" + "y" * 200, "p"]
    WRITERS[name](tmp_path / name, [(each, b"%d" % n) for n, each in enumerate(names)])
    (tmp_path / f"{name}#p").write_bytes(b"8")
    parts = [*names[:3], "x.jpg~2", "x.jpg~3", "x.jpg~2~2", names[6], "p~2", "p"]
    assert contents(tmp_path) == {f"{name}#{part}": b"%d" % n for n, part in enumerate(parts)}


@each_kind
def test_members_that_are_no_images_are_skipped(tmp_path, name):
    others = ["0.json", "0.cls", "__MACOSX/._0.jpg", "inner.zip", "clip.mp4"]
    WRITERS[name](tmp_path / name, [MEMBERS[0], *((other, b"x") for other in others)])
    listing = list_source(str(tmp_path / name))
    assert [file.key for file in listing.files] == [f"{name}#0.jpg"]
    assert {file.key: file.status.name for file in listing.unread} == {
        f"{name}#{other}": "SKIPPED" for other in others
    }


def test_links_in_a_tar_never_lead_outside_it(tmp_path):
    (tmp_path / "a.jpg").write_bytes(b"a")
    os.link(tmp_path / "a.jpg", tmp_path / "hard.jpg")
    (tmp_path / "soft.jpg").symlink_to(tmp_path / "a.jpg")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(tmp_path, ".")
    assert contents(tmp_path / "a.tar") == {
        "a.tar#a.jpg": b"a",
        "a.tar#hard.jpg": b"a",
        "a.tar#soft.jpg": "not a regular file",
    }


@pytest.mark.parametrize("harm", [b"\xff" * 20, bytes(512)])
def test_a_damaged_tar_header_loses_only_its_member(tmp_path, harm):
    with open(write_tar(tmp_path / "a.tar", MEMBERS), "r+b") as file:
        file.seek(1536)
        file.write(harm)
    found = contents(tmp_path)
    assert "damaged" in found.pop("a.tar#byte 1536")
    assert found == {f"a.tar#{name}": data for name, data in MEMBERS if name != "1.jpg"}


def test_a_tar_that_is_cut_short_says_so_and_joined_tars_are_whole(tmp_path):
    whole = write_tar(tmp_path / "a.tar", MEMBERS[:2]).read_bytes()
    more = write_tar(tmp_path / "a.tar", MEMBERS[2:]).read_bytes()
    (tmp_path / "a.tar").write_bytes(whole + more)
    assert contents(tmp_path) == {f"a.tar#{name}": data for name, data in MEMBERS}
    (tmp_path / "a.tar").write_bytes(whole[:2100])
    assert contents(tmp_path) == {
        "a.tar#0.jpg": MEMBERS[0][1],
        "a.tar#1.jpg": b"B" * 52,
        "a.tar#byte 2100": "the archive is cut short",
    }
    (tmp_path / "a.tar").write_bytes(gzip.compress(whole))
    with pytest.raises(UsageError, match="damaged, or compressed"):
        contents(tmp_path)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_damaged_zip_member_fails_alone(tmp_path, compression):
    path = write_zip(tmp_path / "a.zip", MEMBERS, compression)
    with zipfile.ZipFile(path) as archive, open(path, "r+b") as file:
        file.seek(archive.getinfo("1.jpg").header_offset + 36)
        file.write(b"\xff\xff")
    found = contents(tmp_path)
    assert found.pop("a.zip#1.jpg").startswith("damaged")
    assert found == {f"a.zip#{name}": data for name, data in MEMBERS if name != "1.jpg"}


def test_a_zip_member_is_never_unpacked_beyond_its_declared_size(tmp_path):
    data = write_zip(tmp_path / "a.zip", [("a.jpg", bytes(10**6))]).read_bytes()
    (tmp_path / "a.zip").write_bytes(data.replace(struct.pack("<I", 10**6), struct.pack("<I", 999)))
    assert contents(tmp_path) == {"a.zip#a.jpg": "damaged in its archive: the checksum is wrong"}


@each_kind
def test_too_many_members_are_refused(tmp_path, name):
    WRITERS[name](tmp_path / name, MEMBERS)
    assert len(contents(tmp_path, max_parts=4)) == 4
    with pytest.raises(UsageError, match=r"over 3 parts \(catalog.max_parts\)"):
        contents(tmp_path, max_parts=3)


def test_a_zip_bomb_is_refused_from_its_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(containers, "ANY_RATIO_BYTES", 10**6)
    write_zip(tmp_path / "a.zip", [(f"{n}.jpg", bytes(10**6)) for n in range(3)])
    with pytest.raises(UsageError, match="unpacks to over 200 times its size"):
        contents(tmp_path)


@pytest.mark.parametrize(
    ("members", "directory", "cause"),
    [(5_000_000, 250_000_000, "over 1,000,000 parts"), (9, 900_000_000, "a header of over 256 MB")],
)
def test_a_vast_zip_is_refused_from_its_last_bytes(tmp_path, members, directory, cause):
    with open(tmp_path / "a.zip", "wb") as file:
        file.seek(directory)  # a hole, which takes no space
        counts = (members, members, directory, 0)
        file.write(struct.pack("<4sQ2H2L4Q", b"PK\6\6", 44, 45, 45, 0, 0, *counts))
        file.write(struct.pack("<4sLQL", b"PK\6\7", 0, directory, 1) + b"PK\5\6" + bytes(18))
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match=cause):
            contents(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


def test_a_tar_is_read_beyond_a_long_hole(tmp_path):
    members = [MEMBERS[0], ("big.jpg", b"x" * 3_000_000), *MEMBERS[2:]]
    with open(write_tar(tmp_path / "a.tar", members), "r+b") as file:
        file.seek(1536)
        file.write(bytes(2_500_000))  # as a download in several parts can leave
    found = contents(tmp_path)
    (failed,) = (key for key in found if key.startswith("a.tar#byte"))
    assert "damaged" in found.pop(failed)
    assert found == {f"a.tar#{name}": data for name, data in members if name != "big.jpg"}
