"""A summary's rows, from which every table is made, and those rows as columns for ``pandas.DataFrame``.

A row is a dict. A figure in it keeps its range and its marks, and None is unknown. Rows of all kinds use the
same keys for the same things: name, share, joules, seconds, calls and watts.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from hpcenergy.analysis.comparison.repeats import RunSummary
from hpcenergy.analysis.figures import scaled
from hpcenergy.analysis.node.measured import MeasuredNode
from hpcenergy.analysis.summary.efficiency import has_mean_power
from hpcenergy.model.results.figure import DOMAINS, Breakdown, Figure
from hpcenergy.model.results.summary import CodeEntry, RegionEntry, Summary

Row = dict[str, Any]
Columns = dict[str, NDArray[Any]]


def with_range(*keys: str) -> list[str]:
    """Name the three fields of each of these figures."""
    return [key + end for key in keys for end in ("", "_low", "_high")]


def field(row: Row, name: str) -> Any:
    """Return a key's plain value, or None. ``KEY_low`` and ``KEY_high`` are the ends of its range."""
    if name in row:
        return row[name]["value"] if isinstance(row[name], dict) else row[name]
    key, _, end = name.rpartition("_")
    return row[key][end] if row.get(key) and end in ("low", "high") else None


def marks(figure: Figure | None) -> Row:
    return {key: figure and figure.get(key) for key in ("basis", "resolution")}


def mean_power(joules: Figure | None, seconds: float | None) -> Figure | None:
    return scaled(joules, 1 / seconds) if joules and seconds else None


def energy_row(name: str, joules: Figure | None, seconds: float | None, summary: Summary) -> Row:
    """Make the row of any part of a job's energy. Without seconds, it has no time and no power."""
    total = summary["energy"]["total"]
    share = joules["value"] / total["value"] if joules and total and total["value"] else None
    timed = {} if seconds is None else {"seconds": seconds, "watts": mean_power(joules, seconds)}
    return {"name": name, "share": share, "joules": joules, **marks(joules), **timed}


def breakdown_row(name: str, energy: Breakdown, seconds: float | None, summary: Summary) -> Row:
    """Make a row that also has each part's energy. Its ``whole`` is the figure that it is a part of."""
    return {
        **energy_row(name, energy["total"], seconds, summary),
        **{f"{domain}_joules": energy[domain] for domain in DOMAINS},
        **({"gpu_watts": mean_power(energy["gpu"], seconds)} if seconds else {}),
        "gpu_resolution": marks(energy["gpu"])["resolution"],
        "whole": summary["energy"]["total"],
    }


def job_row(summary: Summary) -> Row:
    job, efficiency, footprint = summary["job"], summary["efficiency"], summary["footprint"]
    return {
        **breakdown_row("(job)", summary["energy"], job["seconds"], summary),
        **{key: job[key] for key in ("command", "nodes", "ranks", "gpus", "complete", "exit_code")},
        **{key: footprint and footprint[key] for key in ("kwh", "facility_kwh", "co2e_grams", "cost")},
        **{key: efficiency and efficiency[key] for key in ("work", "per_second", "per_kilojoule")},
        "job_share_joules": summary["job_share"] and summary["job_share"]["total"],
        "work_unit": efficiency and efficiency["unit"],
        "work_region": efficiency and efficiency["region"],
        "warnings": " ".join(sorted({one["code"] for one in summary["warnings"]})),
    }


def region_row(region: RegionEntry, summary: Summary) -> Row:
    row = breakdown_row(region["display_name"], region["energy"], region["seconds"], summary)
    return {
        **row,
        "watts": row["watts"] if has_mean_power(region) else None,
        **{key: region[key] for key in ("kind", "calls", "gpu_seconds")},
        "full_name": region["path"][-1],
        "path": "/".join(region["path"]),
        "self_joules": region["self_energy"]["total"],
    }


def region_rows(summary: Summary) -> list[Row]:
    return [region_row(region, summary) for region in summary["regions"]]


def kernel_rows(summary: Summary) -> list[Row]:
    return [
        {
            **kernel,
            **marks(kernel["joules"]),
            "name": kernel["display_name"],
            "full_name": kernel["name"],
            "region": "/".join(kernel["region"]),
            "whole": summary["energy"]["gpu"],
        }
        for kernel in summary["kernels"]
    ]


#: The summary's list for each value of --by.
CODE_LISTS: dict[str, Literal["functions", "lines", "libraries"]] = {
    "function": "functions",
    "line": "lines",
    "library": "libraries",
}


def code_row(entry: CodeEntry, summary: Summary) -> Row:
    return {
        **entry,
        **breakdown_row(entry["display_name"], entry["energy"], None, summary),
        "full_name": entry["name"],
        "source_file": entry["file"],
        "self_joules": entry["self_energy"]["total"],
        "charged_joules": entry["charged_energy"]["total"],
    }


def code_rows(summary: Summary, by: str) -> list[Row]:
    rows = [code_row(entry, summary) for entry in summary[CODE_LISTS[by]]]
    return [{key: value for key, value in row.items() if key != "file"} for row in rows]


