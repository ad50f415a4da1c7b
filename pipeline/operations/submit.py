"""Starts a run on Kubernetes."""

from typing import Any, Unpack

from findling.cluster.kubernetes import JobOptions, Submission, job_manifests, render, submit_job
from findling.pipeline.config import configure, preset_settings, user_settings
from findling.pipeline.options import KubernetesOptions, SubmitOptions, takes_options
from findling.pipeline.registry import DEFAULT_METHOD
from findling.pipeline.runner.frozen import refuse_method
from findling.storage_schemas.io.locations import Location, absolute


@takes_options
def submit(
    source: Location,
    store: Location,
    *,
    image: str,
    dry_run: bool = False,
    **options: Unpack[SubmitOptions],
) -> Submission | str:
    """Start `discover` as a Kubernetes DaskJob; with `dry_run`, only return its YAML."""
    method, seed, until = options["method"], options["seed"], options["until"]
    assumed = method or DEFAULT_METHOD  # the store may be out of this machine's reach
    values = preset_settings(assumed, options["preset"])
    values |= user_settings(options["config"], options["settings"])
    configure(assumed, values, seed).check_stage(until)
    arguments = ["discover", *([f"--method={method}"] if method else [])]
    arguments += ["--reset"] if options["reset"] else []
    arguments += [f"--set={name}={value}" for name, value in values.items()]
    arguments += [f"--seed={seed}"] if seed is not None else []
    arguments += [f"--until={until}"] if until else []
    arguments += ["--allow-removals"] if options["allow_removals"] else []
    if options["frozen"]:
        refuse_method(assumed)
        arguments.append("--frozen")
    target = absolute(store, "The store")
    arguments += ["--", absolute(source, "The source"), target]
    job: dict[str, Any] = {
        name: value for name, value in options.items() if name in KubernetesOptions.__annotations__
    }
    manifests = job_manifests(JobOptions(image, **job), target, arguments)
    return render(manifests) if dry_run else submit_job(manifests)
