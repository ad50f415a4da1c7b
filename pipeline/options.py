"""The options of the commands, declared once for the Python API and the command line.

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
from findling.pipeline.registry import DEFAULT_METHOD, METHODS, alternatives, ranking_methods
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
MinScore = Annotated[
    float | None, Flag("Least score. By default, that of a usable label; 0 gives all.")
]
_METHOD_HELP = f"{alternatives(METHODS)}. By default the store's own, or else {DEFAULT_METHOD}."
_FORMAT_HELP = (
    "coco, yolo, voc, cvat, label-studio, parquet, csv, counts, crops or zarr. "
    "By default, what OUT's suffix suggests."
)
_SHAPES_HELP = (
    "boxes, polygons or masks. By default polygons in coco, masks in parquet, and otherwise boxes."
)
_FOR_RANKING = f"For --method {ranking_methods()}"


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


class ReportOptions(TypedDict, total=False):
    min_score: MinScore
    names: Annotated[Location | None, Flag("Start from the names that a gallery saved.", "FILE")]
    max_images: Annotated[int, Flag("Of a larger collection, draw a sample.", default=2000)]


class ExportOptions(TypedDict, total=False):
    format: Annotated[str | None, Flag(_FORMAT_HELP)]
    names: Annotated[Location | None, Flag("Name, merge and drop categories.", "FILE.json")]
    min_score: MinScore
    shapes: Annotated[str | None, Flag(_SHAPES_HELP)]
    val_fraction: Annotated[
        float | None, Flag("For yolo and voc: the share to hold out; 0.2 by default.")
    ]
    image_url: Annotated[str | None, Flag("For label-studio: where it will find OUT/images.")]
    keep_metadata: Annotated[
        bool, Flag("Copy images with their metadata, locations included.", default=False)
    ]
    stage: Annotated[str | None, Flag("For zarr: the stage to write; by default the results.")]


class SearchOptions(TypedDict, total=False):
    count: Annotated[int | None, Flag("How many to list: 20, or with --min-similarity all.")]
    min_similarity: Annotated[float | None, Flag("The least cosine to list.")]
    min_score: Annotated[float, Flag("Search only objects that score this much.", default=0)]


class EvaluateOptions(TypedDict, total=False):
    names: Annotated[Location | None, Flag("The gallery's names file.", "FILE")]
    images: Annotated[Location | None, Flag("The images' folder, for their sizes.")]
    count_crowds: Annotated[
        bool, Flag("Count COCO's iscrowd annotations as objects.", default=False)
    ]
    clusters: Annotated[int, Flag(f"{_FOR_RANKING}: how many to score.", default=50)]
    plot: Annotated[Location | None, Flag(f"{_FOR_RANKING}: purity by coverage.", "FILE.svg")]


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
