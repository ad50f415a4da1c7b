"""The application, and the arguments that several commands share."""

from typing import Annotated

import typer
from typer import Argument, Option

from findling.storage_schemas.errors import UsageError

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
Method = Annotated[
    str | None, Option(help="lod, lod-paper or context. By default the store's own, or else lod.")
]
Preset = Annotated[
    str | None,
    Option(help="default, or thorough: more small objects, in about three times as long."),
]
Config = Annotated[str | None, Option(metavar="FILE.toml", help="Read settings from this file.")]
Settings = Annotated[
    list[str] | None, Option("--set", metavar="STAGE.KEY=VALUE", help="One setting; repeatable.")
]
Seed = Annotated[int | None, Option(help="Seed of every sample; 0 by default.")]
Until = Annotated[str | None, Option(metavar="STAGE", help="Stop after this stage.")]
MinScore = Annotated[
    float | None, Option(help="Least score. By default, that of a usable label; 0 gives all.")
]


def parse_settings(assignments: list[str] | None) -> dict[str, object]:
    """Values stay text, which each setting's own type then reads."""
    settings: dict[str, object] = {}
    for assignment in assignments or ():
        name, equals, value = assignment.partition("=")
        if not equals:
            raise UsageError(f"--set {assignment} has no value.", "Write --set stage.key=value.")
        settings[name] = value.strip()
    return settings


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
