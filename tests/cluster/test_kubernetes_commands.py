"""Runs the commands of `findling submit --dry-run` as local processes, on S3.

A pod has its own network, so the only changes are the options that bind to loopback, and
where its volumes and the scheduler are.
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

from findling.cluster.credentials import write_credentials
from findling.cluster.kubernetes.manifests import TLS_FILE, TLS_MOUNT
from support import ports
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


def start_pod(text, role, port, folder, environment, secrets, *extra):
    manifests = list(yaml.safe_load_all(text))
    pod = pod_specs(manifests)[role]
    command, variables = process_of(pod, secrets)
    write_credentials(folder / TLS_FILE)  # as `submit` or the keeper would
    variables = {name: v.replace(TLS_MOUNT, str(folder)) for name, v in variables.items()}
    if role != "scheduler":  # the operator's address is tcp://
        scheme = variables.get("DASK_SCHEDULER_ADDRESS", "tcp:").partition(":")[0]
        variables["DASK_SCHEDULER_ADDRESS"] = f"{scheme}://127.0.0.1:{port}"
    log = folder / f"{role}.log"
    return background([*command, *extra], log, env=environment | variables, cwd=folder)


def test_pods_answer_only_those_of_their_own_job(tmp_path, bare_environment):
    words = ["submit", "s3://a/b", "s3://a/c", "--image=findling", "--dry-run"]
    text = findling(*words, environment=bare_environment)
    port, dashboard = free_ports(2)
    pod = (port, tmp_path, bare_environment, {}, *LOOPBACK)
    own = [f"--port={port}", f"--dashboard-address=127.0.0.1:{dashboard}"]
    log = tmp_path / "worker.log"
    with (
        start_pod(text, "scheduler", *pod, *own) as scheduler,
        start_pod(text, "worker", *pod) as worker,
    ):
        wait_for(lambda: "Registered to" in log.read_text(), "a worker", process=worker, log=log)
        addresses = ports.listening(scheduler.pid) | ports.listening(worker.pid)
        addresses.remove(("127.0.0.1", dashboard))
        assert [ports.admitted(address) for address in addresses] == [[], [], []]
    command, _ = process_of(pod_specs(yaml.safe_load_all(text))["scheduler"], {})
    assert "--dashboard-address=127.0.0.1:8787" in command  # which other pods cannot reach


def test_a_job_finishes_although_its_scheduler_is_killed(tmp_path, server, bare_environment):
    bucket, files = server.new_bucket(), server.filesystem()
    # Kubernetes would put the secret in this name, were it not escaped.
    source, store = f"s3://{bucket}/my photos", f"s3://{bucket}/$(AWS_SECRET_ACCESS_KEY).zarr"
    for name in PHOTOS:
        files.pipe_file(f"{source}/{name}", Path(skimage.data.data_dir, name).read_bytes())
    options = ["--image", "findling", "--secret", "storage", "--dry-run"]
    text = findling("submit", source, store, *options, environment=bare_environment)
    (port,) = free_ports(1)

    def start(role, *extra):
        secrets = {"storage": server.environment}
        return start_pod(text, role, port, tmp_path, bare_environment, secrets, *extra)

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
