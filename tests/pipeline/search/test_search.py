import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image
from typer.testing import CliRunner

import findling
from findling.pipeline.cli import app
from findling.pipeline.registry import load_method
from support import samples
from support.command import findling_command
from support.made_store import File, Thing, write_store


def colour(match):
    return int(Path(match.key).stem) % len(samples.COLOURS)


def test_a_key_finds_itself_and_then_what_a_plain_scan_finds(finished, monkeypatch):
    monkeypatch.setattr("findling.pipeline.search.nearest._ROWS_AT_ONCE", 50)
    results = findling.open(finished)
    own = results.image("0004.jpg").objects[0]
    matches = findling.search(finished, "0004.jpg", count=1000)
    assert (matches[0].id, matches[0].box, matches[0].similarity) == (own.id, own.box, 1)
    similarities = [match.similarity for match in matches]
    assert similarities == sorted(similarities, reverse=True)
    for image in results.images():
        listed = [match for match in matches if match.key == image.key]
        closest = max(found.embedding @ own.embedding for found in image.objects)
        assert listed[0].similarity == pytest.approx(closest, abs=1e-4)
    assert findling.search(finished, "0004.jpg", count=7) == matches[:7]
    assert {colour(match) for match in matches[:10]} == {1}


def test_a_part_is_not_listed_beside_its_whole_but_a_touching_thing_is(tmp_path):
    whole, part, touching = (10, 10, 90, 90), (20, 20, 50, 50), (80, 10, 150, 90)
    things = tuple(Thing(0, box=box) for box in (whole, part, touching))
    matches = findling.search(write_store(tmp_path, [File("a.jpg", things)]), "a.jpg")
    assert [match.box for match in matches] == [whole, touching]


def test_several_examples_find_each_object_once_down_to_a_similarity(tmp_path):
    left, right = (10, 10, 50, 50), (100, 10, 150, 50)
    kinds = [(Thing(n % 3, box=left), Thing(3, box=right)) for n in range(90)]
    store = write_store(tmp_path, [File(f"{n}.jpg", each) for n, each in enumerate(kinds)])
    alone = [findling.search(store, key, min_similarity=0.6) for key in ("0.jpg", "1.jpg")]
    both = findling.search(store, ["0.jpg", "1.jpg", "0.jpg"], min_similarity=0.6)
    assert (len(both), {match.category for match in both}) == (60, {0, 1})
    assert set(both) == {*alone[0], *alone[1]}
    assert [match.key for match in both[:2]] == ["0.jpg", "1.jpg"]
    assert findling.search(store, ["0.jpg", "1.jpg"]) == both[:20]
    least = both[9].similarity
    assert findling.search(store, ["0.jpg", "1.jpg"], min_similarity=least) == both[:10]
    boxed = findling.search(store, "2.jpg", box=np.array([left, right]), min_similarity=0.6)
    assert (len(boxed), {match.category for match in boxed}) == (120, {2, 3})
    words = ["search", str(store), "2.jpg", "5.jpg", "--min-similarity=0.6", "--count=99", "--json"]
    run = CliRunner().invoke(app, [*words, f"--box={left}", f"--box={right}"])
    paired = findling.search(store, ["2.jpg", "5.jpg"], box=[None, right], count=99)
    assert [match["id"] for match in json.loads(run.stdout)] == [match.id for match in paired]


def test_a_typed_key_finds_a_name_as_macos_stores_it(tmp_path):
    store = write_store(tmp_path, [File("cafe\u0301.jpg", (Thing(0),))])
    assert findling.search(store, "caf\u00e9.jpg")[0].key == "cafe\u0301.jpg"


