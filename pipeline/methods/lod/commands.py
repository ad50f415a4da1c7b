"""Commands that fetch or learn what a run uses."""

import shlex
from typing import Annotated, Unpack

from typer import Argument, Option

import findling
from findling.pipeline.cli.app import Source, command
from findling.pipeline.cli.terminal import say
from findling.pipeline.options import SetOption


@command
def learn_head(
    source: Source,
    out: Annotated[str, Argument(help="The safetensors file to write.")],
    scenes: Annotated[int, Option(help="Made-up scenes in the last round.")] = 3600,
    seed: Annotated[int, Option(help="Seed of the scenes and the training.")] = 0,
    **options: Unpack[SetOption],
) -> None:
    """Learn an instance head from the photographs in SOURCE, as another backbone needs."""
    findling.learn_head(source, out, scenes=scenes, seed=seed, **options)
    say(f"Use it with --set features.head={shlex.quote(out)}")
