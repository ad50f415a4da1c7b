import re
import shlex

import pytest
import typer

from findling.pipeline import cli
from support import manual
from support.reference_pages import DOCS, pages


def test_generated_tables_are_current():
    for path, text in pages():
        assert path.read_text() == text, "run `python -m support.reference_pages` in tests/"


def test_the_store_page_opens_a_store_without_findling(finished, expected):
    (code,) = re.findall(r"```python\n(.*?)```", (DOCS / "store.md").read_text(), re.DOTALL)
    names = {}
    exec(code.replace("my.zarr", str(finished)), names)
    assert "findling" not in names
    assert names["keys"].tolist() == list(expected)
    assert names["boxes"].tolist() == [list(f[0]) for found in expected.values() for f in found]


def test_links_lead_somewhere():
    for page in (DOCS.parent / "README.md", *DOCS.glob("*.md")):
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"^python3 .*pytest.*$", (DOCS.parent / "README.md").read_text(), re.M)
    assert command in (DOCS.parent / ".ci/run").read_text().splitlines()


def test_the_python_pages_example_runs(finished, tmp_path, monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", (DOCS / "python.md").read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec(code.replace("findling-demo/store", str(finished)).replace("chelsea.png", "0001.jpg"), {})
    assert (tmp_path / "cat.png").exists()


@pytest.mark.parametrize("page", manual.PAGES)
def test_every_command_has_the_options_that_the_docs_give_it(page):
    group = typer.main.get_command(cli.app)
    for line in manual.commands(page):
        if line.startswith("findling "):
            _, name, *words = shlex.split(line, comments=True)
            assert group.commands[name].make_context(name, words).args == []
