"""A command that met a full disk or a signal works when it is run again."""

import errno
import io
import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import findling
from findling.pipeline.output.files import open_output
from findling.storage_schemas.errors import FindlingError
from findling.storage_schemas.io.locations import OUTPUT_MARKER
from support.made_store import File, Thing, write_store

# The signal comes when the first file has been written, and is not yet in its place.
SIGNALLED = """
import os, sys
from findling.pipeline.cli import main
number = int(sys.argv.pop(1))
os.fsync = lambda _: os.kill(os.getpid(), number)
main()
"""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return write_store(tmp_path_factory.mktemp("made"), [File("a.jpg", (Thing(0),))])


def write(store, out, kind):
    if kind == "report":
        findling.report(store, out)
    else:
        findling.export(store, out, format=kind)


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def no_space(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("kind", ["coco", "yolo", "report"])
@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_it_works_once_there_is_space_wherever_that_ran_out(
    made, tmp_path, monkeypatch, kind, call
):
    write(made, tmp_path / "whole/out", kind)
    for room in itertools.count():
        folder, calls = tmp_path / str(room), iter([getattr(os, call)] * room)
        with monkeypatch.context() as patch:
            patch.setattr(os, call, lambda *given, calls=calls: next(calls, no_space)(*given))
            try:
                write(made, folder / "out", kind)
                break
            except FindlingError as error:
                message = str(error)
        write(made, folder / "out", kind)
        assert names(folder) == names(tmp_path / "whole")
        assert "Free some space" in message
    assert room > 0


@pytest.mark.parametrize("kind", ["parquet", "cvat"])
def test_a_full_disk_is_named_whichever_library_writes(made, tmp_path, monkeypatch, kind):
    class Full(io.FileIO):
        write = no_space

    opener = Path.open

    def opening(path, *given, **options):
        return Full(path, "w") if path.parent == tmp_path else opener(path, *given, **options)

    monkeypatch.setattr(Path, "open", opening)
    with pytest.raises(FindlingError, match="Free some space"):
        write(made, tmp_path / "out.zip", kind)
    assert names(tmp_path) == []


def test_a_full_disk_spares_the_earlier_inspection(finished, tmp_path, monkeypatch):
    out = findling.inspect_image(finished, "0000.jpg", tmp_path / "a.png")
    before = out.read_bytes()
    monkeypatch.setitem(Image.SAVE, "PNG", no_space)
    with pytest.raises(FindlingError, match="No space"):
        findling.inspect_image(finished, "0000.jpg", out)
    assert (names(tmp_path), out.read_bytes()) == (["a.png"], before)


def signalled(number, store, out, kind, launcher=()):
    words = ["report", store, out] if kind == "report" else ["export", store, out, "--format", kind]
    command = [*launcher, sys.executable, "-c", SIGNALLED, str(int(number)), *words]
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["coco", "yolo", "report"])
def test_what_a_killed_command_leaves_is_removed_by_the_next(made, tmp_path, kind):
    assert signalled(signal.SIGKILL, made, tmp_path / "cut/out", kind).returncode == -9
    assert any("partial" in name for name in names(tmp_path / "cut"))
    for folder in ("cut", "whole"):
        write(made, tmp_path / folder / "out", kind)
    assert names(tmp_path / "cut") == names(tmp_path / "whole")


@pytest.mark.slow
def test_a_hang_up_interrupts_it_unless_under_nohup(made, tmp_path):
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may be under nohup too
    ended = signalled(signal.SIGHUP, made, tmp_path / "out", "coco")
    signal.signal(signal.SIGHUP, inherited)
    assert (ended.returncode, names(tmp_path)) == (1, [])
    assert "interrupted" in ended.stderr
    ended = signalled(signal.SIGHUP, made, tmp_path / "out", "coco", ["nohup"])
    assert (ended.returncode, names(tmp_path)) == (0, ["out"])


def test_a_folder_that_only_a_killed_export_has_used_is_free_for_any_output(made, tmp_path):
    (tmp_path / OUTPUT_MARKER).write_text("yolo export\n")
    (tmp_path / ".findling-staging/1/images").mkdir(parents=True)
    findling.report(made, tmp_path)
    assert sorted(os.listdir(tmp_path)) == [OUTPUT_MARKER, "index.html", "pictures"]


def test_of_two_commands_that_write_one_file_the_later_wins(made, tmp_path):
    with pytest.raises(FindlingError, match="Another"), open_output(tmp_path / "a.json", "{"):
        findling.export(made, tmp_path / "a.json")
    assert names(tmp_path) == ["a.json"]
    assert "a.jpg" in (tmp_path / "a.json").read_text()
