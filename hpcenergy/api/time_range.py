"""The options --from and --to."""

from __future__ import annotations

import re

from hpcenergy.analysis.amounts import duration
from hpcenergy.errors import Error
from hpcenergy.model.results.summary import Summary

_UNITS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def _seconds(given: float | str, option: str, length: float) -> float:
    text = given if isinstance(given, str) else f"{given:.9f}"
    found = re.fullmatch(r"(-?)(\d{1,12}\.?\d*|\.\d+) ?([a-z]*)", text.strip())
    if not found or found[3] not in _UNITS:
        raise Error(f"{option} {text!r} is not a time; give seconds, or a time such as 90s, 10m, 2h or -5m")
    seconds = float(found[2]) * _UNITS[found[3]]
    return length - seconds if found[1] else seconds


def time_range(
    begin: float | str | None, end: float | str | None, summary: Summary
) -> tuple[int, int] | None:
    """Return the span between two times, which count from the job's start or, if negative, from its end."""
    if begin is None and end is None:
        return None
    start = summary["job"]["begin_epoch_seconds"] or 0
    ends = (step["begin_epoch_seconds"] + step["seconds"] - start for step in summary["steps"])
    length = max([summary["job"]["seconds"], *ends])
    first = 0 if begin is None else max(_seconds(begin, "--from", length), 0)
    last = length if end is None else min(_seconds(end, "--to", length), length)
    if first >= last:
        raise Error(
            f"--from and --to leave no time of a job that lasted {duration(length)}; give a wider range"
        )
    return round((start + first) * 1e9), round((start + last) * 1e9)
