"""A scaling result's table and sentences, and its CSV."""

from __future__ import annotations

import re
from typing import Literal

from hpcenergy.analysis.comparison.grouping import name_of, size_name
from hpcenergy.analysis.wording import Scale, joule_unit, some_of, time_unit
from hpcenergy.api.columns import Row, marks, with_range
from hpcenergy.model.results.comparison import Change, Leader, LeaderKey, Point, Scaling
from hpcenergy.model.results.figure import DOMAINS, EnergyDomain
from hpcenergy.render.text.cells import DOMAIN_NAMES, between, rate_unit, shorten, value_of, written
from hpcenergy.render.text.compare_table import (
    FOOTPRINT,
    PER_WORK,
    WORTH_KWH,
    change_words,
    difference_sentences,
    doubt_words,
    energy_word,
    footprint_note,
)
from hpcenergy.render.text.grids import KNOWN_BY, Block, Column, Notes, Table, as_csv, as_text, name_column

_LEADERS: list[LeaderKey] = ["fastest", "most_frugal"]
_PART_NAMES = DOMAIN_NAMES | {"gpu": "GPU x n", "cpu": "CPU", "other": "rest"}
_MODES = {"strong": "strong scaling", "weak": "weak scaling", "mixed": "work varies"}
_CSV_FIELDS = [
    *("label", "gpus", "ranks", "nodes", "runs", "mode", "work", "unit", "region"),
    *with_range("seconds", "joules", "watts", "per_second", "per_kilojoule"),
    *with_range("speedup", "parallel_efficiency", "energy_delay"),
    *(f"{domain}_watts" for domain in DOMAINS),
    *("watts_per_gpu", "basis", "resolution", "flaw", "fastest", "most_frugal", "warnings", "best_trade_off"),
]


def is_partial(point: Point) -> bool:
    """Tell whether a point's energy lacks hardware that no sensor could read."""
    return "unmeasured" in point["warnings"]


def remark(point: Point) -> str:
    """Say in a word why a point's figures are not those of the whole work, if they are not."""
    return point["flaw"] or ("partial" if is_partial(point) else "")


def series_of(point: Point) -> str:
    return name_of(point["folder"], point["label"], point["tags"], point["version"])


def _name(point: Point) -> str:
    return (f"{shorten(series, 40)} on " if (series := series_of(point)) else "") + size_name(
        point["gpus"], point["ranks"]
    )


def _row(result: Scaling, number: int) -> Row:
    point = result["points"][number]
    row: Row = {
        **point,
        **{f"{domain}_watts": point["watts"][domain] for domain in DOMAINS},
        **{f"tag_{tag}": value for tag, value in point["tags"].items()},
        **(point["footprint"] or dict.fromkeys(FOOTPRINT)),
        **marks((point["job_share"] or point["energy"])["total"]),
        "name": " ".join(filter(None, [series_of(point), remark(point) and f"({remark(point)})"])),
        "region": result["region"],
        "joules": (point["job_share"] or point["energy"])["total"],
        "watts": point["watts"]["total"],
        "warnings": " ".join(point["warnings"]),
    }
    for key in _LEADERS:
        if (leader := result[key]) and number in (leader["point"], *leader["tied_with"]):
            row[key] = leader["verdict"] if number == leader["point"] else "tied"
    return row


def _equation(row: Row, parts: list[EnergyDomain]) -> str:
    terms = [
        f"{written(row['watts_per_gpu'])} x {row['gpus_counted']}"
        if part == "gpu" and row["watts_per_gpu"]
        else written(row[f"{part}_watts"])
        for part in parts
        if part != "gpu" or row["gpus"] or row["gpu_watts"]
    ]
    return f"{' + '.join(terms)} = {written(row['watts'])}" if row["watts"] else "-"


def _power_column(rows: list[Row]) -> Column:
    parts = [part for part in DOMAINS if any(row[f"{part}_watts"] for row in rows)]
    heading = " + ".join(_PART_NAMES[part] for part in parts) + " = W" if parts else "Watts"
    return Column(heading, lambda row: _equation(row, parts))


def _rate_columns(rows: list[Row], key: str, per: Literal["s", "kJ"]) -> list[Column]:
    """Return a column of one rate for each unit of work."""

    def column(unit: str) -> Column:
        name, size = rate_unit(
            unit, per, min(row[key]["value"] for row in rows if row[key] and row["unit"] == unit)
        )
        return Column(name, lambda row: row[key] if row["unit"] == unit else None, ("", size))

    return [column(unit) for unit in dict.fromkeys(row["unit"] for row in rows if row[key])]


