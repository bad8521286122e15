"""Many jobs, each counted once and added up: what ``hpcenergy jobs`` prints."""

from __future__ import annotations

import datetime
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Final, NamedTuple, cast

from hpcenergy.analysis.comparison.factors import programs_of
from hpcenergy.analysis.comparison.grouping import name_of
from hpcenergy.analysis.figures import add_figures, breakdown
from hpcenergy.analysis.summary.efficiency import footprint, with_efficiency
from hpcenergy.analysis.summary.share import headline
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.analysis.wording import all_of, plural, some_of
from hpcenergy.errors import Error
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.option_values import Factors
from hpcenergy.model.results import SCHEMA
from hpcenergy.model.results.figure import DOMAINS
from hpcenergy.model.results.jobs import Energy, JobGroup, JobRow, Jobs, LeftOut
from hpcenergy.model.results.summary import Summary

#: Nodes' clocks may differ by so much.
_SLACK_SECONDS = 2.0
_FIGURES: Final = "joules", "kwh", "facility_kwh", "co2e_grams", "cost", "best_saving"


class Entry(NamedTuple):
    """All that is kept of a job's summary. It is plain JSON, and small, as there may be very many."""

    #: What is the same in every copy of its file.
    run: str
    begin: float
    end: float
    slurm_job_id: str | None
    #: The first of its nodes or, if it is a script, all of them. Spaces part them.
    hosts: str
    #: Whether it was started inside another recording, or None if it does not say.
    is_nested: bool | None
    has_steps: bool
    #: The parts of its nodes that its energy lacks, one on each line.
    boundary: str
    #: JSON: the factors that it was recorded with, and then the values of its row.
    packed: str
    file: str = ""


class Rows(Sequence[JobRow]):
    """The rows of some entries, each made when it is asked for. The given factors outrank a job's own."""

    def __init__(self, entries: Sequence[Entry], site: Factors, given: Factors) -> None:
        self._entries, self._site, self._given = entries, site, given

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, place: Any) -> Any:
        entries = self._entries
        return list(map(self._row, entries[place])) if isinstance(place, slice) else self._row(entries[place])

    def _row(self, entry: Entry) -> JobRow:
        factors, *values = json.loads(entry.packed)
        row = cast(JobRow, dict(zip(JobRow.__annotations__, values, strict=True)))
        row["file"], row["name"] = entry.file, row["name"] or os.path.basename(entry.file).removesuffix(".h5")
        if entry.begin:
            row["date"] = datetime.datetime.fromtimestamp(entry.begin).astimezone().isoformat("T", "seconds")
        if own := footprint(breakdown({"total": row["joules"]}), self._site | factors | self._given, []):
            row["kwh"], row["facility_kwh"] = own["kwh"], own["facility_kwh"]
            row["co2e_grams"], row["cost"] = own["co2e_grams"], own["cost"]
        return cast(JobRow, {"file": entry.file, **row})


def _estimated_share(summary: Summary) -> float | None:
    energy, estimated = headline(summary), 0.0
    for domain in DOMAINS:
        if (part := energy[domain]) and part.get("basis", "measured") != "measured":
            # Some nodes may have a sensor where others have a model.
            own = [one["joules"] for one in summary["sensors"] if one["counted"] and one["domain"] == domain]
            modelled = sum(one["value"] for one in own if one.get("basis") == "estimated")
            whole = sum(one["value"] for one in own)
            estimated += part["value"] * (modelled / whole if part["basis"] == "mixed" and whole else 1)
    return min(estimated / total["value"], 1) if (total := energy["total"]) and total["value"] else None


