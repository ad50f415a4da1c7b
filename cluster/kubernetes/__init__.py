"""Runs findling as a DaskJob of the Dask operator. Only `submit_job` needs a cluster."""

from findling.cluster.kubernetes.manifests import KubeObject, job_manifests, render
from findling.cluster.kubernetes.options import JobOptions
from findling.cluster.kubernetes.submission import Submission, submit_job

__all__ = ["JobOptions", "KubeObject", "Submission", "job_manifests", "render", "submit_job"]
