"""A comparison's tables and sentences, and its CSV."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Literal

from hpcenergy.analysis.comparison.statistics import MIN_RUNS
from hpcenergy.analysis.names import display_names, short_function
from hpcenergy.analysis.wording import (
    Scale,
    all_of,
    joule_unit,
    number,
    plural,
    prefixed,
    some_of,
    time_unit,
    watt_unit,
)
from hpcenergy.api.columns import Row, marks, with_range
from hpcenergy.model.results.comparison import (
    JUDGED,
    QUANTITIES,
    Change,
    Comparison,
    FunctionMedians,
    Group,
    GroupTable,
    KernelMedians,
    Median,
    Medians,
    Quantity,
    RegionMedians,
)
from hpcenergy.model.results.figure import Marks
from hpcenergy.model.results.summary import Footprint
from hpcenergy.render.text.cells import rate_unit, shorten, value_of, written
from hpcenergy.render.text.grids import KNOWN_BY, Block, Column, Notes, Table, as_csv, name_column

_VERDICTS = {
    "lower": "lower",
    "higher": "higher",
    "indistinguishable": "within the noise",
    "too_few_runs": "too few runs",
    "unresolved": "unresolved",
    "flawed": "flawed runs",
}
NAMES: dict[Quantity, str] = {"joules": "Energy", "seconds": "Time", "watts": "Power"}
SCALES = {"seconds": time_unit, "joules": joule_unit, "watts": watt_unit}

_Part = Medians | KernelMedians | FunctionMedians

PER_WORK = " per unit of work"
MOST_REGIONS = 20
#: Less than this reads better in joules alone.
WORTH_KWH = 0.01
_MOST_OUTLIERS, _MOST_DIFFERENCES = 20, 4


def _percent(fraction: float) -> str:
    return f"{round(fraction, 3) + 0:+.1%}" if fraction < 10 else f"+{number(100 * fraction)}%"


def change_cells(change: Change | None) -> dict[str, str]:
    """Write a change, its interval and its verdict. An interval without a verdict would still read as one."""
    if change is None:
        return {"change": "", "interval": "", "verdict": ""}
    interval = f"{_percent(change['low'])} to {_percent(change['high'])}"
    return {
        "change": _percent(change["value"]),
        "interval": interval if change["verdict"] in JUDGED else "",
        "verdict": _VERDICTS[change["verdict"]],
    }


_CHANGE = Column("Change", "change"), Column("95% interval", "interval")
_VERDICT = Column("Verdict", "verdict", is_text=True)


def change_words(change: Change, more: str, less: str) -> str:
    """Say a change as in "25% less energy (24 to 26%)"."""
    value, digits = (
        change["value"],
        int(abs(change["value"]) < 0.095 or change["high"] - change["low"] < 0.01),
    )
    low, high = sorted(100 * abs(end) for end in (change["low"], change["high"]))
    ends = f" ({low:.{digits}f} to {high:.{digits}f}%)" if change["verdict"] in ("lower", "higher") else ""
    return f"{abs(value):.{digits}%} {more if value > 0 else less}{ends}"


def energy_word(figure: Marks | None) -> str:
    """Say so if no sensor had any part in an energy."""
    return "estimated energy" if figure and figure.get("basis") == "estimated" else "energy"


def doubt_words(verdict: str) -> str:
    return {
        "indistinguishable": "The difference is within the noise.",
        "too_few_runs": f"To be sure, make {MIN_RUNS} or more runs of each.",
        "unresolved": "This region is too short for the sensor, "
        "or its edges are uncertain, so that may only follow the time.",
        "flawed": "Some runs are flawed, so this is not certain.",
    }.get(verdict, "")


def pairs(result: Comparison) -> list[tuple[Group, Group]]:
    """List each group that is set against another, after that other."""
    groups = result["groups"]
    return [(groups[one["against"]], one) for one in groups if one["against"] is not None]


def judged(table: GroupTable) -> tuple[Medians, str]:
    """Return the figures that a group is judged by, and the words that then follow "energy"."""
    return (table["per_unit_of_work"], PER_WORK) if table["per_unit_of_work"] else (table, "")


def verdict_sentence(result: Comparison) -> str:
    """Say how the group that takes the least energy at the largest size compares with its base."""

    def change_of(group: Group, key: Quantity) -> Change | None:
        return change_in(judged(group)[0], key)

    every = pairs(result)
    base, group = min(
        (pair for pair in every if pair[0] is every[-1][0]),
        key=lambda pair: (
            value_of(change_of(pair[1], "joules")) or value_of(change_of(pair[1], "seconds")) or 0
        ),
    )
    name, first, per = shorten(group["display_name"], 60), shorten(base["display_name"], 60), judged(group)[1]
    where = f"In {shorten(result['region'], 40)}, " if result["region"] else ""
    energy, time = change_of(group, "joules"), change_of(group, "seconds")
    if energy:
        words = change_words(
            energy, *(f"{way} {energy_word(energy)}{per} than {first}" for way in ("more", "less"))
        )
        if time and time["verdict"] in ("lower", "higher"):
            words += (
                f", and takes {abs(time['value']):.0%} {'more' if time['value'] > 0 else 'less'} time{per}"
            )
        sentences = [f"{where}{name} uses {words}.", doubt_words(energy["verdict"])]
        if per and (whole := change_in(group, "joules")):
            sentences.append(
                f"The two differ in work, and a whole run's energy changes by {_percent(whole['value'])}."
            )
        changes = [one["value"] for _, other in every if (one := change_of(other, "joules"))]
        if every[0][0] is not base:
            ends = f"{_percent(min(changes))} to {_percent(max(changes))}"
            sentences.append(f"Over the {len(every)} comparisons, the energy{per} changes by {ends}.")
        return " ".join(filter(None, sentences))
    if time:
        words = change_words(time, f"more time{per} than {first}", f"less time{per} than {first}")
        return f"{where}{name} takes {words}; its energy is unknown. {doubt_words(time['verdict'])}".strip()
    return f"{name} cannot be compared with {first}, as one of them has no time or energy."


def difference_sentences(entries: Iterable[tuple[str, str, list[str]]]) -> list[str]:
    """Say once what differs between each kind of pair, given the names of both and their differences."""
    found: dict[str, list[tuple[str, str]]] = {}
    for base, name, differences in entries:
        found.setdefault(all_of(differences), []).append((shorten(base, 40), shorten(name, 40)))
    if len(found) == 1 and (listed := next(iter(found))):
        return [f"The runs differ in {listed}."]
    return [
        f"{names[-1][1]} differs from {names[-1][0]} in {listed}."
        for listed, names in found.items()
        if listed
    ][:_MOST_DIFFERENCES]


def lead(result: Comparison) -> list[str]:
    entries = ((base["display_name"], one["display_name"], one["differences"]) for base, one in pairs(result))
    return [verdict_sentence(result), *difference_sentences(entries)]


def kwh_unit(kwh: float) -> Scale:
    return ("kWh", 1.0) if kwh >= WORTH_KWH else ("Wh", 1e-3)


def gram_unit(grams: float) -> Scale:
    return prefixed("g", grams, {"k": 1e3, "": 1.0, "m": 1e-3}) if grams < 1e6 else ("t", 1e6)


#: The figures that a footprint's factors add, with their names and units.
FOOTPRINT: dict[Literal["facility_kwh", "co2e_grams", "cost"], tuple[str, Callable[[float], Scale]]] = {
    "facility_kwh": ("Facility", kwh_unit),
    "co2e_grams": ("CO2e", gram_unit),
    "cost": ("Cost", lambda _: ("", 1.0)),
}


def footprint_note(footprints: Iterable[Footprint | None]) -> str:
    """Say what the figures of a footprint lack, if any factor was given."""
    shown = [one for one in footprints if one and any(one[key] for key in FOOTPRINT)]
    lacking = list(dict.fromkeys(part for one in shown for part in one["left_out"]))
    lacking += ["cooling"] if any(one["pue"] is None for one in shown) else []
    return f"The footprint leaves out {all_of(lacking)}." if lacking else ""


def change_in(medians: Medians, name: Quantity) -> Change | None:
    """Return the change in one quantity, which the first group does not have."""
    return medians["change"][name] if medians["change"] else None


def _median_rows(group: Group, table: GroupTable, for_paper: bool) -> Iterator[Row]:
    def row(name: str, median: Median | None, scale: Scale, change: Change | None) -> Row:
        ends = median["quartiles"] if median and table["runs"] > 1 else []
        return {
            "name": name,
            "depth": 1,
            "median": written(median, scale),
            "quartiles": " to ".join(number(end / scale[1]) for end in ends),
            "joules": median if median and "basis" in median else None,
            **change_cells(change),
        }

    for key, name in NAMES.items():
        yield row(name, table[key], SCALES[key](value_of(table[key]) or 0), change_in(table, key))
        if for_paper and key == "joules" and (value_of(table[key]) or 0) >= WORTH_KWH * 3.6e6:
            yield row(name, table[key], ("kWh", 3.6e6), change_in(table, key))
    for part, (name, unit_of) in FOOTPRINT.items():
        if table is group and group["footprint"] and (figure := group["footprint"][part]):
            yield {"name": name, "depth": 1, "median": written(figure, unit_of), "joules": figure}
    if each := table["per_unit_of_work"]:
        yield {"name": group["display_name"] + f",{PER_WORK}", "is_heading": True}
        for key in list(NAMES)[:2]:
            # One floating-point operation takes less than the smallest prefix.
            scale = SCALES[key](value) if (value := value_of(each[key]) or 1) >= 1e-9 else SCALES[key](1)
            yield row(NAMES[key], each[key], scale, change_in(each, key))
    if rates := table["efficiency"]:
        speed, per_kilojoule, unit = rates["per_second"], rates["per_kilojoule"], rates["unit"]
        yield row("Speed", speed, rate_unit(unit, "s", speed["value"]), rates["per_second_change"])
        yield row(
            "Efficiency",
            per_kilojoule,
            rate_unit(unit, "kJ", value_of(per_kilojoule) or 0),
            rates["per_kilojoule_change"],
        )


def _views(result: Comparison) -> Iterator[tuple[str, list[tuple[Group, GroupTable]]]]:
    """Give each group's table with all its runs, and again without outliers if any group has them."""
    groups = result["groups"]
    has_outliers = any(group["outliers"] for group in groups)
    yield "With all runs" if has_outliers else "", [(group, group) for group in groups]
    if has_outliers:
        yield "Without outliers", [(group, group["without_outliers"] or group) for group in groups]


