"""Results as JSON and CSV."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Iterable, Mapping, Sequence

from hpcenergy.model.results.figure import DOMAINS, Breakdown, Figure, Rate
from hpcenergy.model.results.summary import Summary
from hpcenergy.render.text.cells import printable


def as_json(result: Mapping[str, object]) -> str:
    return json.dumps(result, indent=2, allow_nan=False)


def spreadsheet_text(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    text = printable(text)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def as_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(
        [spreadsheet_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    return text.getvalue().removesuffix("\n")


def value_of(figure: Figure | Rate | None) -> float | None:
    return figure["value"] if figure else None


def bounds_of(figure: Figure | Rate | None) -> list[float | None]:
    """Return a figure's value, low and high as three cells, which are empty if it is unknown."""
    return [figure["value"], figure["low"], figure["high"]] if figure else [None] * 3


def marks_cells(figure: Figure | None) -> list[str | None]:
    """Return a figure's basis and resolution as two cells."""
    return [figure.get("basis"), figure.get("resolution")] if figure else [None] * 2


def _cells(seconds: float | None, energy: Breakdown, own: Breakdown | None) -> list[object]:
    total, gpu = energy["total"], energy["gpu"]
    return [
        seconds,
        *bounds_of(total),
        *marks_cells(total),
        total["value"] / seconds if total and seconds else None,
        value_of(own["total"]) if own else None,
        *(value_of(energy[domain]) for domain in DOMAINS),
        gpu.get("resolution") if gpu else None,
    ]


def summary_csv(summary: Summary) -> str:
    """Write one row for the job, one for each region, and one for what lies outside regions."""
    header = [
        *("path", "kind", "calls", "seconds", "joules", "joules_low", "joules_high", "basis", "resolution"),
        *("watts", "self_joules", *(f"{domain}_joules" for domain in DOMAINS), "gpu_resolution"),
        *("complete", "work", "work_unit", "work_region", "work_per_second", "work_per_kilojoule"),
        "warnings",
    ]
    job, outside, efficiency = summary["job"], summary["outside_regions"], summary["efficiency"]
    work: list[object] = [None] * 5
    if efficiency:
        work = [efficiency["work"], efficiency["unit"], efficiency["region"]]
        work += [value_of(efficiency["per_second"]), value_of(efficiency["per_kilojoule"])]
    rows = [["(job)", "job", None, *_cells(job["seconds"], summary["energy"], None), job["complete"], *work]]
    rows[0].append(" ".join(sorted({warning["code"] for warning in summary["warnings"]})))
    for region in summary["regions"]:
        cells = _cells(region["seconds"], region["energy"], region["self_energy"])
        rows.append(["/".join(region["path"]), region["kind"], region["calls"], *cells])
    rows.append(["(outside regions)", "outside", None, *_cells(None, outside, outside)])
    return as_csv(header, [row + [None] * (len(header) - len(row)) for row in rows])


def kernels_csv(summary: Summary) -> str:
    """Write the kernel table. It divides the same joules as the regions, so it is a table of its own."""
    header = [
        *("name", "kind", "region", "calls", "calls_estimated", "seconds", "seconds_low", "seconds_high"),
        *("share", "watts", "watts_low", "watts_high", "joules", "joules_low", "joules_high"),
        *("basis", "resolution", "joules_per_call", "power_capped"),
    ]
    rows = [
        [
            entry["name"],
            entry["kind"],
            "/".join(entry["region"]),
            entry["calls"],
            entry["calls_estimated"],
            *bounds_of(entry["seconds"]),
            entry["share"],
            *bounds_of(entry["watts"]),
            *bounds_of(entry["joules"]),
            *marks_cells(entry["joules"] or entry["seconds"]),
            value_of(entry["joules_per_call"]),
            entry["power_capped"],
        ]
        for entry in summary["kernels"]
    ]
    return as_csv(header, rows)
