"""hpcenergy report: what is thinned, what is written, and what a real browser makes of it."""

import json
import re
import shutil
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from hpcenergy.analysis.downsample import MOST_BARS, STEPS, call_bars
from hpcenergy.api.open import StoredJob
from hpcenergy.api.series import job_timeline
from hpcenergy.cli.main import run
from hpcenergy.model.recording import RegionTree
from hpcenergy.render.report import files
from hpcenergy.render.report.job_page import job_page
from support.jobs import ROOT, amount, need_program
from support.sampled_jobs import sampled
from support.synthetic import EPOCH_NS, Recording, estimate, gpu, one_rank, steady
from support.traced_jobs import call, traced

HOSTILE = [
    "<img src=x onerror=window.hit=1>",
    "<!--<script>window.hit=1",
    "'\"]+warn('hit')+[\"' ${datum.a} \\",
    "__proto__",
    "constructor",
]
CLOSING = "</script><script>window.hit=1</script>"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which(need_program("chromium"))
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report. The test fails if the page complains, asks for a file or runs a name."""
    page, complaints, address = browser.new_page(), [], (tmp_path / "report.html").as_uri()
    page.set_default_timeout(60_000)
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    page.on("request", lambda request: request.url == address or complaints.append(request.url))

    def show(*words):
        assert run(["report", *words]) == 0
        page.goto(address)
        assert page.wait_for_selector("body[data-state]").get_attribute("data-state") == "drawn", complaints
        return page

    yield show
    assert page.evaluate("window.hit") is None
    page.close()
    assert complaints == []


def solver(path, gpus=2, seconds=20, names=("setup", "solve"), **job):
    recording = Recording(**job)
    each = seconds / len(names)
    calls = [(name, n * each, (n + 1) * each) for n, name in enumerate(names)]
    calls.append((f"{names[-1]}/blip", seconds - 1, seconds - 0.99))
    ranks = [recording.rank(n, 0, seconds, calls, work=1e9 / gpus) for n in range(gpus)]
    sensors = [gpu(f"GPU-{n}", [n], power=steady(300, seconds, 0.1)) for n in range(gpus)]
    recording.node(ranks, [*sensors, estimate(20, 50, 90, seconds)])
    # A path cannot give a name that has a slash, so the tree is built again with it.
    named, recording.regions = recording.regions, RegionTree()
    named.names = [CLOSING if name == "closing" else name for name in named.names]
    recording.regions.adopt(named)
    return recording.write(path)


def power_of(*paths):
    job = StoredJob(paths)
    return job.summary(), job_timeline(job, job.summary()).power


def plots_in(html):
    found = re.findall(r'<figure id="(\w+)".*?json">(.*?)</script>', html)
    return {name: json.loads(text)["datasets"] for name, text in found}


def test_thinning_keeps_the_energy_and_a_single_peak_and_dip():
    times, _ = steady(0, 3 * 86400, 1.0)
    watts = np.full(len(times), 300.0)
    watts[100_001:100_004], watts[200_001:200_004] = 650, 80
    summary, power = power_of(one_rank(3 * 86400, gpu(power=(times, watts))).write("job.h5"))
    series = power.domains["gpu"]
    assert len(series.mean) == STEPS
    assert (series.least.min(), series.most.max()) == pytest.approx((80, 650))
    assert series.mean @ np.diff(power.edges) == pytest.approx(summary["energy"]["gpu"]["value"])


def test_power_sums_the_counted_sensors_of_all_nodes():
    recording = Recording(gpus="GPU-a,GPU-b")
    idle = gpu("GPU-idle", [], power=steady(70, 10))
    recording.node([recording.rank(0, 0, 10)], [gpu("GPU-a", power=steady(300, 10)), idle])
    recording.node([recording.rank(1, 5, 10)], [gpu("GPU-b", power=steady(200, 10))], host="n2")
    _, power = power_of(recording.write("job.h5"))
    assert power.domains["gpu"].mean[[0, -1]] == pytest.approx([300, 500])


def test_the_time_between_job_steps_has_no_power():
    for name, host, begin in (("a.h5", "n1", 0), ("b.h5", "n2", 90)):
        recording = Recording(run=name)
        sensors = [gpu(f"GPU-{host}", power=steady(300, 100))]
        recording.node([recording.rank(0, begin, begin + 10)], sensors, host).write(name)
    summary, power = power_of("a.h5", "b.h5")
    series = power.domains["gpu"]
    assert power.edges[-1] == pytest.approx(100)
    assert np.isnan(series.mean[np.searchsorted(power.edges, 50)])
    assert np.nansum(series.mean * np.diff(power.edges)) == pytest.approx(summary["energy"]["gpu"]["value"])


def test_a_long_call_keeps_its_bar_among_merged_short_ones():
    recording = Recording()
    starts = np.arange(MOST_BARS + 1000) / 1000
    rank = recording.rank(0, 0, 20, [*(("step", t, t + 0.0005) for t in starts), ("save", 13, 20)])
    bars = call_bars([rank], recording.regions, EPOCH_NS).bars
    assert len(bars) <= MOST_BARS
    assert sum(bar.calls for bar in bars) == len(starts) + 1
    assert bars[-1] == (0, 13, 20, recording.region("save"), 1)


def test_the_page_of_a_huge_job_is_small_and_keeps_its_slowest_rank():
    recording = Recording(label="<" * 10**6, command=["&" * 10**6])
    times, _ = steady(0, 86400, 10.0)
    watts = np.random.default_rng(0).uniform(100, 700, len(times))
    calls = [(f"{n % 2000}{'<' * 200}", n * 6, n * 6 + 5) for n in range(14_000)]
    recording.node([recording.rank(0, 0, 86400, calls)], [gpu(power=(times, watts))])
    job = StoredJob([recording.write("job.h5")])
    summary = job.summary()
    summary["regions"] *= 50
    summary["ranks"] = [summary["ranks"][0] | {"rank": n, "node": "<" * 99} for n in range(20_000)]
    summary["ranks"][12_345]["seconds"] *= 2
    summary["warnings"] = [{"code": "", "message": "'" * 10**5}] * 1000
    html = files.html(job_page(summary, job_timeline(job, summary), {}))
    assert len(html) < 10**7
    assert 12_345 in [row["rank"] for row in plots_in(html.decode())["ranks"]["ranks"]]


def test_a_jobs_page_marks_doubt_and_keeps_names_as_text(show):
    solver("job.h5", names=["closing", *HOSTILE], label=CLOSING, command=HOSTILE)
    page = show("job.h5")
    assert page.title() == page.inner_text("h1") == CLOSING
    assert "~13.0 kJ" in page.inner_text("dl")
    assert {CLOSING, *HOSTILE} <= set(page.locator("td:first-child").all_inner_texts())
    assert "~ estimated or unresolved; dashed: unresolved" in page.text_content("#flame")
    assert page.locator('#flame path[stroke-dasharray="3,2"]').count()
    assert "~ estimated" in page.text_content("#ranks")

    page.locator("#flame .mark-rect path").nth(2).hover(force=True)
    assert HOSTILE[0] in page.inner_text("#vg-tooltip-element.visible")


def test_the_timeline_zooms_by_a_box_and_has_a_crosshair(show):
    solver("job.h5")
    page, in_view = show("job.h5"), "timeline.view.scale('x').domain()"
    page.locator("#timeline").scroll_into_view_if_needed()
    box = page.locator("#timeline canvas").bounding_box()
    left = box["x"] + page.evaluate("timeline.view.padding().left + timeline.view.origin()[0]")
    page.mouse.move(left + 400, box["y"] + 100)
    time, *watts = page.inner_text(".crosshair").splitlines()
    assert float(time.removesuffix(" s")) == pytest.approx(10, abs=0.1)
    assert watts == ["GPU: 600 W", "CPU package ~ estimated: 50 W", "Total: 650 W"]

    page.mouse.down()
    page.mouse.move(left + 1000, box["y"] + 200)
    page.mouse.up()
    page.wait_for_function(f"() => {in_view}[0] > 9")
    zoomed, scrolled = page.evaluate(in_view), page.evaluate("scrollY")
    assert zoomed == pytest.approx([10, 20], abs=0.1)
    page.mouse.move(left + 400, box["y"] + 100)
    page.mouse.wheel(0, 100)
    page.wait_for_function(f"() => scrollY > {scrolled}")
    assert page.evaluate(in_view) == zoomed
    page.click("#timeline ~ .tools >> text=Reset zoom")
    page.wait_for_function(f"() => {in_view}[0] == 0")
    for form, start in (("PNG", b"\x89PNG"), ("SVG", b"<svg")):
        with page.expect_download() as download:
            page.click(f"#timeline ~ .tools >> text=Save {form}")
        assert download.value.path().read_bytes().startswith(start)


def test_the_first_screen_names_the_largest_kernel_and_tables_sort_and_filter(show):
    page = show(str(ROOT / "tests/data/h100-replays/flow.h5"))
    assert "peclet::flow::ibm_rbgs, with 14% of the GPU energy" in page.inner_text(".lead")
    assert page.locator("#top >> text=13.7%, 606 J").bounding_box()["y"] < 600
    assert "more than the line usually shows" in page.inner_text("#timeline ~ .note")
    section = page.locator("section", has=page.locator("h2", has_text="GPU kernels"))
    section.locator("th", has_text="Per call").click()
    cells = section.locator("td:nth-child(7)").all_inner_texts()
    assert (amounts := [amount(cell) for cell in cells if cell]) == sorted(amounts, reverse=True)
    section.locator("input").fill("RBGS")
    assert section.locator("td:first-child:visible").all_inner_texts() == ["peclet::flow::ibm_rbgs"]
    assert section.locator("th").first.evaluate("cell => getComputedStyle(cell).position") == "sticky"


def test_a_click_shows_a_kernels_whole_name_as_text(show):
    name = f"solver::apply<solver::Flux, {'double, ' * 200}int>({CLOSING}, {HOSTILE[0]})"
    traced([call(name, 1, 9)]).write("job.h5")
    page = show("job.h5")
    assert page.inner_text("details") == "apply<Flux>"
    page.click("summary")
    assert page.inner_text("details p") == name
    assert page.evaluate("[...document.querySelectorAll('.wide')].every(e => e.scrollWidth <= e.clientWidth)")


def test_a_folder_is_a_study(show, tmp_path):
    (tmp_path / "study").mkdir()
    for n, label in enumerate([CLOSING, *HOSTILE[2:]]):
        for gpus in (1, 2):
            solver(f"study/{n}-{gpus}.h5", gpus, (20 + n) / gpus, label=label)
    solver("study/failed.h5", 4, 3, label="__proto__", exit_code=1)
    page = show("study")
    assert f"{CLOSING}: 2 GPUs" in page.inner_text("dl")
    assert "__proto__ (failed)\t4" in page.inner_text("table")
    assert page.evaluate("[...document.querySelectorAll('.wide')].every(e => e.scrollWidth <= e.clientWidth)")
    assert "Efficiency (MCI/kJ) ~ estimated" in page.text_content("#energy")
    assert page.locator("#speed .mark-line path").count() == 2 * 4
    assert "4 GPUs" not in page.text_content("#power")


def test_two_paths_are_a_comparison(show, tmp_path):
    for name, seconds in (("constructor", 20), (HOSTILE[0], 15)):
        (tmp_path / name).mkdir()
        for n in range(3):
            solver(f"{name}/{n}.h5", 1, seconds + (n - 1) / 100, names=["closing", "__proto__"])
    page = show("constructor", HOSTILE[0])
    assert "~-25.0%" in page.inner_text("dl")
    assert CLOSING in page.locator("td:first-child").all_inner_texts()
    assert page.locator("#runs .mark-rect path").count() == 3 * 6
    assert "__proto__/blip" in page.text_content("#change")


def test_a_job_without_sensors_shows_its_regions_and_no_zero(show):
    one_rank(10, calls=[("solve", 1, 9)]).write("job.h5")
    page = show("job.h5")
    assert page.locator("dd").first.inner_text() == "unknown"
    assert page.locator("figure").count() == 1


def test_plots_come_as_images(tmp_path):
    solver("job.h5", names=["closing", "solve"])
    assert run(["report", "job.h5", "-o", "all.svg"]) == 0
    elements = list(ElementTree.parse("all.svg").iter())
    assert {"Power over time", "Across ranks", "CPU package ~ estimated"} <= {one.text for one in elements}
    assert any(CLOSING in (one.text or "") for one in elements)
    for name, start in (("one.png", b"\x89PNG"), ("one.pdf", b"%PDF")):
        assert run(["report", "job.h5", "-o", name, "--plot", "flame"]) == 0
        assert (tmp_path / name).read_bytes().startswith(start)
    look = ["--title", "<A> & B", "--width", "300", "--from", "5", "--to", "15"]
    assert run(["report", "job.h5", "-o", "one.svg", "--plot", "timeline", *look]) == 0
    root = ElementTree.parse("one.svg").getroot()
    assert "<A> & B" in {one.text for one in root.iter()}
    assert 300 < int(root.get("width")) < 600


def test_an_earlier_report_moves_aside(tmp_path, capsys):
    one_rank(1).write("job.h5")
    (tmp_path / "report.html").write_text("mine")
    assert run(["report", "job.h5"]) == 0
    assert "report.1.html" in capsys.readouterr().err
    assert (tmp_path / "report.1.html").read_text() == "mine"


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("job.html -o job.h5", ".html, .png"),
        ("job.html -o ./job.html", "one of the job files"),
        ("job.html -o nowhere/a.html", "cannot write"),
        ("job.html --plot flame", "-o NAME.png"),
        ("job.html --plot pie -o a.png", "top, timeline, flame"),
        ("job.html --kind compare", "two or more"),
        ("missing.h5", "missing.h5"),
        (".", "no job file"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(words, advice, tmp_path, capsys):
    before = solver(tmp_path / "job.html").read_bytes()
    assert run(["report", *words.split()]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert advice in line
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_without_the_extra_one_line_says_how_to_get_it(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "vl_convert", None)
    assert run(["report", "job.h5"]) == 2
    assert "pip install" in capsys.readouterr().err


def test_the_flame_graph_of_functions_zooms_searches_and_keeps_names_as_text(show):
    def stack(time):
        return "main;solve;flux" if time < 6 else "main;solve;halo" if time < 8 else f"main;{CLOSING}"

    recording, (tree, rows) = Recording(), sampled([stack], 10)
    rank = recording.rank(0, 0, 10, stack_samples=rows)
    recording.node([rank], [estimate(100, 100, 100, 10)], call_tree=tree).write("job.h5")
    flame = show("job.h5").locator(".flame")

    def width(name):
        return flame.get_by_role("button", name=name).bounding_box()["width"] / flame.bounding_box()["width"]

    assert [width(name) for name in ("flux", "halo", CLOSING)] == pytest.approx([0.6, 0.2, 0.2], abs=0.02)
    flame.get_by_role("button", name="solve").click()
    assert width("flux") == pytest.approx(0.75, abs=0.02)
    assert flame.locator("output").inner_text() == "solve: ~800 J (80.0%)"
    flame.get_by_role("searchbox").fill("HAL")
    assert flame.locator("output").inner_text() == "Matches: ~200 J (20.0%)"
    flame.get_by_role("button", name="whole job").click()
    assert width("flux") == pytest.approx(0.6, abs=0.02)
