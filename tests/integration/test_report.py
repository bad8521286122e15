"""hpcenergy report: what is thinned, what is written, and what a real browser makes of it."""

import json
import re
import shutil
import sys
import time
from xml.etree import ElementTree

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from hpcenergy.analysis.bars import MOST_BARS, Bars
from hpcenergy.analysis.downsample import STEPS
from hpcenergy.api.open import StoredJob
from hpcenergy.api.series import job_timeline
from hpcenergy.cli.main import run
from hpcenergy.model.recording import RegionTree
from hpcenergy.render.report import files
from hpcenergy.render.report.job_page import job_page
from hpcenergy.render.report.page import Advice, Page
from hpcenergy.render.text import answer
from hpcenergy.render.text.grids import Column, Table, name_column
from support.jobs import ROOT, amount, need_program
from support.sampled_jobs import sampled
from support.synthetic import Recording, estimate, gpu, one_rank, steady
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

    def show(*words, width=1280):
        page.set_viewport_size({"width": width, "height": 720})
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


def test_the_page_of_a_huge_job_is_small_and_keeps_its_slowest_rank():
    recording = Recording(label="<" * 10**6, command=["&" * 10**5] * 10)
    times, _ = steady(0, 86400, 10.0)
    watts = np.random.default_rng(0).uniform(100, 700, len(times))
    calls = [(f"{n % 2000}{'<' * 200}", n * 6, n * 6 + 5) for n in range(14_000)]
    recording.node([recording.rank(0, 0, 86400, calls)], [gpu(power=(times, watts))])
    job = StoredJob([recording.write("job.h5")])
    summary = job.summary()
    timeline = job_timeline(job, summary)
    # As many bars as a page may have, with many digits each.
    row, times, calls, _ = timeline.bars.bars[0]
    many = np.arange(MOST_BARS) % len(times)
    timeline.bars.bars[:] = [Bars(row, times.subset(many), calls[many], False)]
    summary["regions"] *= 50
    summary["ranks"] = [summary["ranks"][0] | {"rank": n, "node": "<" * 99} for n in range(20_000)]
    summary["ranks"][12_345]["seconds"] *= 2
    summary["warnings"] = [{"code": "", "message": "'" * 10**5}] * 1000
    html = files.html(job_page(summary, timeline, {}))
    assert len(html) < 10**7
    assert 12_345 in [row["rank"] for row in plots_in(html.decode())["ranks"]["ranks"]]


def test_a_jobs_page_marks_doubt_and_keeps_names_as_text(show):
    solver("job.h5", names=["closing", *HOSTILE], label=CLOSING, command=HOSTILE)
    page = show("job.h5")
    assert page.title() == page.inner_text("h1") == CLOSING
    assert "13.0 kJ in 20.0 s, at a mean of 650 W. 8% of it is estimated" in page.inner_text(".lead")
    assert {CLOSING, *HOSTILE} <= set(page.locator("td:first-child").all_inner_texts())
    assert "~ estimated or unresolved; dashed: unresolved" in page.text_content("#flame")
    assert page.locator('#flame path[stroke-dasharray="3,2"]').count()
    assert "~ estimated" in page.text_content("#ranks")

    page.locator("#flame .mark-rect path").nth(2).hover(force=True)
    assert HOSTILE[0] in page.inner_text("#vg-tooltip-element.visible")


def point_at(page, seconds, row=None):
    """Move the pointer to a time on the timeline: in the power's plot, or in a row of calls."""
    page.locator("#timeline").scroll_into_view_if_needed()
    x, y = page.evaluate(
        """([seconds, row]) => {
          const { view } = timeline, box = timeline.querySelector("canvas").getBoundingClientRect();
          const panels = view.scenegraph().root.items[0].items.filter((one) => one.role == "scope");
          const y = row === null ? 100 : panels.at(-1).items[0].y + 18 * row + 9;
          const [left, top] = view.origin(), pad = view.padding().left;
          return [box.x + pad + left + view.scale("x")(seconds), box.y + pad + top + y];
        }""",
        [seconds, row],
    )
    page.mouse.move(x, y)