def median_tables(result: Comparison, for_paper: bool = False) -> list[Table]:
    """Give the medians of each group's whole job."""
    found, groups = [], result["groups"]
    figures = Column("Median", "median"), Column("Quartiles", "quartiles"), *_CHANGE, _VERDICT, KNOWN_BY
    is_one = all(one["against"] in (None, 0) for one in groups)
    notes = [
        "Figures are medians, and changes are against the first group." if is_one else "Figures are medians.",
        footprint_note(one["footprint"] for one in groups),
    ]
    for title, tables in _views(result):
        rows: list[Row] = []
        for group, table in tables:
            name = f"{group['display_name']} ({plural(table['runs'], 'run')})"
            if not is_one and group["against"] is not None:
                name += f", against {groups[group['against']]['display_name']}"
            rows.append({"name": name, "is_heading": True})
            rows += _median_rows(group, table, for_paper)
        columns, spare = [name_column(title), *figures], [KNOWN_BY.heading, "Quartiles"]
        found.append(Table(title or "Medians", columns, rows, notes, spare, stands_alone=True))
    return found


def _weight(pair: tuple[RegionMedians, RegionMedians]) -> float:
    return max(value_of(one["joules"] or one["seconds"]) or 0 for one in pair)


def region_pairs(base: GroupTable, table: GroupTable) -> list[tuple[RegionMedians, RegionMedians]]:
    """Pair each region with itself in the first group, the largest first."""
    pairs = [(a, b) for a, b in zip(base["regions"], table["regions"], strict=True) if a["runs"] or b["runs"]]
    return sorted(pairs, key=_weight, reverse=True)


