"""Line and scatter plots, and purity against coverage, as SVG by matplotlib (the extra `plot`)."""

import contextlib
import importlib.util
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from findling.pipeline.output.files import open_output
from findling.pipeline.output.text import element, xml
from findling.storage_schemas.errors import UsageError
from findling.storage_schemas.io.locations import Location

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NAMESPACE = ' xmlns="http://www.w3.org/2000/svg"'
_SIGNATURE = f'<svg{_NAMESPACE} class="findling-plot"'
_STYLE = {
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#dddddd",
    "svg.fonttype": "none",  # text stays text, and is not turned into outlines
    "svg.hashsalt": "findling",  # the same data give the same file
    "text.parse_math": False,  # a class's name may contain `$`
}
_MAX_LABELS = 30


def require_matplotlib(purpose: str) -> None:
    """Call this before the work whose result is to be plotted."""
    if importlib.util.find_spec("matplotlib") is None:
        raise UsageError(f"{purpose} needs matplotlib.", "Run `pip install 'findling[plot]'`.")


def write_curves(
    out: Location, x: str, y: str, curves: Mapping[str, tuple[Sequence[float], Sequence[float]]]
) -> None:
    """Draw named curves of (xs, ys). `x` and `y` are the axes' titles."""
    with _plot(out, x, y, {}) as axes:
        for index, (name, values) in enumerate(curves.items()):
            axes.plot(*values, label=name, gid=f"curve-{index}", clip_on=False)
        axes.legend(loc="upper left", bbox_to_anchor=(0, -0.13), frameon=False)


def write_scatter(out: Location, x: str, y: str, points: Mapping[str, tuple[float, float]]) -> None:
    """Draw named points. Every name is a tooltip, and those furthest right are also written."""
    rightmost_first = sorted(points, key=points.__getitem__, reverse=True)
    names = {f"point-{index}": name for index, name in enumerate(rightmost_first)}
    with _plot(out, x, y, names) as axes:
        for gid, name in names.items():
            axes.plot(*points[name], "o", color="C0", gid=gid, clip_on=False)
        for name in rightmost_first[:_MAX_LABELS]:
            label = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name)
            axes.annotate(label, points[name], (5, -2), textcoords="offset points", fontsize=8)


@contextlib.contextmanager
def _plot(out: Location, x: str, y: str, tooltips: Mapping[str, str]) -> Iterator["Axes"]:
    """Yield axes, then write them. Each starts at 0, and one titled "... (%)" ends at 100.

    `tooltips` are keyed by the `gid` of what was drawn.
    """
    from matplotlib import style
    from matplotlib.figure import Figure

    drawn = io.StringIO()
    with style.context(["default", "tableau-colorblind10", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the viewer chooses the font
        figure = Figure()
        axes = figure.add_subplot(xlabel=x, ylabel=y)
        yield axes
        axes.set_xlim(0, 100 if x.endswith("(%)") else None)
        axes.set_ylim(0, 100 if y.endswith("(%)") else None)
        figure.savefig(drawn, format="svg", bbox_inches="tight", metadata={"Date": None})
    svg = drawn.getvalue().partition("<svg")[2].replace(_NAMESPACE, "", 1)
    for gid, text in tooltips.items():
        svg = svg.replace(f'<g id="{gid}">', f'<g id="{gid}">{xml(element("title", text))}')
    with open_output(out, _SIGNATURE) as file:
        file.write(_SIGNATURE + svg)


@dataclass(frozen=True)
class Curve:
    """Point k is the first k clusters' mean purity and the share of images they cover, in %."""

    coverage: list[float]
    purity: list[float]
    area: float
    area_to_half: float
    """The area up to a coverage of 50%, so at most 50."""


@dataclass(frozen=True)
class PurityCoverage:
    clusters: int
    verified: Curve
    """Each cluster's best members by verification, the purest cluster first, as in the paper."""
    in_own_order: Curve
    """The same, in the order of the clusters' scores, which uses no labels."""
    retrieved: Curve
    """The same clusters, each with its best hits by retrieval score instead."""
    retrieval_only: Curve
    """As many clusters, chosen from all seeds by their best hits' mean retrieval score."""
    shuffled_area: float
    """The mean area of `verified` when images swap labels at random."""

    def named_curves(self) -> dict[str, Curve]:
        return {
            "verified members": self.verified,
            "the same, in the clusters' own order": self.in_own_order,
            "the same clusters' best retrieved": self.retrieved,
            "clusters chosen by retrieval alone": self.retrieval_only,
        }

    def plot(self, out: Location) -> None:
        lines = {}
        for name, one in self.named_curves().items():
            label = f"{name}: area {one.area:.1f} ({one.area_to_half:.1f} to half)"
            lines[label] = one.coverage, one.purity
        write_curves(out, "coverage (%)", "purity (%)", lines)
