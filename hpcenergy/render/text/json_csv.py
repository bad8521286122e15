"""Results as JSON and CSV."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Iterable, Sequence
from typing import Any

from hpcenergy.analysis.node.result import DOMAINS
from hpcenergy.analysis.summary.build import Summary
from hpcenergy.render.text.cells import printable


def as_json(result: dict[str, Any]) -> str:
    return json.dumps(result, indent=2, allow_nan=False)


def spreadsheet_text(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula. A leading apostrophe keeps it text."""
    text = printable(text)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def as_csv(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(
        [spreadsheet_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    return text.getvalue().removesuffix("\n")


def _cells(seconds: float | None, energy: dict[str, Any], own: dict[str, Any] | None) -> list[Any]:
    total = energy["total"] or {}
    return [
        seconds,
        *(total.get(key) for key in ("value", "low", "high", "basis", "resolution")),
        total["value"] / seconds if total and seconds else None,
        own and own["total"] and own["total"]["value"],
        *(energy[domain] and energy[domain]["value"] for domain in DOMAINS),
        energy["gpu"] and energy["gpu"].get("resolution"),
    ]


def summary_csv(summary: Summary) -> str:
    """One row for the job, one for each region, and one for what lies outside regions."""
    header = [
        *("path", "kind", "calls", "seconds", "joules", "joules_low", "joules_high", "basis", "resolution"),
        *("watts", "self_joules", *(f"{domain}_joules" for domain in DOMAINS), "gpu_resolution"),
        *("complete", "work", "work_unit", "work_region", "work_per_second", "work_per_kilojoule"),
    ]
    job, outside, efficiency = summary["job"], summary["outside_regions"], summary["efficiency"] or {}
    work = [efficiency.get(key) for key in ("work", "unit", "region")]
    work += [efficiency[key]["value"] if efficiency else None for key in ("per_second", "per_kilojoule")]
    rows = [["(job)", "job", None, *_cells(job["seconds"], summary["energy"], None), job["complete"], *work]]
    for region in summary["regions"]:
        cells = _cells(region["seconds"], region["energy"], region["self_energy"])
        rows.append(["/".join(region["path"]), region["kind"], region["calls"], *cells])
    rows.append(["(outside regions)", "outside", None, *_cells(None, outside, outside)])
    return as_csv(header, [row + [None] * (len(header) - len(row)) for row in rows])
