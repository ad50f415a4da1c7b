"""Progress as log lines. The command line swaps in bars when it has a terminal."""

import logging
import time

from findling.storage_schemas.records import StageProgress

LOG_SECONDS = 10.0

log = logging.getLogger("findling")


class Observer:
    """Is told of a run's progress, and here does nothing with it."""

    def advance(self, stage: StageProgress, round_name: str, done: int, total: int) -> None:
        """Called when a round begins, and whenever more of its units are done."""

    def finish(self, stage: StageProgress, *, reused: bool) -> None:
        """Called when a stage ends. `reused` means that the store already had all its units."""


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def time_left(stage: StageProgress) -> str:
    return f"about {duration(stage.seconds_left)} left" if stage.seconds_left else ""


def outcome(stage: StageProgress, reused: bool) -> str:
    if stage.kept:
        return "kept as learnt"
    return "up to date" if reused else f"done, {duration(stage.core_seconds)} of core time"


class LogObserver(Observer):
    _logged = ("", 0.0)
    """The stage that was last logged, and when."""

    def advance(self, stage: StageProgress, round_name: str, done: int, total: int) -> None:
        is_new = self._logged[0] != stage.name
        if is_new or (stage.seconds_left and time.monotonic() - self._logged[1] > LOG_SECONDS):
            self._logged = (stage.name, time.monotonic())
            text = f"{stage.units_done} of {stage.units_total} units done, {time_left(stage)}"
            _log_stage(stage, text.rstrip(", "), "progress", round=round_name)

    def finish(self, stage: StageProgress, *, reused: bool) -> None:
        _log_stage(stage, outcome(stage, reused), "stage_end", reused=reused)


def _log_stage(stage: StageProgress, text: str, event: str, **fields: object) -> None:
    """Log a line, with the fields that `--log-format json` adds to it."""
    fields |= stage.model_dump(mode="json", exclude={"name", "fingerprint", "digest"})
    fields = {"event": event, "stage": stage.name, **fields}
    log.info("%s: %s", stage.name, text, extra={"fields": fields})
