"""What the matches of --work-pattern add up to: they may be parts of the work, or a running count."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypedDict, cast

from hpcenergy.errors import Error

#: Fewer rises in a row may be parts of growing size.
_LEAST_RISES = 9
#: A count begins at zero if its first number is within so many of its mean steps.
_FIRST_STEPS = 1.5
_CHOOSE = "give --work-matches sum or last"


class Tally(TypedDict):
    """The amounts that were matched, however many. A run of them ends where the next is smaller."""

    #: How many there were.
    matches: int
    #: How many were larger than the one before.
    rises: int
    #: How many were smaller.
    falls: int
    #: The first.
    first: float
    #: The last.
    last: float
    #: Their sum.
    total: float
    #: The sum of each run's last.
    peaks: float
    #: The sum of each later run's first.
    restarts: float
    #: The last that an earlier job wrote to the same log, or 0.
    earlier: float
    #: Whether some were in the job's standard output or standard error.
    is_in_stream: bool
    #: In how many other files they were.
    files: int
    #: Whether such a file was overwritten or moved so soon that some may be unseen.
    has_gaps: bool


def empty_tally() -> Tally:
    counts = {"matches": 0, "rises": 0, "falls": 0, "files": 0, "is_in_stream": False, "has_gaps": False}
    amounts = dict.fromkeys(("first", "last", "total", "peaks", "restarts", "earlier"), 0.0)
    return cast(Tally, counts | amounts)


def add(tally: Tally, amounts: Iterable[float]) -> Tally:
    for amount in amounts:
        if not tally["matches"]:
            tally["first"] = tally["peaks"] = amount
        elif amount < tally["last"]:
            tally["falls"] += 1
            tally["peaks"] += amount
            tally["restarts"] += amount
        else:
            tally["rises"] += amount > tally["last"]
            tally["peaks"] += amount - tally["last"]
        tally["matches"] += 1
        tally["total"] += amount
        tally["last"] = amount
    return tally


def _running_count(tally: Tally) -> float:
    """Add up the runs of a count. Each must begin at zero, or the first where an earlier job stopped."""
    first, earlier = tally["first"], tally["earlier"]
    near = _FIRST_STEPS * (tally["peaks"] - first - tally["restarts"]) / tally["rises"]
    if tally["restarts"] <= near * tally["falls"]:
        if first <= near:
            return tally["peaks"]
        if 0 <= first - earlier <= near:
            return tally["peaks"] - earlier
    raise Error("--work-pattern matched a running count that does not begin at zero", "give --work")


def _work(tally: Tally, is_sum: bool | None, launches: Sequence[int], is_own: bool) -> float:
    count, rises, falls = tally["matches"], tally["rises"], tally["falls"]
    if is_sum is False:
        return tally["last"]
    if tally["is_in_stream"] and tally["files"] >= (max(len(launches), 1) if is_sum else 1):
        raise Error(
            "--work-pattern matched both in a file and in the job's output, which may repeat it",
            "name one log with --work-from",
        )
    if tally["has_gaps"]:
        raise Error("the job overwrote or moved a log as it was read", "give each launch a log of its own")
    if is_sum or count == 1:
        return tally["total"]
    if rises >= _LEAST_RISES * (count - rises):
        return _running_count(tally)
    if count > len(launches) and not rises and any(size > 1 and count % size == 0 for size in launches):
        raise Error(f"each rank may have printed its part or the whole work, in {count} matches", _CHOOSE)
    is_one_each = count <= max(len(launches), tally["files"])
    if (is_one_each and (falls or not rises)) or (is_own and not rises):
        return tally["total"]
    raise Error(f"the {count} matches of --work-pattern may be parts of the work or a running count", _CHOOSE)


def work_in(
    tallies: Sequence[Tally], is_sum: bool | None, launches: Sequence[int], is_own: bool = True
) -> float:
    """Return the work of one tally, or of one for each rank. Raise Error if it cannot be told.

    ``launches`` has each one's number of ranks. Unless ``is_own``, other jobs may have printed some lines.
    """
    if len(tallies) == 1:
        return _work(tallies[0], is_sum, launches, is_own)
    works = [_work(tally, is_sum, [1], is_own) for tally in tallies]
    if is_sum is None and len(set(works)) == 1:
        raise Error("each rank may have printed its part or the whole work", _CHOOSE)
    return works[0] if is_sum is False else sum(works)
