import json
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import findling
from support import samples


@pytest.fixture(scope="module")
def results(finished):
    return findling.open(finished)


def test_the_frame_holds_what_the_images_hold(results):
    frame = results.objects(min_score=0)
    pairs = [(image, found) for image in results.images() for found in image.objects]
    assert [tuple(row) for row in frame.iloc[:, :-4].drop(columns="name").itertuples()] == [
        (f.id, image.key, *f.box, f.score, f.category, image.id, image.width, image.height)
        for image, f in pairs
    ]
    assert all(f.id == 100 * image.id + image.objects.index(f) for image, f in pairs)
    assert results.objects().equals(frame[frame.score >= results.label_score])
    embeddings = np.array([found.embedding for _, found in pairs])
    assert np.array_equal(results.embeddings(frame.index[::-1]), embeddings[::-1])
    assert np.array_equal(results.embeddings(), embeddings[frame.score >= results.label_score])


def test_categories_sum_up_the_objects(results):
    objects, categories = results.objects(), results.categories()
    assert categories.objects.is_monotonic_decreasing
    assert set(categories.index) == set(objects.category)
    for category, own in objects.groupby("category"):
        summary = (own.name.iloc[0], len(own), own.key.nunique(), own.score.mean())
        assert tuple(categories.loc[category]) == pytest.approx((*summary, own.score.idxmax()))


def test_nothing_selected_gives_empty_tables(results):
    assert results.objects(1).shape == (0, results.objects().shape[1])
    assert results.categories(1).shape == (0, results.categories().shape[1])
    assert results.embeddings([]).shape == (0, results.embeddings().shape[1])
    assert results.search("0001.jpg", min_score=1) == []


def test_masks_and_pictures_are_of_the_full_image(results):
    picture, (x0, y0, x1, y1) = samples.picture(66)
    best = results.image("0066.jpg").objects[0].id
    mask = results.mask(best)
    assert mask.shape == picture.size[::-1]
    assert mask[y0:y1, x0:x1].sum() > 0.7 * mask.sum() > 0
    drawn, bare = (np.asarray(results.draw("0066.jpg", score)) for score in (0, 1))
    assert drawn.shape[:2] == mask.shape
    assert (drawn != bare).any(axis=2)[mask].mean() > 0.8
    assert max(results.draw(Path("0066.jpg"), side=50).size) == 50
    assert max(results.cut_out(best, 40).size) == 40


@pytest.mark.parametrize("absent", [-1, 99, 7000])
def test_an_unknown_id_is_refused(results, absent):
    for ask in (results.mask, results.cut_out, lambda each: results.embeddings([0, each])):
        with pytest.raises(findling.UsageError, match=f"no object {absent}"):
            ask(absent)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, _):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_names_apply_everywhere_and_stay_text(results, finished, tmp_path):
    first, second, third = sorted(set(results.objects().category) - {-1})[:3]
    name = '"><script>x</script>'
    names = tmp_path / "names.json"
    names.write_text(json.dumps({"names": {first: name, second: name}, "drop": [third]}))
    named, before = findling.open(finished, names=names), results.categories().objects
    merged = named.categories().loc[first]
    assert (merged["name"], merged.objects) == (name, before[first] + before[second])
    for categories in (
        named.objects(0).category,
        [found.category for image in named.images() for found in image.objects],
        [match.category for match in named.search("0001.jpg", count=500)],
    ):
        assert set(categories) & {first, second, third} == {first}
    page = Page(named._repr_html_())
    assert name in page.texts
    assert "script" not in page.tags
    assert page.tags.count("img") == len(named.categories())


def test_names_from_another_store_are_refused(finished, tmp_path):
    names = tmp_path / "names.json"
    names.write_text(json.dumps({"names": {0: "dog"}, "revision": "0123456789ab"}))
    with pytest.raises(findling.UsageError, match="another store"):
        findling.open(finished, names=names)
    with pytest.raises(findling.UsageError, match="another store"):
        findling.search(finished, "0001.jpg", names=names)


def test_a_notebook_shows_a_store_whose_source_has_gone(store, source):
    shutil.rmtree(source)
    page = Page(findling.open(store)._repr_html_())
    assert "img" not in page.tags
    assert "category 0" in page.texts


def test_every_function_takes_paths_from_the_home_folder(tmp_path, tiny, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    samples.write_pictures(tmp_path / "photos" / "discs", range(6))
    samples.picture(9)[0].save(tmp_path / "query.png")
    (tmp_path / "settings.toml").write_text("neighbours.count = 3")
    (tmp_path / "names.json").write_text(json.dumps({"names": dict.fromkeys(range(-1, 9), "disc")}))
    home = Path("~")
    photos, store, config = home / "photos", home / "store", home / "settings.toml"

    findling.discover(photos, store, config=config, settings=tiny, workers=0)
    findling.resume(store, source=photos, workers=0)
    assert findling.status(store).images.ok == 6
    assert findling.inspect(store)
    assert findling.verify(store).units
    assert findling.clean(store).units == 0
    assert findling.duplicates(store) == []
    assert findling.search(store, home / "query.png", names=home / "names.json")[0].name == "disc"
    findling.inspect_image(store, Path("discs/0001.jpg"), home / "one.png")
    findling.report(store, home / "report")
    findling.export(store, home / "labels.json")
    assert findling.evaluate(store, home / "labels.json", images=photos).corloc == 100
    assert findling.evaluate(home / "labels.json", [home / "labels.json"]).corloc == 100
    assert (tmp_path / "one.png").exists()
    assert (tmp_path / "report" / "index.html").exists()
    assert not list(Path().iterdir())


def test_searching_by_key_loads_no_library_that_it_does_not_need(finished):
    code = "import sys, findling; findling.search(sys.argv[1], '0001.jpg'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code, finished], text=True).split()
    assert not {"zarr", "numba", "scipy", "pandas", "dask", "onnxruntime"} & set(loaded)
