"""With the weights at hand, no process tries to reach anything but this machine's loopback."""

import os
import re
import shlex
import shutil
import subprocess

import huggingface_hub.constants
import pytest

import findling
from findling.stages.backbone.weights import DEFAULT_MODEL, find_weights
from support import samples
from support.command import FINDLING

pytestmark = pytest.mark.slow

ISOLATED = ["unshare", "--map-root-user", "--net"]
# ONNX Runtime waits some seconds before it first reports.
LINGERING = """
import sys, time, findling
findling.search(sys.argv[1], sys.argv[2])
time.sleep(12)
"""


@pytest.fixture
def traced(tmp_path):
    """Runs commands with no network but loopback; gives each call that names an address."""
    if not all(map(shutil.which, ("unshare", "ip", "strace"))):
        pytest.skip("needs unshare, ip and strace")
    tracing = ["strace", "--follow-forks", "--seccomp-bpf", f"--output={tmp_path / 'trace'}"]
    tracing += ["--trace=connect,sendto,sendmsg,sendmmsg"]
    trial = subprocess.run([*ISOLATED, *tracing, "true"], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"needs a network namespace, and to trace in it: {trial.stderr.strip()}")

    def run(commands, environment):
        script = " && ".join(["ip link set lo up", *(shlex.join(map(str, c)) for c in commands)])
        done = subprocess.run(
            [*ISOLATED, *tracing, "sh", "-c", script],
            env=environment,
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert done.returncode == 0, done.stderr
        calls = (tmp_path / "trace").read_text().splitlines()
        return [call for call in calls if re.search(r"sa_family=AF_INET|/systemd/resolve", call)]

    return run


def is_local(call):
    """A name server may listen on loopback, but asking it is a first step outwards."""
    return bool(re.search(r'"(127\.0\.0\.1|::1)"', call)) and "htons(53)" not in call


def test_a_whole_job_stays_on_loopback_and_leaves_no_device_id(traced, tmp_path):
    find_weights(DEFAULT_MODEL)
    source, store = samples.write_pictures(tmp_path / "source", range(4)), tmp_path / "store"
    query, home = samples.write_pictures(tmp_path / "new", [9]) / "0009.jpg", tmp_path / "home"
    home.mkdir()
    # A user's environment: libraries also keep quiet where they find signs of CI.
    kept = ("PATH", "PYTHONPATH", "FINDLING_CACHE", "NUMBA_CACHE_DIR")
    environment = {name: os.environ[name] for name in kept if name in os.environ}
    environment |= {"HOME": str(home), "HF_HUB_CACHE": huggingface_hub.constants.HF_HUB_CACHE}
    commands = [
        [*FINDLING, "discover", source, store, "--workers=1"],
        [*FINDLING, "report", store, tmp_path / "gallery"],
        [*FINDLING, "export", store, tmp_path / "labels.json"],
        [FINDLING[0], "-c", LINGERING, store, query],
    ]
    calls = traced(commands, environment)
    assert findling.status(store).images.ok == 4
    assert any(map(is_local, calls))  # the worker and its scheduler
    assert [call for call in calls if not is_local(call)] == []
    assert [path for path in home.rglob("*") if path.is_file()] == []