def _parallel_efficiency(row: Row) -> str:
    return f"{row['parallel_efficiency']['value']:.0%}" if row["parallel_efficiency"] else "-"


def _change(change: Change | None) -> str:
    """Write a change, in brackets if it cannot be told from noise."""
    if not change:
        return ""
    text = f"{change['value']:+.1%}"
    return f"{text} " if change["verdict"] in ("lower", "higher") else f"({text})"


def per_work(result: Scaling) -> str:
    """Return the words that must follow "energy" and "time" where the points are ranked."""
    return PER_WORK if any(point["per_unit_of_work"] for point in result["points"]) else ""


def _range(row: Row, scale: Scale) -> str:
    """Write the range of an energy. A lower end that is next to nothing says only that it is unknown."""
    joules = row["joules"]
    if joules and joules["low"] < joules["value"] / 100:
        return f"up to {written(joules['high'], scale)}"
    return between(joules, scale)


def _trade_off(row: Row) -> str:
    return "best" if row["best_trade_off"] else "beaten" if row["beaten"] else ""


def table(result: Scaling, for_paper: bool = False) -> Table:
    """Give a row for each point, with the columns that say something of these points, and their notes."""
    rows, per = [_row(result, number) for number in range(len(result["points"]))], per_work(result)
    keys = [name_column("Series")] if any(row["name"] for row in rows) else []
    keys += [Column("GPUs", "gpus")] if any(row["gpus"] for row in rows) else []
    if any(row["ranks"] != row["gpus"] or not row["gpus"] for row in rows):
        keys.append(Column("Ranks", "ranks"))
    time = time_unit(max(min(row["seconds"]["value"] for row in rows), 1))
    least_joules = min(filter(None, (value_of(row["joules"]) for row in rows)), default=0)
    energy = ("kWh", 3.6e6) if for_paper and least_joules >= WORTH_KWH * 3.6e6 else joule_unit(least_joules)
    for row in rows:
        row["joules_range"] = _range(row, ("", energy[1]))
    columns = [
        Column("Runs", "runs"),
        Column(f"Time, {time[0]}", "seconds", ("", time[1])),
        Column(f"Energy, {energy[0]}", "joules", ("", energy[1])),
        Column("Range", "joules", ("", energy[1]), is_range=True),
        KNOWN_BY,
    ]
    is_per = f"is{per}, and" if per else "is"
    counts = {row["runs"] for row in rows}
    of_runs = f" of {min(counts)} runs" if len(counts) == 1 < min(counts) else ""
    notes = [f"Figures are medians{of_runs}, and ranges are at 95%."]
    if any(point["job_share"] for point in result["points"]):
        notes.append("On hardware that others shared, energy and power are the job's estimated share.")
    if "partial" in map(remark, result["points"]):
        notes.append("A partial row lacks the energy of hardware that could not be read.")
    if len(rows) > 1 and not result["fastest"]:
        notes.append("The rows are not ranked: that needs two complete ones, with the same unit of work.")
    if any(row["against"] is not None for row in rows):
        base = "the first folder's row" if any(row["folder"] for row in rows) else "the first row"
        note = f"A change {is_per} against {base} of the same size; one in brackets may be noise."
        of = "/work" if per else ""
        columns.append(Column(f"Time{of} change", lambda row: _change(row["seconds_change"]), note=note))
        columns.append(Column(f"Energy{of} change", lambda row: _change(row["joules_change"])))
    if modes := scaling_modes(result):
        note = f"Speedup {is_per} against the smallest size of a series ({modes})."
        columns += [Column("Speedup", "speedup", note=note), Column("Parallel eff.", _parallel_efficiency)]
    if not (for_paper or any(row["unit"] for row in rows)):
        notes.append("No work is given; --work or --work-pattern adds the rates.")
    speeds = _rate_columns(rows, "per_second", "s")
    power = Column("Power, W", "watts") if for_paper else _power_column(rows)
    columns += [*speeds, power, *_rate_columns(rows, "per_kilojoule", "kJ")]
    delay = Column(
        f"EDP, {energy[0]} {time[0]}",
        "energy_delay",
        ("", energy[1] * time[1]),
        note="EDP is energy times time.",
    )
    columns.append(delay)
    for key, (name, unit_of) in FOOTPRINT.items():
        if known := [row[key]["value"] for row in rows if row[key]]:
            unit, size = unit_of(min(known))
            note = footprint_note(row["footprint"] for row in rows)
            columns.append(Column(f"{name}, {unit}".strip(", "), key, ("", size), note=note))
    if len(rows) > 2 and any(row["best_trade_off"] for row in rows):
        note = f"No other row has less of both time and energy{per} than a best trade-off. "
        note += "A beaten row has more of both than another, beyond the noise."
        columns.append(Column("Trade-off", _trade_off, note=note))
    # Only a paper's table drops columns. Elsewhere it goes on in a second table.
    spare = [
        delay.heading,
        "Trade-off",
        *(["Runs"] if len(counts) == 1 else []),
        KNOWN_BY.heading,
        power.heading,
    ]
    spare += [
        *(one.heading for one in speeds),
        "Speedup",
        "Runs",
        "Cost",
        *(one.heading for one in columns if one.key == "facility_kwh"),
    ]
    return Table(
        "Configurations",
        [*keys, *columns],
        rows,
        notes,
        spare if for_paper else (),
        len(keys),
        stands_alone=True,
    )


