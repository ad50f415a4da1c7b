"""How results show in a notebook."""

import base64
import contextlib
import io
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import jinja2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from findling.pipeline.snapshot.drawing import category_colour, overlay
from findling.pipeline.snapshot.names import Names
from findling.pipeline.snapshot.objects import FoundImage, FoundObject
from findling.pipeline.snapshot.snapshot import Snapshot
from findling.stages.boxes import areas, pairwise_intersection
from findling.storage_schemas.errors import FindlingError

if TYPE_CHECKING:
    from pandas import DataFrame

MAX_CATEGORIES = 24
SIDE = 96

# Styles are inline and take the notebook's colours. The classes keep MathJax off a name's "$".
_SUMMARY = jinja2.Environment(autoescape=True).from_string("""\
<div class="tex2jax_ignore mathjax_ignore">
<p><b>{{ "{:,}".format(objects) }} objects</b> that score {{ record.label_score }} or more, in
{{ "{:,}".format(record.images.ok) }} images
({{ record.images.skipped }} files skipped, {{ record.images.failed }} failed).<br>
Method {{ record.method }}, on <code>{{ record.source }}</code>, in <code>{{ store }}</code></p>
<div style="display: flex; flex-wrap: wrap; gap: 12px">
{% for row in rows %}<div style="width: {{ side + 16 }}px; text-align: center; font-size: 85%">
{% if row.Index in pictures %}<img alt="" src="data:image/webp;base64,{{ pictures[row.Index] }}"
 style="width: {{ side }}px; height: {{ side }}px; object-fit: contain"><br>{% endif %}
<b style="overflow-wrap: anywhere">{{ row.name }}</b><br>{{ "{:,}".format(row.objects) }}</div>
{% endfor %}</div>
{% if more %}<p>And {{ more }} more: see <code>categories()</code>.</p>{% endif %}
</div>""")


def summary(
    snapshot: Snapshot, categories: "DataFrame", cut_out: Callable[[int, int], Image.Image]
) -> str:
    """Return HTML of the largest categories, with pictures if the source can be read."""
    largest = categories.head(MAX_CATEGORIES)
    pictures = {}
    with contextlib.suppress(FindlingError):
        for category, best in largest["best_object"].items():
            file = io.BytesIO()
            cut_out(best, SIDE).save(file, "WEBP")
            pictures[category] = base64.b64encode(file.getvalue()).decode()
    return _SUMMARY.render(
        record=snapshot.record,
        store=snapshot.store.url,
        objects=categories["objects"].sum(),
        rows=largest.itertuples(),
        pictures=pictures,
        more=len(categories) - len(largest),
        side=SIDE,
    )


def captioned(
    picture: Image.Image, image: FoundImage, objects: Sequence[FoundObject], names: Names, side: int
) -> Image.Image:
    """Return the overlay, with names and scores on the boxes where they hide no small object."""
    canvas = overlay(picture, image, objects, side)
    size = max(10, max(canvas.size) // 70)
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(size)
    boxes = np.reshape([found.box for found in objects], (-1, 4)) * canvas.width / image.width
    sides = np.sqrt(areas(boxes))
    taken = boxes[sides < 6 * size]  # a caption would cover much of these
    for row in np.flatnonzero(sides >= 3 * size).tolist():
        found, (x, y, _, _) = objects[row], boxes[row].tolist()
        text = f"{names.name(found.category)} {found.score:.2f}"
        *_, width, height = draw.textbbox((5, 3), text, font)
        x = max(min(x, canvas.width - width), 0)
        for top in (y - height - 1, y):  # above the box, or else inside it
            place = np.array([(x, top, x + width, top + height)])
            if top >= 0 and not pairwise_intersection(place, taken).any():
                draw.rectangle(place[0].tolist(), category_colour(found.category))
                draw.text((x + 3, top + 1), text, "black", font)
                taken = np.concatenate([taken, place])
                break
    return canvas
