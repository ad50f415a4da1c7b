"""Finds the objects that recur in a collection of unlabelled images.

Names load on first use: every worker imports this file, and so does `findling --help`.
"""

import importlib
import os
from typing import TYPE_CHECKING

# These libraries report to their makers, unless they find this as they are imported.
os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")

_HOMES = {
    "pipeline.api": ("Tls", "discover", "resume", "submit"),
    "pipeline.demo": ("demo", "prepare"),
    "pipeline.estimate": ("estimate",),
    "pipeline.exports.command": ("export",),
    "pipeline.inspection.arrays": ("inspect",),
    "pipeline.inspection.image": ("inspect_image",),
    "pipeline.learn_head": ("learn_head",),
    "pipeline.learn_prior": ("learn_prior",),
    "pipeline.cleaning": ("clean",),
    "pipeline.maintenance": ("verify",),
    "pipeline.outputs": ("evaluate", "report"),
    "pipeline.paper_table": ("table",),
    "pipeline.results": ("Results", "open"),
    "pipeline.search.commands": ("duplicates", "search"),
    "pipeline.search.nearest": ("Match",),
    "pipeline.status": ("status",),
    "pipeline.transfer.command": ("transfer",),
    "storage_schemas.errors": ("DamagedError", "FindlingError", "UsageError"),
}
__all__ = [
    "DamagedError",
    "FindlingError",
    "Match",
    "Results",
    "Tls",
    "UsageError",
    "clean",
    "demo",
    "discover",
    "duplicates",
    "estimate",
    "evaluate",
    "export",
    "inspect",
    "inspect_image",
    "learn_head",
    "learn_prior",
    "open",
    "prepare",
    "report",
    "resume",
    "search",
    "status",
    "submit",
    "table",
    "transfer",
    "verify",
]

if TYPE_CHECKING:
    from findling.pipeline.api import Tls, discover, resume, submit
    from findling.pipeline.cleaning import clean
    from findling.pipeline.demo import demo, prepare
    from findling.pipeline.estimate import estimate
    from findling.pipeline.exports.command import export
    from findling.pipeline.inspection.arrays import inspect
    from findling.pipeline.inspection.image import inspect_image
    from findling.pipeline.learn_head import learn_head
    from findling.pipeline.learn_prior import learn_prior
    from findling.pipeline.maintenance import verify
    from findling.pipeline.outputs import evaluate, report
    from findling.pipeline.paper_table import table
    from findling.pipeline.results import Results, open
    from findling.pipeline.search.commands import duplicates, search
    from findling.pipeline.search.nearest import Match
    from findling.pipeline.status import status
    from findling.pipeline.transfer.command import transfer
    from findling.storage_schemas.errors import DamagedError, FindlingError, UsageError
else:

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"findling.{home}"), name)
        raise AttributeError(f"module 'findling' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
