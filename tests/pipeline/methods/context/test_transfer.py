import json

import numpy as np
import pytest
from PIL import Image, ImageOps

import findling
from findling.pipeline.methods.context.coco_keypoints import read_keypoints
from findling.stages.context import keypoints
from findling.stages.context.keypoints import Guess, HitKeypoints, KnownKeypoints
from findling.stages.context.masks import HitRegion
from findling.stages.context.pyramid import Place
from support import planted
from support.command import findling_command

PARTS = np.array([[40.0, 50], [88, 60], [64, 90]])
"""On the planted object."""


def coco(points, names=("one", "two", "three"), **category):
    return {
        "images": [{"id": k, "file_name": key} for k, key in enumerate(points)],
        "annotations": [
            {"image_id": k, "category_id": 7, "keypoints": [n for x, y in xy for n in (x, y, 2)]}
            for k, xy in enumerate(points.values())
        ],
        "categories": [{"id": 7, "name": "thing", "keypoints": list(names), **category}],
    }


def written(folder, content):
    (folder / "keypoints.json").write_text(json.dumps(content))
    return folder / "keypoints.json"


def transferred(path):
    """Return the surest object's keypoints (label, 3) by key."""
    content = json.loads(path.read_text())
    keys = {image["id"]: image["file_name"] for image in content["images"]}
    by_score = sorted(content["annotations"], key=lambda annotation: annotation["score"])
    return {keys[one["image_id"]]: np.reshape(one["keypoints"], (-1, 3)) for one in by_score}


def test_keypoints_reach_the_unlabelled_images(own_store, scenes, tmp_path):
    truth = {key: PARTS + corner for key, corner in scenes[1].items()}
    given = {key: truth[key] for key in sorted(truth)[:6]} | {"absent.png": PARTS}
    file, out = written(tmp_path, coco(given)), tmp_path / "out.json"
    done = findling.transfer(own_store, file, out, workers=0)
    assert (done.labelled_images, done.unused_labelled_images, done.target_images) == (6, 1, 4)
    found = transferred(out)
    assert set(found) == set(truth) - set(given)
    for key, points in found.items():
        np.testing.assert_allclose(points[:, :2], truth[key], atol=6)
    assert read_keypoints(out).categories == read_keypoints(file).categories

    assert findling.inspect(own_store, "transfer/guess_point")[0].state == "complete"
    before, units = out.read_bytes(), set(own_store.glob("transfer/*/*"))
    assert findling.resume(own_store, workers=0).stages[-1].name == "categories"
    findling.transfer(own_store, file, out, workers=0)
    assert (out.read_bytes(), set(own_store.glob("transfer/*/*"))) == (before, units)


def test_leave_one_out_is_scored_beside_the_baseline(own_store, scenes, tmp_path):
    content = coco({key: PARTS + corner for key, corner in scenes[1].items()})
    for annotation in content["annotations"]:
        annotation["bbox"] = [0, 0, 128, 128]
    words = own_store, "--keypoints", written(tmp_path, content), tmp_path / "out.json"
    options = "--leave-one-out", "--workers=0", "--plot", tmp_path / "plot.svg"
    run = findling_command("transfer", *words, *options, "--json")
    assert run.returncode == 0, run.stderr
    at_a_tenth = json.loads(run.stdout)["scores"][0]
    assert min(at_a_tenth[name] for name in ("area", "recall", "baseline_recall")) > 85
    assert (tmp_path / "plot.svg").read_text().count('id="curve-') == 2
    assert "exemplar LDA" in findling_command("transfer", *words, *options).stdout


def test_keypoints_cross_a_mirror_and_a_change_of_size_only_with_flip_pairs(tmp_path):
    corners = planted.write_collection(tmp_path / "source", 7)
    mirrored = ImageOps.mirror(Image.open(tmp_path / "source/06.png"))
    mirrored.resize((832, 704), Image.Resampling.BICUBIC).save(tmp_path / "source/06.png")
    settings = planted.SMALL_RUN | {"hog.side": 200}
    store, out = tmp_path / "store", tmp_path / "out.json"
    findling.discover(tmp_path / "source", store, method="context", settings=settings, workers=0)
    expected = 4 * ((208, 0) + (PARTS + corners.pop("06.png")) * (-1, 1))
    given = {key: PARTS + corner for key, corner in corners.items()}

    findling.transfer(store, written(tmp_path, coco(given, flip_pairs=[[1, 2]])), out, workers=0)
    np.testing.assert_allclose(transferred(out)["06.png"][:, :2], expected[[1, 0, 2]], atol=4 * 6)
    assert not findling.transfer(store, written(tmp_path, coco(given)), out, workers=0).mirrors
    assert transferred(out) == {}


