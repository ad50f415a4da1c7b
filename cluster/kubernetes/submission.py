"""Creates a job on a cluster, in place of an earlier one that has ended."""

import logging
import posixpath
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from findling.cluster.kubernetes.client import Forbidden, Namespace, connect
from findling.cluster.kubernetes.manifests import (
    CLUSTER_LABEL,
    DATA_MOUNT,
    MANAGED_BY,
    STORE_ANNOTATION,
    KubeObject,
)
from findling.storage_schemas.errors import FindlingError, UsageError

logger = logging.getLogger(__name__)

CLEANUP_SECONDS = 120.0
PICKUP_SECONDS = 15.0
_BEFORE_RUNNER = (None, "JobCreated")  # the job's status until the operator has made its pod


@dataclass(frozen=True)
class Submission:
    """A job that now exists. As text, it says how to follow the job."""

    name: str
    namespace: str
    replaced: bool  # an ended job of this name was deleted first
    picked_up: bool  # the operator has made the runner's pod

    def __str__(self) -> str:
        return (
            f"{'Resubmitted' if self.replaced else 'Submitted'} DaskJob {self.name}. "
            f"Follow it with: kubectl logs -n {self.namespace} -f {self.name}-runner"
        )


def submit_job(manifests: Sequence[KubeObject]) -> Submission:
    """Create what `job_manifests` returned, without waiting for the run.

    An ended job of the same name is replaced, which resumes its store. A live one is an error,
    and so is any object in the way that findling did not create. These checks, and the
    server's own, come before the first change.
    """
    policy, secret, job = manifests
    name = job["metadata"]["name"]
    _check_paths(job)
    with connect(job["metadata"].get("namespace")) as namespace:
        _check_prerequisites(namespace, job)
        old_policy, old_job = namespace.get("NetworkPolicy", name), namespace.get("DaskJob", name)
        for found in (old_policy, old_job, *_dependents(namespace, name)):
            if found:
                _check_ours(found)
        if old_job and _is_live(namespace, old_job):
            store = old_job["metadata"].get("annotations", {}).get(STORE_ANNOTATION)
            raise FindlingError(
                f"DaskJob {name} is already running, on the store {store}.",
                f"Let it end, or stop it with `kubectl delete -n {namespace.name} daskjob {name}` "
                "and submit again.",
            )
        namespace.validate(job)
        namespace.validate(secret)

        # The policy has no owner and outlives the job, so that it also covers pods that are
        # still shutting down.
        if old_policy:
            namespace.replace(old_policy, policy)
        else:
            namespace.create(policy)
        if old_job:
            namespace.delete(old_job)
        _wait_until_gone(namespace, name)
        _create_with_secret(namespace, job, secret)
        return Submission(name, namespace.name, bool(old_job), _wait_for_pickup(namespace, name))


def _create_with_secret(namespace: Namespace, job: KubeObject, secret: KubeObject) -> None:
    """Make the job own its Secret, so that they are deleted together. Pods wait for a Secret."""
    created = namespace.create(job)
    owner = {key: created[key] for key in ("apiVersion", "kind")}
    owner |= {key: created["metadata"][key] for key in ("name", "uid")}
    try:
        namespace.create({**secret, "metadata": {**secret["metadata"], "ownerReferences": [owner]}})
    except BaseException:  # Ctrl-C too: the job would count as live, and never start
        with suppress(FindlingError):
            namespace.delete(created)
        raise


def _check_paths(job: KubeObject) -> None:
    """Refuse a source or store on a disk that the pods do not have."""
    runner = job["spec"]["job"]["spec"]["containers"][0]
    mounted = any(mount["mountPath"] == DATA_MOUNT for mount in runner["volumeMounts"])
    arguments = runner["args"]
    positional = arguments[arguments.index("--") + 1 :] if "--" in arguments else []
    for location in (job["metadata"]["annotations"][STORE_ANNOTATION], *positional):
        path = location.removeprefix("file://")
        on_volume = mounted and f"{posixpath.normpath(path)}/".startswith(f"{DATA_MOUNT}/")
        if "://" not in path and not on_volume:
            raise UsageError(
                f"The job's pods cannot reach the local path {location}.",
                f"Use a URL such as s3://bucket/prefix, or a volume claim and a path under "
                f"{DATA_MOUNT}.",
            )


