"""An S3 server on loopback: MinIO when it is on PATH, otherwise moto."""

import http.client
import os
import shutil
import sys
import uuid
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import s3fs

from support.processes import background, free_ports, wait_for

ACCESS_KEY = "findling-test-key"
# Distinctive, so that a test can search stores and logs for it.
SECRET_KEY = "dummy-secret-that-must-not-leak-7Qx9"
REGION = "us-east-1"


@dataclass(frozen=True)
class S3Server:
    endpoint: str
    is_minio: bool  # moto accepts any secret

    @property
    def environment(self):
        """The variables that point a process at this server, and at no other."""
        return {
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_DEFAULT_REGION": REGION,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": self.endpoint,
        }

    def filesystem(self):
        return s3fs.S3FileSystem(
            key=ACCESS_KEY,
            secret=SECRET_KEY,
            endpoint_url=self.endpoint,
            client_kwargs={"region_name": REGION},
            use_listings_cache=False,
            skip_instance_cache=True,
        )

    def new_bucket(self):
        """Create an empty bucket and return its bare name."""
        name = f"test-{uuid.uuid4().hex[:12]}"
        self.filesystem().call_s3("create_bucket", Bucket=name)
        return name


@contextmanager
def s3_server(folder):
    """Serve S3 on a free loopback port, with data and log under `folder`."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (port,) = free_ports(1)
    minio = shutil.which("minio")
    if minio:
        command = [minio, "server", "--quiet", "--address", f"127.0.0.1:{port}"]
        command += ["--certs-dir", folder / "certs", folder / "data"]
        health = "/minio/health/cluster"  # `live` and `ready` answer before writes work
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]
        health = "/"
    environment = os.environ | {
        "MINIO_ROOT_USER": ACCESS_KEY,
        "MINIO_ROOT_PASSWORD": SECRET_KEY,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }
    log = folder / "server.log"
    with background(command, log, env=environment) as process:
        wait_for(lambda: _answers(port, health), "the S3 server", process=process, log=log)
        yield S3Server(f"http://127.0.0.1:{port}", is_minio=bool(minio))


def _answers(port, path):
    try:
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
            connection.request("GET", path)
            return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
