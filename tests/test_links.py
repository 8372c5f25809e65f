"""Every relative link in the notebooks, the docs and the README resolves to a file, and its fragment to an anchor."""

import re
from itertools import pairwise
from urllib.parse import unquote, urlsplit

import nbformat
import pytest
from bs4 import BeautifulSoup
from conftest import ROOT
from markdown_it import MarkdownIt

NOTEBOOKS = [path for path in ROOT.glob("nbs/**/*.ipynb") if not {".ipynb_checkpoints", "reports"} & set(path.parts)]
PAGES = sorted([*NOTEBOOKS, *ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("reports/reference/*.md")])
INDEX = ROOT / "nbs" / "index.ipynb"


def render_page(page):
    if page.suffix == ".ipynb":
        text = "\n\n".join(cell.source for cell in nbformat.read(page, 4).cells if cell.cell_type == "markdown")
    else:
        text = page.read_text()
    return BeautifulSoup(MarkdownIt().enable("table").render(text), "html.parser")


def find_relative_links(page):
    """Return the target path and the fragment of each relative link and image."""
    links = []
    for tag in render_page(page).find_all(["a", "img"]):
        url = urlsplit(tag.get("href") or tag.get("src") or "")
        if not url.scheme:
            target = (page.parent / unquote(url.path)).resolve() if url.path else page
            links.append((target, unquote(url.fragment)))
    return links


def find_anchors(page):
    html = render_page(page)
    headings = [tag.get_text().lower() for tag in html.find_all(re.compile("^h[1-6]$"))]
    element_ids = {tag["id"] for tag in html.find_all(id=True)}
    return {re.sub(r"[^\w\- ]", "", heading).replace(" ", "-") for heading in headings} | element_ids


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page):
    for target, fragment in find_relative_links(page):
        assert target.exists(), f"{target.relative_to(ROOT)} is missing"
        assert not fragment or fragment.lower() in find_anchors(target), f"{target.name} has no anchor {fragment}"


def test_next_links_follow_the_index_order():
    table = render_page(INDEX).find("table")
    lessons = [INDEX.parent / tag["href"] for tag in table.find_all("a")]
    assert len(lessons) == 10
    for lesson, next_lesson in pairwise(lessons):
        last_target, _ = find_relative_links(lesson)[-1]
        assert last_target == next_lesson


def test_index_links_to_every_notebook():
    targets = {target for target, _ in find_relative_links(INDEX)}
    assert set(NOTEBOOKS) - {INDEX} <= targets