PART_FIELDS = [f"{domain}_joules" for domain in DOMAINS]
_ENERGY_FIELDS = ["seconds", *with_range("joules"), "basis", "watts", *PART_FIELDS]
CODE_FIELDS = [
    *("full_name", "name", "library", "source_file", "line", "samples", "running_seconds", "blocked_seconds"),
    *(*with_range("joules", "self_joules"), "charged_joules", "basis", "resolution", *PART_FIELDS),
]
#: Each of the tables for Python: its rows, and its fields.
_TABLES: dict[str, tuple[Callable[[Summary], list[Row]], list[str]]] = {
    "runs": (
        lambda summary: [job_row(summary)],
        [
            *("command", "nodes", "ranks", "gpus", "complete", "exit_code", *_ENERGY_FIELDS),
            *("kwh", "facility_kwh", "co2e_grams", "cost"),
            *("work", "work_unit", "per_second", "per_kilojoule", "warnings", "job_share_joules"),
        ],
    ),
    "regions": (region_rows, ["path", "name", "kind", "calls", *_ENERGY_FIELDS, "self_joules", "resolution"]),
    "kernels": (
        kernel_rows,
        [
            *("full_name", "name", "kind", "calls", "share", "seconds", "watts", "joules_per_call"),
            *(*with_range("joules"), "basis", "resolution"),
        ],
    ),
    **{name: (partial(code_rows, by=by), CODE_FIELDS) for by, name in CODE_LISTS.items()},
}
#: If unknown, these are None. Any other field is then NaN.
_NOT_NUMBERS = {"exit_code", "basis", "resolution", "work_unit", "source_file"}


def _keys(runs: Sequence[RunSummary]) -> list[Row]:
    """Give each run what its rows are joined on. A tag is a column of numbers if all its values are."""
    rows: list[Row] = [
        {
            "file": name,
            "label": summary["job"]["label"],
            "slurm_job_id": summary["slurm"] and summary["slurm"]["job_id"],
        }
        for name, summary, *_ in runs
    ]
    for key in dict.fromkeys(key for run in runs for key in run.summary["job"]["tags"]):
        values: list[Any] = [run.summary["job"]["tags"].get(key) for run in runs]
        with contextlib.suppress(ValueError):
            values = [math.nan if value is None else float(value) for value in values]
        for row, value in zip(rows, values, strict=True):
            row[f"tag_{key}"] = value
    return rows


def _array(values: list[object]) -> NDArray[Any]:
    return np.array(values, None if all(isinstance(value, int | float) for value in values) else object)


def table(runs: Sequence[RunSummary], kind: str) -> Columns:
    """Make the columns of one of the ``_TABLES`` for these runs."""
    keys, (rows_of, names) = _keys(runs), _TABLES[kind]
    rows = [key | row for key, run in zip(keys, runs, strict=True) for row in rows_of(run.summary)]
    columns = {name: _array([row[name] for row in rows]) for name in keys[0]}
    for name in names:
        unknown, values = None if name in _NOT_NUMBERS else math.nan, (field(row, name) for row in rows)
        columns[name] = _array([unknown if value is None else value for value in values])
    return columns


def power(nodes: Iterable[MeasuredNode], run: RunSummary, step_seconds: float | None) -> Columns:
    """Tabulate each counted part's watts, so that watts times seconds sum to the job's energy."""
    origin_ns = round((run.summary["job"]["begin_epoch_seconds"] or 0) * 1e9)
    pieces: list[Columns] = []
    for energy in (energy for node in nodes for energy in node.stretches()):
        offset = (energy.origin_ns - origin_ns) / 1e9
        for one in energy.contributions:
            for begin, end in energy.seconds(one.spans):
                knots = one.curve.seconds
                if step_seconds:
                    knots = (
                        np.arange((begin + offset) // step_seconds, (end + offset) / step_seconds)
                        * step_seconds
                        - offset
                    )
                knots = np.unique(np.append(knots, [begin, end]).clip(begin, end))
                is_filled = np.diff(one.curve.unread_up_to(knots)) > np.diff(knots) / 2
                texts = {"node": energy.node.host, "sensor": one.meter.id, "domain": one.domain}
                basis = "measured" if one.curve.bases == {"measured"} else "estimated"
                pieces.append(
                    {
                        **{name: np.full(len(knots) - 1, text, object) for name, text in texts.items()},
                        "begin_seconds": knots[:-1] + offset,
                        "seconds": np.diff(knots),
                        "watts": np.diff(one.curve.at(knots)[0]) / np.diff(knots),
                        "basis": np.array([basis, "filled in"], object)[is_filled.astype(int)],
                    }
                )
    names = ["node", "sensor", "domain", "begin_seconds", "seconds", "watts", "basis"]
    found = {name: np.concatenate([piece[name] for piece in pieces] or [np.zeros(0)]) for name in names}
    return {
        key: _array([value]).repeat(len(found["watts"])) for key, value in _keys([run])[0].items()
    } | found
