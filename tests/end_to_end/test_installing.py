"""The product as a user gets it: installed elsewhere, with the real weights."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import findling

pytestmark = pytest.mark.slow

REPOSITORY = Path(__file__).resolve().parents[2]


def test_the_demo_runs_from_a_wheel_and_from_a_git_url(tmp_path):
    def run(*words):
        done = subprocess.run(list(map(str, words)), cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    environment = tmp_path / "environment"
    run(sys.executable, "-m", "venv", environment)
    pip, command = environment / "bin/pip", environment / "bin/findling"
    run(pip, "wheel", "--no-deps", REPOSITORY)
    for number, origin in enumerate([*tmp_path.glob("*.whl"), f"git+file://{REPOSITORY}"]):
        run(pip, "uninstall", "--yes", "findling")
        run(pip, "install", origin)
        page = Path(run(command, "demo", f"--folder=demo{number}").partition(": ")[2].strip())
        assert "chelsea.png" in page.read_text()

    installed = {package["name"] for package in json.loads(run(pip, "list", "--format=json"))}
    assert "onnxruntime" in installed
    assert "torch" not in installed
    assert sum(path.lstat().st_size for path in environment.rglob("*")) < 1.2e9
    best = {
        image.key: image.objects[0] for image in findling.open(page.parents[1] / "store").images()
    }
    assert best["flower.jpg"].box == pytest.approx((168, 85, 448, 360), abs=40)


def test_real_photographs_are_localised(shared_data, tmp_path):
    images = sorted((shared_data / "voc/more_images").iterdir())[:100]
    (tmp_path / "keys.txt").write_text("\n".join(map(str, images)))
    findling.discover(tmp_path / "keys.txt", tmp_path / "store", workers=1)
    scores = findling.evaluate(tmp_path / "store", shared_data / "voc/more_truth")
    assert scores.images.scored == 100
    assert scores.corloc >= 72
