"""Describes an option, for the Python API and the command line alike."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Flag:
    """An option's help and default. A field without one exists only in Python."""

    help: str | None = None
    metavar: str | None = None
    default: object = None
