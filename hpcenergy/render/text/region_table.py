"""The tables of a job's regions and phases, ranked by what they cost."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from hpcenergy.analysis import wording
from hpcenergy.analysis.figures import add_figures, scaled
from hpcenergy.analysis.summary.efficiency import matches
from hpcenergy.analysis.wording import plural
from hpcenergy.model.recording import KOKKOS_WORK_KINDS, PHASE_KIND
from hpcenergy.model.results.figure import BREAKDOWN_KEYS, Breakdown, Figure
from hpcenergy.model.results.summary import RegionEntry, Summary
from hpcenergy.render.text import units
from hpcenergy.render.text.grids import Grid
from hpcenergy.render.text.json_csv import value_of
from hpcenergy.render.text.known_by import HEADING, known_by

MOST_ROWS = 20
#: Rows with less than this part of the whole are folded into one, if there are several.
SMALL = 0.005
_TRIFLE = 0.001


class View(NamedTuple):
    """The options that say what a summary's tables show."""

    show_all: bool = False
    sort: str = "energy"
    flat: bool = False
    filter: str | None = None
    verbose: bool = False
    #: Whether energies are given in kWh too.
    for_paper: bool = False


def region_weight(region: RegionEntry) -> float:
    total = region["energy"]["total"]
    return float(total["value"] if total else region["seconds"])


def sort_key(view: View, joules: float, seconds: float, calls: int, name: str) -> Any:
    keys = {
        "time": -seconds,
        "calls": -calls,
        "power": -joules / seconds if seconds else 0,
        "name": name.casefold(),
    }
    return keys.get(view.sort, -joules)


def _order(view: View) -> Callable[[RegionEntry], Any]:
    return lambda one: sort_key(view, region_weight(one), one["seconds"], one["calls"], one["display_name"])


def summed(breakdowns: list[Breakdown]) -> Breakdown:
    return {key: add_figures([one[key] for one in breakdowns]) for key in BREAKDOWN_KEYS}  # type: ignore[return-value]


def told_apart(regions: list[RegionEntry]) -> list[RegionEntry]:
    """Kokkos gives one functor's loop and its reduction the same name. Add the kind to all but the loop."""
    loops = {one["path"][-1] for one in regions if one["kind"] == "parallel_for"}
    return [
        {**one, "display_name": f"{one['display_name']} [{one['kind'].removeprefix('parallel_')}]"}
        if one["kind"] != "parallel_for" and one["path"][-1] in loops
        else one
        for one in regions
    ]


def flattened(regions: list[RegionEntry]) -> list[RegionEntry]:
    """Give each name once, with only its own time and energy, wherever in the tree it stands."""
    by_name: dict[tuple[str, str], list[RegionEntry]] = {}
    for region in (region for region in regions if region["kind"] != PHASE_KIND):
        by_name.setdefault((region["path"][-1], region["kind"]), []).append(region)
    return [
        {
            **own[0],
            "path": [name],
            "calls": sum(one["calls"] for one in own),
            "seconds": sum(one["self_seconds"] for one in own),
            "energy": summed([one["self_energy"] for one in own]) if own[1:] else own[0]["self_energy"],
        }
        for (name, _), own in by_name.items()
    ]


def ranked(
    regions: list[RegionEntry], view: View, most: int | None, least: float
) -> Iterator[tuple[int, list[RegionEntry]]]:
    """Go through a tree depth first, with each row's depth. Folded regions share a row."""
    # No child outweighs its parent, and comes before it in a tie, so the tree stays whole.
    heaviest = sorted(regions, key=lambda one: -region_weight(one))[:most]
    shown = {id(one) for one in heaviest if most is None or region_weight(one) >= least}
    children: dict[int, list[RegionEntry]] = {}
    above: list[RegionEntry] = []
    for region in regions:
        while above and region["path"][:-1][: len(above[-1]["path"])] != above[-1]["path"]:
            above.pop()
        children.setdefault(id(above[-1]) if above else 0, []).append(region)
        above.append(region)

    def rows(parent: int, depth: int) -> Iterator[tuple[int, list[RegionEntry]]]:
        own = sorted(children.get(parent, []), key=_order(view))
        folded = [one for one in own if id(one) not in shown]
        for region in (one for one in own if id(one) in shown or len(folded) == 1):
            yield depth, [region]
            yield from rows(id(region), depth + 1) if id(region) in shown else ()
        if len(folded) > 1:
            yield depth, folded

    return rows(0, 0)


