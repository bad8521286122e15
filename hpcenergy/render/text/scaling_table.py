"""A scaling result as plain text in 80 columns, as Markdown and as CSV."""

from __future__ import annotations

from typing import Literal

from hpcenergy.analysis.comparison.statistics import MIN_RUNS
from hpcenergy.analysis.wording import plural, some_of
from hpcenergy.model.results.figure import BREAKDOWN_KEYS, DOMAINS, EnergyDomain, Figure, Rate
from hpcenergy.model.results.scaling import Leader, LeaderKey, Point, Scaling
from hpcenergy.render.text import grids
from hpcenergy.render.text.cells import WIDTH, legend, marked, paragraph, shorten, work_scale
from hpcenergy.render.text.json_csv import as_csv, bounds_of, marks_cells, value_of
from hpcenergy.render.text.summary_table import DOMAIN_NAMES, warning_lines

Columns = list[list[str]]

_LEADERS: dict[LeaderKey, str] = {"fastest": "Fastest", "most_frugal": "Most frugal"}
_REMARKS: dict[LeaderKey, str] = {"fastest": "fastest", "most_frugal": "frugal"}
_PART_NAMES = DOMAIN_NAMES | {"gpu": "GPU x n", "cpu": "CPU", "other": "rest"}
_MODES = {"strong": "strong scaling", "weak": "weak scaling", "mixed": "work varies"}
PARTIAL_NOTE = "A partial row lacks the energy of hardware that could not be read."


def is_partial(point: Point) -> bool:
    """Tell whether a point's energy lacks hardware that no sensor could read."""
    return "unmeasured" in point["warnings"]


def remark(point: Point) -> str:
    """Say in a word why a point's figures are not those of the whole work, if they are not."""
    return point["flaw"] or ("partial" if is_partial(point) else "")


def _size(point: Point) -> str:
    gpus, ranks = point["gpus"], plural(point["ranks"], "rank")
    if not gpus:
        return ranks
    return plural(gpus, "GPU") + (f" with {ranks}" if point["ranks"] != gpus else "")


def _name(point: Point) -> str:
    return (f"{shorten(point['label'], 40)} on " if point["label"] else "") + _size(point)


def _equation(point: Point, parts: list[EnergyDomain]) -> str:
    watts = point["watts"]
    if not watts["total"]:
        return "- "
    terms = [
        f"{marked(point['watts_per_gpu']).strip()} x {point['gpus_counted']}"
        if part == "gpu" and point["watts_per_gpu"]
        else marked(watts[part]).strip()
        for part in parts
        if part != "gpu" or point["gpus"] or watts["gpu"]
    ]
    return f"{' + '.join(terms)} = {marked(watts['total'])}"


def _power(points: list[Point]) -> list[str]:
    parts = [part for part in DOMAINS if any(point["watts"][part] for point in points)]
    names = [_PART_NAMES[part] for part in parts]
    return [f"{' + '.join(names)} = W " if parts else "Watts ", *(_equation(one, parts) for one in points)]


def _rates(points: list[Point], key: Literal["per_second", "per_kilojoule"], per: str) -> Columns:
    """Return a column of one rate for each unit of work."""
    found = []
    for unit in dict.fromkeys(point["unit"] for point in points if point[key]):
        figures = [point[key] if point["unit"] == unit else None for point in points]
        name, size = work_scale(unit or "", min(one["value"] for one in figures if one))
        found.append([f"{name}/{per} ", *(marked(one, size) for one in figures)])
    return found


def _remarks(result: Scaling, number: int) -> str:
    remarks = [remark(result["points"][number])]
    for key, word in _REMARKS.items():
        leader = result[key]
        if leader and number == leader["point"]:
            remarks.append(word if leader["verdict"] == "clear" else f"({word})")
    return " ".join(filter(None, remarks))


def _percent(figure: Figure | None) -> str:
    return f"{figure['value']:.0%}" if figure else "-"


def _reach(figure: Figure | None) -> str:
    if not (figure and figure["value"]):
        return "-"
    fraction = max(figure["high"] - figure["value"], figure["value"] - figure["low"]) / figure["value"]
    return f"{fraction:.1%}" if fraction < 0.0995 else f"{fraction:.0%}"


def _columns(result: Scaling) -> tuple[Columns, Columns, Columns]:
    """Return the columns that name a row, those of its rates, and those of its time and energy."""
    points = result["points"]
    totals = [point["energy"]["total"] for point in points]
    keys = [
        ["GPUs", *(str(one["gpus"]) for one in points)],
        ["Ranks", *(str(one["ranks"]) for one in points)],
    ]
    rates = [*_rates(points, "per_second", "s"), _power(points), *_rates(points, "per_kilojoule", "kJ")]
    remarks = ["", *(_remarks(result, number) for number in range(len(points)))]
    solution = [
        ["Runs", *(str(point["runs"]) for point in points)],
        ["Seconds ", *(marked(point["seconds"]) for point in points)],
        ["Speedup", *(marked(point["speedup"]).strip() for point in points)],
        ["Par.eff", *(_percent(point["parallel_efficiency"]) for point in points)],
        ["Joules ", *map(marked, totals)],
        ["+/-", *map(_reach, totals)],
        ["EDP, J s ", *(marked(point["energy_delay"]) for point in points)],
    ]
    return keys, [*rates, remarks] if any(remarks) else rates, solution


