"""Looks after one DaskJob until it ends: python -m findling.cluster.kubernetes.keeper NAME

The operator runs the runner as a bare pod, which nothing replaces, and leaves the workers up if
that pod vanishes. The keeper runs in a Job, which Kubernetes does replace, and so keeps no state.
"""

import sys
import time
from contextlib import suppress
from typing import Any, Literal

from kubernetes.dynamic.exceptions import ConflictError

from findling.cluster.credentials import new_credentials
from findling.cluster.kubernetes.client import Namespace, connect
from findling.cluster.kubernetes.manifests import CLUSTER_LABEL, LABELS, TLS_FILE, manifest

POLL_SECONDS = 5


def job_state(namespace: Namespace, job: Any) -> Literal["new", "live", "lost", "ended"]:
    """A job is new until the operator has made its pods, and lost if its runner was taken away."""
    if job is None or job.metadata.deletionTimestamp:
        return "ended"
    status = job.status and job.status.jobStatus
    if status in (None, "JobCreated"):
        return "new"
    if status == "Successful":
        return "ended"
    runner = namespace.find("Pod", f"{job.metadata.name}-runner")
    if runner is None or runner.metadata.deletionTimestamp:
        return "lost"
    if runner.status.phase == "Failed":
        conditions = [each.type for each in runner.status.conditions or () if each.status == "True"]
        # A pod has a reason of its own only if its node ended it, as in an eviction.
        by_node = runner.status.reason not in (None, "DeadlineExceeded")
        return "lost" if by_node or "DisruptionTarget" in conditions else "ended"
    if runner.status.phase == "Succeeded":
        return "ended"
    return "lost" if status == "Failed" else "live"  # the operator has deleted its cluster


def worker_deployments(namespace: Namespace, name: str) -> list[Any]:
    selector = f"{CLUSTER_LABEL}={name},dask.org/component=worker"
    return list(namespace.call("get", "Deployment", label_selector=selector).items)


def job_parts(namespace: Namespace, name: str) -> list[Any]:
    """Return the objects that the operator would reuse, not make afresh, for this job name."""
    named = [
        namespace.find("Pod", f"{name}-runner"),
        namespace.find("DaskCluster", name),
        namespace.find("DaskWorkerGroup", f"{name}-default"),
        namespace.find("Service", f"{name}-scheduler"),
        namespace.find("Deployment", f"{name}-scheduler"),
    ]
    return [*filter(None, named), *worker_deployments(namespace, name)]


def owned_by(job: Any) -> dict[str, Any]:
    """Return the metadata that has Kubernetes delete an object with the job."""
    owner = {"apiVersion": job.apiVersion, "kind": job.kind, "uid": job.metadata.uid}
    return {"ownerReferences": [{**owner, "name": job.metadata.name}]}


def create_key(namespace: Namespace, job: Any) -> None:
    """Make the TLS key that the job's pods wait for, unless they have one."""
    metadata = {"name": f"{job.metadata.name}-tls", "labels": LABELS, **owned_by(job)}
    key = {TLS_FILE: new_credentials()}
    with suppress(ConflictError):
        namespace.create(manifest("Secret", metadata, immutable=True, stringData=key))


def tend(namespace: Namespace, name: str) -> bool:
    """Take the next step that the job needs, and return whether it may need more."""
    job = namespace.find("DaskJob", name)
    state = job_state(namespace, job)
    if state == "lost" and (parts := job_parts(namespace, name)):
        for part in parts:
            # A dead node never confirms that its pod has stopped. The store's lease covers that.
            namespace.delete(part, gracePeriodSeconds=0)
    elif state == "lost":
        print("The runner was lost. Starting it again, with a new cluster.")
        as_if_new = {"status": {"jobStatus": "JobCreated", "endTime": None}}
        namespace.patch("DaskJob", name, as_if_new, "status.patch")
    elif state != "ended" and not (job.status and job.status.jobStatus == "Running"):
        create_key(namespace, job)
    return state != "ended"


if __name__ == "__main__":
    with connect(None) as own_namespace:
        while tend(own_namespace, sys.argv[1]):
            time.sleep(POLL_SECONDS)
