"""Builds a job's Kubernetes objects as plain dictionaries, with no cluster or storage."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import yaml

from findling.cluster.credentials import tls_environment
from findling.cluster.kubernetes.options import (
    DEFAULT_WORKERS,
    KubernetesOptions,
    check_options,
    default_job_name,
    worker_size,
)
from findling.cluster.kubernetes.patches import apply_patch
from findling.cluster.worker_environment import ONE_THREAD, WORKER_ENVIRONMENT, WORKER_OPTIONS

KubeObject = dict[str, Any]

API_VERSIONS = {
    **dict.fromkeys(("DaskCluster", "DaskJob", "DaskWorkerGroup"), "kubernetes.dask.org/v1"),
    "Deployment": "apps/v1",
    "Job": "batch/v1",
    "NetworkPolicy": "networking.k8s.io/v1",
}
LABELS = {"app.kubernetes.io/name": "findling", "app.kubernetes.io/managed-by": "findling"}
STORE_ANNOTATION = "findling/store"
CLUSTER_LABEL = "dask.org/cluster-name"  # the operator puts it on all that it makes for a job
KEEPER_ACCOUNT = "findling-keeper"  # as in deploy/kubernetes/namespace.yaml
TLS_MOUNT, TLS_FILE = "/opt/findling/tls", "credentials.pem"
USER_ID = 10001  # as in deploy/Dockerfile

_GPU = "nvidia.com/gpu"
_PORTS = {"tcp-comm": 8786, "http-dashboard": 8787}  # as the operator expects them
# Asks node autoscalers to spare the pods that the whole job depends on.
_DO_NOT_EVICT = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}


class Manifests(NamedTuple):
    policy: KubeObject
    job: KubeObject
    keeper: KubeObject


def job_manifests(
    image: str, store: str, args: Sequence[str], process_bytes: float, options: KubernetesOptions
) -> Manifests:
    """Return the objects of a job whose runner executes `findling ARGS`. They hold no secret."""
    check_options(image, options)
    name = options["name"] or default_job_name(store)
    pods = _pods(name, image, args, process_bytes, options)
    metadata: KubeObject = {"labels": LABELS, "annotations": {STORE_ANNOTATION: store}}
    metadata |= {"namespace": options["namespace"]} if options["namespace"] else {}

    # The operator needs no exception: it dials a scheduler only to remove workers or to end an
    # idle cluster, and a findling job asks it for neither.
    own_pods = {"podSelector": {"matchLabels": {CLUSTER_LABEL: name}}}
    policy = {**own_pods, "policyTypes": ["Ingress"], "ingress": [{"from": [own_pods]}]}
    service = {
        "type": "ClusterIP",
        "selector": {CLUSTER_LABEL: name, "dask.org/component": "scheduler"},
        "ports": [{"name": label, "port": port} for label, port in _PORTS.items()],
    }
    cluster = {
        "scheduler": {**pods["scheduler"], "service": service},
        "worker": {"replicas": options["workers"] or DEFAULT_WORKERS, **pods["worker"]},
    }
    job = {"job": pods["runner"], "cluster": {"spec": cluster}}
    # Kubernetes replaces the keeper's pod as often as it takes, and deletes it when it is done.
    keeper = {"backoffLimit": 2**31 - 1, "ttlSecondsAfterFinished": 0, "template": pods["keeper"]}
    return Manifests(
        manifest("NetworkPolicy", {"name": name, **metadata}, spec=policy),
        manifest("DaskJob", {"name": name, **metadata}, spec=job),
        manifest("Job", {"name": f"{name}-keeper", **metadata}, spec=keeper),
    )


def manifest(kind: str, metadata: KubeObject, **fields: object) -> KubeObject:
    api_version = API_VERSIONS.get(kind, "v1")
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}


def render(manifests: Manifests) -> str:
    """Return the manifests as YAML documents for `kubectl apply`."""
    return yaml.dump_all(manifests, Dumper=_Dumper, sort_keys=False, width=1000)


def _pods(
    name: str, image: str, args: Sequence[str], process_bytes: float, options: KubernetesOptions
) -> dict[str, KubeObject]:
    """Return each role's pod: its metadata and its spec."""

    def pod(role: str, command: list[str], args: list[str], cpus: float, memory: str) -> KubeObject:
        # Requests equal to limits make the pod the last to be evicted when a node runs short.
        size = {bound: {"cpu": str(cpus), "memory": memory} for bound in ("requests", "limits")}
        container = {"name": role, "image": image, "command": command, "args": args}
        return _restricted({**container, "resources": size}, options["image_pull_secret"])

    # HTTP asks for no key. Only `kubectl port-forward` reaches a pod's loopback.
    flags = ["--protocol=tls", "--dashboard-address=127.0.0.1:8787"]
    size = options["scheduler_cpus"], options["scheduler_memory"]
    scheduler = pod("scheduler", ["dask", "scheduler"], flags, *size)
    _join(scheduler, name, {"DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL": "60s"}, options)

    cpus, memory, limit = worker_size(options, process_bytes)
    flags = [f"--nworkers={cpus}", f"--memory-limit={limit}", *WORKER_OPTIONS]
    worker = pod("worker", ["dask", "worker"], flags, cpus, memory)
    address = {"DASK_SCHEDULER_ADDRESS": f"tls://{name}-scheduler:8786"}  # the operator's is tcp://
    _join(worker, name, WORKER_ENVIRONMENT | address, options)
    if options["gpus"]:
        for bound in worker["spec"]["containers"][0]["resources"].values():
            bound[_GPU] = str(options["gpus"])
        worker["spec"]["tolerations"] = [{"key": _GPU, "operator": "Exists"}]

    supervisor = ["python", "-m", "findling.cluster.supervisor", str(options["restarts"])]
    # Kubernetes would replace $(NAME) by a variable, secrets included; $$ is a plain $.
    flags = [arg.replace("$", "$$") for arg in args]
    size = options["runner_cpus"], options["runner_memory"]
    runner = pod("runner", [*supervisor, "findling"], flags, *size)
    _join(runner, name, ONE_THREAD | address, options)
    # OnFailure would repeat a permanent error for ever, with every worker held.
    runner["spec"]["restartPolicy"] = "Never"
    runner["metadata"] = scheduler["metadata"] = {"annotations": _DO_NOT_EVICT}

    command = ["python", "-m", "findling.cluster.kubernetes.keeper"]
    keeper = pod("keeper", command, [name], 0.1, "256Mi")
    pods = {"scheduler": scheduler, "worker": worker, "runner": runner, "keeper": keeper}
    if options["patch"] is not None:
        apply_patch(options["patch"], pods)
    own_account = {"serviceAccountName": KEEPER_ACCOUNT, "automountServiceAccountToken": True}
    pods["keeper"]["spec"] |= {"restartPolicy": "OnFailure", **own_account}
    return pods