def test_mistakes_are_refused_before_any_work(discovered, tmp_path):
    def refused(content, message, out="out.json", **options):
        with pytest.raises(findling.UsageError, match=message):
            findling.transfer(discovered, written(tmp_path, content), tmp_path / out, **options)

    good = coco({"00.png": PARTS})
    refused(coco({"elsewhere.png": PARTS}), "No image with keypoints")
    refused(good | {"images": [good["images"][0] | {"width": 9, "height": 9}]}, "9×9 pixels")
    refused(good, "not an earlier findling export", out="keypoints.json")
    refused(good, "--leave-one-out", plot=tmp_path / "plot.svg")
    refused(coco({"00.png": PARTS[:2]}), "6 numbers .* names 3")
    refused(coco({"00.png": PARTS}, flip_pairs=[[0, 1]]), "'0', which is no keypoint")
    refused(coco({"00.png": PARTS}, flip_pairs=[[1, 2], [2, 3]]), "twice")
    refused(good | {"images": []}, "not in `images`")
    refused(good | {"annotations": []}, "no keypoint with a visibility")
    refused([], "not COCO keypoint JSON")
    assert not (discovered / "transfer").exists()


@pytest.mark.parametrize(
    ("category", "mirrored"),
    [
        ({}, [-1, -1, -1]),
        ({"flip_pairs": [["one", "Three"]]}, [2, 1, 0]),
        ({"names": ["nose", "Left_eye", "right_eye"]}, [0, 2, 1]),
        ({"names": ["nose", "left_eye", "left_ear"]}, [0, -1, -1]),
        ({"names": ["nose", "left_eye", "right_eye"], "flip_pairs": []}, [-1, -1, -1]),
    ],
)
def test_flip_pairs_come_from_the_file(tmp_path, category, mirrored):
    assert read_keypoints(written(tmp_path, coco({"a": PARTS}, **category))).mirrored == mirrored


def test_hidden_keypoints_are_left_out_and_the_rest_size_the_object(tmp_path):
    content = coco({"a": PARTS})
    content["annotations"][0]["keypoints"][5] = 0
    found = read_keypoints(written(tmp_path, content)).keypoints
    assert found == [("a", 0, 40, 50, 40, 0), ("a", 2, 64, 90, 40, 0)]


def test_the_baseline_scales_box_to_box_and_suppresses_within_boxes():
    points = np.array([[40.0, 80], [300, 300]])
    known = KnownKeypoints(
        np.array([1, 1]), np.array([0, 1]), points, np.zeros(2), np.array([1, 0])
    )
    patch = Place(0, 0, 10, 0)
    matches = [(Place(1, 8, 0, 0), 2.0), (Place(1, 8, 1, 0), 1.0), (Place(1, 8, 0, 0, 1), 3.0)]
    assert keypoints.transfer_by_boxes(patch, matches, known) == [(0, 100, 40, 2), (1, 140, 40, 3)]
    strong, within, beyond = Guess(0, 100, 40, 3), Guess(0, 150, 10, 2), Guess(0, 170, 10, 1)
    other_label = Guess(1, 100, 40, 0)
    proposals = [(Place(0, 0, 15, 0), [within, beyond, other_label]), (patch, [strong])]
    assert keypoints.suppress_in_boxes(proposals) == [strong, beyond, other_label]


def test_overlapping_hits_merge_into_one_object():
    def hit_keypoints(columns, *guesses):
        mask = np.zeros((10, 30), np.float32)
        mask[:, columns] = 0.5
        return HitKeypoints(HitRegion(Place(0, 0, 0, 0), mask), list(guesses))

    loud, far = Guess(0, 200, 0, 3), Guess(0, 9, 9, 1)
    per_hit = [
        hit_keypoints(slice(1, 9), Guess(0, 10, 20, 2), Guess(1, 3, 3, 1)),
        hit_keypoints(slice(20, 28), far),
        hit_keypoints(slice(4, 12), Guess(0, 10, 20, 2)),
        hit_keypoints(slice(7, 15), loud),  # outvoted; it overlaps the third, and not the first
    ]
    first, second = keypoints.merge_hits(per_hit, (256, 96))
    np.testing.assert_allclose(first, [(0, 10, 20, 4 * 4 / 7), (1, 3, 3, 1)])
    assert second == [far]
