import errno
import runpy

import numba
import pytest
from numba.core import caching

from support import samples

pytestmark = pytest.mark.skipif(numba.config.DISABLE_JIT, reason="nothing is compiled")

SOURCE = """
from findling.stages.kernels.jit import kernel

@kernel
def doubled(x):
    return 2 * x
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Gives the kernel, as a new process would have it."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "doubling.py").write_text(SOURCE)
    return lambda: runpy.run_path(str(tmp_path / "doubling.py"), run_name="runpy")["doubled"]


@pytest.mark.parametrize("harm", samples.HARMS)
@pytest.mark.parametrize("ending", [".nbi", ".nbc"])
def test_a_damaged_file_is_compiled_again(load, tmp_path, ending, harm):
    load()(1)
    (path,) = tmp_path.rglob(f"*{ending}")
    path.write_bytes(samples.HARMS[harm](path.read_bytes()))
    for hits in (0, 1):
        doubled = load()
        assert doubled(21) == 42
        assert doubled.stats.cache_hits.total() == hits


def test_code_for_other_types_is_never_run(load, tmp_path):
    doubled = load()
    assert (doubled(1), doubled(0.25)) == (2, 0.5)
    for_integers, for_floats = sorted(tmp_path.rglob("*.nbc"))
    for_floats.write_bytes(for_integers.read_bytes())  # as when two processes save at once
    assert load()(0.25) == 0.5


@pytest.mark.parametrize(
    ("owner", "name"),
    [(caching._CacheLocator, "ensure_cache_path"), (caching.IndexDataCacheFile, "_save_data")],
)
def test_a_read_only_or_full_disk_stops_nothing(load, monkeypatch, owner, name):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(owner, name, refuse)
    assert load()(21) == 42
