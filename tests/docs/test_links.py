import re

import pytest

from tests.cells import ROOT
from tests.docs.pages import PAGES


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_broken(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return not target.exists() or bool(anchor and anchor not in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_to_a_file_and_a_heading(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))
    assert [link for link in links if is_broken(link, page)] == []


def test_every_page_that_the_product_names_exists():
    files = [path for top in ("runner", "examples") for path in (ROOT / top).rglob("*")]
    texts = (path.read_text(encoding="utf-8") for path in files if path.suffix in (".py", ".yaml", ".js"))
    named = {link for text in texts for link in re.findall(r"(?:docs|benchmarks)/[\w-]+\.md(?:#[\w-]+)?", text)}
    assert named and [link for link in named if is_broken(link, ROOT / "README.md")] == []


def test_the_readme_links_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"]({page.relative_to(ROOT)})" not in readme] == []
