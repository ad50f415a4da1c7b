"""Connects to Kubernetes with its own client, and turns its failures into findling's errors."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

from kubernetes import config
from kubernetes.client import ApiClient, Configuration
from kubernetes.dynamic import DynamicClient
from kubernetes.dynamic.exceptions import DynamicApiError, NotFoundError, ResourceNotFoundError
from urllib3.exceptions import HTTPError

from findling.cluster.kubernetes.manifests import API_VERSIONS, KubeObject
from findling.storage_schemas.errors import FindlingError, UsageError

_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_METADATA_ONLY = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
_REMEDIES = {
    400: "Check --patch, the job's options and the Dask operator's version.",
    401: "It does not accept your credentials, so log in again.",
    403: "Check the namespace, and ask for the role in deploy/kubernetes/submitter.yaml.",
    404: "Create it, or correct the name.",
    422: "Check --patch and the job's options.",
}


class _Client(DynamicClient):
    def request(self, *arguments: Any, **options: Any) -> Any:
        # Unless it is strict, the server silently drops fields that it does not know.
        options |= {"query_params": [("fieldValidation", "Strict")], "_request_timeout": (10, 30)}
        if isinstance(answer := super().request(*arguments, **options), str):
            raise HTTPError("it is not JSON")
        return answer


@dataclass(frozen=True)
class Namespace:
    """The objects that this returns have their fields as attributes, and None for absent ones."""

    name: str
    client: Any

    def call(self, verb: str, kind: str, **options: Any) -> Any:
        resource = self.client.resources.get(api_version=API_VERSIONS.get(kind, "v1"), kind=kind)
        return attrgetter(verb)(resource)(namespace=self.name, **options)

    def find(self, kind: str, name: str) -> Any:
        """Return an object or None. A Secret's values never leave the cluster."""
        headers = {"Accept": _METADATA_ONLY} if kind == "Secret" else {}
        with suppress(NotFoundError):
            return self.call("get", kind, name=name, header_params=headers)

    def create(self, body: KubeObject, **options: Any) -> Any:
        return self.call("create", body["kind"], body=body, **options)

    def patch(self, kind: str, name: str, body: KubeObject, verb: str = "patch") -> None:
        self.call(verb, kind, name=name, body=body, content_type="application/merge-patch+json")

    def delete(self, found: Any, **options: Any) -> None:
        """Delete exactly this object, never a newer one of the same name."""
        body = {"preconditions": {"uid": found.metadata.uid}, "propagationPolicy": "Background"}
        with suppress(NotFoundError):
            self.call("delete", found.kind, name=found.metadata.name, body=body | options)


@contextmanager
def connect(namespace: str | None) -> Iterator[Namespace]:
    """Connect as kubectl would: by kubeconfig, or else as the pod that this runs in."""
    settings = Configuration()
    settings.retries = False  # a repeated request would report a false conflict
    default_namespace = _load_credentials(settings)
    try:
        with ApiClient(settings) as api, tempfile.TemporaryDirectory() as cache:
            client = _Client(api, f"{cache}/resources.json")  # type: ignore[no-untyped-call]
            yield Namespace(namespace or default_namespace, client)
    except ResourceNotFoundError:
        cause = "This cluster has no DaskJob resource."
        raise UsageError(cause, "Install the Dask Kubernetes operator.") from None
    except (DynamicApiError, HTTPError) as error:
        message = str(error.summary() if isinstance(error, DynamicApiError) else error)[:500]
        if remedy := _REMEDIES.get(getattr(error, "status", 0)):
            raise UsageError(f"Kubernetes refused: {message.rstrip('.')}.", remedy) from None
        raise FindlingError(
            f"Got no usable answer from the Kubernetes cluster at {settings.host}: {message}.",
            "Check that `kubectl cluster-info` works, and submit again.",
        ) from None


def _load_credentials(settings: Configuration) -> str:
    """Fill in `settings` and return the namespace that they default to."""
    chosen = os.environ.get("KUBECONFIG")
    path = chosen or os.path.expanduser("~/.kube/config")
    try:
        if not chosen and not os.path.exists(path) and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(settings)
            return _POD_NAMESPACE.read_text().strip()
        config.load_kube_config(path, client_configuration=settings, persist_config=False)
        _, current = config.list_kube_config_contexts(path)
        return str(current["context"].get("namespace") or "default")
    except Exception as error:  # a malformed file raises whatever the loader trips over
        # A parser's message may quote the file, and so a token.
        detail = error if isinstance(error, config.ConfigException) else "It cannot be read."
        raise UsageError(
            f"Found no Kubernetes cluster in {path}: {str(detail).rstrip('.')}.",
            "Set KUBECONFIG, or choose a context with `kubectl config use-context`.",
        ) from None
