"""Builds deploy/Dockerfile, and runs a job's generated commands in it as its pods would.

    cd tests; python -m benchmarks.image FOLDER

It needs root, 8 GB in FOLDER, MinIO on PATH, and Debian's buildah, bubblewrap, debootstrap and
iproute2, but no container engine or registry: a minimal Debian stands in for the base image. Each
pod runs as the user in its spec, on a read-only root, in a network namespace of its own. Each
method runs once. The default one then runs again, and its worker loses its link for over a minute.
"""

import argparse
import json
import os
import subprocess
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from findling.cluster.credentials import new_credentials
from findling.cluster.kubernetes.manifests import TLS_FILE
from support import planted
from support.pods import dry_run, pod_specs, process_of
from support.processes import background, wait_for
from support.s3 import ACCESS_KEY, SECRET_KEY, S3Server

ROOT = Path(__file__).parents[2]
BASE = "docker.io/library/python:3.11-slim"
CUT_SECONDS = 70  # the scheduler gives a silent worker up after 60
HOSTS = {"minio": 1, "scheduler": 2, "worker": 3, "runner": 4}
ADDRESSES = {host: f"10.77.0.{number}" for host, number in HOSTS.items()}
STORAGE = S3Server("http://minio:9000", is_minio=True).environment
SETTINGS = {"lod": {}, "lod-paper": {"features.longest_side": 256}, "context": planted.SMALL_RUN}
UPLOAD = """
import pathlib, s3fs, skimage.data
for name in "astronaut.png chelsea.png coffee.png rocket.jpg motorcycle_left.png coins.png".split():
    data = pathlib.Path(skimage.data.data_dir, name).read_bytes()
    s3fs.S3FileSystem().pipe_file(f"bucket/photos/{name}", data)
"""
OBJECTS = """
import sys, findling
findling.export(sys.argv[1], "/tmp/objects.json", min_score=0)
print(open("/tmp/objects.json").read())
"""


def run(*words):
    return subprocess.run(list(map(str, words)), check=True, stdout=subprocess.PIPE).stdout.decode()


def build(folder):
    """Return buildah, a container of the image, and its variables. `folder` keeps the image."""
    buildah = ["buildah", f"--root={folder}/images", f"--runroot={folder}/run"]
    if BASE not in run(*buildah, "images", "--format={{.Name}}:{{.Tag}}"):
        packages = "--include=python3-venv,python-is-python3,ca-certificates"
        run("debootstrap", "--variant=minbase", packages, "bookworm", folder / "base")
        base = run(*buildah, "from", "scratch").strip()
        run(*buildah, "add", base, folder / "base", "/")
        run(*buildah, "config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", base)
        run(*buildah, "commit", "--rm", base, BASE)
    if "localhost/findling" not in run(*buildah, "images"):
        # The build downloads as this machine does: with its authorities and its hub settings.
        bundle = "/etc/ssl/certs/ca-certificates.crt"
        variables = {name: v for name, v in os.environ.items() if name.startswith("HF_HUB_")}
        variables |= dict.fromkeys(("PIP_CERT", "SSL_CERT_FILE"), bundle)
        base = run(*buildah, "from", "--pull-never", BASE).strip()
        run(*buildah, "copy", base, bundle, bundle)
        run(*buildah, "config", *(f"--env={name}={v}" for name, v in variables.items()), base)
        run(*buildah, "commit", "--rm", base, BASE)
        files = [f"--file={ROOT}/deploy/Dockerfile"]
        files += [f"--ignorefile={ROOT}/deploy/Dockerfile.dockerignore"]
        run(*buildah, "build", "--isolation=chroot", "--pull-never", "-t=findling", *files, ROOT)
    config = json.loads(run(*buildah, "inspect", "--type=image", "findling"))["OCIv1"]["config"]
    container = run(*buildah, "from", "--pull-never", "findling").strip()
    return buildah, container, dict(each.split("=", 1) for each in config["Env"])


@contextmanager
def mounted(buildah, container):
    try:
        yield Path(run(*buildah, "mount", container).strip())
    finally:
        run(*buildah, "rm", container)


def namespace(host):
    return f"findling-{os.getpid()}-{host}"


def ip(host, *words):
    run("ip", "-n", namespace(host), *words)


