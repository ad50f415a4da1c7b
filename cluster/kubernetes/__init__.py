"""Runs findling as a DaskJob of the Dask operator. Only `submit_job` needs a cluster."""

from findling.cluster.kubernetes.manifests import Manifest, job_manifests, render
from findling.cluster.kubernetes.options import JobOptions
from findling.cluster.kubernetes.submission import Submission, submit_job

__all__ = ["JobOptions", "Manifest", "Submission", "job_manifests", "render", "submit_job"]
