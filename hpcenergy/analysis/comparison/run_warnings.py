"""Carrying the warnings of single runs into the tables that are made from them."""

from __future__ import annotations

import re
from collections.abc import Sequence

from hpcenergy.analysis.comparison.repeats import RunSummary, flaw
from hpcenergy.analysis.wording import some_of
from hpcenergy.model.results.figure import Message
from hpcenergy.model.results.summary import Summary

#: Every other warning is carried over, so that none of a new sensor can be forgotten.
_LEFT_TO_THE_SUMMARY = {
    # A comparison says these in its own words.
    *("estimated", "perturbed", "incomplete"),
    # These are about regions and kernels, whose figures carry their own marks.
    *("no_events", "kernels_only", "container", "old_kokkos", "no_mpi", "unbalanced", "limit", "unclosed"),
    *("binned", "unfenced", "not_fenced", "unresolved", "never_traced", "not_traced", "graph_capture"),
    *("few_replays", "not_replayed", "replay_failed", "replay_miss"),
}
#: What differs between the same warning of two runs: its places and its figures.
_PARTICULARS = re.compile(r"\(.*?\)|\d+|^\S+(?= has \d+ matches)")
#: A node's own meter has the ID HOST:node.
_OF_NODE_METER = re.compile(r"\(\S+:node[,)]")


def is_of_an_uncounted_meter(warning: Message, summary: Summary) -> bool:
    """Most virtual machines have a dead meter of the whole node, which scope job would not count anyway."""
    is_dead = warning["code"] == "dead_sensor" and summary["scope"] == "job"
    return is_dead and bool(_OF_NODE_METER.search(warning["message"]))


def _bears_on_totals(warning: Message, run: RunSummary) -> bool:
    return warning["code"] not in _LEFT_TO_THE_SUMMARY and not is_of_an_uncounted_meter(warning, run.summary)


def _carried(run: RunSummary) -> list[Message]:
    return [warning for warning in run.summary["warnings"] if _bears_on_totals(warning, run)]


def codes(runs: Sequence[RunSummary]) -> list[str]:
    """List the codes of the warnings that bear on these runs' totals."""
    return sorted({warning["code"] for run in runs for warning in _carried(run)})


def messages(given: Sequence[RunSummary], used: Sequence[RunSummary]) -> list[Message]:
    """Give each kind of warning once, in the words of the first run that has it, and name the others.

    Of the runs that are left out, only those whose sensors are the reason are heard.
    """
    kept = {id(run) for run in used}
    runs = [run for run in given if id(run) in kept or not flaw(run)]
    kinds: dict[tuple[str, str], dict[str, str]] = {}
    for run in runs:
        for warning in _carried(run):
            kind = warning["code"], _PARTICULARS.sub("", warning["message"])
            kinds.setdefault(kind, {}).setdefault(run.name, warning["message"])
    found = []
    for (code, _), texts in kinds.items():
        first, *others = texts
        also = f", and also in {some_of(others)}" if others else ""
        found.append(Message(code=code, message=f"In {first}{also}: {texts[first]}"))
    return found
