"""Headless Chromium, for pages that are opened from disk."""

import contextlib
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from playwright.sync_api import Page, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


@contextlib.contextmanager
def chromium():
    if not CHROMIUM:
        raise RuntimeError("This needs `chromium` on PATH; see .ci/install-browser.")
    with sync_playwright() as playwright:
        options = ["--disable-gpu", "--disable-quic"]
        with playwright.chromium.launch(executable_path=CHROMIUM, args=options) as browser:
            yield browser


@dataclass
class Visit:
    page: Page
    requests: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    """Exceptions, files that did not load, and whatever the page's own policy blocked."""

    def files(self):
        urls = {urlsplit(url) for url in self.requests}
        return {Path(url2pathname(url.path)) for url in urls if url.scheme == "file"}

    def bytes_loaded(self):
        """Also counts the pictures that are out of view, which a browser would leave for later."""
        self.page.evaluate(
            "Promise.all([...document.images].map(i => (i.loading = 'eager', i.decode())))"
        )
        return sum(file.stat().st_size for file in self.files())


@contextlib.contextmanager
def visiting(browser, index, **options):
    """Open a page in a new profile. On leaving, check that it kept to its folder, with no error."""
    options = {"viewport": {"width": 1280, "height": 800}, "offline": True} | options
    with browser.new_context(**options) as context:
        visit = Visit(context.new_page())
        context.on("request", lambda request: visit.requests.append(request.url))
        context.on("weberror", lambda event: visit.errors.append(str(event.error)))
        context.on("console", lambda note: note.type == "error" and visit.errors.append(note.text))
        visit.page.goto(index.as_uri())
        yield visit
    assert visit.errors == []
    assert [url for url in visit.requests if not url.startswith(("file:", "data:", "blob:"))] == []
    assert all(file.is_relative_to(index.parent) for file in visit.files())
