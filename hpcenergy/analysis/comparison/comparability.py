"""Warnings that come with runs which are set side by side."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Literal

from hpcenergy.analysis.comparison.repeats import RunSummary, flaw, is_partial, unit_of, work_of
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.analysis.wording import some_of
from hpcenergy.model.results.figure import DOMAINS, Message
from hpcenergy.model.results.summary import Summary

#: Every other warning is carried over, so that none of a new sensor can be forgotten.
_LEFT_TO_THE_SUMMARY = {
    # A comparison says these in its own words.
    *("estimated", "perturbed", "incomplete"),
    # These are about regions and kernels, whose figures carry their own marks.
    *("no_events", "kernels_only", "container", "old_kokkos", "no_mpi", "unbalanced", "limit", "unclosed"),
    *("binned", "unfenced", "unresolved", "never_traced", "not_traced", "graph_capture"),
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

    Of the runs that are left out, only those that were left out for their sensors give warnings.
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


#: Amounts of work within this factor are the same work.
SAME_WORK = 1.001
#: A GPU's boost clock moves by this factor with its temperature.
_SAME_CLOCK = 1.03

_FLAWS = {
    "failed": "Runs that failed",
    "incomplete": "Incomplete runs",
    "perturbed": "Perturbed runs, whose kernels were spaced out,",
    "replayed": "Perturbed runs, whose kernels were replayed,",
}


def _differ(
    warnings: Warnings, code: str, what: str, runs: Sequence[RunSummary], trait: Callable[[RunSummary], str]
) -> None:
    examples: dict[str, str] = {}
    for run in runs:
        examples.setdefault(trait(run), run.name)
    if len(examples) > 1:
        kinds = [f"{kind} in {name}" for kind, name in examples.items()]
        warnings.add(code, f"Runs differ in {what}: {some_of(kinds)}")


def _basis(run: RunSummary) -> str:
    total = run.summary["energy"]["total"]
    return total["basis"] if total else "unknown"


def _hardware(run: RunSummary) -> str:
    return " + ".join(run.summary["job"]["hardware"]) or "unknown"


def _parts(run: RunSummary) -> str:
    return " + ".join(part for part in DOMAINS if run.summary["energy"][part]) or "none"


def _work(run: RunSummary) -> str:
    return f"{work_of(run):.6g} {unit_of(run)}" if work_of(run) else "none given"


def check_runs(warnings: Warnings, given: Sequence[RunSummary], used: Sequence[RunSummary]) -> None:
    """Warn of flawed runs, of estimates, and of runs that count energy in different ways."""
    kept = {id(run) for run in used}
    for run in given:
        if code := flaw(run):
            fate = (
                "are shown as there are no others, and get no verdict" if id(run) in kept else "are left out"
            )
            kind = "replayed" if code == "perturbed" and run.summary["replay"] else code
            warnings.add(code, f"{_FLAWS[kind]} {fate}", run.name)
        elif is_partial(run):
            fate = "get no verdict on energy" if id(run) in kept else "are left out"
            warnings.add("unmeasured", f"Runs whose energy is only partly measured {fate}", run.name)
    for run in used:
        if not run.summary["energy"]["total"]:
            warnings.add("no_energy", "Some runs have no reading of energy, and give only time", run.name)
    if {"estimated", "mixed"} & set(map(_basis, used)):
        advice = "On the same hardware, the model's error is assumed to be the same in every run."
        warnings.add("estimated", "Some or all of the energy is estimated by a model", advice=advice)
    _differ(warnings, "different_scope", "scope", used, lambda run: run.summary["scope"])
    _differ(warnings, "different_basis", "whether energy is measured or estimated", used, _basis)


def check_hardware(warnings: Warnings, runs: Sequence[RunSummary]) -> None:
    _differ(warnings, "different_hardware", "hardware", runs, _hardware)
    _differ(warnings, "different_parts", "the parts that are counted", runs, _parts)
    check_settings(warnings, runs)


def check_settings(warnings: Warnings, runs: Sequence[RunSummary]) -> None:
    """Warn of runs under different power limits or clocks. Those that do not say are passed over."""

    def listed(key: Literal["gpu_limits_watts", "cpu_limits_mhz"], unit: str) -> Callable[[RunSummary], str]:
        return lambda run: "/".join(f"{value:g}" for value in run.summary["setup"][key]) + f" {unit}"

    limited = [run for run in runs if run.summary["setup"]["gpu_limits_watts"]]
    _differ(
        warnings, "different_power_limit", "the GPUs' power limit", limited, listed("gpu_limits_watts", "W")
    )
    limited = [run for run in runs if run.summary["setup"]["cpu_limits_mhz"]]
    _differ(
        warnings, "different_clock", "the limit on the CPUs' clock", limited, listed("cpu_limits_mhz", "MHz")
    )
    clocks = sorted((mhz, run.name) for run in runs if (mhz := run.summary["setup"]["gpu_clock_mhz"]))
    if clocks and clocks[-1][0] > _SAME_CLOCK * clocks[0][0]:
        ends = " to ".join(f"{mhz:g} MHz in {name}" for mhz, name in (clocks[0], clocks[-1]))
        warnings.add("different_clock", f"Runs differ in the GPUs' highest clock, from {ends}")


def check_repeats(warnings: Warnings, runs: Sequence[RunSummary]) -> None:
    for key in sorted({key for run in runs for key in run.summary["job"]["tags"]}):
        if len({run.summary["job"]["tags"].get(key) for run in runs}) > 1:
            message = f"Runs that differ in the tag {key} count as repeats"
            warnings.add("different_tags", message, advice=f"--by {key} keeps them apart.")


def same_work(runs: Sequence[RunSummary]) -> bool:
    """Tell whether all runs did the same work. That is also so where none gives its work."""
    works = [work for run in runs if (work := work_of(run))]
    if len(works) < len(runs):
        return not works
    return len(set(map(unit_of, runs))) <= 1 and max(works, default=0) <= SAME_WORK * min(works, default=0)


def check_work(warnings: Warnings, runs: Sequence[RunSummary]) -> None:
    if not same_work(runs):
        _differ(warnings, "different_work", "work", runs, _work)