def entry_of(summary: Summary, metadata: JobMetadata) -> Entry:
    job, ran, programs = summary["job"], summary["provenance"], programs_of(summary)
    efficiency, findings = with_efficiency(summary, None, None, None)["efficiency"], summary["findings"]
    row = JobRow(
        file="",
        date=None,
        name=job["label"] or (ran and ran["job_name"]) or "",
        user=ran["user"] if ran else None,
        account=ran["account"] if ran else None,
        program=programs[0][0] if programs else None,
        tags=job["tags"],
        slurm_job_id=summary["slurm"]["job_id"] if summary["slurm"] else None,
        nodes=job["nodes"],
        ranks=job["ranks"],
        gpus=job["gpus"],
        seconds=job["seconds"],
        joules=headline(summary)["total"],
        estimated_share=_estimated_share(summary),
        kwh=None,
        facility_kwh=None,
        co2e_grams=None,
        cost=None,
        per_kilojoule=efficiency["per_kilojoule"] if efficiency else None,
        work_unit=efficiency["unit"] if efficiency else None,
        state="completed" if job["succeeded"] else "failed" if job["complete"] else "incomplete",
        is_partial=any(one["code"] == "unmeasured" for one in summary["warnings"]),
        best_saving=findings[0]["saving"] if findings else None,
    )
    begin, is_script = job["begin_epoch_seconds"] or 0, metadata.get("launcher") == "none"
    end = max(
        [begin + job["seconds"], *(one["begin_epoch_seconds"] + one["seconds"] for one in summary["steps"])]
    )
    hosts = sorted({one["node"] for one in summary["sensors"]})
    values = [metadata.get("factors", {}), *map(row.get, JobRow.__annotations__)]
    return Entry(
        metadata.get("run") or f"{job['command']} {begin} {end} {hosts[:1]} {row['joules']}",
        begin,
        end,
        row["slurm_job_id"],
        " ".join(hosts if is_script else hosts[:1]),
        ran["is_nested"] if ran else None,
        summary["outside_steps"] is not None,
        "\n".join(summary["footprint"]["left_out"]) if summary["footprint"] else "",
        json.dumps(values, separators=(",", ":")),
    )


def _holds(outer: Entry, inner: Entry) -> bool:
    """Tell whether one recording has counted the energy of another recording."""
    is_during = outer.begin - _SLACK_SECONDS <= inner.begin and inner.end <= outer.end + _SLACK_SECONDS
    return (
        is_during
        and inner.end - inner.begin < outer.end - outer.begin
        # Where a file does not say, two jobs side by side must not pass for one inside the other.
        and (inner.is_nested or outer.has_steps)
        and (
            outer.slurm_job_id == inner.slurm_job_id
            if outer.slurm_job_id
            else set(inner.hosts.split()) <= set(outer.hosts.split())
        )
    )


def _once(entries: Sequence[Entry], left_out: list[LeftOut]) -> Iterator[Entry]:
    """Give each job once, in the order of their start."""
    kept: dict[str, Entry] = {}
    # A file that was merged while its job ran is only a part of it.
    for entry in sorted(entries, key=lambda one: one.begin - one.end):
        if (first := kept.setdefault(entry.run, entry)) is not entry:
            left_out.append(
                LeftOut(file=entry.file, code="copy", message=f"{entry.file} is a copy of {first.file}")
            )
    in_time = sorted(kept.values(), key=lambda one: one.begin)
    waiting, running = [one for one in reversed(in_time) if not one.is_nested], list[Entry]()
    for entry in in_time:
        while waiting and waiting[-1].begin - _SLACK_SECONDS <= entry.begin:
            running.append(waiting.pop())
        if entry.is_nested or (entry.is_nested is None and not entry.has_steps):
            running = [one for one in running if one.end + _SLACK_SECONDS >= entry.begin]
            if outer := next((one for one in running if _holds(one, entry)), None):
                message = f"{entry.file} is a part of {outer.file}"
                left_out.append(LeftOut(file=entry.file, code="inside", message=message))
                continue
        yield entry


def _week(date: str) -> str:
    year, week, _ = datetime.date.fromisoformat(date[:10]).isocalendar()
    return f"{year}-W{week:02}"


#: How each period is named, from a date.
PERIODS: dict[str, Callable[[str], str]] = {
    "day": lambda date: date[:10],
    "week": _week,
    "month": lambda date: date[:7],
    "year": lambda date: date[:4],
}
FIELDS = "program", "user", "account", "name", "state"


