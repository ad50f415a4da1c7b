import numpy as np
import pytest
from PIL import Image

import findling
from findling.pipeline.operations.demo import copy_photographs

pytestmark = pytest.mark.slow


# They score 85 and 47.7, and 100 and 53.8.
@pytest.mark.parametrize(
    ("images", "truth", "count", "corloc", "ap50"),
    [
        ("voc/more_images", "voc/more_truth", 40, 82.5, 45),
        ("aquarium/images", "aquarium/truth", 16, 97, 51),
    ],
)
def test_objects_are_found(shared_data, tmp_path, images, truth, count, corloc, ap50):
    paths = sorted((shared_data / images).iterdir())[:count]
    (tmp_path / "keys.txt").write_text("\n".join(map(str, paths)))
    findling.discover(tmp_path / "keys.txt", tmp_path / "store", workers=0)
    scores = findling.evaluate(tmp_path / "store", shared_data / truth)
    assert scores.images.scored == count
    assert scores.corloc >= corloc
    assert scores.ap50 >= ap50


def test_featureless_pictures_have_no_labels(tmp_path):
    (tmp_path / "source").mkdir()
    random = np.random.default_rng(0)
    ramp = np.linspace(60, 200, 400) + np.zeros((300, 1))
    for name, pixels in {"ramp": ramp, "grain": random.normal(128, 8, (300, 400))}.items():
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / "source" / f"{name}.png")
    findling.discover(tmp_path / "source", tmp_path / "store", workers=0)
    assert [image.objects for image in findling.open(tmp_path / "store").images()] == [(), ()]


def test_boxes_and_masks_fit_images_of_any_shape(tmp_path):
    cup = Image.open(copy_photographs(tmp_path / "all") / "coffee.png")
    (tmp_path / "source").mkdir()
    for size in [(16, 16), (16, 3000), (5000, 17), (33, 47), (4000, 3000)]:
        cup.resize(size).save(tmp_path / "source" / f"{size}.jpg")
    outcome = findling.discover(tmp_path / "source", tmp_path / "store", workers=0)
    assert outcome.images.ok == 5
    results = findling.open(tmp_path / "store")
    assert results.image("(4000, 3000).jpg").objects[0].score > results.label_score
    for image in results.images():
        for found in image.objects:
            x0, y0, x1, y1 = found.box
            assert 0 <= x0 < x1 <= image.width
            assert 0 <= y0 < y1 <= image.height
            assert found.box_mask.any()
