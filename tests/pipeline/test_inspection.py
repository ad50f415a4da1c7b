import pytest
from PIL import Image

import findling
from findling.pipeline.progress import Observer


def test_arrays_are_described(finished, expected):
    stages = {stage.name: stage for stage in findling.inspect(finished)}
    assert [name for name, stage in stages.items() if not stage.rounds] == ["classes"]  # untaught
    (array,) = findling.inspect(finished, "objects/score")[0].rounds[0].arrays
    scores = [found[1] for objects in expected.values() for found in objects]
    assert (array.dtype, array.dims, array.shape) == ("float32", ["object"], [len(scores)])
    assert (array.statistics["min"], array.statistics["max"]) == (min(scores), max(scores))
    on_disk = [path for path in finished.glob("objects/*/*/score/**/*") if path.is_file()]
    assert array.bytes == sum(path.stat().st_size for path in on_disk)


def test_a_running_stage_can_be_seen(pictures, tmp_path, tiny):
    seen = {}

    class Onlooker(Observer):
        def advance(self, stage, round_name, done, total):
            if (stage.name, done) == ("candidates", 1):
                seen["status"] = findling.status(tmp_path / "store")
                seen["stage"] = findling.inspect(tmp_path / "store", "candidates")[0]
                seen["picture"] = findling.inspect_image(
                    tmp_path / "store", "0001.jpg", tmp_path / "a"
                )

    options = {"until": "candidates", "workers": 0, "observer": Onlooker()}
    findling.discover(pictures, tmp_path / "store", settings=tiny, **options)
    assert seen["status"].state == seen["stage"].state == "running"
    assert "findling discover" in seen["status"].holder
    assert seen["stage"].rounds[0].arrays[0].shape[0] > 0
    assert seen["stage"].rounds[0].units == 1
    assert Image.open(seen["picture"]).height < 400  # only the features so far


def test_the_picture_of_an_image_has_a_row_for_each_stage(finished, tmp_path):
    for _ in range(2):  # its own picture may be replaced
        path = findling.inspect_image(finished, "0069.jpg", tmp_path / "out.png")
    assert Image.open(path).height > 7 * 200
    Image.new("L", (1, 1)).save(path)
    with pytest.raises(findling.UsageError, match="not an earlier findling export"):
        findling.inspect_image(finished, "0069.jpg", path)


def test_wrong_names_get_the_nearest(finished):
    with pytest.raises(findling.UsageError, match="mean ranking"):
        findling.inspect(finished, "rankin")
    with pytest.raises(findling.UsageError, match="mean box"):
        findling.inspect(finished, "objects/boxes")
    with pytest.raises(findling.UsageError, match=r"mean 0007\.jpg"):
        findling.inspect_image(finished, "0007.png")
