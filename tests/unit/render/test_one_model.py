"""Text, Markdown and the page show the same tables, with doubt shown in one way."""

import csv
import html
import re

import numpy as np
import pytest

import hpcenergy
from hpcenergy.api.open import StoredJob
from hpcenergy.api.series import job_timeline
from hpcenergy.cli.main import run
from hpcenergy.render.report import files
from hpcenergy.render.report.job_page import job_page
from hpcenergy.render.report.page import Page
from hpcenergy.render.text import compare_table, summary_table
from hpcenergy.render.text.grids import Table, as_markdown, as_text
from hpcenergy.render.text.region_table import View
from support.jobs import ROOT, amount
from support.repeats import compare_text
from support.synthetic import counter, cpu
from support.traced_jobs import Job, Work

REPLAYS = ROOT / "tests/data/h100-replays"


def rows_in_text(text, heading):
    lines = text[text.index(f"\n{heading}  ") + 1 :].partition("\n\n")[0].splitlines()
    return [re.split(r"  +", line.strip()) for line in lines]


def page_tables(path):
    """The HTML of each of a page's tables, with its note, by title."""
    job = StoredJob([path])
    page = job_page(job.summary(), job_timeline(job, job.summary()), {})
    tables = [section for section in page.sections if isinstance(section, Table)]
    text = files.html(Page("", [], [], tables)).decode()
    return dict(re.findall(r"<section><h2>(.*?)</h2>(.*?)</section>", text))


def rows_in_html(text):
    text = re.sub(r"<div class=note.*?</div>|<p class=note>.*?</p>", "", text)
    rows = (re.findall(r"<t[hd]\b.*?>(.*?)</t[hd]>", row) for row in re.findall(r"<tr.*?</tr>", text))
    return [[html.unescape(re.sub("<.*?>", "", cell)) for cell in row if cell] for row in rows]


@pytest.mark.parametrize(("title", "heading"), [("GPU kernels", "Kernel"), ("Regions", "Region")])
def test_a_replays_page_has_the_table_of_its_text(title, heading):
    summary = hpcenergy.load(REPLAYS / "euler.h5").summary()
    text = as_text(summary_table.blocks(summary, View(show_all=True)), room=300)
    assert rows_in_html(page_tables(REPLAYS / "euler.h5")[title]) == rows_in_text(text, heading)


@pytest.mark.parametrize(
    ("name", "whole"),
    [("euler.h5", "the GPU energy without the replays"), ("euler-kernels.h5", "the GPU energy")],
)
def test_the_sentence_names_the_energy_that_the_kernels_shares_are_of(name, whole):
    summary, page = hpcenergy.load(REPLAYS / name).summary(), page_tables(REPLAYS / name)["GPU kernels"]
    for text in html.unescape(page), " ".join(summary_table.full(summary, View(verbose=True)).split()):
        assert f"A kernel's share is of {whole}." in text
    replays = sum(one["joules"]["value"] for one in summary["kernels"] if one["kind"] == "replay")
    assert (replays > 0) == ("replays" in whole)
    _, share, joules, *_ = rows_in_html(page)[2]
    assert amount(joules) / amount(share) * 100 == pytest.approx(
        summary["energy"]["gpu"]["value"] - replays, rel=0.01
    )


def test_the_power_of_a_region_that_waits_for_the_gpu_follows_from_its_row():
    """The host launches 4 s of work at once, and then waits for it in "log", which has one tiny kernel."""
    job = Job(6)
    work = [Work("gemm", 650, 1, 5, "heavy"), Work("norm", 350, 5, 5.0001, "log")]
    job.process(work, regions=[("heavy", 0.99, 1), ("log", 1, 5.0002)])
    text = summary_table.full(job.finish(more=[cpu(energy=counter(100, 6))]).summary(), View(verbose=True))
    header, *rows = rows_in_text(text, "Region")
    rows = {row[0]: dict(zip(header, row, strict=True)) for row in rows if len(row) == len(header)}
    assert amount(rows["log"]["Energy"]) > 100 * amount(rows["log"]["GPU energy"])
    for row in rows["heavy"], rows["log"]:
        assert amount(row["GPU energy"]) / amount(row["Time"]) == pytest.approx(
            amount(row["GPU power"]), rel=0.02
        )
    assert "also has what the host drew while it waited" in " ".join(text.split())


def test_a_region_that_is_timed_on_the_gpu_has_no_power_if_its_energy_has_the_hosts(tmp_path):
    for name, watts in ("both", 100), ("other", 90), ("gpu", 0):
        job = Job(6)
        work = [Work("gemm", 650, 1, 5, "heavy"), Work("norm", 350, 5, 5.0001, "log")]
        job.process(work, regions=[("heavy", 0.99, 1), ("log", 1, 5.0002)])
        job.finish(more=[cpu(energy=counter(watts, 6))] if watts else []).write(tmp_path / f"{name}.h5")
    both, only_gpu = hpcenergy.load(tmp_path / "both.h5"), hpcenergy.load(tmp_path / "gpu.h5")
    assert np.isnan(both.regions()["watts"]).tolist() == [True, True]
    rows = {row["path"]: row for row in csv.DictReader(summary_table.csv(both.summary()).splitlines())}
    assert rows["log"]["watts"] == "" != rows["(job)"]["watts"]
    assert only_gpu.regions()["watts"][0] == pytest.approx(650, rel=0.02)
    compared = hpcenergy.compare(tmp_path / "both.h5", tmp_path / "other.h5", region="log")["groups"][1]
    assert [one["watts"] for one in (compared, *compared["regions"])] == [None] * 3
    assert compared["joules"]["value"] > 300
    assert hpcenergy.scaling(tmp_path / "both.h5", region="log")["points"][0]["watts"]["total"] is None
    assert "Power" in compare_text(
        hpcenergy.compare(tmp_path / "both.h5", tmp_path / "other.h5", region="log")
    )
    for kind in "compare", "study":
        paths = [str(tmp_path / name) for name in ("both.h5", "other.h5")]
        assert run(["report", *paths, "--kind", kind, "--region", "log", "-o", str(tmp_path / "a.html")]) == 0
    by_power = rows_in_text(as_text(summary_table.blocks(both.summary(), View(sort="power"))), "Region")
    assert [row[0] for row in by_power[1:3]] == ["heavy", "log"]


def test_a_comparison_shows_doubt_as_a_summary_does_and_explains_only_what_it_shows():
    blocks = compare_table.blocks(hpcenergy.compare(REPLAYS / "euler.h5", REPLAYS / "euler-kernels.h5"))
    wide, narrow = as_text(blocks, room=300), as_text(blocks, room=80)
    assert re.search(r"^cupy_subtract\w+ +96.5 mJ +~\d+ mJ .* time share$", wide, re.M)
    assert "Time share: " in as_markdown(blocks)
    assert "~ marks what is estimated or unresolved." in narrow
    assert "time share" not in " ".join(narrow.lower().split())