def _restricted(container: KubeObject, pull_secret: str | None) -> KubeObject:
    """Wrap a container in a pod that meets the `restricted` Pod Security Standard."""
    container |= {
        "terminationMessagePolicy": "FallbackToLogsOnError",  # for `kubectl describe`
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}],
    }
    spec = {
        "containers": [container],
        "volumes": [{"name": "tmp", "emptyDir": {}}],
        "automountServiceAccountToken": False,
        # A Service named dask-… would otherwise add DASK_… variables, which Dask reads.
        "enableServiceLinks": False,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": USER_ID,
            "runAsGroup": USER_ID,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    return {"spec": spec | ({"imagePullSecrets": [{"name": pull_secret}]} if pull_secret else {})}


def _join(pod: KubeObject, name: str, env: Mapping[str, str], options: KubernetesOptions) -> None:
    """Give a pod of the Dask cluster the job's key, and any but the scheduler access to data."""
    spec, (container,) = pod["spec"], pod["spec"]["containers"]
    variables = {**env, **tls_environment(f"{TLS_MOUNT}/{TLS_FILE}")}
    container["env"] = [{"name": key, "value": value} for key, value in variables.items()]
    spec["volumes"].append({"name": "tls", "secret": {"secretName": f"{name}-tls"}})
    container["volumeMounts"].append({"name": "tls", "mountPath": TLS_MOUNT, "readOnly": True})
    if options["service_account"]:
        spec["serviceAccountName"] = options["service_account"]
    if options["secret"] and container["name"] != "scheduler":
        container["envFrom"] = [{"secretRef": {"name": options["secret"]}}]
    if options["volume_claim"] and container["name"] != "scheduler":
        # No fsGroup: it would change the owner and mode of every file in the user's volume.
        claim = {"claimName": options["volume_claim"]}
        spec["volumes"].append({"name": "data", "persistentVolumeClaim": claim})
        container["volumeMounts"].append({"name": "data", "mountPath": "/data"})


class _Dumper(yaml.SafeDumper):
    """Also quotes what kubectl, unlike PyYAML, reads as a number or a boolean: 1e3, 0o7, y."""

    def ignore_aliases(self, data: object) -> bool:
        return True


# PyYAML quotes any text that would otherwise be read as another type.
_Dumper.add_implicit_resolver("!", re.compile(r"([yYnN]|[-+]?[.0-9][-+.0-9a-fA-FoOxX_]*)$"), None)
