"""Progress bars on a terminal, and log lines anywhere else."""

import contextlib
import sys
from collections.abc import Iterator

from rich import progress
from rich.console import Console

from findling.pipeline.progress import LogObserver, Observer, duration, round_label
from findling.storage_schemas.records import StageProgress


class BarObserver:
    def __init__(self, bars: progress.Progress) -> None:
        self._bars = bars
        self._bar = bars.add_task("listing", total=None)
        self._round = ("", "")

    def advance(self, stage: StageProgress, round_name: str, done: int, total: int) -> None:
        if self._round != (stage.name, round_name):
            self._round = (stage.name, round_name)
            self._bars.reset(self._bar, total=total, completed=done, description=round_label(stage))
        # Rich's speed starts at its first sample, so give it one of no progress.
        self._bars.advance(self._bar, 0)
        self._bars.update(self._bar, completed=done, total=total)

    def finish(self, stage: StageProgress, *, reused: bool) -> None:
        outcome = "up to date" if reused else f"{duration(stage.core_seconds)} of core time"
        outcome = "kept as learnt" if stage.kept else outcome
        self._bars.console.print(f"[green]✓[/] {stage.name:<12} [dim]{outcome}", highlight=False)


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
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=4,
        speed_estimate_period=1800,  # a unit can take minutes
    ) as bars:
        yield BarObserver(bars)
