from xml.etree import ElementTree

import pytest

from findling.pipeline.output.plot import write_curves, write_scatter


@pytest.mark.parametrize("greatest", [0, 0.07, 1, 6, 61, 1_700_000])
def test_a_plot_replaces_itself_with_the_same_bytes(greatest, tmp_path):
    def drawn():
        write_curves(tmp_path / "plot.svg", "x", "y", {"curve": ([0, greatest], [0, greatest])})
        return (tmp_path / "plot.svg").read_bytes()

    assert drawn() == drawn()


@pytest.mark.filterwarnings("error")
def test_names_stay_text(tmp_path):
    write_scatter(tmp_path / "plot.svg", "x", "y (%)", {"<b>&\x07": (1, 2), "$\\a$ 猫": (3, 100)})
    texts = list(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())
    assert texts.count("<b>&\\x07") == texts.count("$\\a$ 猫") == 2
