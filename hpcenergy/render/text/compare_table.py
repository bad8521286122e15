"""A comparison for people, and as CSV."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from hpcenergy.analysis import wording
from hpcenergy.analysis.comparison.statistics import MIN_RUNS
from hpcenergy.analysis.names import display_names
from hpcenergy.analysis.wording import number, plural, some_of
from hpcenergy.model.results.comparison import (
    JUDGED,
    QUANTITIES,
    Change,
    Comparison,
    GroupTable,
    KernelMedians,
    Median,
    Medians,
    Quantity,
    RegionMedians,
)
from hpcenergy.render.text import grids, units
from hpcenergy.render.text.cells import legend, shorten
from hpcenergy.render.text.grids import Block, Grid, Notes
from hpcenergy.render.text.json_csv import as_csv, bounds_of, marks_cells, value_of

Rows = list[list[str]]

VERDICTS = {
    "lower": "lower",
    "higher": "higher",
    "indistinguishable": "within the noise",
    "too_few_runs": "too few runs",
    "unresolved": "unresolved",
    "flawed": "flawed runs",
}

MOST_REGIONS = 20
_MOST_OUTLIERS = 20


def _percent(fraction: float) -> str:
    return f"{fraction:+.1%}" if fraction < 10 else f"+{number(100 * fraction)}%"


def _change(change: Change | None) -> list[str]:
    """Write a change, its interval and its verdict. An interval without a verdict would still read as one."""
    if change is None:
        return ["", "", ""]
    interval = f"{_percent(change['low'])} to {_percent(change['high'])}"
    return [
        _percent(change["value"]),
        interval if change["verdict"] in JUDGED else "",
        VERDICTS[change["verdict"]],
    ]


def change_words(change: Change, more: str, less: str) -> str:
    """Say a change as in "25% less energy (24 to 26%)"."""
    value, digits = (
        change["value"],
        int(abs(change["value"]) < 0.095 or change["high"] - change["low"] < 0.01),
    )
    low, high = sorted(100 * abs(end) for end in (change["low"], change["high"]))
    ends = f" ({low:.{digits}f} to {high:.{digits}f}%)" if change["verdict"] in ("lower", "higher") else ""
    return f"{abs(value):.{digits}%} {more if value > 0 else less}{ends}"


def doubt_words(verdict: str) -> str:
    return {
        "indistinguishable": "The difference is within the noise.",
        "too_few_runs": f"To be sure, make {MIN_RUNS} or more runs of each.",
        "unresolved": "This region is too short for the sensor, "
        "or its edges are uncertain, so that may only follow the time.",
        "flawed": "Some runs are flawed, so this is not certain.",
    }.get(verdict, "")


def verdict_sentence(result: Comparison) -> str:
    """Say how the group that takes the least energy, of all but the first, compares with the first."""
    base, *others = result["groups"]
    group = min(
        others, key=lambda one: value_of(change_in(one, "joules")) or value_of(change_in(one, "seconds")) or 0
    )
    name, first = shorten(group["name"], 40), shorten(base["name"], 40)
    where = f"In {shorten(result['region'], 40)}, " if result["region"] else ""
    energy, time = change_in(group, "joules"), change_in(group, "seconds")
    if energy:
        words = change_words(energy, f"more energy than {first}", f"less energy than {first}")
        is_clear = time and time["verdict"] in ("lower", "higher")
        also = (
            f", and takes {abs(time['value']):.0%} {'more' if time['value'] > 0 else 'less'} time"
            if time and is_clear
            else ""
        )
        return f"{where}{name} uses {words}{also}. {doubt_words(energy['verdict'])}".strip()
    if time:
        words = change_words(time, f"more time than {first}", f"less time than {first}")
        return f"{where}{name} takes {words}; its energy is unknown. {doubt_words(time['verdict'])}".strip()
    return f"{name} cannot be compared with {first}, as one of them has no time or energy."


def change_in(medians: Medians, name: Quantity) -> Change | None:
    """Return the change in one quantity, which the first group does not have."""
    return medians["change"][name] if medians["change"] else None


SCALES = {"seconds": wording.time_unit, "joules": wording.joule_unit, "watts": wording.watt_unit}
_NAMES: dict[Quantity, str] = {"joules": "Energy", "seconds": "Time", "watts": "Power"}


def amount(figure: Median | None, name: Quantity = "joules") -> str:
    return units.with_mark(figure, SCALES[name](value_of(figure) or 0))


def _job_rows(table: GroupTable, for_paper: bool) -> Rows:
    def row(title: str, one: Median | None, scale: wording.Scale, change: Change | None) -> list[str]:
        quartiles = (
            " to ".join(number(end / scale[1]) for end in one["quartiles"])
            if one and table["runs"] > 1
            else ""
        )
        return [f"  {title}", units.with_mark(one, scale), quartiles, *_change(change)]

    rows = [
        row(title, table[key], SCALES[key](value_of(table[key]) or 0), change_in(table, key))
        for key, title in _NAMES.items()
    ]
    if for_paper:
        rows.insert(1, row("Energy", table["joules"], ("kWh", 3.6e6), change_in(table, "joules")))
    if rates := table["efficiency"]:
        speed, thrift = rates["per_second"], rates["per_kilojoule"]
        rows.append(
            row(
                "Speed",
                speed,
                units.rate_unit(rates["unit"], "s", speed["value"]),
                rates["per_second_change"],
            )
        )
        scale = units.rate_unit(rates["unit"], "kJ", value_of(thrift) or 0)
        rows.append(row("Efficiency", thrift, scale, rates["per_kilojoule_change"]))
    return rows


def _views(result: Comparison) -> Iterator[tuple[str, list[tuple[str, GroupTable]]]]:
    """Give each group's table with all its runs, and again without outliers if any group has them."""
    groups = result["groups"]
    has_outliers = any(group["outliers"] for group in groups)
    yield "With all runs" if has_outliers else "", [(group["name"], group) for group in groups]
    if has_outliers:
        yield "Without outliers", [(group["name"], group["without_outliers"] or group) for group in groups]