def region_names(regions: list[RegionMedians]) -> list[str]:
    names = display_names(name for one in regions for name in one["path"])
    return ["/".join(names[name] for name in one["path"]) for one in regions]


def _absence(before: _Part, after: _Part) -> Row:
    return {} if before["runs"] and after["runs"] else {"verdict": "new" if after["runs"] else "gone"}


def _region_rows(base: GroupTable, table: GroupTable, most: int | None) -> tuple[list[Row], int]:
    """Return the rows of the largest regions, and the number of all."""
    pairs, rows = region_pairs(base, table), []
    for name, (before, after) in zip(region_names([after for _, after in pairs[:most]]), pairs, strict=False):
        key: Quantity = "joules" if before["joules"] or after["joules"] else "seconds"
        rows.append(
            {
                "name": name,
                "before": written(before[key], SCALES[key]),
                "after": written(after[key], SCALES[key]),
                **change_cells(change_in(after, key)),
                "last": change_cells(change_in(after, "seconds"))["change"],
                "last_range": " to ".join(written(side["seconds"], time_unit) for side in (before, after)),
                "joules": change_in(after, "joules") or after["joules"] or before["joules"],
                "whole": change_in(table, "joules"),
                **_absence(before, after),
            }
        )
    return rows, len(pairs)


