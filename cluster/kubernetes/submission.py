"""Creates a job on a cluster in place of one that has ended, or resizes one that is live."""

import logging
import posixpath
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from kubernetes.dynamic.exceptions import ForbiddenError, NotFoundError

from findling.cluster.kubernetes import keeper
from findling.cluster.kubernetes import manifests as jobs
from findling.cluster.kubernetes.client import Namespace, connect
from findling.storage_schemas.errors import FindlingError, UsageError
from findling.storage_schemas.io.locations import is_url

log = logging.getLogger("findling")

CLEANUP_SECONDS = 120.0
PICKUP_SECONDS = 15.0


@dataclass(frozen=True)
class Submission:
    """A job that now exists. As text, it says how to follow the job."""

    name: str
    namespace: str
    action: Literal["Submitted", "Resubmitted", "Resized"]

    def __str__(self) -> str:
        follow = f"kubectl logs -n {self.namespace} -f {self.name}-runner"
        return f"{self.action} DaskJob {self.name}. Follow it with: {follow}"


def submit_job(
    manifests: jobs.Manifests, locations: Sequence[str], workers: int | None
) -> Submission:
    """Start a job that reads `locations`, or give a live one `workers`. Checks come first."""
    policy, job, keeper_job = manifests
    name, cluster = job["metadata"]["name"], job["spec"]["cluster"]["spec"]
    pods = [job["spec"]["job"], cluster["worker"], cluster["scheduler"]]
    _check_paths(locations, pods[:2])
    with connect(job["metadata"].get("namespace")) as namespace:
        old_job = namespace.find("DaskJob", name)
        for found in filter(None, [namespace.find("NetworkPolicy", name), *_ours(namespace, name)]):
            if not jobs.LABELS.items() <= dict(found.metadata.labels or {}).items():
                cause = f"{_title(found)} already exists, and findling did not create it."
                raise UsageError(cause, "Choose another job name.")
        if keeper.job_state(namespace, old_job) in ("new", "live"):
            _resize(
                namespace, old_job, job["metadata"]["annotations"][jobs.STORE_ANNOTATION], workers
            )
            return Submission(name, namespace.name, "Resized")
        for pod in pods:
            _check_pod(namespace, pod)
        for each in (job, keeper_job):
            namespace.create({**each, "metadata": {"generateName": "findling-"}}, dry_run="All")

        # The policy outlives the job, so that it also covers pods that are still shutting down.
        if namespace.find("NetworkPolicy", name):
            namespace.patch("NetworkPolicy", name, policy)
        else:
            namespace.create(policy)
        for found in filter(None, [namespace.find("Job", f"{name}-keeper"), old_job]):
            namespace.delete(found)
        if not _poll(lambda: not _ours(namespace, name), CLEANUP_SECONDS):
            left = ", ".join(map(_title, _ours(namespace, name)))
            remedy = "Delete these (a pod on a dead node needs --force), and submit again."
            raise FindlingError(f"The earlier job is not gone yet: {left}.", remedy)
        _start(namespace, job, keeper_job)
        return Submission(name, namespace.name, "Resubmitted" if old_job else "Submitted")


def _start(namespace: Namespace, job: jobs.KubeObject, keeper_job: jobs.KubeObject) -> None:
    created = namespace.create(job)
    try:
        keeper.create_key(namespace, created)  # so that the pods need not wait for the keeper
        metadata = keeper_job["metadata"] | keeper.owned_by(created)
        namespace.create({**keeper_job, "metadata": metadata})
    except BaseException:  # Ctrl-C too: the job would count as live, and never start
        namespace.delete(created)
        raise
    with suppress(ForbiddenError):
        if not namespace.find("ServiceAccount", jobs.KEEPER_ACCOUNT):
            log.warning("To have a lost runner replaced, apply deploy/kubernetes/namespace.yaml.")
    runner = f"{created.metadata.name}-runner"
    if not _poll(lambda: namespace.find("Pod", runner), PICKUP_SECONDS):
        log.warning("The Dask operator has not started the job yet. Check that it is running.")


def _resize(namespace: Namespace, job: Any, store: str, workers: int | None) -> None:
    name, its_store = job.metadata.name, job.metadata.annotations[jobs.STORE_ANNOTATION]
    before = job.spec.cluster.spec.worker.replicas
    if its_store != store or workers in (None, before):
        raise FindlingError(
            f"DaskJob {name} is already running, with {before} worker(s) on the store {its_store}.",
            "Give another --workers to resize it. For any other change, stop it with "
            f"`kubectl delete -n {namespace.name} daskjob {name}` and submit again.",
        )
    # The operator cannot choose workers to remove, since the scheduler does not admit it.
    deployments = keeper.worker_deployments(namespace, name)
    for surplus in sorted(deployments, key=lambda each: not each.status.readyReplicas)[workers:]:
        namespace.delete(surplus)
    size = {"spec": {"worker": {"replicas": workers}}}
    namespace.patch("DaskJob", name, {"spec": {"cluster": size}})  # for the keeper's next cluster
    with suppress(NotFoundError):
        namespace.patch("DaskCluster", name, size)
    log.info("The job goes from %d to %d worker(s), and keeps its other options.", before, workers)


def _check_paths(locations: Sequence[str], pods: Sequence[jobs.KubeObject]) -> None:
    for pod in pods:
        own = [each["name"] for each in pod["spec"]["volumes"] if "emptyDir" in each]
        mounts = pod["spec"]["containers"][0]["volumeMounts"]
        folders = [posixpath.join(m["mountPath"], "") for m in mounts if m["name"] not in own]
        for location in locations:
            if not is_url(location) and not f"{location}/".startswith(tuple(folders)):
                raise UsageError(
                    f"The job's pods cannot reach the local path {location}.",
                    "Use a URL such as s3://bucket/prefix, or --volume-claim and a path in /data.",
                )


def _check_pod(namespace: Namespace, pod: jobs.KubeObject) -> None:
    """Raise if the pod could not start. The server accepts a DaskJob whatever its pods are."""
    spec, metadata = pod["spec"], {**pod.get("metadata", {}), "generateName": "findling-"}
    namespace.create(jobs.manifest("Pod", metadata, spec=spec), dry_run="All")
    secrets = [each.get("secretRef") for each in spec["containers"][0].get("envFrom", [])]
    secrets += spec.get("imagePullSecrets", [])
    claims = [each.get("persistentVolumeClaim") for each in spec["volumes"]]
    needed = [("Secret", each["name"]) for each in secrets if each and not each.get("optional")]
    needed += [("PersistentVolumeClaim", each["claimName"]) for each in claims if each]
    for kind, name in needed:
        if not namespace.find(kind, name):
            cause = f"There is no {kind} {name} in the namespace {namespace.name}."
            raise UsageError(cause, "Create it, or correct the name.")


def _ours(namespace: Namespace, name: str) -> list[Any]:
    """Return the objects that have this job's names, and that go when the job does."""
    names = {"DaskJob": name, "Job": f"{name}-keeper", "Secret": f"{name}-tls"}
    named = [namespace.find(kind, part) for kind, part in names.items()]
    return [*filter(None, named), *keeper.job_parts(namespace, name)]


def _poll(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.5)
    return bool(met)


def _title(found: Any) -> str:
    return f"{found.kind.replace('PartialObjectMetadata', 'Secret')} {found.metadata.name}"
