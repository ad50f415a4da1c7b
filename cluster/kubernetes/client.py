"""The few Kubernetes API calls that submitting needs, with failures as findling's errors."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from findling.cluster.kubernetes.manifests import KubeObject
from findling.storage_schemas.errors import FindlingError, UsageError

_TIMEOUT = (10, 30)  # seconds to connect and to answer
_POD_NAMESPACE_FILE = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"
_METADATA_ONLY = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
_DASK_API = "/apis/kubernetes.dask.org/v1"
_RESOURCES = {
    "DaskCluster": (_DASK_API, "daskclusters"),
    "DaskJob": (_DASK_API, "daskjobs"),
    "DaskWorkerGroup": (_DASK_API, "daskworkergroups"),
    "Deployment": ("/apis/apps/v1", "deployments"),
    "NetworkPolicy": ("/apis/networking.k8s.io/v1", "networkpolicies"),
    "PersistentVolumeClaim": ("/api/v1", "persistentvolumeclaims"),
    "Pod": ("/api/v1", "pods"),
    "Secret": ("/api/v1", "secrets"),
    "Service": ("/api/v1", "services"),
    "ServiceAccount": ("/api/v1", "serviceaccounts"),
}


class Forbidden(UsageError):
    """The user lacks a permission."""


class _NotFound(FindlingError):
    pass


@dataclass(frozen=True)
class Namespace:
    name: str
    client: Any  # a kubernetes.dynamic.DynamicClient

    def has_dask_resources(self) -> bool:
        return self._find(_DASK_API) is not None

    def exists(self) -> bool:
        return self._find(f"/api/v1/namespaces/{self.name}") is not None

    def has(self, kind: str, name: str) -> bool:
        """Ask for metadata alone, so that a Secret's values never leave the cluster."""
        path = f"{self._path(kind)}/{name}"
        return self._find(path, header_params={"Accept": _METADATA_ONLY}) is not None

    def get(self, kind: str, name: str) -> KubeObject | None:
        return self._find(f"{self._path(kind)}/{name}")

    def select(self, kind: str, label_selector: str) -> list[KubeObject]:
        return list(self._request("GET", self._path(kind), label_selector=label_selector)["items"])

    def create(self, manifest: KubeObject) -> KubeObject:
        return self._request("POST", self._path(manifest["kind"]), manifest)

    def validate(self, manifest: KubeObject) -> None:
        """Have the server validate the object in a dry run, under a generated name."""
        metadata = {**manifest["metadata"], "name": "", "generateName": "findling-"}
        body = {**manifest, "metadata": metadata}
        self._request("POST", self._path(manifest["kind"]), body, dry_run="All")

    def replace(self, old: KubeObject, new: KubeObject) -> None:
        metadata = {**new["metadata"], "resourceVersion": old["metadata"]["resourceVersion"]}
        path = f"{self._path(new['kind'])}/{metadata['name']}"
        self._request("PUT", path, {**new, "metadata": metadata})

    def delete(self, found: KubeObject) -> None:
        """Delete exactly this object, never a newer one of the same name."""
        metadata = found["metadata"]
        options = {"preconditions": {"uid": metadata["uid"]}, "propagationPolicy": "Background"}
        self._request("DELETE", f"{self._path(found['kind'])}/{metadata['name']}", options)

    def _path(self, kind: str) -> str:
        api, plural = _RESOURCES[kind]
        return f"{api}/namespaces/{self.name}/{plural}"

    def _find(self, path: str, **parameters: Any) -> KubeObject | None:
        try:
            return self._request("GET", path, **parameters)
        except _NotFound:
            return None

    def _request(
        self, method: str, path: str, body: KubeObject | None = None, **parameters: Any
    ) -> KubeObject:
        from kubernetes.client.exceptions import ApiException
        from urllib3.exceptions import HTTPError

        if method in ("POST", "PUT"):  # or the server silently drops fields that it does not know
            parameters["query_params"] = [("fieldValidation", "Strict")]
        host = self.client.configuration.host
        try:
            response = self.client.request(
                method, path, body, serialize=False, _request_timeout=_TIMEOUT, **parameters
            )
            return dict(json.loads(response.data))
        except ApiException as error:
            raise _explain(host, error.status, _message(error.body or error.reason)) from None
        except (HTTPError, ValueError) as error:
            raise _explain(host, None, str(error)) from None


@contextmanager
def connect(namespace: str | None) -> Iterator[Namespace]:
    """Connect as kubectl would: by kubeconfig, or else as the pod that this runs in."""
    try:
        from kubernetes.client.api_client import ApiClient
        from kubernetes.client.configuration import Configuration
        from kubernetes.dynamic.client import DynamicClient
    except ImportError:
        raise UsageError(
            "Submitting needs the Kubernetes client.",
            "Install findling[kubernetes], or pipe the output of --dry-run to kubectl.",
        ) from None

    configuration = Configuration()
    configuration.retries = False  # a repeated create or delete would report a false conflict
    default_namespace = _load_credentials(configuration)
    with ApiClient(configuration) as api:
        # The paths are fixed, so API discovery and its cache file are not needed.
        client = DynamicClient(api, discoverer=lambda *_: None)  # type: ignore[no-untyped-call]
        yield Namespace(namespace or default_namespace, client)


def _load_credentials(configuration: Any) -> str:
    """Fill in `configuration` and return the namespace that it defaults to."""
    from kubernetes import config

    chosen = os.environ.get("KUBECONFIG")
    path = chosen or os.path.expanduser("~/.kube/config")
    try:
        if not chosen and not os.path.exists(path) and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(configuration)  # type: ignore[no-untyped-call]
            with open(_POD_NAMESPACE_FILE) as file:
                return file.read().strip()
        config.load_kube_config(path, client_configuration=configuration, persist_config=False)  # type: ignore[no-untyped-call]
        _, current = config.list_kube_config_contexts(path)  # type: ignore[no-untyped-call]
        return str(current["context"].get("namespace") or "default")
    except Exception as error:  # a malformed file raises whatever the loader trips over
        # A parser's message may quote the file, and so a token.
        detail = error if isinstance(error, config.ConfigException) else "It cannot be read."
        raise UsageError(
            f"Found no Kubernetes cluster in {path}: {str(detail).rstrip('.')}.",
            "Set KUBECONFIG, or choose a context with `kubectl config use-context`.",
        ) from None


def _message(body: str | bytes | None) -> str:
    try:
        return str(json.loads(body or "")["message"])
    except (ValueError, KeyError, TypeError):
        return str(body)[:200].strip()


def _explain(host: str, status: int | None, message: str) -> FindlingError:
    refusal = f"Kubernetes refused: {message.rstrip('.')}."
    match status:
        case 401:
            return UsageError(f"{host} does not accept your credentials.", "Log in again.")
        case 403:
            return Forbidden(
                refusal,
                "Check the namespace, and ask for the role in deploy/kubernetes/submitter.yaml.",
            )
        case 404:
            return _NotFound(refusal, "Check that the namespace exists, then submit again.")
        case 409:
            return FindlingError(refusal, "Someone else is changing this job; submit again.")
        case 400 | 422:
            return UsageError(refusal, "Check the job's options and the Dask operator's version.")
    return FindlingError(
        f"Got no usable answer from the Kubernetes cluster at {host}: {message.rstrip('.')}.",
        "Check that `kubectl cluster-info` works.",
    )
