"""A scaling result for people, and as CSV."""

from __future__ import annotations

from typing import Literal

from hpcenergy.analysis import wording
from hpcenergy.analysis.comparison.repeats import name_of
from hpcenergy.analysis.wording import plural, some_of
from hpcenergy.model.results.comparison import Change
from hpcenergy.model.results.figure import BREAKDOWN_KEYS, DOMAINS, EnergyDomain, Figure, Rate
from hpcenergy.model.results.scaling import Leader, LeaderKey, Point, Scaling
from hpcenergy.render.text import grids, units
from hpcenergy.render.text.answer import DOMAIN_NAMES
from hpcenergy.render.text.cells import legend, marked, shorten
from hpcenergy.render.text.compare_table import change_words, doubt_words
from hpcenergy.render.text.grids import Block, Grid, Notes
from hpcenergy.render.text.json_csv import as_csv, bounds_of, marks_cells, value_of

Columns = list[list[str]]

_LEADERS: dict[LeaderKey, str] = {"most_frugal": "Least energy", "fastest": "Fastest"}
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


def series_of(point: Point) -> str:
    return name_of(point["label"], point["tags"])


def _name(point: Point) -> str:
    return (f"{shorten(series, 40)} on " if (series := series_of(point)) else "") + _size(point)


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


def _rates(
    points: list[Point], key: Literal["per_second", "per_kilojoule"], per: Literal["s", "kJ"]
) -> Columns:
    """Return a column of one rate for each unit of work."""
    found = []
    for unit in dict.fromkeys(point["unit"] for point in points if point[key]):
        figures = [point[key] if point["unit"] == unit else None for point in points]
        name, size = units.rate_unit(unit or "", per, min(one["value"] for one in figures if one))
        found.append([f"{name} ", *(marked(one, size) for one in figures)])
    return found


def _percent(figure: Figure | None) -> str:
    return f"{figure['value']:.0%}" if figure else "-"


def _change(change: Change | None) -> str:
    """A change that cannot be told from noise stands in brackets."""
    if not change:
        return ""
    return (
        f"{change['value']:+.1%} "
        if change["verdict"] in ("lower", "higher")
        else f"({change['value']:+.1%})"
    )


def _columns(result: Scaling, for_paper: bool) -> tuple[Columns, Columns]:
    """Return the columns that name a row, and those of its figures."""
    points = result["points"]
    totals = [point["energy"]["total"] for point in points]
    names = [
        " ".join(filter(None, [series_of(one).lstrip(), remark(one) and f"({remark(one)})"]))
        for one in points
    ]
    keys = [["Series", *names]] if any(names) else []
    keys += [["GPUs", *(str(one["gpus"]) for one in points)]] if any(one["gpus"] for one in points) else []
    if any(one["ranks"] != one["gpus"] or not one["gpus"] for one in points):
        keys.append(["Ranks", *(str(one["ranks"]) for one in points)])
    time = wording.time_unit(max(min(point["seconds"]["value"] for point in points), 1))
    energy = (
        ("kWh", 3.6e6)
        if for_paper
        else wording.joule_unit(min(filter(None, map(value_of, totals)), default=0))
    )
    figures = [
        ["Runs", *(str(point["runs"]) for point in points)],
        [f"Time, {time[0]} ", *(marked(point["seconds"], time[1]) for point in points)],
        [f"Energy, {energy[0]} ", *(marked(one, energy[1]) for one in totals)],
        ["Range", *(units.between(one, ("", energy[1])).strip() if one else "" for one in totals)],
    ]
    if any(point["against"] is not None for point in points):
        figures.append(["Time change", *(_change(point["seconds_change"]) for point in points)])
        figures.append(["Energy change", *(_change(point["joules_change"]) for point in points)])
    if any(point["baseline"] != {"gpus": point["gpus"], "ranks": point["ranks"]} for point in points):
        figures.append(["Speedup", *(marked(point["speedup"]).strip() for point in points)])
        figures.append(["Parallel eff.", *(_percent(point["parallel_efficiency"]) for point in points)])
    figures += [*_rates(points, "per_second", "s"), _power(points), *_rates(points, "per_kilojoule", "kJ")]
    figures.append(
        [
            f"EDP, {energy[0]} {time[0]} ",
            *(marked(one["energy_delay"], energy[1] * time[1]) for one in points),
        ]
    )
    if len(points) > 2 and any(point["best_trade_off"] for point in points):
        figures.append(["Trade-off", *("best" * point["best_trade_off"] for point in points)])
    return keys, figures


def _doubt(leader: Leader) -> str:
    return doubt_words(leader["verdict"]) if leader["verdict"] in ("too_few_runs", "unresolved") else ""


