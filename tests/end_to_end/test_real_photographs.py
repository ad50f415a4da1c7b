import numpy as np
import pytest
from PIL import Image

import findling

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("images", "truth", "count", "corloc", "ap50"),
    [
        ("voc/more_images", "voc/more_truth", 40, 72, 30),
        ("aquarium/images", "aquarium/truth", 16, 60, 25),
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
