"""Line plots of one percentage against another, as SVG."""

from collections.abc import Mapping, Sequence
from html import escape

from findling.pipeline.exports.output import open_output
from findling.storage_schemas.locations import Location

_SIGNATURE = '<svg xmlns="http://www.w3.org/2000/svg" class="findling-plot"'
_COLOURS = ("#0072b2", "#56b4e9", "#d55e00", "#e69f00")
_LEFT, _TOP, _WIDTH, _HEIGHT, _LINE = 60, 20, 480, 360, 20

Points = tuple[Sequence[float], Sequence[float]]


def write_plot(out: Location, x_name: str, y_name: str, curves: Mapping[str, Points]) -> None:
    """Draw up to four named curves, each as its x and y from 0 to 100."""
    bottom = _TOP + _HEIGHT
    width, height = _LEFT + _WIDTH + 30, bottom + 60 + _LINE * len(curves)
    parts = [
        f'{_SIGNATURE} width="{width}" height="{height}" font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for tick in range(0, 101, 20):
        x, y = _place(tick, tick)
        parts += [
            f'<path d="M{x} {_TOP}V{bottom}M{_LEFT} {y}h{_WIDTH}" stroke="#ddd"/>',
            f'<text x="{x}" y="{bottom + 17}" text-anchor="middle">{tick}</text>',
            f'<text x="{_LEFT - 7}" y="{y + 4}" text-anchor="end">{tick}</text>',
        ]
    x, y = _place(50, 50)
    parts += [
        f'<text x="{x}" y="{bottom + 38}" text-anchor="middle">{escape(x_name)} (%)</text>',
        f'<text transform="translate(20 {y}) rotate(-90)" text-anchor="middle">'
        f"{escape(y_name)} (%)</text>",
    ]
    for row, (name, (xs, ys)) in enumerate(curves.items()):
        points = " ".join("{},{}".format(*_place(x, y)) for x, y in zip(xs, ys, strict=True))
        stroke = f'fill="none" stroke="{_COLOURS[row]}" stroke-width="2"'
        y = bottom + 60 + _LINE * row
        parts += [
            f'<polyline points="{points}" {stroke}/>',
            f'<path d="M{_LEFT} {y}h24" {stroke}/>',
            f'<text x="{_LEFT + 32}" y="{y + 4}">{escape(name)}</text>',
        ]
    with open_output(out, _SIGNATURE) as file:
        file.write("\n".join([*parts, "</svg>\n"]))


def _place(x: float, y: float) -> tuple[float, float]:
    return round(_LEFT + _WIDTH * x / 100, 1), round(_TOP + _HEIGHT * (1 - y / 100), 1)
