"""Starts a run on Kubernetes."""

import importlib.util
from typing import TYPE_CHECKING, Any, Unpack, get_args

from findling.cluster.kubernetes.manifests import job_manifests, render
from findling.pipeline.config import configure, preset_settings, user_settings
from findling.pipeline.options import RunOptions, SubmitOptions, takes_options
from findling.pipeline.registry import DEFAULT_METHOD, load_method
from findling.pipeline.runner.frozen import refuse_method
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.io.locations import Location, absolute

if TYPE_CHECKING:
    from findling.cluster.kubernetes.submission import Submission


@takes_options
def submit(
    source: Location,
    store: Location,
    *,
    image: str,
    dry_run: bool = False,
    **options: Unpack[SubmitOptions],
) -> "Submission | str":
    """Start `discover` as a Kubernetes DaskJob; with `dry_run`, only return its YAML."""
    method = options["method"] or DEFAULT_METHOD  # the store may be out of this machine's reach
    values = preset_settings(method, options["preset"])
    if options["gpus"]:
        if "features.backend" not in load_method(method).machine_settings():
            raise UsageError(f"The method {method} cannot use a GPU.", "Leave out --gpus.")
        values["features.backend"] = "torch"
    values |= user_settings(options["config"], options["settings"])
    configuration = configure(method, values, options["seed"])
    configuration.check_stage(options["until"])
    if options["frozen"]:
        refuse_method(method)

    places = [absolute(source, "The source"), absolute(store, "The store")]
    flags, other_places = _run_flags(dict(options))
    settings = [f"--set={name}={value}" for name, value in values.items()]
    arguments = ["discover", *settings, *flags, "--", *places]
    manifests = job_manifests(image, places[1], arguments, configuration.worker_bytes(0), options)
    if dry_run:
        return render(manifests)
    if not importlib.util.find_spec("kubernetes"):
        remedy = "Install findling[kubernetes], or pipe the output of --dry-run to kubectl."
        raise UsageError("Submitting needs the Kubernetes client.", remedy)
    from findling.cluster.kubernetes.submission import submit_job

    return submit_job(manifests, places + other_places, options["workers"])


def _run_flags(options: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Return the run options but for the settings as flags, and the places that they name."""
    flags, places = [], []
    for name, annotation in RunOptions.__annotations__.items():
        flag, value = f"--{name.replace('_', '-')}", options[name]
        if name in ("preset", "config", "settings") or value is None or value is False:
            continue
        if get_args(annotation)[0] == Location | None:
            value = absolute(value, flag)
            places.append(value)
        flags.append(flag if value is True else f"{flag}={value}")
    return flags, places
