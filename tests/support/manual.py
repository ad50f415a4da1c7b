"""The pages of the manual, and the code and shell commands that they give."""

import re

from support.reference_pages import DOCS

_PATHS = (DOCS.parent / "README.md", DOCS.parent / "CHANGELOG.md", *sorted(DOCS.glob("*.md")))
PAGES = {path.stem: path for path in _PATHS}


def text(page):
    return PAGES[page].read_text()


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", text(page), re.DOTALL)


def commands(page):
    joined = (block.replace("\\\n", "") for block in blocks(page, "sh"))
    return [line for block in joined for line in block.splitlines() if line]
