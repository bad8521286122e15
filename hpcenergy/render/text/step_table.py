"""The table of a job's steps."""

from __future__ import annotations

from hpcenergy.analysis.figures import add_figures
from hpcenergy.analysis.wording import plural
from hpcenergy.model.results.figure import Figure
from hpcenergy.model.results.summary import Summary
from hpcenergy.render.text.cells import WIDTH, columns, marked, number, shorten


def has_steps(summary: Summary) -> bool:
    """Tell whether the steps say more than the job's own figures do."""
    is_more = summary["outside_steps"] is not None and summary["scope"] != "node"
    return len(summary["steps"]) > 1 or is_more


def step_rows(summary: Summary, most: int | None) -> tuple[list[list[str]], list[Figure | None]]:
    """Return the header, the largest steps in their order, and rows for the others and for what is in none.

    The rows' energies are returned too.
    """
    steps, outside = summary["steps"], summary["outside_steps"]
    by_size = sorted(
        range(len(steps)), key=lambda n: -(joules["value"] if (joules := steps[n]["joules"]) else 0)
    )
    most = len(steps) if most is None or len(steps) <= most + 1 else most
    rows, figures = [["Step", "Nodes", "Ranks", "GPUs", "Seconds", "Watts ", "Joules "]], []
    for step in (steps[n] for n in sorted(by_size[:most])):
        counts = [str(count) for count in (step["nodes"], step["ranks"], step["gpus"])]
        cells = [marked(step["joules"], divisor, 4) for divisor in (step["seconds"], 1.0)]
        rows.append([step["program"], *counts, number(step["seconds"]), *cells])
        figures.append(step["joules"])
    if others := [steps[n]["joules"] for n in by_size[most:]]:
        figures.append(add_figures(others, skip_unknown=True))
        rows.append([f"({plural(len(others), 'smaller step')})", *[""] * 5, marked(figures[-1], digits=4)])
    if outside and (outside["seconds"] or outside["joules"]):
        name = "(the script itself)" if summary["scope"] == "job" else "(between and outside steps)"
        figures.append(outside["joules"])
        rows.append([name, "", "", "", number(outside["seconds"]), "", marked(figures[-1], digits=4)])
    return rows, figures


def step_lines(summary: Summary, most: int | None) -> tuple[list[str], list[Figure | None]]:
    """Write the table, if it is worth having, and return its figures too."""
    if not has_steps(summary):
        return [], []
    rows, figures = step_rows(summary, most)
    cells = columns([row[1:] for row in rows], left=0)
    room = WIDTH - max(map(len, cells)) - 2
    return columns(
        [[shorten(row[0], room), cell] for row, cell in zip(rows, cells, strict=True)], left=2
    ), figures
