import errno
import os
import stat
from pathlib import Path

import pytest

import findling
from findling.storage_schemas import errors
from findling.storage_schemas.io import lease
from findling.storage_schemas.io.files import Files


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


def os_error(number):
    return OSError(number, os.strerror(number))


@pytest.mark.parametrize("error", [os_error(errno.ENOSPC), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_file_and_no_other(tmp_path, monkeypatch, error):
    files = Files(str(tmp_path))
    files.write("a", b"old")
    monkeypatch.setattr(os, "fsync", failing(error))
    with pytest.raises((findling.FindlingError, KeyboardInterrupt)):
        files.write("a", b"new")
    assert (files.names(), files.read("a")) == (["a"], b"old")


def test_a_replaced_file_keeps_its_mode(tmp_path):
    (tmp_path / "a").touch(0o600)
    Files(str(tmp_path)).write("a", b"new")
    assert stat.S_IMODE((tmp_path / "a").stat().st_mode) == 0o600


def test_a_durable_write_syncs_the_folders_that_lead_to_it(tmp_path, monkeypatch):
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    Files(f"{tmp_path}/store").write("stage/record", b"x", durable=True)
    paths = ("", "store", "store/stage", "store/stage/record")
    assert {(tmp_path / path).stat().st_ino for path in paths} <= synced


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EDQUOT])
def test_a_full_disk_is_not_blamed_on_permissions(tmp_path, monkeypatch, number):
    monkeypatch.setattr(os, "fsync", failing(os_error(number)))
    with pytest.raises(findling.FindlingError, match="Free some space") as raised:
        Files(str(tmp_path)).write("a", b"x")
    assert "permission" not in raised.value.remedy


@pytest.mark.parametrize("number", [errno.EROFS, errno.EACCES])
def test_a_read_only_store_is_told_apart(tmp_path, monkeypatch, number):
    monkeypatch.setattr(Path, "mkdir", failing(os_error(number)))
    with pytest.raises(errors.ReadOnlyError) as raised, lease.hold(Files(str(tmp_path)), "verify"):
        pass
    assert isinstance(raised.value, findling.UsageError)
    assert raised.value.exit_status == 2
