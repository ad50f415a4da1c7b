import pytest
from PIL import Image, ImageOps

import findling


def test_a_box_in_an_outside_image_finds_its_object_either_way_round(discovered, scenes, tmp_path):
    results = findling.open(discovered)
    bests = results.objects(0).sort_values("score").groupby("key").tail(1)
    own = []
    for best in bests.itertuples():
        assert results.search(best.key)[0].id == best.Index
        ImageOps.mirror(Image.open(scenes[0] / best.key)).save(tmp_path / "mirrored.png")
        box = (best.image_width - best.x1, best.y0, best.image_width - best.x0, best.y1)
        match = results.search(tmp_path / "mirrored.png", box=box)[0]
        assert match.key in scenes[1]
        own.append(match.key == best.key and match.similarity > 0.5)
    # Every scene shows the same drawing, so another wins where a patch lies between two scales.
    assert sum(own) > len(own) / 2
    with pytest.raises(findling.UsageError, match="--box"):
        results.search(tmp_path / "mirrored.png")
    with pytest.raises(findling.UsageError, match="blank"):
        results.search("blank.png", box=(0, 0, 90, 90))