@contextmanager
def network():
    """Give each host a namespace, joined by a bridge in MinIO's. None has a route out."""
    with ExitStack() as stack:
        for host, address in ADDRESSES.items():
            run("ip", "netns", "add", namespace(host))
            stack.callback(run, "ip", "netns", "delete", namespace(host))
            if host == "minio":
                ip(host, "link", "add", "eth0", "type", "bridge")
            else:
                peer = ["peer", "name", "eth0", "netns", namespace(host)]
                ip("minio", "link", "add", host, "type", "veth", *peer)
                ip("minio", "link", "set", host, "master", "eth0", "up")
            ip(host, "address", "add", f"{address}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                ip(host, "link", "set", device, "up")
        yield


@dataclass(frozen=True)
class Node:
    """Does a kubelet's part. A role keeps its /tmp from job to job, and so its kernels."""

    folder: Path
    root: Path
    variables: dict[str, str]

    def command(self, pod, words=None):
        (container,), security = pod["containers"], pod["securityContext"]
        own_words, variables = process_of(pod, {"storage": STORAGE})
        role, user, group = container["name"], security["runAsUser"], security["runAsGroup"]
        assert container["securityContext"]["readOnlyRootFilesystem"]
        sandbox = ["bwrap", "--ro-bind", self.root, "/", "--proc", "/proc", "--dev", "/dev"]
        sandbox += ["--perms", "1777", "--tmpfs", "/dev/shm", "--chdir", "/tmp", "--clearenv"]
        sandbox += ["--unshare-pid", "--unshare-uts", "--hostname", role, "--die-with-parent"]
        sandbox += ["--ro-bind", self.folder / "hosts", "/etc/hosts"]
        (self.folder / role).mkdir(exist_ok=True)
        (self.folder / role).chmod(0o777)
        for mount in container["volumeMounts"]:
            kind, name = ("--ro-bind", "tls") if mount["name"] == "tls" else ("--bind", role)
            sandbox += [kind, self.folder / name, mount["mountPath"]]
        for name, value in (self.variables | variables).items():
            sandbox += ["--setenv", name, value]
        drop = ["setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups"]
        drop += ["--no-new-privs", "--inh-caps=-all", "--bounding-set=-all"]
        return ["ip", "netns", "exec", namespace(role), *sandbox, *drop, *(words or own_words)]

    def run_job(self, name, method, *, cut=False):
        store = f"s3://bucket/{name}.zarr"
        options = {"name": "job", "secret": "storage", "workers": 1, "settings": SETTINGS[method]}
        pods = pod_specs(dry_run("s3://bucket/photos", store, method=method, **options))
        logs = {role: self.folder / f"{name}-{role}.log" for role in pods}
        with ExitStack() as stack:

            def start(role):
                return stack.enter_context(background(self.command(pods[role]), logs[role]))

            runner, _, workers = start("runner"), start("scheduler"), [start("worker")]

            def has_ended():
                if workers[-1].poll() is not None:  # its Deployment would start it again
                    workers.append(start("worker"))
                return runner.poll() is not None

            if cut:
                features = self.folder / "data/bucket" / f"{name}.zarr/features"
                wait_for(features.exists, "work", process=runner, log=logs["runner"], timeout=600)
                ip("minio", "link", "set", "worker", "down")
                time.sleep(CUT_SECONDS)
                assert runner.poll() is None, "The run ended without its only worker."
                ip("minio", "link", "set", "worker", "up")
            wait_for(has_ended, "the runner", log=logs["runner"], timeout=3600)
        assert runner.returncode == 0, logs["runner"].read_text()
        assert not any(SECRET_KEY in log.read_text() for log in logs.values())
        status = run(*self.command(pods["runner"], ["findling", "status", store, "--json"]))
        assert json.loads(status)["state"] == "complete"
        exported = json.loads(run(*self.command(pods["runner"], ["python", "-c", OBJECTS, store])))
        report = {
            "job": name,
            "images": json.loads(status)["images"]["ok"],
            "objects": len(exported["annotations"]),
            "worker_restarts": len(workers) - 1,
            "runner_restarts": logs["runner"].read_text().count("The run failed."),
        }
        print(json.dumps(report), flush=True)
        return exported["annotations"]


def run_jobs(node, methods):
    folder = node.folder
    (folder / "tls").mkdir(parents=True)
    (folder / "tls" / TLS_FILE).write_text(new_credentials())
    hosts = [f"{address} {host} job-{host}\n" for host, address in ADDRESSES.items()]
    (folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *hosts]))
    (folder / "data/bucket").mkdir(parents=True)  # a folder is a bucket
    minio = ["ip", "netns", "exec", namespace("minio"), "minio", "server"]
    minio += [f"--certs-dir={folder}/certs", folder / "data"]
    keys = {"MINIO_ROOT_USER": ACCESS_KEY, "MINIO_ROOT_PASSWORD": SECRET_KEY}
    keys |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    log = folder / "minio.log"
    with network(), background(minio, log, env=os.environ | keys) as server:
        wait_for(lambda: "API:" in log.read_text(), "MinIO", process=server, log=log)
        runner = pod_specs(dry_run(secret="storage"))["runner"]
        print(
            run(*node.command(runner, ["sh", "-c", "id; touch /opt/findling/hub/a 2>&1 || true"]))
        )
        run(*node.command(runner, ["python", "-c", UPLOAD]))
        for method in methods:
            objects = node.run_job(method, method)
            if method == "lod" and node.run_job("cut", method, cut=True) != objects:
                raise SystemExit("The cut link changed the objects.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--methods", nargs="*", choices=SETTINGS, default=list(SETTINGS))
    arguments = parser.parse_args()
    buildah, container, variables = build(arguments.folder)
    with mounted(buildah, container) as root:
        (root / "etc/hosts").touch()  # an engine makes this mount point
        node = Node(arguments.folder / f"jobs-{os.getpid()}", root, variables)
        run_jobs(node, arguments.methods)


if __name__ == "__main__":
    main()
