"""The product as a user gets it: installed elsewhere, with the real weights, and by its manual."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import yaml

import findling
from support import manual

pytestmark = pytest.mark.slow

REPOSITORY = Path(__file__).resolve().parents[2]
NEEDS_MORE = re.compile(r"://|pip install|pytest|findling demo")
"""Commands for buckets and clusters, and those that the fixture has run."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("user")


@pytest.fixture(scope="module")
def shell(folder):
    """Runs a line in a folder where findling is installed from a wheel, and has run its demo."""
    path = f"{folder}/environment/bin{os.pathsep}{os.environ['PATH']}"

    def run(line):
        options = {"cwd": folder, "env": os.environ | {"PATH": path}, "text": True}
        done = subprocess.run(["bash", "-c", line], capture_output=True, **options)
        assert done.returncode == 0, f"{line}\n{done.stderr}"
        return done.stdout

    subprocess.run([sys.executable, "-m", "venv", folder / "environment"], check=True)
    run(f"pip wheel --no-deps '{REPOSITORY}' && pip install ./*.whl && findling demo")
    return run


def test_the_demo_finds_the_flower(shell, folder):
    assert "chelsea.png" in (folder / "findling-demo/report/index.html").read_text()
    best = findling.open(folder / "findling-demo/store").image("flower.jpg").objects[0]
    assert best.box == pytest.approx((168, 85, 448, 360), abs=40)


def test_the_install_is_small(shell, folder):
    installed = {package["name"] for package in json.loads(shell("pip list --format=json"))}
    assert "onnxruntime" in installed
    assert not {"torch", "pi_heif", "pi-heif", "pillow_heif", "pillow-heif"} & installed
    assert sum(path.lstat().st_size for path in (folder / "environment").rglob("*")) < 1.2e9


def test_a_git_url_installs_what_the_wheel_does(shell, folder):
    def files(package):
        found = (path for path in package.rglob("*") if "__pycache__" not in path.parts)
        return {path.relative_to(package) for path in found}

    shell(f"pip install --no-deps --target from-git 'git+file://{REPOSITORY}'")
    (from_wheel,) = folder.glob("environment/lib/*/site-packages/findling")
    assert files(folder / "from-git/findling") == files(from_wheel)
    assert "complete" in shell("PYTHONPATH=from-git findling status findling-demo/store")


def test_the_manuals_commands_work(shell, folder):
    (folder / "own").mkdir()
    for name in ("chelsea.png", "views/chelsea-1.jpg", "coffee.png", "views/coffee-1.jpg"):
        shutil.copy(folder / "findling-demo/images" / name, folder / "own")
    (folder / "saved.json").write_text('{"names": {"0": "cat"}}')
    stand_ins = {"~/photos": "own", "~/cells": "own", "~/Downloads/names.json": "saved.json"}
    stand_ins |= {"STORE": "findling-demo/store", "KEY": "chelsea.png"}
    tasks = ("browse-and-name", "export-labels", "search", "run-in-production", "add-images")
    tasks += ("whole-arrays",)
    for page in ("README", "read-images", "tutorial", *tasks):
        lines = [line for line in manual.commands(page) if not NEEDS_MORE.search(line)]
        assert lines, page
        for line in lines:
            shell(re.sub("|".join(stand_ins), lambda match: stand_ins[match[0]], line))
        if page == "README":
            names = yaml.safe_load((folder / "dataset/data.yaml").read_text())["names"]
            assert names[0] == "cat"
        elif page == "tutorial":
            counts = pd.read_csv(folder / "counts.csv", index_col=["key", "name"])["count"]
            assert 22 <= counts["coins.png", "coin"] <= 25
            assert counts["views/chelsea-1.jpg", "cat"] == 1
            assert counts["flower.jpg"].sum() == 0
        if page != "README":  # the page after the README carries on with its store
            shell("rm -rf photos.zarr")
        shell("rm -rf dataset gallery labels.json")
