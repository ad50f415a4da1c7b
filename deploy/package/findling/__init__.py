"""Finds the objects that recur in a collection of unlabelled images.

Names load on first use: every worker imports this file, and so does `findling --help`.
"""

import importlib
import os
from typing import TYPE_CHECKING

# ONNX Runtime and huggingface_hub send telemetry unless this is set before they are imported.
os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")

_NAMES_BY_MODULE = {
    "pipeline.options": ("Tls",),
    "pipeline.operations.discover": ("discover", "resume"),
    "pipeline.operations.submit": ("submit",),
    "pipeline.operations.demo": ("demo", "prepare"),
    "pipeline.operations.estimate": ("estimate",),
    "pipeline.exports.command": ("export",),
    "pipeline.inspection.arrays": ("inspect",),
    "pipeline.inspection.image": ("inspect_image",),
    "pipeline.methods.lod.learn_head": ("learn_head",),
    "pipeline.methods.lod.teach": ("teach",),
    "pipeline.operations.clean": ("clean",),
    "pipeline.operations.verify": ("verify",),
    "pipeline.evaluation.command": ("evaluate",),
    "pipeline.report.command": ("report",),
    "pipeline.methods.lod_paper.table": ("table",),
    "pipeline.results.graph": ("open_graph",),
    "pipeline.results.results": ("Results", "duplicates", "open", "search"),
    "pipeline.search.nearest": ("Match",),
    "pipeline.operations.status": ("status",),
    "pipeline.methods.context.transfer": ("transfer",),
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
    "open",
    "open_graph",
    "prepare",
    "report",
    "resume",
    "search",
    "status",
    "submit",
    "table",
    "teach",
    "transfer",
    "verify",
]

if TYPE_CHECKING:
    from findling.pipeline.evaluation.command import evaluate
    from findling.pipeline.exports.command import export
    from findling.pipeline.inspection.arrays import inspect
    from findling.pipeline.inspection.image import inspect_image
    from findling.pipeline.methods.context.transfer import transfer
    from findling.pipeline.methods.lod.learn_head import learn_head
    from findling.pipeline.methods.lod.teach import teach
    from findling.pipeline.methods.lod_paper.table import table
    from findling.pipeline.operations.clean import clean
    from findling.pipeline.operations.demo import demo, prepare
    from findling.pipeline.operations.discover import discover, resume
    from findling.pipeline.operations.estimate import estimate
    from findling.pipeline.operations.status import status
    from findling.pipeline.operations.submit import submit
    from findling.pipeline.operations.verify import verify
    from findling.pipeline.options import Tls
    from findling.pipeline.report.command import report
    from findling.pipeline.results.graph import open_graph
    from findling.pipeline.results.results import Results, duplicates, open, search
    from findling.pipeline.search.nearest import Match
    from findling.storage_schemas.errors import DamagedError, FindlingError, UsageError
else:

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                return getattr(importlib.import_module(f"findling.{module}"), name)
        raise AttributeError(f"module 'findling' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
