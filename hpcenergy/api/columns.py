"""Results as columns, which ``pandas.DataFrame`` takes as they are. An unknown number is NaN."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcenergy.analysis.comparison.repeats import RunSummary
from hpcenergy.analysis.node.measured import MeasuredNode
from hpcenergy.model.results.figure import DOMAINS, Breakdown, Figure, Rate
from hpcenergy.model.results.summary import Summary

Columns = dict[str, NDArray[Any]]
_Row = dict[str, object]


def _value(figure: Figure | Rate | None) -> float:
    return figure["value"] if figure else math.nan


def _joules(figure: Figure | None) -> _Row:
    low, high = (figure["low"], figure["high"]) if figure else (math.nan, math.nan)
    return {
        "joules": _value(figure),
        "joules_low": low,
        "joules_high": high,
        "basis": figure and figure.get("basis"),
    }


def _energy(energy: Breakdown, seconds: float) -> _Row:
    watts = _value(energy["total"]) / seconds if seconds else math.nan
    parts = {f"{domain}_joules": _value(energy[domain]) for domain in DOMAINS}
    return {"seconds": seconds, **_joules(energy["total"]), "watts": watts, **parts}


def run_rows(summary: Summary) -> Iterator[_Row]:
    job, efficiency, footprint = summary["job"], summary["efficiency"], summary["footprint"]
    yield {
        **{key: job[key] for key in ("command", "nodes", "ranks", "gpus", "complete", "exit_code")},
        **_energy(summary["energy"], job["seconds"]),
        **{
            key: _value(footprint and footprint[key]) for key in ("kwh", "facility_kwh", "co2e_grams", "cost")
        },
        "work": efficiency["work"] if efficiency else math.nan,
        "work_unit": efficiency and efficiency["unit"],
        **{key: _value(efficiency and efficiency[key]) for key in ("per_second", "per_kilojoule")},
        "warnings": " ".join(sorted({one["code"] for one in summary["warnings"]})),
    }


def region_rows(summary: Summary) -> Iterator[_Row]:
    for one in summary["regions"]:
        total = one["energy"]["total"]
        yield {
            "path": "/".join(one["path"]),
            "name": one["display_name"],
            "kind": one["kind"],
            "calls": one["calls"],
            **_energy(one["energy"], one["seconds"]),
            "self_joules": _value(one["self_energy"]["total"]),
            "resolution": total and total.get("resolution"),
        }


def kernel_rows(summary: Summary) -> Iterator[_Row]:
    for one in summary["kernels"]:
        yield {
            "full_name": one["name"],
            "name": one["display_name"],
            "kind": one["kind"],
            **{key: math.nan if one[key] is None else one[key] for key in ("calls", "share")},
            **{key: _value(one[key]) for key in ("seconds", "watts", "joules_per_call")},
            **_joules(one["joules"]),
            "resolution": one["joules"] and one["joules"].get("resolution"),
        }


def _keys(runs: Sequence[RunSummary]) -> list[_Row]:
    """Give each run what its rows are joined on. A tag is a column of numbers if all its values are."""
    rows: list[_Row] = [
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


def table(runs: Sequence[RunSummary], rows_of: Any, least: Sequence[str] = ()) -> Columns:
    """Make columns of each run's rows. With no rows, there are still the keys and ``least``."""
    keys = _keys(runs)
    rows = [key | row for key, run in zip(keys, runs, strict=True) for row in rows_of(run.summary)]
    return {name: _array([row[name] for row in rows]) for name in (rows[0] if rows else [*keys[0], *least])}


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