def zoom(page, begin, end):
    before = page.evaluate(in_view := "timeline.view.scale('x').domain()")
    point_at(page, begin)
    page.mouse.down()
    point_at(page, end)
    page.mouse.up()
    page.wait_for_function(f"() => {in_view}[0] > {before[0]}")
    return page.evaluate(in_view)


def test_a_zoom_parts_short_calls_and_the_crosshair_and_saved_plots_follow_it(show):
    names = [
        f"{'solver::' * 20}{part}{'::apply' * 20}" for part in ("flux", "halo", "limit", "sum", "update")
    ]
    calls = [(names[n % 5], n / 1000, (n + 0.9) / 1000) for n in range(9500, 10_500)]
    times, watts = steady(300, 20, 0.1)
    sensor = gpu(power=(times[abs(times - 16) > 2], watts))
    one_rank(20, sensor, estimate(20, 50, 90, 20), calls=[*calls, ("save", 15, 20)]).write("job.h5")
    page, tooltip = show("job.h5", "--title", "Run 7"), "#vg-tooltip-element.visible"
    point_at(page, 16)
    assert page.inner_text(".crosshair").splitlines()[1] == "GPU ~ estimated: ~300 W (no readings here)"
    point_at(page, 10, row=0)
    moment, *watts = page.inner_text(".crosshair").splitlines()
    assert float(moment.removesuffix(" s")) == pytest.approx(10, abs=0.1)
    assert watts == ["GPU ~ estimated: ~300 W", "CPU package ~ estimated: ~50 W", "Total: ~350 W"]
    assert "short calls, mostly of" in page.inner_text(tooltip)

    assert zoom(page, 9.8, 10.2) == pytest.approx([9.8, 10.2], abs=0.03)
    zoomed, scrolled = zoom(page, 9.999, 10.006), page.evaluate("scrollY")
    # The pointer has not moved, and now lies in the middle of the new view.
    assert float(page.inner_text(".crosshair").split()[0]) == pytest.approx(np.mean(zoomed), abs=0.0005)
    for n, name in enumerate(names):
        point_at(page, 10.0002 + n / 1000, row=0)  # on the bar's label
        assert page.inner_text(tooltip) == f"{name}\n900\N{MICRO SIGN}s"
    page.mouse.wheel(0, 100)
    page.wait_for_function(f"() => scrollY > {scrolled}")

    tools, saved = page.locator(".plot:has(#timeline) .tools"), {}
    for form in ("PNG", "SVG"):
        with page.expect_download() as download:
            tools.get_by_text(f"Save {form}").click()
        saved[form] = download.value.path().read_bytes()
    assert saved["PNG"].startswith(b"\x89PNG")
    elements = list(ElementTree.fromstring(saved["SVG"]).iter())
    texts = [one.text or "" for one in elements]
    assert {"Power over time", "Run 7", "10.002"} <= set(texts)
    assert len({text for text in texts if text.startswith("solver") and len(text) > 28}) == 5  # the legend
    assert len(elements) < 400
    tools.get_by_text("Reset zoom").click()
    page.wait_for_function("() => timeline.view.scale('x').domain()[0] == 0")


