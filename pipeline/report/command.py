"""The `report` function."""

from pathlib import Path

from findling.pipeline.registry import load_method
from findling.pipeline.report.page import MAX_IMAGES, write_report
from findling.pipeline.results import results
from findling.pipeline.snapshot.name_changes import names_for
from findling.storage_schemas.io.locations import Location, local_path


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
        figures=load_method(found.snapshot.record.method).report_figures(found.snapshot),
    )
