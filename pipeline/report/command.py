"""Writes the report: one page and its pictures, which open from disk and fetch nothing."""

import json
import shlex
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path

import numpy as np
from jinja2 import Environment, StrictUndefined
from PIL import Image

from findling.pipeline.progress import log
from findling.pipeline.registry import load_method
from findling.pipeline.report import content
from findling.pipeline.report.counts import count_store, level_of
from findling.pipeline.report.folder import DETAILS, PAGE, PICTURES, drafting
from findling.pipeline.report.pictures import RenderedImage, draw_pictures
from findling.pipeline.report.rarity import find_rare
from findling.pipeline.report.sample import choose_sample, read_sample
from findling.pipeline.results import results
from findling.pipeline.snapshot.name_changes import names_for, revisions
from findling.pipeline.snapshot.names import MAX_BYTES, MAX_NAME_LENGTH
from findling.storage_schemas.errors import SourceFileError, UsageError
from findling.storage_schemas.fingerprint import fingerprint
from findling.storage_schemas.io.locations import Location, local_path

MAX_IMAGES = 2000
IMAGE_LIMIT = 20_000

SCRIPTS = (
    *("dom", "model", "names_file", "naming", "tiles", "categories", "map", "images", "viewer"),
    *("lists", "sidebar", "keys", "app"),
)
"""Joined in this order into one module: a page opened from disk may not import others."""

_COMPACT: content.Json = {"separators": (",", ":"), "allow_nan": False}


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
    whole store, and has pictures of at most `max_images` images. `folder` must be new, empty or
    an earlier report.
    """
    found = results.open(store)
    folder = local_path(folder, "The report's folder")
    snapshot, start = found.snapshot, int(level_of(found.threshold(min_score)))
    named = names_for(snapshot, names)
    figures = load_method(snapshot.record.method).report_figures(snapshot)
    if not 1 <= max_images <= IMAGE_LIMIT:
        raise UsageError(f"--max-images cannot be {max_images}.", f"Give 1 to {IMAGE_LIMIT:,}.")
    with drafting(folder) as draft:
        counts = count_store(snapshot, start)
        groups = found.duplicate_groups()
        rare = find_rare(snapshot, counts, groups, start)
        sample = choose_sample(snapshot, counts, rare, groups, start, max_images)
        images = read_sample(snapshot, sample)
        rendered = draw_pictures(found, images, len(sample.images), draft / PICTURES)
        _check_problems(rendered, folder)
        shown = content.GalleryContent(sorted(rendered, key=lambda entry: entry.image.key), start)
        given = {"names": dict(named.names), "drop": sorted(named.drop)}
        data = {
            "source": snapshot.record.source,
            "base": snapshot.record.base,
            "storeInShell": shlex.quote(snapshot.store.url),
            "method": snapshot.record.method,
            "start": start,
            "floor": sample.floor,
            "names": given,
            "nameLimits": {"characters": MAX_NAME_LENGTH, "bytes": MAX_BYTES},
            "revisions": revisions(snapshot),
            # The browser stores unsaved names under this key and a revision.
            "draftKey": fingerprint([snapshot.store.url, given]),
            "imageCount": int(counts.is_read.sum()),
            "bestLevels": counts.best_levels.tolist(),
            "duplicateGroupCount": int((np.bincount(groups) > 1).sum()),
            "categories": content.category_rows(shown, counts),
            "images": content.image_columns(shown, groups),
            "objects": content.object_columns(shown),
            "hasMasks": any(path for entry in rendered for path in entry.outlines),
            "rare": content.rare_rows(shown, rare),
            "rareAmong": rare.searched,
            "files": content.file_lists(snapshot),
            "figures": _save_figures(figures, draft),
        }
        script = f"window.findlingDetails = {json.dumps(content.details(shown), **_COMPACT)};\n"
        (draft / PICTURES / DETAILS).write_text(script, encoding="utf-8")
        (draft / PAGE).write_text(_render(data), encoding="utf-8")
    return folder / PAGE


def _check_problems(rendered: list[RenderedImage], folder: Path) -> None:
    problems = [entry.problem for entry in rendered if entry.problem]
    if not problems:
        return
    remedy = "If the source has moved or changed, run `findling resume`, with --source if it moved."
    if len(problems) == len(rendered) and (folder / PAGE).exists():
        cause = f"No image could be read, so the earlier report is kept. {problems[0]}"
        raise SourceFileError(cause, remedy)
    log.warning(
        "%d of %d images have no picture. %s %s", len(problems), len(rendered), problems[0], remedy
    )


def _save_figures(figures: Iterable[tuple[str, Image.Image]], draft: Path) -> list[tuple[str, str]]:
    saved = []
    for number, (title, picture) in enumerate(figures):
        file = f"{PICTURES}/method-{number}.jpg"
        picture.save(draft / file, quality=85)
        saved.append((title, file))
    return saved


def _render(data: content.Json) -> str:
    def template(name: str) -> str:
        return (files(__package__) / "templates" / name).read_text(encoding="utf-8")

    environment = Environment(autoescape=True, undefined=StrictUndefined)
    environment.policies["json.dumps_kwargs"] = _COMPACT
    return environment.from_string(template(PAGE)).render(
        data=data,
        style=template("style.css"),
        script="\n".join(template(f"{name}.js") for name in SCRIPTS),
    )