def scaling_modes(result: Scaling) -> str:
    """Name the kinds of scaling of those series that have several sizes."""
    scaled = (
        one for one in result["points"] if one["baseline"] != {"gpus": one["gpus"], "ranks": one["ranks"]}
    )
    return " or ".join(dict.fromkeys(_MODES[one["mode"]] for one in scaled))


def _doubt(leader: Leader) -> str:
    return doubt_words(leader["verdict"]) if leader["verdict"] in ("too_few_runs", "unresolved") else ""


def _rivals(leader: Leader, points: list[Point]) -> str:
    return some_of([_name(points[n]) for n in leader["tied_with"]])


def lead_sentence(result: Scaling) -> str:
    """Set the configuration that takes the least energy against the first of its size, or the fastest."""
    points, leader, quickest = result["points"], result["most_frugal"], result["fastest"]
    per = per_work(result)
    if not leader:
        return _fastest_sentence(quickest, points, per) if quickest else ""
    best = points[leader["point"]]
    text = f"In {shorten(result['region'], 40)}, " if result["region"] else ""
    if best["against"] is not None and (change := best["joules_change"]):
        base = shorten(series_of(points[best["against"]]) or "the first", 40)
        than = f"{energy_word(change)}{per} than {base}"
        text += f"{_name(best)} uses {change_words(change, f'more {than}', f'less {than}')}."
        doubts = [doubt_words(change["verdict"])]
        leaders = {"energy": leader} if set(leader["tied_with"]) - {best["against"]} else {}
    else:
        fastest = points[quickest["point"]] if quickest else best
        also = (
            f"so is the shortest time{per}"
            if fastest is best
            else f"the shortest time{per} with {_name(fastest)}"
        )
        word = energy_word((best["job_share"] or best["energy"])["total"])
        text += f"The least {word}{per} is with {_name(best)}, and {also}."
        doubts, leaders = [], {"energy": leader} | ({"time": quickest} if quickest else {})
    ties: dict[str, list[str]] = {}
    for quantity, one in leaders.items():
        ties.setdefault(_rivals(one, points) if one["tied_with"] else "", []).append(quantity)
        doubts.append(_doubt(one))
    doubts += [
        f"In {' and '.join(own)}{per}, the lead over {rivals} is within the noise."
        for rivals, own in ties.items()
        if rivals
    ]
    return " ".join(filter(None, [text, *dict.fromkeys(doubts)]))


def _fastest_sentence(leader: Leader, points: list[Point], per: str) -> str:
    tie = f", but its lead over {_rivals(leader, points)} is within the noise" if leader["tied_with"] else ""
    return f"Fastest{per}: {_name(points[leader['point']])}{tie}. {_doubt(leader)}".strip()


def differences(result: Scaling) -> list[str]:
    """Say what differs between rows of other folders or versions."""
    points = result["points"]
    pairs = [(points[one["against"]], one) for one in points if one["against"] is not None]
    return difference_sentences(
        (series_of(base), series_of(one), one["differences"])
        for base, one in pairs
        if base["folder"] != one["folder"] or re.search(r"version \d+$", one["version"] or "")
    )


def blocks(result: Scaling, for_paper: bool = False) -> list[Block]:
    return [
        Notes(
            [
                lead_sentence(result) or (f"Region: {result['region']}" if result["region"] else ""),
                *differences(result),
            ]
        ),
        table(result, for_paper),
        Notes([], is_legend=True),
        Notes([one["message"] for one in result["warnings"]], is_list=True),
    ]


def text(result: Scaling) -> str:
    return as_text(blocks(result))


def csv(result: Scaling) -> str:
    tags = dict.fromkeys(f"tag_{tag}" for point in result["points"] for tag in point["tags"])
    return as_csv([*_CSV_FIELDS, *tags, "folder", "version", "beaten", "kwh", *FOOTPRINT], table(result).rows)
