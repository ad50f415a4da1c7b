"""The options that runs share, declared once for the Python API and the command line.

A function takes a group of them as `**options: Unpack[Group]`. `takes_options` makes each field a
keyword of a Python function, and `cli.app.command` makes it an option of a command. This module
imports nothing heavy, since `findling --help` reads it.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, ParamSpec, TypedDict, TypeVar, get_args

from findling.cluster.flag import Flag as Flag
from findling.cluster.kubernetes.options import KubernetesOptions
from findling.pipeline.registry import DEFAULT_METHOD, METHODS, alternatives
from findling.storage_schemas.io.locations import Location

if TYPE_CHECKING:
    from findling.cluster.session import Client
    from findling.pipeline.progress import Observer

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class Tls:
    """The PEM files with which to reach a `tls://` scheduler."""

    ca_file: Location | None = None
    cert: Location | None = None
    key: Location | None = None


Settings = Annotated[
    Mapping[str, object] | None, Flag("One setting; repeatable.", "STAGE.KEY=VALUE")
]
Until = Annotated[str | None, Flag("Stop after this stage.", "STAGE")]
Like = Annotated[
    Location | None, Flag("Label as this store does, with its models and categories.", "STORE")
]
AllowRemovals = Annotated[
    bool, Flag("Accept a source that has lost most of its files.", default=False)
]
_METHOD_HELP = f"{alternatives(METHODS)}. By default the store's own, or else {DEFAULT_METHOD}."


class SetOption(TypedDict, total=False):
    settings: Settings


class MethodOptions(TypedDict, total=False):
    method: Annotated[str | None, Flag(_METHOD_HELP)]
    preset: Annotated[str | None, Flag("default; thorough, for lod; or dinov2, for context.")]


class SettingsOptions(TypedDict, total=False):
    config: Annotated[Location | None, Flag("Read settings from this file.", "FILE.toml")]
    settings: Settings
    seed: Annotated[int | None, Flag("Seed of every sample; 0 by default.")]


class RunOptions(MethodOptions, SettingsOptions, total=False):
    """What a run computes."""

    reset: Annotated[
        bool, Flag("Start from the default settings, and not from the store's.", default=False)
    ]
    until: Until
    allow_removals: AllowRemovals
    frozen: Annotated[
        bool, Flag("Label new images with the stored models; change nothing else.", default=False)
    ]
    like: Like


class ClusterOptions(TypedDict, total=False):
    """Where a run executes, and who is told of its progress."""

    workers: Annotated[
        int | None, Flag("Local workers; by default, as many as fit. 0 uses this process.")
    ]
    scheduler: Annotated[
        str | None, Flag("Use this Dask cluster; or DASK_SCHEDULER_ADDRESS.", "ADDRESS")
    ]
    tls: Annotated[Tls | None, Flag("For a tls:// scheduler.", "FILE")]
    client: "Client | None"
    observer: "Observer | None"


class _ResumeChanges(TypedDict, total=False):
    source: Annotated[Location | None, Flag("Where a moved source now is.")]
    settings: Settings
    until: Until
    allow_removals: AllowRemovals
    redo: Annotated[
        str | None, Flag("Compute this stage again, and later ones if its result differs.", "STAGE")
    ]
    retry_failed: Annotated[
        bool, Flag("Also try again images that killed a worker.", default=False)
    ]
    frozen: Annotated[
        bool | None,
        Flag("Use the stored models, or learn them again. By default, as the last run did."),
    ]


class DiscoverOptions(RunOptions, ClusterOptions): ...


class ResumeOptions(_ResumeChanges, ClusterOptions): ...


class SubmitOptions(RunOptions, KubernetesOptions): ...


class EstimateOptions(MethodOptions, SettingsOptions, total=False):
    until: Until
    like: Like
    workers: Annotated[int | None, Flag("By default, as many as fit here.")]


class TransferOptions(ClusterOptions, total=False):
    format: Annotated[str, Flag("coco, or yolo for a pose dataset.", default="coco")]
    leave_one_out: Annotated[
        bool, Flag("Predict and score the labelled images instead.", default=False)
    ]
    least_score: Annotated[float, Flag("Use only hits that verify above this.", default=0.0)]
    plot: Annotated[Location | None, Flag("Draw precision against recall.", "FILE.svg")]


class TableOptions(SettingsOptions, ClusterOptions, total=False):
    self_supervised: Annotated[bool, Flag("Add rows with no supervised weights.", default=False)]
    boxes: Annotated[Location | None, Flag("Add rows with these boxes as the proposals.", "FILE")]
    stores: Annotated[Location | None, Flag("A folder or URL to keep the stores in.")]


def split_signature(
    function: Callable[..., object],
) -> tuple[list[inspect.Parameter], list[tuple[inspect.Parameter, Flag | None]]]:
    """Return a function's named parameters, and a parameter for each field of its `**options`."""
    *named, group = inspect.signature(function).parameters.values()
    options = []
    for name, annotation in get_args(group.annotation)[0].__annotations__.items():
        kind, flag = get_args(annotation) or (annotation, None)
        default = flag.default if flag else None
        parameter = inspect.Parameter(name, group.KEYWORD_ONLY, default=default, annotation=kind)
        options.append((parameter, flag))
    return named, options


def takes_options(function: Callable[P, T]) -> Callable[P, T]:
    """Give `**options` its defaults, refuse unknown keywords, and list the known in `help()`."""
    named, options = split_signature(function)
    signature = inspect.signature(function).replace(parameters=named + [p for p, _ in options])

    @functools.wraps(function)
    def with_defaults(*args: P.args, **kwargs: P.kwargs) -> T:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return function(*bound.args, **bound.kwargs)

    with_defaults.__signature__ = signature  # type: ignore[attr-defined]
    return with_defaults
