"""The whole round in Chromium: correct in the page, save, teach, report again, and export."""

import pandas as pd
import pytest

import findling
from support import gallery, samples
from support.browser import visiting
from support.labels import CLASSES

pytestmark = pytest.mark.slow


def test_clicks_teach_the_whole_collection(browser, store, tmp_path):
    findling.resume(store, settings={"teaching.views": 36}, workers=0)
    red, green, yellow, stray = (
        findling.open(store).image(f"000{number}.jpg").objects[0] for number in range(4)
    )
    drawn = samples.picture(4)[1]
    with visiting(browser, findling.report(store, tmp_path / "first")) as visit:
        page = visit.page
        gallery.name(page, red.category, "red")
        gallery.name(page, green.category, "green")
        page.get_by_role("button", name=f"Drop category {yellow.category}").click()
        gallery.open_image(page, "0003.jpg")
        gallery.reject_object(page, stray.box)
        gallery.open_image(page, "0004.jpg")
        gallery.reject_object(page, drawn)
        gallery.draw_box(page, drawn, "green")
        saved = gallery.saved(page, tmp_path)

    assert {each.name for each in findling.teach(store, saved, workers=0)} == {"red", "green"}

    with visiting(browser, findling.report(store, tmp_path / "second")) as visit:
        gallery.expect_cards(visit.page, 23, 23)
        names = visit.page.locator(".card input").evaluate_all("all => all.map(one => one.value)")
        assert sorted(names) == ["green", "red"]
    for options in ({}, {"names": saved}):  # the file still applies, and doubles nothing
        findling.export(store, tmp_path / "out.csv", **options)
        frame = pd.read_csv(tmp_path / "out.csv", index_col="key")
        wanted = {f"{n:04d}.jpg": CLASSES[n % 3] for n in range(70) if n % 3 < 2 and n != 3}
        assert list(frame["name"].items()) == list(wanted.items())
        own = frame.loc["0004.jpg"]
        assert own[["x0", "y0", "x1", "y1"]].tolist() == pytest.approx(drawn, abs=1)
        assert own["score"] == 1
