import sys
from xml.etree import ElementTree

import pytest

import findling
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


def test_without_matplotlib_plots_are_refused_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    a, b, c = (tmp_path / name for name in "abc")
    for call in (
        lambda: findling.evaluate(a, b, plot=c),
        lambda: findling.transfer(a, b, c, plot=c),
        lambda: findling.table(a, b, c),
    ):
        with pytest.raises(findling.UsageError, match=r"findling\[plot\]"):
            call()
    assert not list(tmp_path.iterdir())
