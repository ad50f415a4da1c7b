import re
import shlex
import sys
from types import ModuleType

import pytest
import typer

import findling
from findling.pipeline import cli
from findling.pipeline.methods.lod.method import Lod
from support import manual
from support.reference_pages import DOCS, pages


def test_generated_tables_are_current():
    for path, text in pages():
        assert path.read_text() == text, "run `python -m support.reference_pages` in tests/"


def test_the_store_page_opens_a_store_without_findling(finished, expected):
    (code,) = manual.blocks("store", "python")
    names = {}
    exec(code.replace("my.zarr", str(finished)), names)
    assert "findling" not in names
    assert names["keys"].tolist() == list(expected)
    assert names["boxes"].tolist() == [list(f[0]) for found in expected.values() for f in found]


def anchors(path):
    """Return the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", manual.PAGES)
def test_links_lead_somewhere(page):
    path = manual.PAGES[page]
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
        linked = path.parent / target if target else path
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((?:docs/)?(.*?)\.md\)", manual.text("README"), re.M)
    assert {"README", *listed} == set(manual.PAGES)


def test_the_source_files_that_the_manual_names_exist():
    pattern = r"`((?:pipeline|stages|cluster|storage_schemas|tests|deploy)/[a-z_/.]*)`"
    named = {path for page in manual.PAGES for path in re.findall(pattern, manual.text(page))}
    missing = {path for path in named if not (DOCS.parent / path).exists()}
    assert missing == {"stages/lod/crowding.py"}  # the reader writes that one


def test_the_architecture_pages_stage_runs_alone_on_an_existing_store(store, monkeypatch):
    stage_code, reading_code = manual.blocks("architecture", "python")
    module = ModuleType("crowding")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(stage_code, vars(module))
    *earlier, last = Lod().stages()
    monkeypatch.setattr(Lod, "stages", lambda self: (*earlier, module.Crowding, last))
    before = set(store.rglob("*"))

    findling.resume(store, settings={"crowding.min_score": 0.6}, workers=0)

    assert {path.relative_to(store).parts[0] for path in set(store.rglob("*")) - before} == {
        "crowding"
    }
    exec(reading_code.replace("photos.zarr", str(store)), vars(module))
    crowds = [len(image.objects) for image in findling.open(store).images(0.6)]
    assert module.crowds.tolist() == crowds
    assert module.largest == max(crowds) > 0
    (described,) = findling.inspect(store, "crowding")
    assert described.rounds[0].totals["confident_objects"] == sum(crowds)


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"^python3 .*pytest.*$", manual.text("README"), re.M)
    assert command in (DOCS.parent / ".ci/run").read_text().splitlines()


def test_the_python_pages_example_runs(finished, tmp_path, monkeypatch):
    (code,) = manual.blocks("python", "python")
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