def _kernel_rows(base: GroupTable, table: GroupTable, most: int | None) -> tuple[list[Row], int]:
    """Return the rows of the largest kernels, and the number of all."""
    pairs = [(a, b) for a, b in zip(base["kernels"], table["kernels"], strict=True) if a["runs"] or b["runs"]]
    rows, names = [], display_names(after["name"] for _, after in pairs[:most])
    for before, after in pairs[:most]:
        calls = ("-" if side["calls"] is None else f"{side['calls']:.0f}" for side in (before, after))
        rows.append(
            {
                "name": names[after["name"]],
                "before": written(before["joules_per_call"], joule_unit),
                "after": written(after["joules_per_call"], joule_unit),
                **change_cells(after["change"]),
                "last": " to ".join(dict.fromkeys(calls)),
                "joules": after["change"] or after["joules_per_call"] or before["joules_per_call"],
                # A GPU has no model, so a kernel's energy is a part of a measured one.
                "whole": {"basis": "measured"},
                **_absence(before, after),
            }
        )
    return rows, len(pairs)


def _function_rows(base: GroupTable, table: GroupTable, most: int | None) -> tuple[list[Row], int]:
    """Return the rows of the functions that changed most, and the number of all."""
    pairs = [
        (a, b) for a, b in zip(base["functions"], table["functions"], strict=True) if a["runs"] or b["runs"]
    ]
    rows = [
        {
            "name": short_function(after["name"]),
            "full_name": after["name"],
            "before": written(before["joules"], joule_unit),
            "after": written(after["joules"], joule_unit),
            **change_cells(after["change"]),
            "last": "-" * ((more := _more_joules(before, after)) < 0)
            + "+" * (more > 0)
            + written(abs(more), joule_unit),
            "joules": after["change"] or after["joules"] or before["joules"],
            **_absence(before, after),
        }
        for before, after in pairs[: most and most // 2]
    ]
    return rows, len(pairs)


def _more_joules(before: FunctionMedians, after: FunctionMedians) -> float:
    return (value_of(after["joules"]) or 0) - (value_of(before["joules"]) or 0)


#: Each kind of table below the job's: what it lists, the start of its title, its last column, and its rows.
_PARTS = [
    ("region", "Regions of", "Time", _region_rows),
    ("kernel", "Per call in", "Calls", _kernel_rows),
    ("function", "Functions of", "Difference", _function_rows),
]


def part_tables(result: Comparison, most: int | None = MOST_REGIONS) -> Iterator[Table]:
    """Give each group's regions, kernels and functions against those of the first."""
    figures = Column("Before", "before"), Column("After", "after"), *_CHANGE
    every = pairs(result)
    shown = every if most is None else [one for one in every if one[0] is every[-1][0]]
    for view, _ in _views(result):
        for first, group in shown:
            base, table = (
                (one["without_outliers"] or one) if view == "Without outliers" else one
                for one in (first, group)
            )
            for noun, heading, last, rows_of in _PARTS:
                (rows, count), name = rows_of(base, table, most), group["display_name"]
                title = f"{heading} {name}" + (f", {view.lower()}" if view else "")
                columns = [name_column(title), *figures, Column(last, "last"), _VERDICT, KNOWN_BY]
                hidden = plural(count - len(rows), f"smaller {noun}")
                notes = (
                    [f"{hidden} of {name} not shown; hpcenergy compare --all lists them."]
                    if count > len(rows)
                    else []
                )
                if len(shown) < len(every):
                    notes.append("hpcenergy compare --all has these tables for the other sizes.")
                if rows:
                    yield Table(title, columns, rows, notes, [KNOWN_BY.heading, last])


def outlier_sentences(result: Comparison) -> list[str]:
    return [
        f"Outliers in {group['display_name']}: {some_of(group['outliers'], _MOST_OUTLIERS)}."
        for group in result["groups"]
        if group["outliers"]
    ]


def blocks(result: Comparison, show_all: bool = False, for_paper: bool = False) -> list[Block]:
    medians, parts = (
        median_tables(result, for_paper),
        list(part_tables(result, None if show_all else MOST_REGIONS)),
    )
    notes, groups = [], result["groups"]
    if len(pairs(result)) == len(groups) - 1 > 1 and (
        best := [one["display_name"] for one in groups if one["best_trade_off"]]
    ):
        notes.append(f"The best trade-offs of time and energy{judged(groups[0])[1]} are {some_of(best, 10)}.")
    if for_paper:  # Hints on the command's options are for the author, and not for a table's legend.
        notes += [note for table in parts for note in table.notes]
        parts = [table._replace(notes=(), stands_alone=True) for table in parts]
    notes.append("A sensor's own tolerance cancels between runs on that sensor.")
    return [
        Notes(lead(result)),
        *medians,
        Notes(outlier_sentences(result)),
        *parts,
        Notes(notes, is_legend=True),
        Notes([one["message"] for one in result["warnings"]], is_list=True),
    ]


_CSV_FIELDS = [
    *("group", "path", "outliers", "quantity", "runs", "median", "low", "high", "q1", "q3"),
    *(*with_range("change"), "verdict", "basis", "resolution", "warnings"),
    *("against", "gpus", "ranks"),
]


def _csv_row(path: str, quantity: str, runs: int, median: Median | None, change: Change | None) -> Row:
    return {
        **(median or {}),
        **dict(zip(("q1", "q3"), median["quartiles"] if median else (), strict=False)),
        "path": path,
        "quantity": quantity,
        "runs": runs,
        "median": median,
        "change": change,
        "verdict": change and change["verdict"],
        **marks(change or median),
    }


def csv(result: Comparison) -> str:
    rows = []
    for outliers, (_, tables) in zip(["included", "excluded"], _views(result), strict=False):
        for group, table in tables:
            parts: list[tuple[str, Medians]] = [(result["region"] or "(job)", table)]
            parts += [("/".join(region["path"]), region) for region in table["regions"]]
            own = [
                _csv_row(path, key, part["runs"], part[key], change_in(part, key))
                for path, part in parts
                for key in QUANTITIES
            ]
            own += [
                _csv_row(one["name"], "joules_per_call", one["runs"], one["joules_per_call"], one["change"])
                for one in table["kernels"]
            ]
            own += [
                _csv_row(one["name"], "function_joules", one["runs"], one["joules"], one["change"])
                for one in table["functions"]
            ]
            if each := table["per_unit_of_work"]:
                own += [
                    _csv_row(parts[0][0], f"{key}_per_work", each["runs"], each[key], change_in(each, key))
                    for key in QUANTITIES[:2]
                ]
            if footprint := table is group and group["footprint"]:
                own += [
                    {**one, "path": parts[0][0], "quantity": key, "runs": group["runs"], "median": one}
                    for key in FOOTPRINT
                    if (one := footprint[key])
                ]
            shared = {"group": group["name"], "outliers": outliers, "warnings": " ".join(group["warnings"])}
            base = None if group["against"] is None else result["groups"][group["against"]]["name"]
            rows += [
                row | shared | {"against": base, "gpus": group["gpus"], "ranks": group["ranks"]}
                for row in own
            ]
    return as_csv(_CSV_FIELDS, rows)
