"""Progress as log lines. The command line swaps in bars when it has a terminal."""

import logging
import time
from typing import Protocol

from findling.storage_schemas.records import StageProgress

LOG_SECONDS = 10.0

log = logging.getLogger("findling")


class Observer(Protocol):
    """Is told of a run's progress."""

    def advance(self, stage: StageProgress, round_name: str, done: int, total: int) -> None:
        """Called when a round begins, and whenever more of its units are done."""

    def finish(self, stage: StageProgress, *, reused: bool) -> None:
        """Called when a stage ends. `reused` means that the store already had all its units."""


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def round_label(stage: StageProgress) -> str:
    return stage.name if stage.rounds <= 1 else f"{stage.name} (round {stage.rounds})"


class SilentObserver:
    def advance(self, stage: StageProgress, round_name: str, done: int, total: int) -> None:
        pass

    def finish(self, stage: StageProgress, *, reused: bool) -> None:
        pass


class LogObserver:
    def __init__(self) -> None:
        self._round = ("", "")
        self._done_before = 0
        self._started = self._logged = 0.0

    def advance(self, stage: StageProgress, round_name: str, done: int, total: int) -> None:
        now = time.monotonic()
        if self._round != (stage.name, round_name):
            if self._round[0] != stage.name:
                log.info("%s: %d of %d units done", stage.name, done, total)
                self._logged = now
            self._round, self._done_before, self._started = (stage.name, round_name), done, now
        elif now - self._logged > LOG_SECONDS and self._done_before < done < total:
            left = (total - done) * (now - self._started) / (done - self._done_before)
            label = round_label(stage)
            log.info("%s: %d of %d units done, about %s left", label, done, total, duration(left))
            self._logged = now

    def finish(self, stage: StageProgress, *, reused: bool) -> None:
        outcome = "up to date" if reused else f"done, {duration(stage.core_seconds)} of core time"
        log.info("%s: %s", stage.name, "kept as learnt" if stage.kept else outcome)
