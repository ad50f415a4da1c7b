import fsspec
import pytest

from findling.pipeline.output.files import open_output
from findling.storage_schemas.errors import UsageError

OURS = "findling:"


class Place:
    def __init__(self, folder):
        self.files, self.folder = fsspec.core.url_to_fs(folder)
        self.out = f"{folder}/out.json"

    def put(self, data):
        self.files.pipe_file(f"{self.folder}/out.json", data)

    def contents(self):
        found = self.files.find(self.folder)
        return {path.removeprefix(f"{self.folder}/"): self.files.cat_file(path) for path in found}

    def export(self, text, meanwhile=lambda: None):
        with open_output(self.out, OURS) as file:
            file.write(OURS + text)
            file.flush()
            meanwhile()


@pytest.fixture(params=["", "memory:/"], ids=["disk", "url"])
def place(request, tmp_path):
    return Place(f"{request.param}{tmp_path}")


def interrupt():
    raise KeyboardInterrupt


def test_an_earlier_export_or_an_empty_file_is_replaced(place):
    place.put(b"")
    place.export("first")
    place.export("é\n")
    assert place.contents() == {"out.json": "findling:é\n".encode()}


def test_a_failed_export_changes_nothing(place):
    with pytest.raises(KeyboardInterrupt):
        place.export("half", interrupt)
    assert place.contents() == {}
    place.export("whole")
    with pytest.raises(KeyboardInterrupt):
        place.export("half", interrupt)
    assert place.contents() == {"out.json": b"findling:whole"}


def test_a_foreign_file_is_kept_whenever_it_appeared(place):
    with pytest.raises(UsageError, match="not an earlier findling export"):
        place.export("", lambda: place.put(b"labels"))
    with pytest.raises(UsageError, match="not an earlier findling export"):
        place.export("", pytest.fail)
    assert place.contents() == {"out.json": b"labels"}


def test_missing_folders_are_made_and_links_followed(tmp_path):
    Place(tmp_path / "a/b").export("first")
    (tmp_path / "out.json").symlink_to(tmp_path / "a/b/out.json")
    Place(tmp_path).export("second")
    assert (tmp_path / "a/b/out.json").read_text() == "findling:second"


def test_impossible_paths_are_usage_errors(tmp_path):
    (tmp_path / "out.json").mkdir()
    with pytest.raises(UsageError, match="is not a file"):
        Place(tmp_path).export("")
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="Cannot write"):
        Place(tmp_path / "file").export("")
