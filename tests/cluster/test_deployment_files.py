"""What can be checked of the image and the Compose file without a container engine."""

import json
import os
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

from support.pods import dry_run, pod_specs, process_of

ROOT = Path(__file__).parents[2]
PODS = pod_specs(dry_run("/images", "s3://findling/store.zarr"))

needs_compose = pytest.mark.skipif(
    not shutil.which("docker-compose"), reason="needs docker-compose; see .ci/install-servers"
)


def compose_config(folder, **variables):
    return subprocess.run(
        ["docker-compose", "-f", ROOT / "deploy/compose.yaml", "config", "--format=json"],
        env={"PATH": os.environ["PATH"], "HOME": str(folder), "IMAGES": str(folder), **variables},
        capture_output=True,
        text=True,
    )


@pytest.fixture
def services(tmp_path):
    done = compose_config(tmp_path, MINIO_PASSWORD="long enough")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["services"]


def test_the_build_context_is_what_the_wheel_needs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = {"pyproject.toml", project["project"]["readme"], *project["project"]["license-files"]}
    needed |= set(project["tool"]["hatch"]["build"]["only-include"])
    rules = (ROOT / "deploy/Dockerfile.dockerignore").read_text().splitlines()
    assert {rule[1:] for rule in rules if rule.startswith("!")} == needed


def test_pods_run_as_the_user_of_the_image():
    context = PODS["worker"]["securityContext"]
    line = f"USER {context['runAsUser']}:{context['runAsGroup']}"
    assert line in (ROOT / "deploy/Dockerfile").read_text().splitlines()


@needs_compose
def test_compose_has_no_default_password(tmp_path):
    done = compose_config(tmp_path)
    assert done.returncode != 0
    assert "set MINIO_PASSWORD" in done.stderr


@needs_compose
def test_compose_publishes_on_loopback_and_never_the_scheduler(services):
    ports = [port for service in services.values() for port in service.get("ports", [])]
    published = {(port["host_ip"], port["target"]) for port in ports}
    assert published == {("127.0.0.1", 9000), ("127.0.0.1", 8787)}


@needs_compose
@pytest.mark.parametrize("role", PODS)
def test_compose_runs_what_a_job_runs(services, role):
    command, variables = process_of(PODS[role], secrets={})
    assert services[role]["command"] == command
    if role != "scheduler":
        variables["DASK_SCHEDULER_ADDRESS"] = "tls://scheduler:8786"
    assert variables.items() <= services[role]["environment"].items()


@needs_compose
@pytest.mark.parametrize("role", PODS)
def test_compose_gives_each_container_the_key_that_it_makes(services, role):
    path = services[role]["environment"]["DASK_DISTRIBUTED__COMM__TLS__CA_FILE"]
    assert services["credentials"]["command"][-2:] == ["findling.cluster.credentials", path]
    folder = os.path.dirname(path)
    for name in (role, "credentials"):
        assert ("tls", folder) in {(v["source"], v["target"]) for v in services[name]["volumes"]}
    assert f"-o findling -g findling -m 700 {folder}" in (ROOT / "deploy/Dockerfile").read_text()
