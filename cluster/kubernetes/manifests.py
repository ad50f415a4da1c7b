"""Builds a job's Kubernetes objects as plain dictionaries, with no cluster or storage."""

import base64
import logging
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from findling.cluster.credentials import new_credentials, tls_environment
from findling.cluster.kubernetes.options import JobOptions, default_job_name
from findling.cluster.worker_environment import ONE_THREAD, WORKER_ENVIRONMENT, WORKER_OPTIONS
from findling.storage_schemas.errors import UsageError

logger = logging.getLogger(__name__)

KubeObject = dict[str, Any]

MANAGED_BY = {"app.kubernetes.io/managed-by": "findling"}
STORE_ANNOTATION = "findling/store"
CLUSTER_LABEL = "dask.org/cluster-name"  # the operator puts it on all that it makes for a job
DATA_MOUNT = "/data"
TLS_MOUNT = "/opt/findling/tls"
TLS_FILE = "credentials.pem"
USER_ID = 10001  # as in deploy/Dockerfile

_SCHEDULER_ENVIRONMENT = {"DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL": "60s"}
# Asks node autoscalers to spare the pods that the whole job depends on.
_DO_NOT_EVICT = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}
_CREDENTIALS_IN_URL = re.compile(
    r"://[^/@\[]*:(?![0-9]+/)[^@]*@"  # user:password@, but not host:port/path@
    r"|://.*[?&][\w-]*(sig|signature|token|secret|password|key)=",
    re.IGNORECASE,
)


def job_manifests(options: JobOptions, store: str, arguments: Sequence[str]) -> list[KubeObject]:
    """Return a NetworkPolicy, a Secret and a DaskJob whose runner executes `findling ARGUMENTS`.

    The Secret holds a new TLS key, which the pods require of every connection. Its name is new too,
    so that nothing applied later can change the key of a running job.
    """
    if any(_CREDENTIALS_IN_URL.search(text) for text in (store, *arguments)):
        raise UsageError(
            "A URL holds a password or a token, which anyone who can list jobs could read.",
            "Remove it, and pass credentials in a Kubernetes Secret.",
        )
    name = options.name or default_job_name(store)
    tls_secret = f"{name}-tls-{secrets.token_hex(4)}"
    secret_metadata = _metadata(tls_secret, options.namespace, store)
    secret_metadata["labels"][CLUSTER_LABEL] = name
    return [
        {
            "apiVersion": "networking.k8s.io/v1",
            "kind": "NetworkPolicy",
            "metadata": _metadata(name, options.namespace, store),
            # The operator needs no exception: it dials a scheduler only to remove workers or
            # to end an idle cluster, and a findling job asks for neither.
            "spec": {
                "podSelector": {"matchLabels": {CLUSTER_LABEL: name}},
                "policyTypes": ["Ingress"],
                "ingress": [{"from": [{"podSelector": {"matchLabels": {CLUSTER_LABEL: name}}}]}],
            },
        },
        {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": secret_metadata,
            "immutable": True,
            "data": {TLS_FILE: base64.b64encode(new_credentials().encode()).decode()},
        },
        {
            "apiVersion": "kubernetes.dask.org/v1",
            "kind": "DaskJob",
            "metadata": _metadata(name, options.namespace, store),
            "spec": {
                "job": _runner(options, name, tls_secret, arguments),
                "cluster": {
                    "spec": {
                        "scheduler": _scheduler(options, name, tls_secret),
                        "worker": _workers(options, name, tls_secret),
                    }
                },
            },
        },
    ]


def render(manifests: Sequence[KubeObject]) -> str:
    """Return the manifests as YAML documents for `kubectl apply`."""
    if any(manifest["kind"] == "Secret" for manifest in manifests):
        logger.warning("This YAML holds the job's private key: keep it out of version control.")
    return yaml.dump_all(manifests, Dumper=_Dumper, sort_keys=False, width=1000)


def _metadata(name: str, namespace: str | None, store: str) -> KubeObject:
    return {
        "name": name,
        **({"namespace": namespace} if namespace else {}),
        "labels": {"app.kubernetes.io/name": "findling", **MANAGED_BY},
        "annotations": {STORE_ANNOTATION: store},
    }


