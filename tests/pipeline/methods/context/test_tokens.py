"""The preset `dinov2`, with the real weights."""

import json
import shutil

import numpy as np
import pytest
import yaml
from PIL import Image

import findling
from findling.stages.annotations.truth import read_truth
from findling.stages.boxes import pairwise_iou
from support.command import findling_command
from support.whole_arrays import assert_declared_arrays_are_whole

PARTS = np.array([[20.0, 24], [104, 30], [64, 70], [30, 108]])


def one_example(scenes, folder):
    points = (PARTS + scenes[1]["00.png"]).tolist()
    content = {
        "images": [{"id": 1, "file_name": "00.png"}],
        "annotations": [{"image_id": 1, "keypoints": [n for xy in points for n in (*xy, 2)]}],
        "categories": [{"id": 1, "name": "a: b", "keypoints": ["left", "right", "hub", "foot"]}],
    }
    (folder / "keypoints.json").write_text(json.dumps(content))
    return folder / "keypoints.json"


def test_the_planted_object_is_boxed_once(with_tokens, scenes):
    objects = {image.key: image.objects for image in findling.open(with_tokens).images()}
    hits = [
        pairwise_iou(np.array([each.box for each in own]), np.array([[x, y, x + 128, y + 128]]))
        for key, (x, y) in scenes[1].items()
        if (own := objects[key])
    ]
    assert sum((iou > 0.5).sum() == 1 for iou in hits) >= 6
    assert objects["blank.png"] == objects["tiny.png"] == ()


def test_every_reader_takes_it(with_tokens, scenes, tmp_path):
    assert all(name.startswith("unread") for name in assert_declared_arrays_are_whole(with_tokens))
    results = findling.open(with_tokens)
    best = results.objects(0).sort_values("score").iloc[-1]
    shutil.copy(scenes[0] / best.key, tmp_path / "outside.png")
    assert results.search(tmp_path / "outside.png", box=(0, 0, 200, 170))[0].similarity > 0.3
    assert (
        Image.open(findling.inspect_image(with_tokens, best.key, tmp_path / "rows.png")).height
        > 1000
    )
    assert findling.report(with_tokens, tmp_path / "gallery").exists()


def test_one_example_gives_a_pose_dataset(with_tokens, scenes, tmp_path):
    store, out = shutil.copytree(with_tokens, tmp_path / "store"), tmp_path / "poses"
    words = store, "--keypoints", one_example(scenes, tmp_path), out, "--workers=0"
    run = findling_command("transfer", *words, "--format=yolo")
    assert run.returncode == 0, run.stderr
    data = yaml.safe_load((out / "data.yaml").read_text())
    assert (data["kpt_shape"], data["flip_idx"]) == ([4, 3], [1, 0, 2, 3])
    assert all(any((out / data[split]).iterdir()) for split in ("train", "val"))
    rows = {f"{path.stem}.png": np.loadtxt(path) for path in out.glob("labels/*/*.txt")}
    assert rows.keys() == scenes[1].keys()
    for key, corner in scenes[1].items():
        keypoints = rows[key][5:].reshape(4, 3) * [208, 176, 1]
        np.testing.assert_allclose(keypoints[:, :2], PARTS + corner, atol=10)
    assert {tuple(image.classes) for image in read_truth([out])} == {("a: b",)}


def test_the_baseline_is_the_nearest_token_and_other_formats_are_refused(
    with_tokens, scenes, tmp_path
):
    store, file = shutil.copytree(with_tokens, tmp_path / "store"), one_example(scenes, tmp_path)
    alone = findling.transfer(store, file, tmp_path / "out.json", leave_one_out=True, workers=0)
    assert (alone.baseline, alone.keypoints) == ("nearest token", 0)  # it has no other example
    with pytest.raises(findling.UsageError, match="coco, yolo"):
        findling.transfer(store, file, tmp_path / "out", format="voc")
