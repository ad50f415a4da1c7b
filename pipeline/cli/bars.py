"""Progress bars on a terminal, and log lines anywhere else."""

import contextlib
import sys
from collections.abc import Iterator

from rich import progress
from rich.console import Console

from findling.pipeline.progress import LogObserver, Observer, outcome, time_left
from findling.storage_schemas.records import StageProgress


class BarObserver(Observer):
    def __init__(self, bars: progress.Progress) -> None:
        self._bars = bars
        self._bar = bars.add_task("listing", total=None, left="")

    def advance(self, stage: StageProgress, round_name: str, done: int, total: int) -> None:
        done, total, left = stage.units_done, stage.units_total, time_left(stage) or "... left"
        self._bars.update(self._bar, description=stage.name, completed=done, total=total, left=left)

    def finish(self, stage: StageProgress, *, reused: bool) -> None:
        line = f"[green]✓[/] {stage.name:<12} [dim]{outcome(stage, reused)}"
        self._bars.console.print(line, highlight=False)


@contextlib.contextmanager
def progress_display() -> Iterator[Observer]:
    if not sys.stderr.isatty():
        yield LogObserver()
        return
    with progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description:<12}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[left]}"),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=4,
    ) as bars:
        yield BarObserver(bars)
