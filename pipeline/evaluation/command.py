"""What is made from results: the report and scores."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from findling.pipeline.evaluation.scoring import Scores, score_predictions
from findling.pipeline.methods.context.purity_coverage import CLUSTERS
from findling.pipeline.report.page import MAX_IMAGES, write_report
from findling.pipeline.results import results
from findling.pipeline.snapshot.name_changes import names_for
from findling.pipeline.snapshot.objects import FoundImage
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.io.locations import Location, absolute, is_url, local_path


def report(
    store: Location,
    folder: Location,
    *,
    min_score: float | None = None,
    names: Location | None = None,
    max_images: int = MAX_IMAGES,
) -> Path:
    """Write the offline gallery, and return the path of its page.

    Its slider starts at `min_score`, and its names from the names file `names`. It counts the
    whole store, and has pictures of at most `max_images` images.
    """
    found = results.open(store)
    return write_report(
        found,
        local_path(folder, "The report's folder"),
        min_score=found.threshold(min_score),
        names=names_for(found.snapshot, names),
        max_images=max_images,
        figures=found.snapshot.recipe.figures(found.snapshot),
    )


def evaluate(
    predictions: Location,
    truth: Location | Sequence[Location],
    *,
    classes: Sequence[str] = (),
    images: Location | None = None,
    count_crowds: bool = False,
    clusters: int = CLUSTERS,
    plot: Location | None = None,
) -> Scores:
    """Score a store, or a file of boxes, against one or more sources of truth.

    With `count_crowds`, COCO annotations that have `iscrowd` 1 are objects like any other.

    A store of `--method context` also gets the purity and coverage of its best `clusters`, which
    are drawn in the SVG file `plot`.
    """
    where = absolute(predictions, "The predictions")
    truths = [truth] if isinstance(truth, str | os.PathLike) else truth
    is_store = is_url(where) or os.path.isdir(where)
    found = results.open(where) if is_store else None
    score_clusters = found.snapshot.recipe.curves if found else None
    if plot is not None and score_clusters is None:
        raise UsageError("--plot needs a store of --method context.", "Leave --plot out.")
    paths = [local_path(path, "The truth") for path in truths]
    scores = score_predictions(
        with_failures(found) if found else where,
        paths,
        classes=classes,
        images=None if images is None else local_path(images, "--images"),
        count_crowds=count_crowds,
    )
    if found is None or score_clusters is None:
        return scores
    curves = score_clusters(found.snapshot, paths, classes, clusters, count_crowds)
    if plot is not None:
        curves.plot(plot)
    return replace(scores, purity_coverage=curves)


def with_failures(found: results.Results) -> Iterator[FoundImage]:
    """An image that could not be read is a miss, not an absence."""
    yield from found.images()
    for file in found.files():
        if file.status == "failed":
            yield FoundImage(-1, file.key, 0, 0, ())
