"""Every relative link in the manual leads to a file that exists, and to a heading in it."""

import re
from collections import Counter

from pages import ROOT, prose_of


def anchors_of(page):
    """As GitHub makes them. Headings that repeat get -1, -2 and so on."""
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page.read_text()))
    slugs = Counter(re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings)
    return {f"{slug}-{i}" if i else slug for slug, count in slugs.items() for i in range(count)}


def test_every_link_has_a_target():
    pages = [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]
    anchors = {page: anchors_of(page) for page in pages}
    links = [
        (page, link)
        for page in pages
        for prose in [re.sub(r"`[^`]*`", "", prose_of(page.read_text()))]
        for link in re.findall(r"\]\(([^)\s]+)\)", prose)
        if "://" not in link
    ]
    broken = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = (page.parent / path).resolve() if path else page
        if not target.exists() or (anchor and anchor not in anchors.get(target, ())):
            broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert links
    assert not broken, "\n".join(broken)
