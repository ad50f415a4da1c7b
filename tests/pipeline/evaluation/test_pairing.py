import pytest

from findling.stages.annotations.pairing import pair_names
from findling.storage_schemas.errors import UsageError

HASH = "0123456789abcdef" * 2


@pytest.mark.parametrize(
    ("left", "right", "pairs"),
    [
        (["a/0.jpg", "a/0.png"], ["a/0.png", "a/0.jpg"], {0: 1, 1: 0}),
        (["a/0.xml", "b/0.txt"], ["b/0.JPG", "a/0.png"], {0: 1, 1: 0}),
        (["a/0.jpg", "b/0.jpg"], ["C:\\images\\b\\0.jpg", "/images/a/0.jpg"], {0: 1, 1: 0}),
        (["labels/7.txt", "labels/8.txt"], ["images/8.jpg", "images/9.jpg"], {1: 0}),
        (["x.rf.1.txt", "x.rf.2.txt"], ["x.rf.2"], {1: 0}),
        (["e\u0301.xml"], ["\u00e9.jpg"], {0: 0}),
        (["a/0.jpg"], ["a/0.jpg", "b/0.jpg"], {0: 0}),
        (["1a2b3c4d-my_cat.txt"], ["dog.jpg", "pets/my cat.jpg"], {0: 1}),
        (["images/1a2b3c4d__images%2Fa_0.jpg"], ["b/0.jpg", "a/0.jpg"], {0: 1}),
        ([f"train/my-cat_jpg.rf.{HASH}.txt"], ["my cat.JPG"], {0: 0}),
        (["obj/a_0.txt", "obj/clip.mp4_12.txt"], ["clip.mp4#12", "a/0.jpg"], {0: 1, 1: 0}),
        (["20240101-a.txt", "b-1.txt"], ["a.jpg", "b_1.jpg"], {}),
        ([f"a_jpg.rf.{HASH}.txt"], [f"a_jpg.rf.{HASH[::-1]}.jpg"], {}),  # two augmentations
    ],
)
def test_names_pair_the_same_both_ways(left, right, pairs):
    assert pair_names(left, right) == pairs
    assert pair_names(right, left) == {j: i for i, j in pairs.items()}


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (["0.xml"], ["a/0.jpg", "b/0.jpg"]),
        (["0.txt"], ["0.jpg", "0.png"]),
        (["0.jpg"], ["0.jpg", "0.jpg"]),
        ([f"a_jpg.rf.{HASH}.txt", f"a_jpg.rf.{HASH[::-1]}.txt"], ["a.jpg"]),
        (["1a2b3c4d-0.txt"], ["a/0.jpg", "b/0.jpg"]),
        (["a/0.xml", "b/0.xml"], ["a/0.jpg", "c/0.jpg"]),
    ],
)
def test_ambiguity_is_an_error(left, right):
    for lists in ((left, right), (right, left)):
        with pytest.raises(UsageError, match="is ambiguous: it could be"):
            pair_names(*lists)


def test_parts_pair_by_their_own_names_and_by_those_of_exports():
    keys = ["s/0.tar#a.jpg", "b.zip#val/b.png", "s/1.tar#c.jpg", "x/c.mp4#12", "p.tif#0", "d.mp4#7"]
    names = ["a.jpg", "val/b.txt", "s_1.tar_c.jpg", "x_c.mp4_12.jpg", "p.tif#0", "7.jpg"]
    assert pair_names(keys, names) == {index: index for index in range(5)}
