"""Generates the tables of docs/store.md and docs/settings.md from the code.

Run `python -m support.reference_pages` in `tests/` after changing an array or a setting.
"""

from dataclasses import fields
from pathlib import Path

from pydantic import TypeAdapter

from findling.pipeline.config import RunSettings
from findling.pipeline.registry import METHODS, load_method
from findling.stages.ingest.catalog import Catalog

DOCS = Path(__file__).resolve().parents[2] / "docs"
MARK = "<!-- Generated from here on, by tests/support/reference_pages.py. -->\n"


def sections(shared, *, post_stages=False):
    yield "Every method", shared
    for name in METHODS:
        method = load_method(name)
        stages = (*method.stages(), *(method.post_stages() if post_stages else ()))
        yield f"Method `{name}`", [stage for stage in stages if stage is not Catalog]


def arrays():
    for title, stages in sections([Catalog], post_stages=True):
        yield f"\n### {title}\n"
        for stage in stages:
            yield f"\n**{stage.name}**. {stage.__doc__.splitlines()[0]}\n\n"
            yield "| Array | Type | Dimensions | Meaning |\n|---|---|---|---|\n"
            for spec in stage.outputs:
                ragged = f", by `{spec.counts.name}`" if spec.counts else ""
                dims = ", ".join(spec.dims) + ragged
                yield f"| `{spec.name}` | {spec.dtype} | {dims} | {spec.meaning} |\n"


def settings():
    words = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
    for title, kinds in sections([RunSettings, Catalog]):
        yield f"\n### {title}\n\n| Setting | Default | Range | Meaning |\n|---|---|---|---|\n"
        for kind in kinds:
            schemas = TypeAdapter(kind).json_schema()["properties"]
            for field in fields(kind):
                schema, name = schemas[field.name], f"{getattr(kind, 'name', 'run')}.{field.name}"
                bounds = ", ".join(
                    f"{w} {schema[key]:g}" for key, w in words.items() if key in schema
                )
                yield f"| `{name}` | {field.default} | {bounds} | {schema['description']} |\n"


def pages():
    for name, rows in {"store.md": arrays(), "settings.md": settings()}.items():
        yield DOCS / name, (DOCS / name).read_text().partition(MARK)[0] + MARK + "".join(rows)


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text)
