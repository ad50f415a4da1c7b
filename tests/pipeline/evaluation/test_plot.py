from xml.etree import ElementTree

import pytest

from findling.pipeline.output.plot import Axis, write_scatter


@pytest.mark.parametrize("greatest", [0, 0.07, 1, 6, 61, 1_700_000])
def test_an_axis_holds_its_values_in_a_few_ticks(greatest):
    ticks = Axis.holding("", [greatest]).ticks
    assert ticks[0] == 0 <= greatest <= ticks[-1]
    assert 3 <= len(ticks) <= 7


def test_names_stay_text(tmp_path):
    axis = Axis.percent("recall")
    write_scatter(tmp_path / "plot.svg", axis, axis, {"<b>&\x07": (1, 2)})
    texts = list(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())
    assert texts.count("<b>&\\x07") == 2
