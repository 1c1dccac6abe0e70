"""The examples in README.md and docs/."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(language):
    """The page's name and the text of each block of code."""
    blocks = ((page.name, re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.S | re.M)) for page in PAGES)
    return [(name, code) for name, found in blocks for kind, code in found if kind == language]