def _check_prerequisites(namespace: Namespace, job: KubeObject) -> None:
    """Raise if an object that the pods need is missing, since they would wait for it silently.

    The checks are skipped for a user who may submit jobs but may not read these objects.
    """
    if not namespace.has_dask_resources():
        raise UsageError(
            "This cluster has no DaskJob resource.", "Install the Dask Kubernetes operator."
        )
    with suppress(Forbidden):
        if not namespace.exists():
            raise UsageError(
                f"There is no namespace {namespace.name}.", "Create it, or choose another."
            )
    for kind, name in _references(job["spec"]["job"]["spec"]):
        with suppress(Forbidden):
            if not namespace.has(kind, name):
                raise UsageError(
                    f"There is no {kind} {name} in the namespace {namespace.name}.",
                    "Create it, or correct the name.",
                )


def _references(pod: KubeObject) -> Iterator[tuple[str, str]]:
    if "serviceAccountName" in pod:
        yield "ServiceAccount", pod["serviceAccountName"]
    for secret in pod.get("imagePullSecrets", []):
        yield "Secret", secret["name"]
    for source in pod["containers"][0].get("envFrom", []):
        yield "Secret", source["secretRef"]["name"]
    for volume in pod["volumes"]:
        if "persistentVolumeClaim" in volume:
            yield "PersistentVolumeClaim", volume["persistentVolumeClaim"]["claimName"]


def _dependents(namespace: Namespace, name: str) -> list[KubeObject]:
    """Return the objects that the operator would reuse, not make afresh, for this job name."""
    names = {
        "Pod": f"{name}-runner",
        "DaskCluster": name,
        "DaskWorkerGroup": f"{name}-default",
        "Service": f"{name}-scheduler",
        "Deployment": f"{name}-scheduler",
    }
    named = [namespace.get(kind, part) for kind, part in names.items()]
    workers = namespace.select("Deployment", f"{CLUSTER_LABEL}={name},dask.org/component=worker")
    return [*filter(None, named), *({**worker, "kind": "Deployment"} for worker in workers)]


def _check_ours(found: KubeObject) -> None:
    """Raise unless findling made the object. The operator copies a job's labels to its parts."""
    if not MANAGED_BY.items() <= found["metadata"].get("labels", {}).items():
        raise UsageError(
            f"{_title(found)} already exists, and findling did not create it.",
            "Choose another job name.",
        )


def _is_live(namespace: Namespace, job: KubeObject) -> bool:
    status = _status(job)
    if status in ("Successful", "Failed") or "deletionTimestamp" in job["metadata"]:
        return False
    # The operator does not notice a runner that vanished with its node, so ask for the pod.
    runner = namespace.get("Pod", f"{job['metadata']['name']}-runner")
    if runner is None:
        return status in _BEFORE_RUNNER
    ended = runner.get("status", {}).get("phase") in ("Succeeded", "Failed")
    return not ended and "deletionTimestamp" not in runner["metadata"]


def _wait_until_gone(namespace: Namespace, name: str) -> None:
    def remains() -> list[KubeObject]:
        return [
            *filter(None, [namespace.get("DaskJob", name)]),
            *_dependents(namespace, name),
        ]

    if not _poll(lambda: not remains(), CLEANUP_SECONDS) and (left := remains()):
        raise FindlingError(
            f"The earlier job is not gone yet: {', '.join(map(_title, left))}.",
            "Check that the Dask operator is running, delete these (a pod on a dead node needs "
            "--force), and submit again.",
        )


def _wait_for_pickup(namespace: Namespace, name: str) -> bool:
    if _poll(lambda: _status(namespace.get("DaskJob", name)) not in _BEFORE_RUNNER, PICKUP_SECONDS):
        return True
    logger.warning(
        "The Dask operator has not started the job yet. If it stays so, check that the operator "
        "is running and read `kubectl describe -n %s daskjob %s`.",
        namespace.name,
        name,
    )
    return False


def _poll(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.5)
    return True


def _status(job: KubeObject | None) -> str | None:
    status: str | None = (job or {}).get("status", {}).get("jobStatus")
    return status


def _title(found: KubeObject) -> str:
    return f"{found['kind']} {found['metadata']['name']}"
