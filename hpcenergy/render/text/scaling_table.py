"""A scaling result as plain text in 80 columns, as Markdown and as CSV."""

from __future__ import annotations

from typing import Any

from hpcenergy.analysis.comparison.statistics import MIN_RUNS
from hpcenergy.analysis.figures import Figure
from hpcenergy.analysis.node.result import DOMAINS
from hpcenergy.analysis.wording import plural, some_of
from hpcenergy.render.text import grids
from hpcenergy.render.text.cells import WIDTH, marked, paragraph, shorten, work_scale
from hpcenergy.render.text.json_csv import as_csv
from hpcenergy.render.text.summary_table import DOMAIN_NAMES, warning_lines

Result = dict[str, Any]
Point = dict[str, Any]
Columns = list[list[str]]

_LEADERS = {"fastest": "Fastest", "most_frugal": "Most frugal"}
_PART_NAMES = DOMAIN_NAMES | {"gpu": "GPU x n", "cpu": "CPU", "other": "rest"}
_MODES = {"strong": "strong scaling", "weak": "weak scaling", "mixed": "work varies"}


def _size(point: Point) -> str:
    gpus, ranks = point["gpus"], plural(point["ranks"], "rank")
    if not gpus:
        return ranks
    return plural(gpus, "GPU") + (f" with {ranks}" if point["ranks"] != gpus else "")


def _name(point: Point) -> str:
    return (f"{shorten(point['label'], 40)} on " if point["label"] else "") + _size(point)


def _equation(point: Point, parts: list[str]) -> str:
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


def _rates(points: list[Point], key: str, per: str) -> Columns:
    """A column for each unit of work."""
    found = []
    for unit in dict.fromkeys(point["unit"] for point in points if point[key]):
        figures = [point[key] if point["unit"] == unit else None for point in points]
        name, size = work_scale(unit, min(one["value"] for one in figures if one))
        found.append([f"{name}/{per} ", *(marked(one, size) for one in figures)])
    return found


def _remarks(result: Result, number: int) -> str:
    remarks = [result["points"][number]["flaw"] or ""]
    for key, word in {"fastest": "fastest", "most_frugal": "frugal"}.items():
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


def _columns(result: Result) -> tuple[Columns, Columns, Columns]:
    """Those that name a row, those of its rates, and those of its time and energy to solution."""
    points = result["points"]
    totals = [point["energy"]["total"] for point in points]
    keys = [
        [title, *(str(point[key]) for point in points)]
        for title, key in [("GPUs", "gpus"), ("Ranks", "ranks")]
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
    return keys, rates + [remarks] * any(remarks), solution


def _verdict(result: Result, key: str) -> str:
    leader, points = result[key], result["points"]
    sentence = f"{_LEADERS[key]}: {_name(points[leader['point']])}"
    if leader["tied_with"]:
        sentence += (
            f", but it cannot be told apart from {some_of([_name(points[n]) for n in leader['tied_with']])}"
        )
    doubts = {
        "too_few_runs": f" Not established: that takes {MIN_RUNS} runs of each.",
        "unresolved": " Not established: the region's energy is unresolved.",
    }
    return f"{sentence}.{doubts.get(leader['verdict'], '')}"


def verdicts(result: Result) -> list[str]:
    """Which is fastest and which most frugal, and how surely, as sentences."""
    return [_verdict(result, key) for key in _LEADERS if result[key]]


def _notes(result: Result) -> list[str]:
    points = result["points"]
    notes = grids.legend([one for point in points for one in point["watts"].values()])
    if any(result[key] and result[key]["verdict"] != "clear" for key in _LEADERS):
        notes.append("A mark in brackets is not established.")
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


def _heading(point: Point) -> str:
    facts = ", ".join(["CPU only"] * (not point["gpus"]) + [_MODES[point["mode"]]])
    return f"{shorten(point['label'], WIDTH - len(facts) - 3)} ({facts})" if point["label"] else f"({facts})"


def _with_headings(lines: list[str], points: list[Point]) -> list[str]:
    result, series = lines[:1], None
    for point, line in zip(points, lines[1:], strict=True):
        if series != (series := (point["label"], bool(point["gpus"]))):
            result.append(_heading(point))
        result.append(line)
    return result


def text(result: Result) -> str:
    keys, *tables = _columns(result)
    blocks = [[f"Region {shorten(result['region'], WIDTH - 7)}"]] if result["region"] else []
    for table in tables:
        for lines in grids.fitted(list(zip(*keys, *table, strict=True)), len(keys)):
            blocks.append(_with_headings(lines, result["points"]))
    blocks.append([line for sentence in verdicts(result) for line in paragraph(sentence)])
    blocks += [paragraph(" ".join(_notes(result)), rest=""), warning_lines(result["warnings"])]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def markdown(result: Result) -> str:
    keys, rates, solution = _columns(result)
    points = result["points"]
    labels = ["Series", *(point["label"] or "" for point in points)]
    modes = ["Scaling", *(point["mode"] for point in points)]
    notes = [f"Region: {result['region']}"] if result["region"] else []
    notes += [*verdicts(result), " ".join(_notes(result)), *(one["message"] for one in result["warnings"])]
    table = grids.markdown_table(list(zip(labels, modes, *keys, *rates, *solution, strict=True)), left=2)
    return f"{table}\n\n{grids.markdown_list(notes)}"


def _record(result: Result, number: int) -> dict[str, Any]:
    point = result["points"][number]
    total = point["energy"]["total"]
    record = {key: point[key] for key in ("label", "gpus", "ranks", "nodes", "runs", "mode", "work", "unit")}
    record["region"] = result["region"]
    figures = {"seconds": point["seconds"], "joules": total, "watts": point["watts"]["total"]}
    for key in ("per_second", "per_kilojoule", "speedup", "parallel_efficiency", "energy_delay"):
        figures[key] = point[key]
    for name, one in figures.items():
        record |= {name + end: one and one[end[1:] or "value"] for end in ("", "_low", "_high")}
    parts = {f"{part}_watts": point["watts"][part] for part in DOMAINS} | {
        "watts_per_gpu": point["watts_per_gpu"]
    }
    record |= {name: one and one["value"] for name, one in parts.items()}
    record |= {key: total and total.get(key) for key in ("basis", "resolution")} | {"flaw": point["flaw"]}
    for key in _LEADERS:
        leader = result[key] or {"point": None, "tied_with": []}
        tie = "tied" if number in leader["tied_with"] else None
        record[key] = leader["verdict"] if number == leader["point"] else tie
    return record


def csv(result: Result) -> str:
    records = [_record(result, number) for number in range(len(result["points"]))]
    return as_csv(list(records[0]), [list(record.values()) for record in records])
