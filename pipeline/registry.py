"""The methods by name. Each is loaded by its import path, so nothing else depends on one."""

import pkgutil
from collections.abc import Iterable

from findling.pipeline.method import Method
from findling.storage_schemas.errors import unknown

DEFAULT_METHOD = "lod"
METHODS = {
    "lod": "findling.pipeline.methods.lod.method:Lod",
    "lod-paper": "findling.pipeline.methods.lod_paper.method:LodPaper",
    "context": "findling.pipeline.methods.context.method:Context",
}


def load_method(name: str) -> Method:
    if name not in METHODS:
        raise unknown("method", name, METHODS)
    method: Method = pkgutil.resolve_name(METHODS[name])()
    return method


def alternatives(names: Iterable[str]) -> str:
    """Join names for a message, as in "a, b or c"."""
    return " or ".join(", ".join(names).rsplit(", ", 1))


def ranking_methods() -> str:
    """Name, for a message, the methods that rank their clusters."""
    return alternatives(name for name in METHODS if load_method(name).purity_coverage)
