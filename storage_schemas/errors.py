"""Expected errors. Each is one message that names the cause and the remedy."""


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
