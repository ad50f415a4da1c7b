"""Writes the report: one page and its pictures, which open from disk and fetch nothing."""

from collections.abc import Callable, Iterable
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from findling.pipeline.found import FileStatus, FoundImage, category_name
from findling.pipeline.report.drawing import category_colour
from findling.pipeline.report.folder import PAGE, PICTURES, claim
from findling.pipeline.report.pictures import Load, draw_pictures
from findling.pipeline.report.survey import survey_files, survey_images
from findling.storage_schemas.files import explained


def write_report(
    images: Callable[[], Iterable[FoundImage]],
    files: Iterable[FileStatus],
    load: Load,
    folder: Path,
    *,
    source: str,
    method: str,
    min_score: float,
    figures: Iterable[tuple[str, Image.Image]] = (),
) -> Path:
    """Show the objects of at least `min_score`, and return the page's path.

    `images` is called twice. Where `load` raises a `SourceFileError`, the page has a placeholder.
    `folder` must be new, empty or an earlier report. `figures` are a method's own, with titles.
    """
    claim(folder)
    survey = survey_images(images(), min_score)
    with explained("write", str(folder)):
        drawn = draw_pictures(images(), survey, load, folder, min_score)
        sheets = {}
        for number, (title, picture) in enumerate(figures):
            sheets[title] = f"{PICTURES}/method-{number}.jpg"
            picture.save(folder / sheets[title], quality=85)
        template = _environment().get_template(PAGE)
        html = template.render(
            source=source,
            method=method,
            min_score=min_score,
            survey=survey,
            drawn=drawn,
            sheets=sheets,
            files=survey_files(files),
        )
        # A file name need not be valid Unicode.
        (folder / PAGE).write_text(html, encoding="utf-8", errors="backslashreplace")
    return folder / PAGE


def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("findling.pipeline.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "name": category_name,
        "colour": lambda category: "#" + bytes(category_colour(category)).hex(),
        "number": "{:,}".format,
    }
    return environment