def test_an_outside_image_is_described_as_the_run_would_describe_it(finished, pictures, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(pictures / "0005.jpg").rotate(90, expand=True).save(tmp_path / "a.png", exif=exif)
    outside, inside = (
        set(findling.search(finished, each, count=1000))  # ties may come in another order
        for each in (tmp_path / "a.png", "0005.jpg")
    )
    assert outside == inside


def test_a_box_says_which_thing_is_meant(finished, tmp_path):
    (left, left_box), (right, right_box) = samples.picture(300), samples.picture(301)
    both = Image.new("RGB", (left.width + right.width, 200), (60, 70, 130))
    both.paste(left)
    both.paste(right, (left.width, 0))
    both.save(tmp_path / "both.png")
    for wanted, box in enumerate((left_box, np.add(right_box, (left.width, 0) * 2))):
        matches = findling.search(finished, tmp_path / "both.png", box=box, count=5)
        assert {colour(match) for match in matches} == {wanted}


def test_only_a_new_box_needs_the_source(store, source):
    best = findling.search(store, "0003.jpg")[0]
    x0, y0, x1, y1 = samples.picture(3)[1]
    part = (x0 + 12, y0 + 12, x1 - 12, y1 - 12)
    matches = findling.search(store, "0003.jpg", box=part, count=5)
    assert {colour(match) for match in matches} == {0}
    assert matches[0].similarity < 1
    moved = source.rename(source.with_name("moved"))
    assert findling.search(store, "0003.jpg", box=best.box)[0] == best
    assert findling.search(store, moved / "0003.jpg", box=part, count=5) == matches
    with pytest.raises(findling.FindlingError, match="source has moved"):
        findling.search(store, "0003.jpg", box=part)


def test_a_drawn_box_is_an_example_like_any_new_box(finished, tmp_path):
    x0, y0, x1, y1 = samples.picture(3)[1]
    part = (x0 + 12, y0 + 12, x1 - 12, y1 - 12)
    edit = {"key": "0003.jpg", "was": None, "box": np.array(part).tolist(), "name": "part"}
    (names := tmp_path / "names.json").write_text(json.dumps({"objects": [edit]}))
    assert not findling.open(finished, names=names).image("0003.jpg").objects[0].embedding.any()
    wanted = findling.search(finished, "0003.jpg", box=part, count=5)
    for box in (part, None):  # it scores 1, so it is also the image's best object
        assert findling.search(finished, "0003.jpg", box=box, count=5, names=names) == wanted


def test_a_key_wins_over_a_file_of_its_name(finished, pictures, tmp_path, monkeypatch, caplog):
    shutil.copy(pictures / "0002.jpg", tmp_path / "0001.jpg")
    monkeypatch.chdir(tmp_path)
    assert findling.search(finished, "0001.jpg")[0].key == "0001.jpg"
    assert "write ./0001.jpg for the file" in caplog.text
    for file in ("./0001.jpg", Path("0001.jpg")):
        assert findling.search(finished, file)[0].key == "0002.jpg"


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        ("001.jpg", {}, "no file or image '001.jpg'. Did you mean"),
        ("notes.jpg", {}, "not an image"),
        ("blank.png", {}, "No object was found in blank.png"),
        ("blank.png", {"box": (0, 0, 50, 50)}, "is blank"),
        (".", {}, "Cannot read"),
        ("0001.jpg", {"box": (1, 2, 3)}, "not four numbers"),
        ("0001.jpg", {"box": (50, 50, 20, 20)}, "is empty"),
        ("0001.jpg", {"box": (0.1, 0.1, 0.9, 0.9)}, "in pixels"),
        ("0001.jpg", {"box": (0, 0, float("nan"), 9)}, "is empty"),
        ("0001.jpg", {"box": (900, 0, 950, 50)}, "outside the"),
        ("0001.jpg", {"count": 0}, "--count"),
        ("0001.jpg", {"min_similarity": 60}, "--min-similarity"),
        (["0001.jpg", "0002.jpg"], {"box": (1, 1, 9, 9)}, "2 image.* and 1 box"),
        ([], {}, "0 image"),
        ("0001.jpg", {"min_score": 30}, "between 0 and 1"),
    ],
)
def test_bad_queries_are_explained(finished, tmp_path, monkeypatch, image, options, message):
    monkeypatch.chdir(tmp_path)
    Path("notes.jpg").write_text("words")
    Image.new("L", (99, 99)).save("blank.png")
    with pytest.raises(findling.UsageError, match=message):
        findling.search(finished, image, **options)


def test_a_method_with_no_hook_still_finds_its_own(finished, pictures, monkeypatch):
    monkeypatch.setattr(type(load_method("lod")), "embed", None)
    assert findling.search(finished, pictures / "0001.jpg")[0].key == "0001.jpg"
    with pytest.raises(findling.UsageError, match="only for the objects that it found"):
        findling.search(finished, "0001.jpg", box=(0, 0, 9, 9))


def test_copies_are_grouped_and_found_across_units(store, source):
    for number in range(70):  # into a second unit of objects
        shutil.copy(source / "0001.jpg", source / f"copy {number:02d}.jpg")
    Image.open(source / "0002.jpg").resize((300, 300)).save(source / "larger.png")
    (source / "broken.jpg").write_bytes(b"")
    (source / "broken too.jpg").write_bytes(b"")
    (source / "0001.jpg").unlink()
    findling.resume(store, workers=0)
    copies = [f"copy {number:02d}.jpg" for number in range(70)]
    assert findling.duplicates(store) == [copies, ["larger.png", "0002.jpg"]]
    results = findling.open(store)
    groups = results.duplicate_groups()
    assert (groups[1], groups[results.image("larger.png").id]) == (1, 2)
    same = [match.key for match in results.search(copies[-1], count=200) if match.similarity == 1]
    assert same[0] == copies[-1]
    assert [key for key in same[1:] if key in copies] == copies[:-1]
    with pytest.raises(findling.UsageError, match=r"broken\.jpg was not read"):
        results.search("broken.jpg")


@pytest.mark.slow
def test_the_commands(finished):
    best = findling.search(finished, "0001.jpg")[0]
    run = findling_command("search", finished, "0001.jpg", "--json", f"--box={list(best.box)}")
    assert json.loads(run.stdout)[0] == vars(best) | {"box": list(best.box)}
    assert "0001.jpg" in findling_command("search", finished, "0001.jpg").stdout.splitlines()[1]
    run = findling_command("search", finished, "0001.jpg", "--box=1,2")
    assert (run.returncode, run.stderr.count("\n")) == (2, 1)
    assert json.loads(findling_command("duplicates", finished, "--json").stdout) == []
