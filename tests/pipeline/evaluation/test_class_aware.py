import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import findling
from findling.stages.average_precision import Overlaps, ap50
from support.made_store import File, Thing, write_store

LEFT, RIGHT = (10, 10, 50, 50), (100, 10, 150, 50)


def test_boxes_may_come_in_any_order():
    image = Overlaps.of_boxes(np.array([LEFT, LEFT]), np.array([0.1, 0.9]), np.array([LEFT]))
    assert (image.match().tolist(), ap50([image])) == ([-1, 0], 100)


def test_map50_agrees_with_pycocotools(tmp_path):
    random = np.random.default_rng(0)

    def annotation(**more):
        box = [*random.integers(0, 3, 2).tolist(), *random.integers(3, 6, 2).tolist()]
        image, category = random.integers(1, (9, 4)).tolist()
        return {"image_id": image, "category_id": category, "bbox": box, "area": 1, **more}

    truth = {
        "info": {},
        "images": [{"id": number, "file_name": f"{number}.jpg"} for number in range(1, 9)],
        "categories": [{"id": number, "name": name} for number, name in enumerate("abcd", 1)],
        "annotations": [annotation(id=n, iscrowd=int(n % 7 == 0)) for n in range(1, 50)],
    }
    results = [annotation(score=round(random.random(), 1)) for _ in range(120)]
    (tmp_path / "truth.json").write_text(json.dumps(truth))
    (tmp_path / "results.json").write_text(json.dumps(results))
    coco = COCO(tmp_path / "truth.json")
    evaluation = COCOeval(coco, coco.loadRes(results), "bbox")
    evaluation.params.iouThrs = np.array([0.5])
    evaluation.params.areaRng, evaluation.params.maxDets = [[0, 1e10]], [1000]
    evaluation.evaluate()
    evaluation.accumulate()
    expected = 100 * evaluation.eval["precision"][0, :, :3, 0, 0].mean(axis=0)
    scores = findling.evaluate(tmp_path / "results.json", tmp_path / "truth.json")
    assert scores.ap50_by_class == pytest.approx(dict(zip("abc", expected, strict=True)), abs=1e-9)
    assert 10 < scores.map50 == pytest.approx(expected.mean())


def test_a_store_and_its_exports_are_scored_by_their_names(tmp_path):
    store = write_store(tmp_path, [File("a.jpg", (Thing(0, box=LEFT), Thing(1, box=RIGHT)))])
    truth, names = tmp_path / "truth.json", tmp_path / "names.json"
    names.write_text('{"names": {"0": "=cat", "1": "dog"}}')
    findling.export(store, truth, names=names)
    assert findling.evaluate(store, truth).map50 is None
    names.write_text('{"names": {"0": "=Cat", "1": "fox"}}')
    scores = findling.evaluate(store, truth, names=names)
    assert (scores.map50, scores.ap50_by_class) == (50, {"=cat": 100, "dog": 0})
    for file in (tmp_path / "a.json", tmp_path / "a.csv"):
        findling.export(store, file, names=names)
        assert findling.evaluate(file, truth).ap50_by_class == scores.ap50_by_class
    with pytest.raises(findling.UsageError, match="--names is for"):
        findling.evaluate(truth, truth, names=names)
