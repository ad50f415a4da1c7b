"""Expected errors. Each is one message that names the cause and the remedy."""

import difflib
from collections.abc import Iterable


class FindlingError(Exception):
    """Work failed. The command line prints the message and exits with `exit_status`."""

    exit_status = 1

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}".strip()


class UsageError(FindlingError):
    """An argument, a setting or an input file is wrong."""

    exit_status = 2


class CredentialsError(UsageError):
    """Storage rejected the credentials, or none were found."""


class StorageError(FindlingError):
    """A disk or a service refused a request, or did not answer it."""

    def at_start(self) -> FindlingError:
        """Return the error to raise before any work, when a refusal means a wrong argument."""
        may_pass = isinstance(self, UnreachableError | DiskFullError)
        return self if may_pass else UsageError(self.cause, self.remedy)


class UnreachableError(StorageError):
    """A transient error: storage did not answer, and the same request may succeed later."""


class ReadOnlyError(StorageError):
    """Storage forbids a write: it is mounted read-only, or we lack the permission."""


class DiskFullError(StorageError):
    """There is no room for a write, on the disk or within a quota."""


class DamagedError(FindlingError):
    """Something that the store should hold is missing or corrupt."""

    def __init__(self, cause: str, unit: str) -> None:
        super().__init__(cause, "Run `findling verify` on the store, then `findling resume`.")
        self.args = (cause, unit)  # what pickle passes back to __init__
        self.unit = unit


class SourceFileError(FindlingError):
    """An image's file has changed or disappeared since the run read it."""


def unknown(what: str, name: str, valid: Iterable[str]) -> UsageError:
    choices = list(valid)
    nearest = difflib.get_close_matches(name.lower(), choices, n=1, cutoff=0)
    others = f" The choices are {', '.join(choices)}." if len(choices) <= 12 else ""
    return UsageError(f"There is no {what} {name!r}.", f"Did you mean {nearest[0]}?{others}")
