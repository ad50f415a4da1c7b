"""Commands that fetch or learn what a run uses."""

import shlex
from typing import Annotated

from typer import Argument, Option

import findling
from findling.pipeline.cli.app import Settings, Source, app, parse_settings
from findling.pipeline.cli.terminal import say


@app.command()
def learn_head(
    source: Source,
    out: Annotated[str, Argument(help="The safetensors file to write.")],
    scenes: Annotated[int, Option(help="Made-up scenes in the last round.")] = 3600,
    seed: Annotated[int, Option(help="Seed of the scenes and the training.")] = 0,
    settings: Settings = None,
) -> None:
    """Learn an instance head from the photographs in SOURCE, as another backbone needs."""
    findling.learn_head(source, out, scenes=scenes, seed=seed, settings=parse_settings(settings))
    say(f"Use it with --set features.head={shlex.quote(out)}")
