"""A real Kubernetes control plane on loopback. It has no nodes, so its pods stay Pending."""

import importlib.util
import json
import os
import secrets
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from support.processes import background, free_ports, wait_for

# Each user's groups. deploy/kubernetes/submitter.yaml gives the submitter's its rights.
USERS = {"admin": "system:masters", "submitter": "findling-submitters", "stranger": "strangers"}


def missing_parts():
    programs = ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl")
    missing = [program for program in programs if not shutil.which(program)]
    if not importlib.util.find_spec("dask_kubernetes"):
        missing.append("findling[kubernetes]")
    return missing


def write_kubeconfig(path, server, token, *, authority=None, namespace=None):
    cluster = {"server": server} | ({"certificate-authority": str(authority)} if authority else {})
    context = {"cluster": "test", "user": "test"} | ({"namespace": namespace} if namespace else {})
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": context}],
        "current-context": "test",
    }
    path.write_text(json.dumps(config))
    return path


@dataclass(frozen=True)
class ControlPlane:
    folder: Path
    server: str
    tokens: dict[str, str]

    def kubeconfig(self, user, namespace=None):
        """Write a kubeconfig and return its path. A user not in USERS gets a wrong token."""
        return write_kubeconfig(
            self.folder / f"{user}-{namespace}.kubeconfig",
            self.server,
            self.tokens.get(user, "expired"),
            authority=self.folder / "certs" / "apiserver.crt",
            namespace=namespace,
        )

    def account_kubeconfig(self, account, namespace):
        """Write a kubeconfig with the token that a pod of this service account would have."""
        token = self.kubectl("create", "token", "-n", namespace, account).strip()
        self.tokens[account] = token
        return self.kubeconfig(account, namespace)

    @property
    def admin_kubeconfig(self):
        return self.folder / "admin-None.kubeconfig"

    def kubectl(self, *words, stdin=None, check=True):
        own = ["--kubeconfig", self.admin_kubeconfig, "--cache-dir", self.folder / "cache"]
        done = subprocess.run(
            ["kubectl", *own, *words], input=stdin, capture_output=True, text=True, timeout=120
        )
        if check and done.returncode:
            raise RuntimeError(done.stderr)
        return done.stdout

    def install_crds(self):
        package = Path(importlib.util.find_spec("dask_kubernetes").origin).parent
        crds = package / "operator/deployment/helm/dask-kubernetes-operator/crds"
        self.kubectl("create", "-f", crds)
        wait_for(
            lambda: (
                self.kubectl(
                    "wait", "--for=condition=Established", "crd", "--all", check=False
                ).count("condition met")
                == len(list(crds.glob("*.yaml")))
            ),
            "the Dask resource definitions",
        )

    @contextmanager
    def controllers(self):
        """Run Kubernetes' controllers and the Dask operator. Call `install_crds` first."""
        manager = [
            "kube-controller-manager",
            f"--kubeconfig={self.admin_kubeconfig}",
            "--secure-port=0",
            "--leader-elect=false",
            "--controllers=deployment,replicaset,job,ttl-after-finished,"
            "serviceaccount,garbagecollector",
        ]
        operator = [sys.executable, "-m", "kopf", "run", "--all-namespaces", "--standalone"]
        operator += ["-m", "dask_kubernetes.operator.controller"]
        environment = os.environ | {"KUBECONFIG": str(self.admin_kubeconfig)}
        with (
            background(manager, self.folder / "controller-manager.log", grace=0),
            background(operator, self.folder / "operator.log", grace=0, env=environment),
        ):
            yield


@contextmanager
def control_plane(folder):
    """Run etcd and kube-apiserver with their files under `folder`."""
    etcd_port, peer_port, api_port = free_ports(3)
    etcd_url = f"http://127.0.0.1:{etcd_port}"
    plane = ControlPlane(
        folder, f"https://127.0.0.1:{api_port}", {user: secrets.token_hex() for user in USERS}
    )
    plane.kubeconfig("admin")
    (folder / "tokens.csv").write_text(
        "".join(f"{plane.tokens[user]},{user},{user},{group}\n" for user, group in USERS.items())
    )
    (folder / "accounts.key").write_bytes(
        rsa.generate_private_key(65537, 2048).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
    )
    etcd = [
        "etcd",
        "--data-dir=etcd",
        "--unsafe-no-fsync",
        f"--listen-client-urls={etcd_url}",
        f"--advertise-client-urls={etcd_url}",
        f"--listen-peer-urls=http://127.0.0.1:{peer_port}",
    ]
    api_server = [
        "kube-apiserver",
        f"--etcd-servers={etcd_url}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        f"--secure-port={api_port}",
        "--endpoint-reconciler-type=none",
        "--cert-dir=certs",
        "--token-auth-file=tokens.csv",
        "--authorization-mode=RBAC",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--service-account-issuer=https://127.0.0.1",
        "--service-account-key-file=accounts.key",
        "--service-account-signing-key-file=accounts.key",
    ]
    log = folder / "api-server.log"
    with ExitStack() as stack:
        stack.enter_context(background(etcd, folder / "etcd.log", grace=0, cwd=folder))
        process = stack.enter_context(background(api_server, log, grace=0, cwd=folder))
        wait_for(
            lambda: plane.kubectl("get", "--raw", "/readyz", check=False) == "ok",
            "the API server",
            process=process,
            log=log,
        )
        yield plane
