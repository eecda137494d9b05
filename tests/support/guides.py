"""Executes the code of the guides in `docs/guides/`."""

import re

from build_variants import ROOT


def blocks(language, page="*"):
    texts = (path.read_text() for path in (ROOT / "docs" / "guides").glob(f"{page}.md"))
    return [block for text in texts for block in re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)]


def recipe(name):
    """Each block runs alone, so it must hold its own imports."""
    (block,), names = [block for block in blocks("python") if f"\ndef {name}(" in block], {}
    exec(block, names)
    return names[name]
