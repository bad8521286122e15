"""A list of jobs as sentences, tables and CSV."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import cast

from hpcenergy.analysis.comparison.jobs import FIELDS, PERIODS, groups_of
from hpcenergy.analysis.wording import joule_unit, number, plural
from hpcenergy.api.columns import Row, field, marks, with_range
from hpcenergy.model.results.jobs import JobGroup, JobRow, Jobs
from hpcenergy.render.text.cells import percent, ranged, rate_unit, shorten, value_of, written
from hpcenergy.render.text.compare_table import FOOTPRINT, gram_unit, kwh_unit
from hpcenergy.render.text.grids import ENERGY, TIME, Block, Column, Notes, Table, as_csv, as_json

_SAVING = Column(
    "Best saving", "best_saving", joule_unit, note="The best saving is that of a job's first finding."
)
#: A longer list is printed as several tables, so that it is never in memory whole.
_ROWS_AT_ONCE = 500
_ENERGY_FIELDS = [*with_range("joules"), "basis", "estimated_share", "kwh", *FOOTPRINT, "best_saving"]
_JOB_FIELDS = [
    *(
        "file",
        "date",
        "name",
        "user",
        "account",
        "program",
        "slurm_job_id",
        "nodes",
        "ranks",
        "gpus",
        "seconds",
    ),
    *(*_ENERGY_FIELDS, "per_kilojoule", "work_unit", "state", "is_partial"),
]


def lead(result: Jobs) -> list[str]:
    """Say how much energy the jobs used, and on what."""
    total, rows = result["total"], result["rows"]
    dates = [date[:10] for row in (*rows[:1], *rows[-1:]) if (date := row["date"])]
    if not total["jobs"]:
        return ["No job was found."]
    jobs = plural(total["jobs"], "job")
    if dates:
        jobs += f" on {dates[0]}" if dates[0] == dates[-1] else f" from {dates[0]} to {dates[-1]}"
    if not (kwh := total["kwh"]):
        return [f"The energy of {jobs} is unknown, as no sensor gave a reading."]
    sentences = [f"{jobs} used {ranged(kwh, kwh_unit(kwh['value'])).lstrip('~')}."]
    if share := total["estimated_share"]:
        part = "All" if share > 0.9995 else f"{share:.0%}" if 0.005 < share < 0.995 else percent(share)
        sentences.append(f"{part} of it is estimated.")
    is_part = any(one["code"] == "missing_factor" for one in result["warnings"])
    they = "Those with a factor" if is_part else "They"
    if facility := total["facility_kwh"]:
        sentences.append(f"{they} took {written(facility['value'], kwh_unit)} with the facility.")
    if grams := total["co2e_grams"]:
        sentences.append(f"{they} caused {written(grams['value'], gram_unit)} of CO2e.")
    if cost := total["cost"]:
        sentences.append(f"{they} cost {number(cost['value'])}.")
    first, *others = groups_of(result["rows"], ["program"])
    if others and (program := first["keys"]["program"]) and first["kwh"] and kwh["value"]:
        share = min(first["kwh"]["value"] / kwh["value"], 0.999)
        sentences.append(f"The most, {share:.1%}, went to {shorten(program, 40)}.")
    if not grams:
        sentences.append("--carbon adds the CO2e.")
    return [" ".join(sentences)]


def _efficiency(row: Row) -> str:
    rate = row["per_kilojoule"]
    return written(rate, rate_unit(row["work_unit"], "kJ", rate["value"])) if rate else "-"


def _words(heading: str, key: str) -> Column:
    return Column(heading, lambda row: shorten(row[key] or "-", 24), is_text=True)


def job_table(rows: Sequence[JobRow], title: str = "Jobs") -> Table:
    """Give a row for each job, without the columns that are empty in all."""
    columns = {
        "name": Column("Name", "name", is_text=True),
        "date": Column("Date", lambda row: (row["date"] or "-")[:16].replace("T", " "), is_text=True),
        "user": _words("User", "user"),
        "account": _words("Account", "account"),
        "program": _words("Program", "program"),
        "nodes": Column("Nodes", "nodes"),
        "gpus": Column("GPUs", "gpus"),
        "seconds": TIME,
        "joules": ENERGY,
        "per_kilojoule": Column("Efficiency", _efficiency),
        "state": Column(
            "State", lambda row: row["state"] + (", partial" if row["is_partial"] else ""), is_text=True
        ),
        "best_saving": _SAVING,
    }
    shown = [
        column for key, column in columns.items() if key == "joules" or any(row.get(key) for row in rows)
    ]
    spare = ["Account", "User", "Efficiency", "GPUs", "Nodes", _SAVING.heading]
    return Table(title, shown, cast("Sequence[Row]", rows), spare=spare, stands_alone=True)


def _amounts(heading: str, key: str, size: float = 1.0) -> Column:
    """Make a column of one unit, in which what is next to nothing has no row of zeros."""
    return Column(
        heading, lambda row: "<0.001" if 0 < (field(row, key) or 0) < size / 1000 else row[key], ("", size)
    )


def group_name(group: JobGroup) -> str:
    return ", ".join(
        value or ("(unknown)" if key in FIELDS else f"(no {key})") for key, value in group["keys"].items()
    )


def group_table(groups: Sequence[JobGroup], total: JobGroup) -> Table:
    by, whole = list(groups[0]["keys"]), value_of(total["joules"])
    rows: list[Row] = [{**one, "name": group_name(one) or "Total"} for one in (*groups, total)]
    unit, size = kwh_unit(value_of(total["kwh"]) or 0)
    columns = [
        Column(
            ", ".join(by).capitalize() if set(by) <= {*PERIODS, *FIELDS} else ", ".join(by),
            "name",
            is_text=True,
        ),
        Column("Jobs", "jobs"),
        _amounts("Node hours", "node_hours"),
        *([_amounts("GPU hours", "gpu_hours")] if total["gpu_hours"] else []),
        _amounts(unit, "kwh", size),
        Column(
            "Share", lambda row: percent(row["joules"]["value"] / whole if row["joules"] and whole else None)
        ),
        Column("Estimated", lambda row: percent(row["estimated_share"])),
    ]
    for key, (name, unit_of) in FOOTPRINT.items():
        if figure := total[key]:
            unit, size = unit_of(figure["value"])
            columns.append(_amounts(f"{name}, {unit}".strip(", "), key, size))
    columns += [_SAVING] if total["best_saving"] else []
    spare = ["Node hours", "GPU hours", _SAVING.heading]
    return Table(f"By {' and '.join(by)}", columns, rows, spare=spare, stands_alone=True)


def parts(result: Jobs) -> Iterator[Sequence[Block]]:
    """Give the groups if there are any, and else the jobs, some at a time. The totals come last."""
    tables = [group_table(result["groups"], result["total"])] if result["groups"] else []
    for first in range(0, 0 if tables else len(result["rows"]), _ROWS_AT_ONCE):
        yield from ([table] for table in tables)
        tables = [job_table(result["rows"][first : first + _ROWS_AT_ONCE])]
    warnings = Notes([one["message"] for one in result["warnings"]], is_list=True)
    yield [*tables, Notes(lead(result)), Notes([], is_legend=True), warnings]


def json_pieces(result: Jobs) -> Iterator[str]:
    """Write the JSON piece by piece, with a line for each job."""
    head, _, tail = as_json({**result, "rows": []}).partition('"rows": []')
    yield head + '"rows": ['
    for place, row in enumerate(result["rows"]):
        yield f"{',' if place else ''}\n    {json.dumps(row, allow_nan=False)}"
    yield f"\n  ]{tail}\n"


def csv(result: Jobs) -> str:
    if groups := result["groups"]:
        by = [key if key in (*PERIODS, *FIELDS, "tag") else f"tag_{key}" for key in groups[0]["keys"]]
        rows = (
            {**one, **dict(zip(by, one["keys"].values(), strict=True)), **marks(one["joules"])}
            for one in groups
        )
        return as_csv([*by, "jobs", "node_hours", "gpu_hours", *_ENERGY_FIELDS], rows)
    tags = sorted({f"tag_{key}" for row in result["rows"] for key in row["tags"]})
    rows = (
        {**row, **marks(row["joules"]), **{f"tag_{k}": v for k, v in row["tags"].items()}}
        for row in result["rows"]
    )
    return as_csv([*_JOB_FIELDS, *tags], rows)