def _runner(options: JobOptions, name: str, tls_secret: str, args: Sequence[str]) -> KubeObject:
    supervisor = ["python", "-m", "findling.cluster.supervisor", str(options.restarts)]
    container = {
        "name": "runner",
        "command": [*supervisor, "findling"],
        # Kubernetes would replace $(NAME) by a variable, secrets included; $$ is a plain $.
        "args": [arg.replace("$", "$$") for arg in args],
        "env": _environment(ONE_THREAD | _scheduler_address(name)),
        "resources": _resources(options.runner_cpus, options.runner_memory),
        # Shows the cause of a failure in `kubectl describe`.
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    return {
        "metadata": {"annotations": dict(_DO_NOT_EVICT)},
        # OnFailure would repeat a permanent error for ever, with every worker held. The
        # supervisor restarts a bounded number of times instead.
        "spec": {"restartPolicy": "Never", **_pod(options, container, tls_secret, reads_data=True)},
    }


def _scheduler_address(name: str) -> dict[str, str]:
    """Return a tls:// address, which replaces the operator's default tcp:// one."""
    return {"DASK_SCHEDULER_ADDRESS": f"tls://{name}-scheduler:8786"}


def _scheduler(options: JobOptions, name: str, tls_secret: str) -> KubeObject:
    ports = {"tcp-comm": 8786, "http-dashboard": 8787}  # as the operator expects them
    container = {
        "name": "scheduler",
        "command": ["dask", "scheduler"],
        # HTTP asks for no key. Only `kubectl port-forward` reaches a pod's loopback.
        "args": ["--protocol=tls", "--dashboard-address=127.0.0.1:8787"],
        "env": _environment(_SCHEDULER_ENVIRONMENT),
        "ports": [
            {"name": label, "containerPort": port, "protocol": "TCP"}
            for label, port in ports.items()
        ],
        "resources": _resources(options.scheduler_cpus, options.scheduler_memory),
    }
    return {
        "metadata": {"annotations": dict(_DO_NOT_EVICT)},
        "spec": _pod(options, container, tls_secret, reads_data=False),
        "service": {
            "type": "ClusterIP",
            "selector": {CLUSTER_LABEL: name, "dask.org/component": "scheduler"},
            "ports": [
                {"name": label, "port": port, "targetPort": label, "protocol": "TCP"}
                for label, port in ports.items()
            ],
        },
    }


def _workers(options: JobOptions, name: str, tls_secret: str) -> KubeObject:
    container = {
        "name": "worker",
        "command": ["dask", "worker"],
        "args": [
            f"--nworkers={options.worker_cpus}",
            f"--memory-limit={options.process_bytes}",
            *WORKER_OPTIONS,
        ],
        "env": _environment(WORKER_ENVIRONMENT | _scheduler_address(name)),
        "resources": _resources(options.worker_cpus, options.worker_pod_memory),
    }
    return {
        "replicas": options.workers,
        "spec": _pod(options, container, tls_secret, reads_data=True),
    }


def _pod(
    options: JobOptions, container: KubeObject, tls_secret: str, *, reads_data: bool
) -> KubeObject:
    """Wrap a container in a pod that meets the `restricted` Pod Security Standard."""
    container = {
        **container,
        "env": container["env"] + _environment(tls_environment(f"{TLS_MOUNT}/{TLS_FILE}")),
        "image": options.image,
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "volumeMounts": [
            {"name": "tmp", "mountPath": "/tmp"},
            {"name": "tls", "mountPath": TLS_MOUNT, "readOnly": True},
        ],
    }
    pod: KubeObject = {
        "containers": [container],
        "volumes": [
            {"name": "tmp", "emptyDir": {}},
            {"name": "tls", "secret": {"secretName": tls_secret}},
        ],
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
    if options.service_account:
        pod["serviceAccountName"] = options.service_account
    if options.image_pull_secret:
        pod["imagePullSecrets"] = [{"name": options.image_pull_secret}]
    if reads_data and options.secret:
        container["envFrom"] = [{"secretRef": {"name": options.secret}}]
    if reads_data and options.volume_claim:
        # No fsGroup: it would change the owner and mode of every file in the user's volume.
        claim = {"claimName": options.volume_claim}
        pod["volumes"].append({"name": "data", "persistentVolumeClaim": claim})
        container["volumeMounts"].append({"name": "data", "mountPath": DATA_MOUNT})
    return pod


def _resources(cpus: int, memory: str) -> KubeObject:
    """Set requests equal to limits, so that the pod is evicted last when a node runs short."""
    return {bound: {"cpu": str(cpus), "memory": memory} for bound in ("requests", "limits")}


def _environment(variables: Mapping[str, str]) -> list[KubeObject]:
    return [{"name": name, "value": value} for name, value in variables.items()]


class _Dumper(yaml.SafeDumper):
    """Also quotes what kubectl, unlike PyYAML, reads as a number or a boolean: 1e3, 0o7, y."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        ambiguous = re.fullmatch(r"[yYnN]|[-+]?[.0-9][-+.0-9a-fA-FoOxX_]*", text)
        return self.represent_scalar("tag:yaml.org,2002:str", text, "'" if ambiguous else None)


_Dumper.add_representer(str, _Dumper.represent_text)
