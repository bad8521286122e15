"""The manual's links lead somewhere, and the summaries that it quotes are what the product prints."""

import re

import pytest

import hpcenergy
from hpcenergy.render.text import summary_table
from support.jobs import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


@pytest.mark.parametrize(
    ("page", "job"),
    [
        ("README.md", "h200-stacks/pyfr.h5"),
        ("docs/guides/where.md", "euler-h100/cells4096.h5"),
        ("docs/guides/what-to-change.md", "h200-stacks/euler-stray-copy.h5"),
    ],
)
def test_a_quoted_summary_is_what_its_job_gives(page, job):
    blocks = re.findall(r"```(\w*)\n(.*?)```", (ROOT / page).read_text(), re.S)
    [quoted] = [text for language, text in blocks if not language]
    printed = summary_table.full(hpcenergy.load(ROOT / "tests/data" / job).summary())
    for part in quoted.split("...\n"):
        assert " ".join(part.split()) in " ".join(printed.split())
