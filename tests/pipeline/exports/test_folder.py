from pathlib import Path

import fsspec
import pytest

from findling.pipeline.exports.folder import CHECKSUMS, STAGING, Folder, open_folder
from findling.storage_schemas.errors import FindlingError, UsageError
from findling.storage_schemas.io.locations import OUTPUT_MARKER

FIRST = {"index": b"1", "a/kept": b"same", "a/changed": b"old", "b/c/stale": b"old"}
SECOND = {"index": b"2", "a/kept": b"same", "a/changed": b"new", "d/new": b""}


class Place:
    def __init__(self, url):
        self.url = url
        self.files, self.root = fsspec.core.url_to_fs(url, skip_instance_cache=True)

    def put(self, name, data):
        if "://" not in self.url:
            Path(self.root, name).parent.mkdir(exist_ok=True)
        self.files.pipe_file(f"{self.root}/{name}", data)

    def contents(self):
        self.files.invalidate_cache()
        names = {path.removeprefix(f"{self.root}/") for path in self.files.find(self.root)}
        return {
            n: self.files.cat_file(f"{self.root}/{n}") for n in names - {CHECKSUMS, OUTPUT_MARKER}
        }

    def export(self, files, meanwhile=lambda: None, format="test"):
        with open_folder(self.url, format) as folder:
            for name, data in files.items():
                if "/" in name:
                    folder.write(name, data)
                else:
                    with folder.text(name) as file:
                        file.write(data.decode())
            meanwhile()


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def place(request, tmp_path):
    root = tmp_path if request.param == "disk" else request.getfixturevalue("bucket")
    return Place(f"{root}/out [1]")


def interrupt(*_):
    raise KeyboardInterrupt


def test_an_earlier_export_is_replaced_and_other_files_stay(place):
    place.export(FIRST)
    assert place.contents() == FIRST
    place.put("a/notes", b"mine")
    place.export(SECOND)
    assert place.contents() == SECOND | {"a/notes": b"mine"}
    assert not place.files.exists(f"{place.root}/b")
    assert not place.files.exists(f"{place.root}/{STAGING}")


def test_a_failed_export_changes_nothing(place):
    with pytest.raises(KeyboardInterrupt):
        place.export(FIRST, interrupt)
    assert not place.files.find(place.root)
    place.export(FIRST)
    with pytest.raises(KeyboardInterrupt):
        place.export(SECOND, interrupt)
    assert place.contents() == FIRST


@pytest.mark.parametrize("moves", [0, 2])
def test_an_export_killed_while_moving_is_mended_by_the_next(place, monkeypatch, moves):
    place.export(FIRST)
    steps = iter([Folder._move] * moves)
    with monkeypatch.context() as patch:
        patch.setattr(Folder, "_move", lambda *given: next(steps, interrupt)(*given))
        patch.setattr(Folder, "discard", lambda _: None)
        with pytest.raises(KeyboardInterrupt):
            place.export(SECOND)
    assert "index" not in place.contents()
    place.export(FIRST)
    assert place.contents() == FIRST


@pytest.mark.parametrize(
    ("name", "cause"),
    [("a/changed", "was changed"), ("b/c/stale", "was changed"), ("d/new", "not findling's")],
)
def test_a_corrected_or_foreign_file_stops_it_whenever_it_appeared(place, name, cause):
    place.export(FIRST)
    for meanwhile in (lambda: place.put(name, b"mine"), lambda: None):
        with pytest.raises(UsageError, match=cause):
            place.export(SECOND, meanwhile)
        assert place.contents() == FIRST | {name: b"mine"}


def test_other_folders_and_files_are_refused(place):
    place.export(FIRST, format="other")
    with pytest.raises(UsageError, match="not an earlier findling test export"):
        place.export(SECOND)
    with pytest.raises(UsageError, match="not empty"):
        Place(f"{place.url}/a").export(SECOND)
    with pytest.raises(UsageError, match="is a file"):
        Place(f"{place.url}/index").export(SECOND)
    assert place.contents() == FIRST


def test_of_two_exports_at_once_the_later_wins(place):
    with pytest.raises(FindlingError, match="Another export"):
        place.export(FIRST, lambda: place.export(SECOND))
    assert place.contents() == SECOND


def test_a_link_to_nowhere_is_a_usage_error(tmp_path):
    (tmp_path / "out").symlink_to(tmp_path / "unmounted/disk")
    with pytest.raises(UsageError, match="Cannot make"):
        Place(str(tmp_path / "out")).export(FIRST)


def test_the_ledger_cannot_name_a_file_outside(tmp_path):
    place = Place(str(tmp_path / "out"))
    place.export({"index": b"1"})
    (tmp_path / "index").write_bytes(b"1")
    checksums = tmp_path / "out" / CHECKSUMS
    checksums.write_text(checksums.read_text() + checksums.read_text().replace("index", "../index"))
    place.export(SECOND)
    assert (tmp_path / "index").exists()