def without_traced_kernels(summary: Summary) -> list[RegionEntry]:
    """Leave out phases, the kernels that have their own table, and tiny Kokkos kernels on the host."""
    return [
        region
        for region in summary["regions"]
        if region["kind"] != PHASE_KIND
        and (
            not summary["kernels"]
            or region["kind"] not in KOKKOS_WORK_KINDS
            or (region["gpu_seconds"] == 0 and region["seconds"] > _TRIFLE * summary["job"]["seconds"])
        )
    ]


def _header(title: str, summary: Summary, view: View) -> list[str]:
    power = "GPU power" if summary["energy"]["gpu"] else "Power"
    return [title, "Share", "Energy", *["kWh"] * view.for_paper, "Time", "Calls", power, HEADING]


def region_row(
    name: str, energy: Breakdown, seconds: float | None, calls: int | None, summary: Summary, view: View
) -> list[str]:
    total, whole = energy["total"], summary["energy"]["total"]
    gpu = summary["energy"]["gpu"]
    # A CPU's fast sensor must not hide that the GPU's figure is unresolved.
    word = known_by(total, whole)
    return [
        name,
        units.percent(total["value"] / whole["value"] if total and whole and whole["value"] else None),
        units.energy(total),
        *[kwh(total)] * view.for_paper,
        "" if seconds is None else wording.duration(seconds),
        "" if calls is None else f"{calls:,}",
        units.power(energy["gpu" if gpu else "total"], seconds) if seconds else "",
        "time share"
        if gpu and known_by(energy["gpu"]) == "time share" and (value_of(energy["gpu"]) or 0)
        else word,
    ]


def kwh(figure: Figure | None) -> str:
    return wording.amount(scaled(figure, 1 / 3.6e6)["value"], ("", 1)).strip() if figure else "-"


def _grid(title: str, rows: list[list[str]], summary: Summary, view: View) -> list[Grid]:
    return [Grid([_header(title, summary, view), *rows], 1, 1, ["Calls"])] if rows else []


def _wanted(region: RegionEntry, view: View) -> bool:
    return not view.filter or matches(view.filter, region["path"][-1], region["display_name"])


def region_grid(summary: Summary, view: View) -> list[Grid]:
    regions = without_traced_kernels(summary)
    if view.show_all or view.flat:
        regions = [one for one in summary["regions"] if one["kind"] != PHASE_KIND]
    regions = told_apart(regions)
    regions = [one for one in (flattened(regions) if view.flat else regions) if _wanted(one, view)]
    least = 0 if view.filter else SMALL * (value_of(summary["energy"]["total"]) or summary["job"]["seconds"])
    rows = []
    for depth, group in ranked(regions, view, None if view.show_all else MOST_ROWS, least):
        energy, calls = summed([one["energy"] for one in group]), sum(one["calls"] for one in group)
        name = (
            f"({plural(len(group), 'smaller region')})" if group[1:] else group[0]["display_name"].lstrip(" ")
        )
        rows.append(
            region_row(
                "  " * depth + name, energy, None if group[1:] else group[0]["seconds"], calls, summary, view
            )
        )
    if rows and not view.filter:
        rows.append(region_row("(outside regions)", summary["outside_regions"], None, None, summary, view))
    return _grid("Region, without its children" if view.flat else "Region", rows, summary, view)


def phase_grid(summary: Summary, view: View) -> list[Grid]:
    phases = [one for one in summary["regions"] if one["kind"] == PHASE_KIND]
    rows = [
        region_row(one["display_name"], one["energy"], one["seconds"], one["calls"], summary, view)
        for one in sorted(phases, key=_order(view))
        if _wanted(one, view)
    ]
    if rows and len(phases) == len(summary["regions"]) and not view.filter:
        seconds = max(summary["job"]["seconds"] - sum(one["seconds"] for one in phases), 0)
        rows.append(
            region_row("(before the first phase)", summary["outside_regions"], seconds, None, summary, view)
        )
    return _grid("Phase", rows, summary, view)
