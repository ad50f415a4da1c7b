"""Writes the report: one page and its pictures, which open from disk and fetch nothing.

The page's JSON data refers to images and objects by index in its own lists.
"""

import base64
import contextlib
import heapq
import json
import re
import shlex
import shutil
from collections.abc import Collection, Iterator
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Unpack

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from threadpoolctl import threadpool_limits

from findling.pipeline.options import ReportOptions, takes_options
from findling.pipeline.output.files import DRAFT, claiming, keep_access
from findling.pipeline.output.text import Json
from findling.pipeline.progress import log
from findling.pipeline.registry import load_method
from findling.pipeline.report.embeddings import tsne_layout
from findling.pipeline.report.pictures import RenderedImage, Renderer
from findling.pipeline.report.sample import Sample, level_of
from findling.pipeline.results import results
from findling.pipeline.snapshot.corrections import edits_by_image
from findling.pipeline.snapshot.file_statuses import image_statuses, unread_files
from findling.pipeline.snapshot.names import MAX_BYTES, MAX_NAME_LENGTH, names_for, revisions
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.storage_schemas.errors import SourceFileError, UsageError
from findling.storage_schemas.fingerprint import fingerprint
from findling.storage_schemas.io.locations import Location, local_path
from findling.storage_schemas.schemas.common import HASHES, REASON

IMAGE_LIMIT = 20_000
MAX_FILES = 1000

_COMPACT: Json = {"separators": (",", ":"), "allow_nan": False}

PAGE = "index.html"
PICTURES = "pictures"
DETAILS = "details.js"
"""Lies among the pictures, and like them is loaded only when a view needs it."""

_OWN_PICTURE = re.compile(rf"(method-|zoomed-)?\d+\.jpg|\d+\.webp|{re.escape(DETAILS)}")


@takes_options
def report(store: Location, folder: Location, **options: Unpack[ReportOptions]) -> Path:
    """Write the offline gallery, and return the path of its page.

    Its slider starts at `min_score`, and its names from the names file `names`. It counts the
    whole store, and has pictures of at most `max_images` images. `folder` must be new, empty or
    an earlier report.
    """
    found = results.open(store)
    folder = local_path(folder, "The report's folder")
    snapshot, start = found.snapshot, int(level_of(found.threshold(options["min_score"])))
    named, max_images = names_for(snapshot, options["names"]), options["max_images"]
    draw = load_method(snapshot.record.method).report_figures
    figures = draw(snapshot) if draw else ()
    if not 1 <= max_images <= IMAGE_LIMIT:
        raise UsageError(f"--max-images cannot be {max_images}.", f"Give 1 to {IMAGE_LIMIT:,}.")
    # The products here are small, so further BLAS threads would only spin.
    with _drafting(folder) as draft, threadpool_limits(1):
        sample = Sample(snapshot, found.duplicate_groups(), start)
        rare, searched = sample.rare()
        corrected = edits_by_image(snapshot, named.edits) if named.edits else {}
        ids = sample.choose(corrected, rare, max_images)
        floor, examples, images = sample.read(ids, max_images)
        rendered = Renderer(snapshot, examples, draft / PICTURES).draw_all(images, len(ids))
        rendered.sort(key=lambda entry: entry.image.key)
        _check_problems(rendered, folder)
        titles = {}
        for number, (title, picture) in enumerate(figures):
            titles[file := f"{PICTURES}/method-{number}.jpg"] = title
            picture.save(draft / file, quality=85)
        written = {file.name for file in (draft / PICTURES).iterdir()}
        objects, details = _object_columns(rendered, start, written)
        edits = [asdict(e) | {"content": e.content and f"{e.content:016x}"} for e in named.edits]
        given: Json = {"names": dict(named.names), "drop": sorted(named.drop)}
        given |= {"objects": edits} if edits else {}
        data = {
            "source": snapshot.record.source,
            "base": snapshot.record.base,
            "storeInShell": shlex.quote(snapshot.store.url),
            "method": snapshot.record.method,
            "start": start,
            "floor": floor,
            "names": given,
            "taughtNames": dict(names_for(snapshot, None).names),
            "nameLimits": {"characters": MAX_NAME_LENGTH, "bytes": MAX_BYTES},
            "revisions": revisions(snapshot),
            # The browser stores unsaved names under this key and a revision.
            "draftKey": fingerprint([snapshot.store.url, given]),
            "imageCount": snapshot.record.images.ok,
            "bestLevels": sample.best_levels.tolist(),
            "duplicateGroupCount": int((np.bincount(sample.groups) > 1).sum()),
            "categories": [
                {"id": each, "levels": np.flatnonzero(n).tolist(), "counts": n[n > 0].tolist()}
                for each, n in sample.by_category.items()
            ],
            "images": _image_columns(sample, rendered, written),
            "objects": objects,
            "hasMasks": any(details["outline"]),
            "rare": [(each, round(100 * similarity)) for each, similarity in rare.items()],
            "rareAmong": searched,
            "files": {each: _file_list(snapshot, each) for each in ("failed", "skipped")},
            "figures": titles,
        }
        script = f"window.findlingDetails = {json.dumps(details, **_COMPACT)};\n"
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


