"""The shell commands that the README and the docs give."""

import re

from support.reference_pages import DOCS

PAGES = {path.stem: path for path in (DOCS.parent / "README.md", *sorted(DOCS.glob("*.md")))}


def commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", PAGES[page].read_text(), re.DOTALL)
    return [line for block in blocks for line in block.replace("\\\n", "").splitlines() if line]