def largest_regions(
    base: GroupTable, table: GroupTable, most: int | None
) -> tuple[list[tuple[RegionMedians, RegionMedians]], int]:
    """Pair each of the largest regions with itself in the first group, and count the regions left out."""
    pairs = [(a, b) for a, b in zip(base["regions"], table["regions"], strict=True) if a["runs"] or b["runs"]]
    weights = [max(value_of(one["joules"] or one["seconds"]) or 0 for one in pair) for pair in pairs]
    shown = sorted(sorted(range(len(pairs)), key=lambda n: -weights[n])[:most])
    return [pairs[n] for n in shown], len(pairs) - len(shown)


def region_names(regions: list[RegionMedians]) -> list[str]:
    names = display_names(name for one in regions for name in one["path"])
    return ["/".join(names[name] for name in one["path"]) for one in regions]


def _region_rows(base: GroupTable, table: GroupTable, most: int | None) -> tuple[Rows, int]:
    """Return the rows of the largest regions, ranked, and the number of the others."""
    pairs, hidden = largest_regions(base, table, most)
    pairs.sort(key=lambda pair: -max(value_of(one["joules"] or one["seconds"]) or 0 for one in pair))
    rows = []
    for name, (before, after) in zip(region_names([after for _, after in pairs]), pairs, strict=True):
        key: Quantity = "joules" if before["joules"] or after["joules"] else "seconds"
        *change, verdict = _change(change_in(after, key))
        time = _change(change_in(after, "seconds"))[0]
        rows.append(
            [
                name,
                amount(before[key], key),
                amount(after[key], key),
                *change,
                time,
                absence(before, after) or verdict,
            ]
        )
    return rows, hidden


def largest_kernels(
    base: GroupTable, table: GroupTable, most: int | None
) -> tuple[list[tuple[KernelMedians, KernelMedians]], int]:
    """Pair each of the largest kernels with itself in the first group, and count the kernels left out."""
    pairs = [(a, b) for a, b in zip(base["kernels"], table["kernels"], strict=True) if a["runs"] or b["runs"]]
    return pairs[:most], len(pairs[most:]) if most else 0


def absence(before: Medians | KernelMedians, after: Medians | KernelMedians) -> str:
    return "" if before["runs"] and after["runs"] else "new" if after["runs"] else "gone"


def calls_cells(*sides: KernelMedians) -> list[str]:
    return ["-" if side["calls"] is None else f"{side['calls']:.0f}" for side in sides]


