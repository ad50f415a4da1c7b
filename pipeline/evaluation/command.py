"""The `evaluate` function."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

from findling.pipeline.evaluation.scoring import Scores, score_predictions
from findling.pipeline.output.curves import CLUSTERS
from findling.pipeline.output.plot import require_matplotlib
from findling.pipeline.registry import load_method, ranking_methods
from findling.pipeline.results import results
from findling.pipeline.snapshot.objects import FoundImage
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.io.locations import Location, absolute, is_url, local_path


def evaluate(
    predictions: Location,
    truth: Location | Sequence[Location],
    *,
    classes: Sequence[str] = (),
    names: Location | None = None,
    images: Location | None = None,
    count_crowds: bool = False,
    clusters: int = CLUSTERS,
    plot: Location | None = None,
) -> Scores:
    """Score a store, or a file of boxes, against one or more sources of truth.

    Precision, recall and F1 are of what a store exports by default: the objects that reach its
    label score. A file is taken to be an export already, so all of its boxes count.

    `map50` needs predictions that are named as the true classes are. `names` is a file that names,
    merges and drops a store's categories.

    With `count_crowds`, COCO annotations that have `iscrowd` 1 are objects like any other.

    A store of `--method context` also gets the purity and coverage of its best `clusters`, which
    are drawn in the SVG file `plot`.
    """
    if plot is not None:
        require_matplotlib("--plot")
    where = absolute(predictions, "The predictions")
    truths = [truth] if isinstance(truth, str | os.PathLike) else truth
    is_store = is_url(where) or os.path.isdir(where)
    found = results.open(where, names=names) if is_store else None
    if names is not None and not found:
        raise UsageError("--names is for the categories of a store.", "Leave --names out.")
    method = load_method(found.snapshot.record.method) if found else None
    if plot is not None and not (method and method.ranks_clusters):
        raise UsageError(
            f"--plot needs a store of --method {ranking_methods()}.", "Leave --plot out."
        )
    paths = [local_path(path, "The truth") for path in truths]
    scores = score_predictions(
        with_failures(found) if found else where,
        paths,
        classes=classes,
        images=None if images is None else local_path(images, "--images"),
        count_crowds=count_crowds,
        min_score=found.label_score if found else -math.inf,
        names=found.names if found else None,
    )
    curves = None
    if found and method:
        curves = method.purity_coverage(found.snapshot, paths, classes, clusters, count_crowds)
    if curves and plot is not None:
        curves.plot(plot)
    return replace(scores, purity_coverage=curves)


def with_failures(found: results.Results) -> Iterator[FoundImage]:
    """Yield every image, and an empty one for each that failed, so that it counts as a miss."""
    yield from found.images()
    for file in found.files():
        if file.status == "failed":
            yield FoundImage(-1, file.key, 0, 0, ())