def _verdict(title: str, leader: Leader, points: list[Point]) -> str:
    tie = f", but its lead over {_rivals(leader, points)} is within the noise" * bool(leader["tied_with"])
    return f"{title}: {_name(points[leader['point']])}{tie}. {_doubt(leader)}".strip()


def _rivals(leader: Leader, points: list[Point]) -> str:
    return some_of([_name(points[n]) for n in leader["tied_with"]])


def verdicts(result: Scaling) -> list[str]:
    """Say in sentences which point is fastest and which takes the least energy, and how surely."""
    return [
        _verdict(title, leader, result["points"])
        for key, title in _LEADERS.items()
        if (leader := result[key])
    ]


def lead_sentence(result: Scaling) -> str:
    """Set the configuration that takes the least energy against the first of its size, or the fastest."""
    points, leader, quickest = result["points"], result["most_frugal"], result["fastest"]
    if not leader:
        return ""
    best = points[leader["point"]]
    text = f"In {shorten(result['region'], 40)}, " if result["region"] else ""
    if best["against"] is not None and (change := best["joules_change"]):
        than = f"energy than {shorten(series_of(points[best['against']]) or 'the first', 40)}"
        text += f"{_name(best)} uses {change_words(change, f'more {than}', f'less {than}')}."
        doubts = [doubt_words(change["verdict"])]
        leaders = {"energy": leader} if set(leader["tied_with"]) - {best["against"]} else {}
    else:
        fastest = points[quickest["point"]] if quickest else best
        also = "so is the shortest time" if fastest is best else f"the shortest time with {_name(fastest)}"
        text += f"The least energy is with {_name(best)}, and {also}."
        doubts, leaders = [], {"energy": leader} | ({"time": quickest} if quickest else {})
    ties: dict[str, list[str]] = {}
    for quantity, one in leaders.items():
        ties.setdefault(_rivals(one, points) if one["tied_with"] else "", []).append(quantity)
        doubts.append(_doubt(one))
    doubts += [
        f"In {' and '.join(own)}, the lead over {rivals} is within the noise."
        for rivals, own in ties.items()
        if rivals
    ]
    return " ".join(filter(None, [text, *dict.fromkeys(doubts)]))


def _notes(result: Scaling) -> list[str]:
    points = result["points"]
    notes = legend(point["watts"][key] for point in points for key in BREAKDOWN_KEYS)
    if "partial" in map(remark, points):
        notes.append(PARTIAL_NOTE)
    if len(points) > 1 and not result["fastest"]:
        notes.append("The rows are not ranked: that needs two complete ones, with the same unit of work.")
    notes.append("Figures are medians, and ranges are at 95%, without the sensors' own tolerance.")
    if any(point["against"] is not None for point in points):
        notes.append("A change is against the first row of the same size; one in brackets may be noise.")
    if len({(point["gpus"], point["ranks"]) for point in points}) > 1:
        modes = " or ".join(dict.fromkeys(_MODES[point["mode"]] for point in points))
        notes.append(f"Speedup is against the smallest size of a series ({modes}).")
    if not any(point["unit"] for point in points):
        notes.append("No work is given; --work or --work-pattern adds the rates.")
    notes.append("EDP is energy times time.")
    if len(points) > 2 and any(point["best_trade_off"] for point in points):
        notes.append("No other row beats a best trade-off in both time and energy.")
    return notes


def blocks(result: Scaling, for_paper: bool = False) -> list[Block]:
    keys, figures = _columns(result, for_paper)
    grid = Grid(list(zip(*keys, *figures, strict=True)), keys=len(keys))
    tables = [grid] if for_paper else grids.split_to_fit(grid)
    lead = (
        lead_sentence(result)
        or " ".join(verdicts(result))
        or (result["region"] and f"Region: {result['region']}")
    )
    warnings = [one["message"] for one in result["warnings"]]
    return [
        Notes([lead or ""]),
        *tables,
        Notes([" ".join(_notes(result))]),
        Notes(warnings, is_list=True),
    ]


def text(result: Scaling) -> str:
    return grids.as_text(blocks(result))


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
    for key in reversed(_LEADERS):
        record[key] = None
        if (leader := result[key]) and number in (leader["point"], *leader["tied_with"]):
            record[key] = leader["verdict"] if number == leader["point"] else "tied"
    record["warnings"] = " ".join(point["warnings"])
    record["best_trade_off"] = point["best_trade_off"]
    for tag in dict.fromkeys(tag for one in result["points"] for tag in one["tags"]):
        record[f"tag_{tag}"] = point["tags"].get(tag)
    return record


def csv(result: Scaling) -> str:
    records = [_record(result, number) for number in range(len(result["points"]))]
    return as_csv(list(records[0]), [list(record.values()) for record in records])
