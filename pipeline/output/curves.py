"""Purity against coverage, for the methods that rank their clusters."""

from dataclasses import dataclass

from findling.pipeline.output.plot import write_curves
from findling.storage_schemas.io.locations import Location

CLUSTERS = 50
"""How many of the best clusters are scored by default."""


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