def _kernel_rows(base: GroupTable, table: GroupTable, most: int | None) -> tuple[Rows, int]:
    """Return the rows of the largest kernels, and the number of the others."""
    pairs, hidden = largest_kernels(base, table, most)
    rows, names = [], display_names(after["name"] for _, after in pairs)
    for before, after in pairs:
        *change, verdict = _change(after["change"])
        medians = [amount(side["joules_per_call"]) for side in (before, after)]
        calls = " to ".join(dict.fromkeys(calls_cells(before, after)))
        rows.append([names[after["name"]], *medians, *change, calls, absence(before, after) or verdict])
    return rows, hidden


#: Each kind of table below the job's: what it lists, the start of its title, its last column, and its rows.
_PARTS = [("region", "Regions of", "Time", _region_rows), ("kernel", "Per call in", "Calls", _kernel_rows)]


def _outliers(result: Comparison) -> list[str]:
    return [
        f"Outliers in {group['name']}: {some_of(group['outliers'], _MOST_OUTLIERS)}."
        for group in result["groups"]
        if group["outliers"]
    ]


def _notes(result: Comparison) -> str:
    tables = [*result["groups"], *(region for group in result["groups"] for region in group["regions"])]
    kernels = [kernel["joules_per_call"] for group in result["groups"] for kernel in group["kernels"]]
    notes = legend([*(table["joules"] for table in tables), *kernels])
    notes.append("Figures are medians, and changes are against the first group.")
    if len(result["groups"]) > 2 and (
        best := [one["name"] for one in result["groups"] if one["best_trade_off"]]
    ):
        notes.append(f"The best trade-offs of time and energy are {some_of(best, 10)}.")
    return " ".join([*notes, "Intervals leave out the sensors' own tolerance."])


def blocks(result: Comparison, show_all: bool = False, for_paper: bool = False) -> list[Block]:
    found: list[Block] = [Notes([verdict_sentence(result)])]
    views = list(_views(result))
    for title, tables in views:
        rows = [[title, "Median ", "Quartiles", "Change", "95% interval", "Verdict"]]
        for name, table in tables:
            rows += [
                [f"{name.lstrip()} ({plural(table['runs'], 'run')})", *[""] * 5],
                *_job_rows(table, for_paper),
            ]
        found.append(Grid(rows, 1, 1, ["Quartiles"]))
    found.append(Notes(_outliers(result)))
    for title, ((_, base), *others) in views:
        for (name, table), (noun, heading, last, rows_of) in itertools.product(others, _PARTS):
            rows, hidden = rows_of(base, table, None if show_all else MOST_REGIONS)
            header = [
                f"{heading} {name}" + (f", {title.lower()}" if title else ""),
                "Before ",
                "After ",
                "Change",
                "95% interval",
                last,
                "Verdict",
            ]
            found += [Grid([header, *rows], 1, 1, [last])] if rows else []
            found += (
                [Notes([f"{plural(hidden, f'smaller {noun}')} not shown; --all lists them."])]
                if hidden
                else []
            )
    return [
        *found,
        Notes([_notes(result)]),
        Notes([one["message"] for one in result["warnings"]], is_list=True),
    ]


def text(result: Comparison, show_all: bool = False) -> str:
    return grids.as_text(blocks(result, show_all))


def _csv_row(quantity: str, runs: int, median: Median | None, change: Change | None) -> list[object]:
    return [
        *(quantity, runs),
        *bounds_of(median),
        *(median["quartiles"] if median else (None, None)),
        *bounds_of(change),
        change["verdict"] if change else None,
        *marks_cells(change or median),
    ]


def csv(result: Comparison) -> str:
    header = [
        *("group", "path", "outliers", "quantity", "runs", "median", "low", "high", "q1", "q3"),
        *("change", "change_low", "change_high", "verdict", "basis", "resolution", "warnings"),
    ]
    rows = []
    for outliers, (_, tables) in zip(["included", "excluded"], _views(result), strict=False):
        for (name, table), group in zip(tables, result["groups"], strict=True):
            codes = " ".join(group["warnings"])
            regions: list[tuple[str, Medians]] = [
                ("/".join(region["path"]), region) for region in table["regions"]
            ]
            for path, part in [(result["region"] or "(job)", table), *regions]:
                cells = (_csv_row(key, part["runs"], part[key], change_in(part, key)) for key in QUANTITIES)
                rows += [[name, path, outliers, *row, codes] for row in cells]
            for one in table["kernels"]:
                row = _csv_row("joules_per_call", one["runs"], one["joules_per_call"], one["change"])
                rows.append([name, one["name"], outliers, *row, codes])
    return as_csv(header, rows)