def _render(data: Json) -> str:
    """The page includes its style and scripts: opened from disk, it may not import modules."""
    loader = FileSystemLoader(Path(__file__).with_name("templates"))
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    environment.policies["json.dumps_kwargs"] = _COMPACT
    return environment.get_template(PAGE).render(data=data)


def _image_columns(sample: Sample, rendered: list[RenderedImage], files: Collection[str]) -> Json:
    snapshot, groups = sample.snapshot, sample.groups
    ids = np.array([entry.image.id for entry in rendered], np.int64)
    return {
        "id": ids.tolist(),
        "key": [entry.image.key for entry in rendered],
        "content": [f"{each:016x}" for each in snapshot.images.at(HASHES, ids)[:, 1]],
        "width": [entry.image.width for entry in rendered],
        "height": [entry.image.height for entry in rendered],
        "note": snapshot.images.at(REASON, ids).tolist(),
        "problem": [entry.problem for entry in rendered],
        "hasZoomed": [int(f"zoomed-{each}.jpg" in files) for each in ids],
        "duplicateGroup": groups[ids].tolist(),
        "duplicateCount": np.bincount(groups)[groups[ids]].tolist(),
    }


def _object_columns(
    rendered: list[RenderedImage], start: int, files: Collection[str]
) -> tuple[Json, Json]:
    """Return the objects, best first; and their outlines and embeddings, which load later."""
    pairs = ((each, at) for at, entry in enumerate(rendered) for each in entry.image.objects)
    placed = sorted(pairs, key=lambda pair: -pair[0].score)
    objects = [found for found, _ in placed]
    levels = level_of([found.score for found in objects])
    embeddings = np.array([found.embedding for found in objects] or np.zeros((0, 1)), np.float32)
    columns = {
        "id": [found.id for found in objects],
        "imageIndex": [at for _, at in placed],
        "level": levels.tolist(),
        "category": [found.category for found in objects],
        "box": np.round([found.box for found in objects], 2).tolist(),
        "place": tsne_layout(embeddings, int((levels >= start).sum())).round(4).tolist(),
        "hasCutOut": [int(f"{found.id}.webp" in files) for found in objects],
    }
    scaled = np.rint(127 * embeddings / np.abs(embeddings).max(1, keepdims=True, initial=1e-9))
    return columns, {
        "outline": [rendered[at].outlines[found.id] for found, at in placed],
        "embeddings": base64.b64encode(scaled.astype(np.int8).tobytes()).decode(),
    }


def _file_list(snapshot: Snapshot, status: str) -> Json:
    """Return how many files are "failed" or "skipped", and the first of them with their reasons."""
    read = image_statuses(snapshot.catalog, snapshot.images, status)
    files = chain(read, unread_files(snapshot.table("catalog", "unread")))
    first = heapq.nsmallest(MAX_FILES, ((f.key, f.reason) for f in files if f.status == status))
    return {"count": getattr(snapshot.record.images, status), "first": first}


@contextlib.contextmanager
def _drafting(folder: Path) -> Iterator[Path]:
    """Yield a folder to fill, which then replaces an earlier report's own files and no others.

    If the block fails, the earlier report stays as it was.
    """
    draft = folder / DRAFT
    with claiming(folder, "report"):
        shutil.rmtree(draft, ignore_errors=True)
        try:
            draft.mkdir(0o700)  # the files that these replace may be private
            (draft / PICTURES).mkdir()
            yield draft
            made = [*(draft / PICTURES).iterdir(), draft / PAGE]
            for file in made:
                keep_access(folder / file.relative_to(draft), file)
            (folder / PICTURES).mkdir(exist_ok=True)
            (folder / PAGE).unlink(missing_ok=True)
            for file in list((folder / PICTURES).iterdir()):
                if _OWN_PICTURE.fullmatch(file.name):
                    file.unlink()
            for file in made:
                file.replace(folder / file.relative_to(draft))
        finally:
            shutil.rmtree(draft, ignore_errors=True)
