"""Line and scatter plots, as SVG."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape

from findling.pipeline.output.files import open_output
from findling.pipeline.output.text import element, xml
from findling.storage_schemas.io.locations import Location

_SIGNATURE = '<svg xmlns="http://www.w3.org/2000/svg" class="findling-plot"'
_COLOURS = ("#0072b2", "#56b4e9", "#d55e00", "#e69f00")
_LEFT, _TOP, _WIDTH, _HEIGHT, _LINE = 76, 20, 480, 360, 20
_BOTTOM = _TOP + _HEIGHT
_MAX_LABELS = 30

Points = tuple[Sequence[float], Sequence[float]]


@dataclass(frozen=True)
class Axis:
    """From 0 to `end`."""

    title: str
    end: float
    step: float

    @classmethod
    def percent(cls, name: str) -> "Axis":
        return cls(f"{name} (%)", 100, 20)

    @classmethod
    def holding(cls, title: str, values: Iterable[float]) -> "Axis":
        greatest = max(values, default=0) or 1
        power = 10 ** math.floor(math.log10(greatest / 6))
        step = next(power * times for times in (1, 2, 5, 10) if greatest <= 6 * power * times)
        return cls(title, step * math.ceil(greatest / step), step)

    @property
    def ticks(self) -> list[float]:
        return [self.step * index for index in range(round(self.end / self.step) + 1)]


def write_plot(out: Location, x: Axis, y: Axis, curves: Mapping[str, Points]) -> None:
    """Draw up to four named curves."""
    marks = []
    for row, (name, values) in enumerate(curves.items()):
        points = " ".join("{},{}".format(*_place(x, y, *at)) for at in zip(*values, strict=True))
        stroke = f'fill="none" stroke="{_COLOURS[row]}" stroke-width="2" stroke-linecap="round"'
        top = _BOTTOM + 60 + _LINE * row
        marks += [
            f'<polyline points="{points}" {stroke}/>',
            f'<path d="M{_LEFT} {top}h24" {stroke}/>',
            f'<text x="{_LEFT + 32}" y="{top + 4}">{escape(name)}</text>',
        ]
    _write(out, x, y, marks, len(curves))


def write_scatter(
    out: Location, x: Axis, y: Axis, points: Mapping[str, tuple[float, float]]
) -> None:
    """Draw named points. Every name is a tooltip, and those furthest right are also written."""
    marks = []
    for place, name in enumerate(sorted(points, key=points.__getitem__, reverse=True)):
        left, top = _place(x, y, *points[name])
        tip = xml(element("title", name))
        marks.append(f'<circle cx="{left}" cy="{top}" r="4" fill="{_COLOURS[0]}">{tip}</circle>')
        if place < _MAX_LABELS:
            marks.append(xml(element("text", name, x=left + 6, y=top + 3, style="font-size:10px")))
    _write(out, x, y, marks, 0)


def _write(out: Location, x: Axis, y: Axis, marks: Sequence[str], legend_rows: int) -> None:
    width, height = _LEFT + _WIDTH + 70, _BOTTOM + 60 + _LINE * legend_rows
    parts = [
        f'{_SIGNATURE} width="{width}" height="{height}" font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for tick in x.ticks:
        left, _ = _place(x, y, tick, 0)
        parts += [
            f'<path d="M{left} {_TOP}V{_BOTTOM}" stroke="#ddd"/>',
            f'<text x="{left}" y="{_BOTTOM + 17}" text-anchor="middle">{tick:,.8g}</text>',
        ]
    for tick in y.ticks:
        _, top = _place(x, y, 0, tick)
        parts += [
            f'<path d="M{_LEFT} {top}h{_WIDTH}" stroke="#ddd"/>',
            f'<text x="{_LEFT - 7}" y="{top + 4}" text-anchor="end">{tick:,.8g}</text>',
        ]
    left, top = _place(x, y, x.end / 2, y.end / 2)
    parts += [
        f'<text x="{left}" y="{_BOTTOM + 38}" text-anchor="middle">{escape(x.title)}</text>',
        f'<text transform="translate(16 {top}) rotate(-90)" text-anchor="middle">'
        f"{escape(y.title)}</text>",
    ]
    with open_output(out, _SIGNATURE) as file:
        file.write("\n".join([*parts, *marks, "</svg>\n"]))


def _place(x: Axis, y: Axis, across: float, up: float) -> tuple[float, float]:
    return round(_LEFT + _WIDTH * across / x.end, 1), round(_BOTTOM - _HEIGHT * up / y.end, 1)
