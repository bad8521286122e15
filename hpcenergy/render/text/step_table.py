"""The table of a job's steps."""

from __future__ import annotations

from hpcenergy.analysis import wording
from hpcenergy.analysis.figures import add_figures
from hpcenergy.analysis.wording import plural
from hpcenergy.model.results.figure import Figure
from hpcenergy.model.results.summary import Summary
from hpcenergy.render.text import units
from hpcenergy.render.text.grids import Grid
from hpcenergy.render.text.json_csv import value_of
from hpcenergy.render.text.known_by import HEADING, known_by


def has_steps(summary: Summary) -> bool:
    """Tell whether the steps say more than the job's own figures do."""
    is_more = summary["outside_steps"] is not None and summary["scope"] != "node"
    return len(summary["steps"]) > 1 or is_more


def step_grid(summary: Summary, most: int | None) -> list[Grid]:
    """Give the largest steps in order of time, and rows for the others and for what is in none."""
    if not has_steps(summary):
        return []
    steps, outside, whole = summary["steps"], summary["outside_steps"], value_of(summary["energy"]["total"])

    def row(name: str, joules: Figure | None, seconds: float | None, *size: int) -> list[str]:
        share = units.percent(joules["value"] / whole if joules and whole else None)
        time = "" if seconds is None else wording.duration(seconds)
        power = units.power(joules, seconds) if size and seconds else ""
        return [
            name,
            share,
            units.energy(joules),
            time,
            power,
            *(map(str, size) if size else [""] * 3),
            known_by(joules),
        ]

    by_size = sorted(range(len(steps)), key=lambda n: -(value_of(steps[n]["joules"]) or 0))
    most = len(steps) if most is None or len(steps) <= most + 1 else most
    rows = [["Step", "Share", "Energy", "Time", "Power", "Nodes", "Ranks", "GPUs", HEADING]]
    for one in (steps[n] for n in sorted(by_size[:most])):
        rows.append(
            row(one["program"], one["joules"], one["seconds"], one["nodes"], one["ranks"], one["gpus"])
        )
    if others := [steps[n]["joules"] for n in by_size[most:]]:
        rows.append(
            row(f"({plural(len(others), 'smaller step')})", add_figures(others, skip_unknown=True), None)
        )
    if outside and (outside["seconds"] or outside["joules"]):
        name = "(the script itself)" if summary["scope"] == "job" else "(between and outside steps)"
        rows.append(row(name, outside["joules"], outside["seconds"]))
    return [Grid(rows, 1, 1, ["GPUs", "Nodes"])]
