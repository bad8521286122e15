"""The tables of a job's regions and phases, ranked by what they cost."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from hpcenergy.analysis.figures import add_figures
from hpcenergy.analysis.summary.efficiency import matches
from hpcenergy.analysis.wording import duration, joule_unit, watt_unit
from hpcenergy.api.columns import Row, breakdown_row, region_row
from hpcenergy.model.recording import KOKKOS_WORK_KINDS, PHASE_KIND
from hpcenergy.model.results.figure import BREAKDOWN_KEYS, Breakdown
from hpcenergy.model.results.summary import RegionEntry, Summary
from hpcenergy.render.text.cells import value_of
from hpcenergy.render.text.grids import (
    CALLS,
    ENERGY,
    KNOWN_BY,
    POWER,
    SHARE,
    TIME,
    Column,
    Table,
    folded,
    name_column,
)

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
    #: A limit on a table's rows that holds even with ``show_all``.
    most_rows: int | None = None
    #: The value of --by.
    by: str | None = None

    @property
    def most(self) -> int | None:
        return self.most_rows or (None if self.show_all else MOST_ROWS)

    def wants(self, *names: str) -> bool:
        return not self.filter or matches(self.filter, *names)

    def sort_key(self, joules: float, seconds: float, calls: int, name: str) -> Any:
        watts = joules / seconds if seconds else 0
        keys = {
            "energy": -joules,
            "time": -seconds,
            "calls": -calls,
            "power": -watts,
            "name": name.casefold(),
        }
        return keys[self.sort]

    def energy_columns(self) -> list[Column]:
        return [SHARE, ENERGY, Column("kWh", "joules", ("", 3.6e6))] if self.for_paper else [SHARE, ENERGY]


def region_weight(region: RegionEntry) -> float:
    total = region["energy"]["total"]
    return float(total["value"] if total else region["seconds"])


def _in_order(regions: list[RegionEntry], view: View) -> list[RegionEntry]:
    def key(one: RegionEntry) -> Any:
        # The table's power is the GPU's, if there is one.
        gpu = one["energy"]["gpu"] if view.sort == "power" else None
        joules = gpu["value"] if gpu else region_weight(one)
        return view.sort_key(joules, one["seconds"], one["calls"], one["display_name"])

    return sorted(regions, key=key)


def _summed(breakdowns: list[Breakdown]) -> Breakdown:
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
            "energy": _summed([one["self_energy"] for one in own]) if own[1:] else own[0]["self_energy"],
        }
        for (name, _), own in by_name.items()
    ]


def _ranked(regions: list[RegionEntry], view: View, least: float) -> Iterator[tuple[int, list[RegionEntry]]]:
    """Go through a tree depth first, with each row's depth. Folded regions share a row."""
    # No child outweighs its parent, and comes before it in a tie, so the tree stays whole.
    heaviest = sorted(regions, key=lambda one: -region_weight(one))[: view.most]
    shown = {id(one) for one in heaviest if region_weight(one) >= least}
    children: dict[int, list[RegionEntry]] = {}
    above: list[RegionEntry] = []
    for region in regions:
        while above and region["path"][:-1][: len(above[-1]["path"])] != above[-1]["path"]:
            above.pop()
        children.setdefault(id(above[-1]) if above else 0, []).append(region)
        above.append(region)

    def rows(parent: int, depth: int) -> Iterator[tuple[int, list[RegionEntry]]]:
        own = _in_order(children.get(parent, []), view)
        small = [one for one in own if id(one) not in shown]
        for region in (one for one in own if id(one) in shown or len(small) == 1):
            yield depth, [region]
            yield from rows(id(region), depth + 1) if id(region) in shown else ()
        if len(small) > 1:
            yield depth, small

    return rows(0, 0)


def _is_kernel_elsewhere(region: RegionEntry, summary: Summary) -> bool:
    """Tell whether a region is in the table of kernels, or is a tiny Kokkos kernel on the host."""
    if not summary["kernels"] or region["kind"] not in KOKKOS_WORK_KINDS:
        return False
    return region["gpu_seconds"] != 0 or region["seconds"] <= _TRIFLE * summary["job"]["seconds"]


def _waits_for_the_gpu(row: Row) -> bool:
    """Tell whether a row is timed on the GPU, though most of its energy is the host's."""
    gpu, total = value_of(row.get("gpu_joules")), value_of(row["joules"])
    return bool(row.get("gpu_seconds") and gpu is not None and total and gpu < total / 2)


def _table(title: str, heading: str, rows: list[Row], summary: Summary, view: View) -> list[Table]:
    """Put rows under their columns. The energy and the time that a power rests on are among those."""
    columns, spare, notes = (
        [name_column(heading), *view.energy_columns()],
        ["Own energy", "GPU energy", "Calls"],
        [],
    )
    if any(row.get("depth") for row in rows):
        columns.append(Column("Own energy", "self_joules", joule_unit))
    columns += [TIME, CALLS]
    gpu, total = summary["energy"]["gpu"], summary["energy"]["total"]
    if value_of(gpu) not in (None, value_of(total)):
        columns.append(Column("GPU energy", "gpu_joules", joule_unit))
    columns += [Column("GPU power", "gpu_watts", watt_unit) if gpu else POWER, KNOWN_BY]
    if any(map(_waits_for_the_gpu, rows)):
        spare = ["Own energy", "Calls", "Share"]
        notes.append(
            "GPU power is GPU energy divided by time. A region that launched traced kernels is timed on the "
            "GPU, but its energy also has what the host drew while it waited there."
        )
    if summary["job"]["ranks"] > 1:
        notes.append(
            f"A {title[:-1].lower()}'s calls and energy are sums over ranks, and its time is their mean."
        )
    return [Table(title, columns, rows, notes, spare)] if rows else []


def region_table(summary: Summary, view: View) -> list[Table]:
    regions = [one for one in summary["regions"] if one["kind"] != PHASE_KIND]
    if not (view.show_all or view.flat):
        regions = [one for one in regions if not _is_kernel_elsewhere(one, summary)]
    regions = flattened(told_apart(regions)) if view.flat else told_apart(regions)
    regions = [one for one in regions if view.wants(one["path"][-1], one["display_name"])]
    whole = value_of(summary["energy"]["total"]) or summary["job"]["seconds"]
    rows = []
    for depth, group in _ranked(regions, view, 0 if view.filter or view.show_all else SMALL * whole):
        own = [region_row(one, summary) for one in group]
        least, most = duration(group[0]["seconds_min"]), duration(group[0]["seconds_max"])
        own[0]["seconds_range"] = f"{least} to {most}" if least != most else ""
        rows.append((folded(own, "region") if own[1:] else own[0]) | {"depth": depth})
    if rows and not view.filter:
        rows.append(breakdown_row("(outside regions)", summary["outside_regions"], None, summary))
    return _table("Regions", "Region, without its children" if view.flat else "Region", rows, summary, view)


def phase_table(summary: Summary, view: View) -> list[Table]:
    phases = _in_order([one for one in summary["regions"] if one["kind"] == PHASE_KIND], view)
    rows = [region_row(one, summary) for one in phases if view.wants(one["path"][-1], one["display_name"])]
    if rows and len(phases) == len(summary["regions"]) and not view.filter:
        seconds = max(summary["job"]["seconds"] - sum(one["seconds"] for one in phases), 0)
        rows.append(breakdown_row("(before the first phase)", summary["outside_regions"], seconds, summary))
    return _table("Phases", "Phase", rows, summary, view)
