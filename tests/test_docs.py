"""Every relative link in the documentation leads to a file, and to a heading if it names one."""

import re

from tests.support.paths import CHECKOUT, DOCS


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """The ids that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_relative_links_and_anchors_resolve():
    pages = [CHECKOUT / "README.md", CHECKOUT / "CONTRIBUTING.md", *DOCS.rglob("*.md")]
    links = [(page, it) for page in pages for it in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in it]
    assert links
    assert [f"{page.relative_to(CHECKOUT)}: {link}" for page, link in links if not resolves(page, link)] == []
