"""Runs the commands of `findling submit --dry-run` as local processes, on S3.

A pod has its own network, so the only changes are the options that bind to loopback.
"""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import skimage
import yaml

from support.pods import pod_specs, process_of
from support.processes import background, free_ports, wait_for
from support.s3 import SECRET_KEY, s3_server

pytestmark = pytest.mark.slow

PHOTOS = ["astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "camera.png", "coins.png"]
LOOPBACK = ["--host=127.0.0.1", "--dashboard-address=127.0.0.1:0"]


@pytest.fixture
def server(tmp_path):
    with s3_server(tmp_path / "s3") as running:
        yield running


@pytest.fixture
def bare_environment():
    """What the image would give: the programs and the weights, and no storage credentials."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("AWS_", "DASK_"))}
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return inherited | {"PATH": path, "AWS_EC2_METADATA_DISABLED": "true"}


def findling(*words, environment):
    done = subprocess.run(["findling", *words], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_job_finishes_although_its_scheduler_is_killed(tmp_path, server, bare_environment):
    bucket, files = server.new_bucket(), server.filesystem()
    # Kubernetes would put the secret in this name, were it not escaped.
    source, store = f"s3://{bucket}/my photos", f"s3://{bucket}/$(AWS_SECRET_ACCESS_KEY).zarr"
    for name in PHOTOS:
        files.pipe_file(f"{source}/{name}", Path(skimage.data.data_dir, name).read_bytes())
    options = ["--image", "findling", "--secret", "storage", "--dry-run"]
    text = findling("submit", source, store, *options, environment=bare_environment)
    pods = pod_specs(yaml.safe_load_all(text))
    (port,) = free_ports(1)
    from_operator = {"DASK_SCHEDULER_ADDRESS": f"tcp://127.0.0.1:{port}"}

    def start(role, *extra):
        command, variables = process_of(pods[role], {"storage": server.environment})
        environment = bare_environment | variables | ({} if role == "scheduler" else from_operator)
        log = tmp_path / f"{role}.log"
        return background([*command, *extra], log, env=environment, cwd=tmp_path)

    @contextmanager
    def cluster():
        with ExitStack() as stack:
            scheduler = stack.enter_context(start("scheduler", *LOOPBACK, f"--port={port}"))
            stack.enter_context(start("worker", *LOOPBACK))
            yield scheduler

    log = tmp_path / "runner.log"
    with start("runner") as runner:  # first, as may happen to pods
        with cluster() as scheduler:
            wait_for(
                lambda: any("/catalog/" in key for key in files.find(store)),
                "work to begin",
                process=runner,
                log=log,
            )
            scheduler.kill()
        with cluster():  # as its Deployments would replace it
            wait_for(lambda: runner.poll() is not None, "the runner", log=log, timeout=600)
    assert runner.returncode == 0, log.read_text()

    with_keys = bare_environment | server.environment
    status = json.loads(findling("status", store, "--json", environment=with_keys))
    assert status["state"] == "complete"
    assert status["images"]["ok"] == len(PHOTOS)
    logs = [path.read_text() for path in tmp_path.glob("*.log")]
    assert not any(SECRET_KEY in output for output in (text, *logs))
