"""The Typer application, and the arguments and decorators that several commands share."""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import Annotated, Any, ParamSpec, TypeVar

import typer
from typer import Argument, Option

from findling.pipeline.options import Flag, Tls, split_signature
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.io.locations import Location

P = ParamSpec("P")
T = TypeVar("T")

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Source = Annotated[
    str, Argument(help="A folder, a URL such as s3://bucket/prefix, or a text file of paths.")
]
Store = Annotated[str, Argument(help="A folder or URL for findling's arrays.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def parse_settings(assignments: list[str] | None) -> dict[str, object]:
    """Split each `stage.key=value`. The value stays text until its setting's type parses it."""
    settings: dict[str, object] = {}
    for assignment in assignments or ():
        name, equals, value = assignment.partition("=")
        if not equals:
            raise UsageError(f"--set {assignment} has no value.", "Write --set stage.key=value.")
        settings[name] = value.strip()
    return settings


def command(function: Callable[..., None]) -> None:
    """Register a command whose `**options` become options, and reach it in their Python form."""
    named, options = split_signature(function)
    added = [each for option, flag in options if flag for each in _for_typer(option, flag)]

    @functools.wraps(function)
    def run(**given: Any) -> None:
        if "settings" in given:
            given["settings"] = parse_settings(given["settings"])
        if "tls_key" in given:
            given["tls"] = Tls(*(given.pop(f"tls_{field.name}") for field in fields(Tls)))
        function(**given)

    run.__signature__ = inspect.Signature(named + added)  # type: ignore[attr-defined]
    app.command()(run)


def _for_typer(option: inspect.Parameter, flag: Flag) -> Iterator[inspect.Parameter]:
    """Yield an option as Typer needs it: paths as text, `--set` as a list, and TLS as 3 files."""
    names, kind, spelling = [option.name], option.annotation, []
    if option.name == "settings":
        kind, spelling = list[str] | None, ["--set"]
    elif option.name == "tls":
        kind, names = str | None, [f"tls_{field.name}" for field in fields(Tls)]
    elif kind == Location | None:
        kind = str | None
    elif kind is bool:
        spelling = [f"--{option.name.replace('_', '-')}"]  # or Typer adds --no-NAME
    for name in names:
        described = Annotated[kind, Option(*spelling, help=flag.help, metavar=flag.metavar)]  # type: ignore[valid-type]
        yield option.replace(name=name, annotation=described)


def with_progress(function: Callable[P, T]) -> Callable[P, T]:
    """Return `function` with an `observer` that shows its progress while it runs."""

    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        from findling.pipeline.cli.bars import progress_display

        with progress_display() as observer:
            kwargs["observer"] = observer
            return function(*args, **kwargs)

    return run


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"findling {version('findling')}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Find the objects that recur in a collection of unlabelled images."""
