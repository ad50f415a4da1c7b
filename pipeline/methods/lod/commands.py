"""Commands that fetch or learn what a run uses."""

import shlex
from typing import Annotated, Unpack

from typer import Argument, Option

import findling
from findling.pipeline.cli.app import Source, command, with_progress
from findling.pipeline.cli.terminal import say
from findling.pipeline.options import SetOption


@command
def learn_prior(
    source: Source,
    out: Annotated[str, Argument(help="The JSON file to write.")],
    **options: Unpack[SetOption],
) -> None:
    """Learn a foreground prior from SOURCE, for use on small collections."""
    with_progress(findling.learn_prior)(source, out, **options)
    say(f"Use it with --set foreground.prior={shlex.quote(out)}")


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