def key_of(row: JobRow, by: str) -> str | None:
    """Return a job's value for one --by: a period, a field, all its tags, or one tag."""
    if by in PERIODS:
        return row["date"] and PERIODS[by](row["date"])
    if by in FIELDS:
        return row[by]  # type: ignore[literal-required, no-any-return]
    return row["tags"].get(by, name_of(dict(sorted(row["tags"].items()))) or None if by == "tag" else None)


def _joules(one: JobRow | JobGroup) -> float:
    return one["joules"]["value"] if one["joules"] else 0.0


def _no_jobs(keys: dict[str, str | None]) -> JobGroup:
    unknown = dict.fromkeys(Energy.__annotations__)
    return cast(JobGroup, {"keys": keys, "jobs": 0, "node_hours": 0.0, "gpu_hours": 0.0, **unknown})


def _add(group: JobGroup, row: JobRow) -> None:
    estimated = sum(_joules(one) * (one["estimated_share"] or 0) for one in (group, row))
    group["jobs"] += 1
    group["node_hours"] += row["nodes"] * row["seconds"] / 3600
    group["gpu_hours"] += row["gpus"] * row["seconds"] / 3600
    for key in _FIGURES:
        if figure := row[key]:
            group[key] = add_figures([group[key], figure], skip_unknown=True)
    group["estimated_share"] = min(estimated / _joules(group), 1) if _joules(group) else None


def groups_of(rows: Iterable[JobRow], by: Sequence[str]) -> list[JobGroup]:
    """Add up the jobs of each kind. Periods are in the order of time, and the others by their energy."""
    groups: dict[tuple[str | None, ...], JobGroup] = {}
    for row in rows:
        if (keys := tuple(key_of(row, key) for key in by)) not in groups:
            groups[keys] = _no_jobs(dict(zip(by, keys, strict=True)))
        _add(groups[keys], row)
    return sorted(
        groups.values(),
        key=lambda one: ([one["keys"][key] or "" for key in by if key in PERIODS], -_joules(one)),
    )


_FACTORS = {
    "facility_kwh": ("facility's energy", "pue"),
    "co2e_grams": ("CO2e", "carbon"),
    "cost": ("cost", "price"),
}
_LEFT_OUT = {
    "unreadable": "Files that cannot be read are left out",
    "unmerged": "Recordings that were never merged are left out",
    "copy": "Copies count once",
    "inside": "Jobs inside another recording count there",
}


def jobs(
    entries: Sequence[Entry],
    left_out: list[LeftOut],
    by: Sequence[str],
    span: tuple[float, float],
    site: Factors,
    given: Factors,
) -> Jobs:
    """List the jobs that started in a span of time."""
    counted = [one for one in _once(entries, left_out) if span[0] <= one.begin < span[1]]
    rows, total, warnings = Rows(counted, site, given), _no_jobs({}), Warnings()
    known, tags = Counter[str](), set[str]()
    for row in rows:
        _add(total, row)
        known.update(key for key in _FIGURES if row[key])
        tags.update(row["tags"])
        if not row["joules"]:
            warnings.add("no_energy", "Some jobs have no reading of energy, and add none", row["file"])
        elif row["is_partial"]:
            warnings.add("unmeasured", "Some jobs lack hardware that could not be read", row["file"])
    choices = [*FIELDS, *PERIODS, "tag", *sorted(tags)]
    for key in (key for key in by if rows and key not in choices):
        raise Error(f"--by {key!r} is no field, period or tag of these jobs", f"give {some_of(choices, 16)}")
    for key, (name, option) in _FACTORS.items():
        if 0 < known[key] < known["joules"]:
            message = f"The {name} is that of only {known[key]:,} of {plural(known['joules'], 'job')}"
            warnings.add("missing_factor", message, advice=f"--{option} gives them all a factor.")
    for one in left_out:
        warnings.add(one["code"], _LEFT_OUT[one["code"]], one["file"])
    if lacking := list(dict.fromkeys(part for one in counted for part in one.boundary.splitlines())):
        warnings.add("boundary", f"The energy leaves out {all_of(lacking)}")
    groups = groups_of(rows, by) if by else []
    return Jobs(
        schema=SCHEMA, rows=rows, groups=groups, total=total, left_out=left_out, warnings=warnings.as_json()
    )