def _verdict(title: str, leader: Leader, points: list[Point]) -> str:
    sentence = f"{title}: {_name(points[leader['point']])}"
    if leader["tied_with"]:
        sentence += (
            f", but it cannot be told apart from {some_of([_name(points[n]) for n in leader['tied_with']])}"
        )
    doubts = {
        "too_few_runs": f" Not established: that takes {MIN_RUNS} runs of each.",
        "unresolved": " Not established: the region's energy is unresolved.",
    }
    return f"{sentence}.{doubts.get(leader['verdict'], '')}"


def verdicts(result: Scaling) -> list[str]:
    """Say in sentences which point is fastest and which takes the least energy, and how surely."""
    return [
        _verdict(title, leader, result["points"])
        for key, title in _LEADERS.items()
        if (leader := result[key])
    ]


def _notes(result: Scaling) -> list[str]:
    points = result["points"]
    notes = legend(point["watts"][key] for point in points for key in BREAKDOWN_KEYS)
    if any((leader := result[key]) and leader["verdict"] != "clear" for key in _LEADERS):
        notes.append("A mark in brackets is not established.")
    if "partial" in map(remark, points):
        notes.append(PARTIAL_NOTE)
    if len(points) > 1 and not result["fastest"]:
        notes.append("The rows are not ranked: that takes two sound ones, with one measure of work.")
    if not any(point["unit"] for point in points):
        assumed = "weak" if points[0]["mode"] == "weak" else "strong"
        notes.append(f"No work is given, so {assumed} scaling is assumed; --work adds the rates.")
    return [
        *notes,
        "Figures are medians. Speedup is against the smallest configuration of a series.",
        "CPU is whole packages. EDP is energy times time.",
        "+/- is the joules' 95% range, which leaves out the sensors' own tolerance.",
    ]


def _heading(point: Point, is_cpu_only: bool) -> str:
    facts = ("CPU only, " if is_cpu_only else "") + _MODES[point["mode"]]
    return f"{shorten(point['label'], WIDTH - len(facts) - 3)} ({facts})" if point["label"] else f"({facts})"


def _with_headings(lines: list[str], points: list[Point]) -> list[str]:
    result, series = lines[:1], None
    for point, line in zip(points, lines[1:], strict=True):
        if series != (series := (point["label"], bool(point["gpus"]))):
            # A run whose GPUs could not be read also counts none.
            rows = [one for one in points if (one["label"], bool(one["gpus"])) == series]
            result.append(_heading(point, not any(one["gpus"] or is_partial(one) for one in rows)))
        result.append(line)
    return result


def text(result: Scaling) -> str:
    keys, *tables = _columns(result)
    blocks = [[f"Region {shorten(result['region'], WIDTH - 7)}"]] if result["region"] else []
    for table in tables:
        for lines in grids.fitted(list(zip(*keys, *table, strict=True)), len(keys)):
            blocks.append(_with_headings(lines, result["points"]))
    blocks.append([line for sentence in verdicts(result) for line in paragraph(sentence)])
    blocks += [paragraph(" ".join(_notes(result)), rest=""), warning_lines(result["warnings"])]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def markdown(result: Scaling) -> str:
    keys, rates, solution = _columns(result)
    points = result["points"]
    labels = ["Series", *(point["label"] or "" for point in points)]
    modes = ["Scaling", *(point["mode"] for point in points)]
    notes = [f"Region: {result['region']}"] if result["region"] else []
    notes += [*verdicts(result), " ".join(_notes(result)), *(one["message"] for one in result["warnings"])]
    table = grids.markdown_table(list(zip(labels, modes, *keys, *rates, *solution, strict=True)), left=2)
    return f"{table}\n\n{grids.markdown_list(notes)}"


def _record(result: Scaling, number: int) -> dict[str, object]:
    """Return one point's row of the CSV, by column."""
    point = result["points"][number]
    total = point["energy"]["total"]
    record: dict[str, object] = {
        "label": point["label"],
        "gpus": point["gpus"],
        "ranks": point["ranks"],
        "nodes": point["nodes"],
        "runs": point["runs"],
        "mode": point["mode"],
        "work": point["work"],
        "unit": point["unit"],
        "region": result["region"],
    }
    figures: dict[str, Figure | Rate | None] = {
        "seconds": point["seconds"],
        "joules": total,
        "watts": point["watts"]["total"],
        "per_second": point["per_second"],
        "per_kilojoule": point["per_kilojoule"],
        "speedup": point["speedup"],
        "parallel_efficiency": point["parallel_efficiency"],
        "energy_delay": point["energy_delay"],
    }
    for name, figure in figures.items():
        record.update(zip((name, f"{name}_low", f"{name}_high"), bounds_of(figure), strict=True))
    record |= {f"{domain}_watts": value_of(point["watts"][domain]) for domain in DOMAINS}
    record["watts_per_gpu"] = value_of(point["watts_per_gpu"])
    record["basis"], record["resolution"] = marks_cells(total)
    record["flaw"] = point["flaw"]
    for key in _LEADERS:
        record[key] = None
        if (leader := result[key]) and number in (leader["point"], *leader["tied_with"]):
            record[key] = leader["verdict"] if number == leader["point"] else "tied"
    record["warnings"] = " ".join(point["warnings"])
    return record


def csv(result: Scaling) -> str:
    records = [_record(result, number) for number in range(len(result["points"]))]
    return as_csv(list(records[0]), [list(record.values()) for record in records])