def test_a_phones_first_screen_has_the_answer_and_a_finding_leads_to_its_function(show):
    path = str(ROOT / "tests/data/h200-stacks/pyfr.h5")
    summary, page = StoredJob([path]).summary(), show(path, width=390)
    assert time.strftime("%Y-%m-%d %H:%M", time.localtime(1798693260)) in page.inner_text("header")
    assert page.locator(".lead p").all_inner_texts() == answer.lead(summary)
    [(finding, text)] = answer.savings(summary)
    assert page.inner_text(".advice li").startswith(text)
    assert page.evaluate("document.querySelector('.advice').getBoundingClientRect().bottom < innerHeight")
    assert page.evaluate("timeline.scrollWidth <= timeline.clientWidth && document.body.scrollWidth <= 390")
    assert not page.evaluate("""[...document.querySelectorAll("h2 + .tools")].filter((tools) => {
      const [a, b] = [tools.previousElementSibling, tools].map((one) => one.getBoundingClientRect());
      return a.right > b.left && a.bottom > b.top;
    }).length""")

    for seconds, row, tip in ((5, 0, "start-up: ~"), (14, 0, "main loop: ~"), (14, 1, text)):
        point_at(page, seconds, row)
        assert page.inner_text("#vg-tooltip-element.visible").startswith(tip)
    page.click(".advice a")
    bar = page.locator(":focus")
    assert bar.inner_text() == f"{finding['function']} (nancheck.py)"
    assert bar.bounding_box()["width"] == page.locator(".bars").bounding_box()["width"]
    assert 0 < bar.bounding_box()["y"] < 720


def test_a_finding_about_a_library_leads_to_its_largest_function():
    def stack(time):
        return f"main;solve;{'dgemm_@libblas.so.3.11' if time % 1 < 0.6 else 'daxpy_@libblas.so.3.11'}"

    recording, (tree, rows) = Recording(), sampled([stack], 10)
    rank = recording.rank(0, 0, 10, stack_samples=rows)
    recording.node([rank], [estimate(100, 100, 100, 10)], call_tree=tree).write("job.h5")
    job = StoredJob(["job.h5"])
    summary = job.summary()
    sections = job_page(summary, job_timeline(job, summary), job.folded_stacks(summary)).sections
    [(text, way)], bar = sections[0].items, next(one.root for one in sections if hasattr(one, "root"))
    for place in way:
        bar = bar[2][place]
    assert ("reference BLAS" in text, bar[0]) == (True, "dgemm_")


def test_numbers_sort_as_numbers_in_any_column_and_a_filter_says_if_nothing_matches(browser):
    rows = [
        {"load": load, "off": off, "name": name}
        for load, off, name in 2
        * [("16", "-12%", "3d"), ("0.25", "capped", "rank 10"), ("2", "-3%", "rank 9")]
    ]
    table = Table("Points", [Column("Flop/byte", "load"), Column("Off", "off"), name_column("Name")], rows)
    with browser.new_page() as page:
        page.set_content(files.html(Page("", [], [], [Advice([(CLOSING, [])]), table])).decode())
        assert page.inner_text(".advice li") == CLOSING

        def sorted_by(column):
            page.click(f"th:nth-child({column})")
            return page.locator(f"td:nth-child({column})").all_inner_texts()[::2]

        assert sorted_by(1) == ["16", "2", "0.25"]
        assert [sorted_by(2), sorted_by(2)] == [["-3%", "-12%", "capped"], ["-12%", "-3%", "capped"]]
        assert sorted_by(3) == ["3d", "rank 9", "rank 10"]
        for text, answered in ((CLOSING, f'No row has "{CLOSING}" in its name.'), ("16", "")):
            page.fill("input", text)
            assert page.text_content("[role=status]") == answered


def test_the_first_screen_names_the_largest_kernel_and_tables_sort_and_filter(show):
    page = show(str(ROOT / "tests/data/h100-replays/flow.h5"))
    assert "peclet::flow::ibm_rbgs, with 14% of the GPU energy" in page.inner_text(".lead")
    assert "13.7%, 606 J" in page.text_content("#top")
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
    assert page.inner_text(".lead").startswith("The energy is unknown")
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
        ("job.html --plot pie -o a.png", "timeline, top, flame"),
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
    flame.get_by_role("searchbox").fill("none")
    assert flame.locator("output").inner_text() == 'No bar has "none" in its name.'
    flame.get_by_role("button", name="whole job").click()
    assert width("flux") == pytest.approx(0.6, abs=0.02)
