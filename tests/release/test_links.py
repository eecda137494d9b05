"""Every link between the project's pages leads to a file, and to a heading in it."""

import re

from build_variants import ROOT


def headings(page):
    titles = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def test_no_link_is_broken():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
    links = [(page, *link) for page in pages for link in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text())]
    targets = [(page.name, page.parent / path if path else page, heading) for page, path, heading in links]
    assert len(targets) > 100
    assert [each for each in targets if not each[1].exists() or (each[2] and each[2] not in headings(each[1]))] == []
