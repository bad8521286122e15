"""The tables and sentences of a job's functions, source lines and libraries."""

from __future__ import annotations

import os
import statistics
from typing import Literal

from hpcenergy.analysis.figures import add_figures
from hpcenergy.analysis.names import short_function
from hpcenergy.analysis.summary.functions import GPU_AT_WORK, NO_THREAD_RAN
from hpcenergy.analysis.wording import duration, joule_unit, plural
from hpcenergy.api.columns import CODE_FIELDS, CODE_LISTS, Row, code_row, code_rows, marks
from hpcenergy.model.recording import PHASE_KIND
from hpcenergy.model.results.figure import Breakdown, Figure
from hpcenergy.model.results.summary import CodeEntry, StackFacts, Summary
from hpcenergy.render.text.cells import shorten, value_of
from hpcenergy.render.text.grids import RANGE, SHARE, Column, Table, as_csv, name_column
from hpcenergy.render.text.region_table import View

#: With fewer samples, a table that nobody asked for would show mostly chance.
_LEAST_SAMPLES = 20
#: The part of the energy from which a GPU's rests, time in MPI, an idle CPU or a library are worth naming.
_WORTH_NAMING = 0.05
#: Regions tell little if one of them, or what is outside them all, has this part of the energy as its own.
_UNDIVIDED = 0.5
_MOST_FUNCTIONS, _MOST_LIBRARIES = 12, 6


_Key = Literal["self_energy", "charged_energy"]


def _joules(energy: Breakdown) -> float:
    return value_of(energy["total"]) or 0


def _resting(energy: Breakdown) -> float:
    return (value_of(energy["gpu"]) or 0) + (value_of(energy["combined"]) or 0)


def _rested(summary: Summary) -> float:
    return sum(_resting(one["self_energy"]) for one in summary["libraries"]) if summary["job"]["gpus"] else 0


def tells_more(summary: Summary) -> bool:
    """Tell whether the functions say something that the regions and kernels do not."""
    facts = summary["stacks"]
    if not facts or facts["samples"] < _LEAST_SAMPLES:
        return False
    whole = _joules(facts["energy"])
    own = [one["self_energy"] for one in summary["regions"] if one["kind"] != PHASE_KIND]
    largest = max(map(_joules, [*own, summary["outside_regions"]])) if own and not facts["region"] else whole
    of_functions = sum(_joules(one["self_energy"]) for one in summary["libraries"])
    is_undivided = largest >= _UNDIVIDED * whole and not (summary["kernels"] and of_functions < whole / 2)
    return is_undivided or _rested(summary) >= _WORTH_NAMING * whole


def holds_most(summary: Summary) -> bool:
    """Tell whether the functions have most of the energy, as they do in a job with no GPU."""
    own = sum(_joules(one["self_energy"]) for one in summary["libraries"])
    return bool(
        summary["stacks"] and own > _joules(summary["stacks"]["energy"]) / 2 and not summary["job"]["gpus"]
    )


def place(entry: CodeEntry) -> str:
    """Give a function's largest line, or else its library."""
    if entry["file"] and entry["line"]:
        return f"{os.path.basename(entry['file'])}:{entry['line']}"
    return short_function(entry["library"]) if entry["library"] != entry["name"] else ""


def _table(
    summary: Summary, facts: StackFacts, by: str, shown: list[CodeEntry], key: _Key, view: View
) -> Table:
    """List some entries with their ``key`` energy, and then rows with which the whole is complete."""
    entries: list[CodeEntry] = summary[CODE_LISTS[by]]
    whole = _joules(facts["energy"])

    def row(name: str, joules: Breakdown | list[Breakdown]) -> Row:
        total = add_figures([one["total"] for one in (joules if isinstance(joules, list) else [joules])])
        share = total["value"] / whole if total and whole else None
        return {"name": name, "share": share, "joules": total, **marks(total)}

    def entry_row(one: CodeEntry) -> Row:
        # What a runtime is called for is in its callers' rows.
        is_whole = one["is_own"] or key == "self_energy"
        energy = one["energy"] if is_whole else one[key]
        return {
            **code_row(one, summary),
            **row(one["display_name"], one[key]),
            "where": shorten(one["function"] or "" if by == "line" and one["line"] else place(one), 20),
            "with_callees": energy["total"] if is_whole else "",
            "resting": add_figures([energy["gpu"], energy["combined"]], skip_unknown=True),
        }

    rows = list(map(entry_row, shown))
    if not view.filter:
        listed = set(map(id, shown))
        others = [one[key] for one in entries if id(one) not in listed and _joules(one[key])]
        nouns = "libraries" if by == "library" else f"{by}s"
        rows += [row(f"(other {nouns})", others) | {"joules_range": ""}] if others else []
        rows += [row(name, one) for name, one in facts["outside"].items() if _joules(one) > whole / 1000]
    heading = by.capitalize() + (f" in {shorten(facts['region'], 30)}" if facts["region"] else "")
    columns = [name_column(heading), *([Column("Where", "where", is_text=True)] if by != "library" else [])]
    columns += [
        SHARE,
        Column("Own", "joules", joule_unit),
        Column("With callees", "with_callees", joule_unit),
    ]
    columns += [Column("GPU rests", "resting", joule_unit)] if _rested(summary) else []
    notes = [
        f"Functions are known from {plural(facts['samples'], 'sample')} of stacks.",
        "CPU and RAM energy is divided by each one's share of the running time.",
        "Of a GPU's energy, a function and its callees get only that of the rests that they cause."
        * bool(_rested(summary)),
        f"A {by}'s own energy includes the runtimes and packages that it calls, unlike with --by function."
        * (key == "charged_energy"),
    ]
    title = CODE_LISTS[by].capitalize()
    spare = ["Range", *(["Share"] if any(one["line"] for one in shown) else ["Where"])]
    return Table(title, [*columns, RANGE], rows, notes, spare)


def _ranked(entries: list[CodeEntry], key: _Key, view: View) -> list[CodeEntry]:
    def order(one: CodeEntry) -> tuple[object, float]:
        joules = _joules(one[key])
        return view.sort_key(joules, one["running_seconds"], 0, one["display_name"]), -_joules(one["energy"])

    return sorted((one for one in entries if view.wants(one["name"], place(one))), key=order)


def function_tables(summary: Summary, view: View) -> list[Table]:
    """Give the list that --by asks for, or else the user's largest functions and perhaps the libraries."""
    if not (facts := summary["stacks"]):
        return []
    if view.by:
        entries = summary[CODE_LISTS[view.by]]
        entries = [
            one
            for one in entries
            if _joules(one["self_energy"]) or _joules(one["charged_energy"]) or view.show_all or view.filter
        ]
        # A line that calls a package or a driver is what a user can change.
        key: _Key = "charged_energy" if view.by == "line" else "self_energy"
        shown = _ranked(entries, key, view)[: view.most]
        return [_table(summary, facts, view.by, shown, key, view)] if shown else []
    if not (tells_more(summary) or view.show_all or view.filter):
        return []
    functions = [
        one
        for one in summary["functions"]
        if (view.wants(one["name"], place(one)) if view.filter else one["stands_out"])
    ]
    # A caller that spends little itself is large by its callees.
    functions.sort(key=lambda one: -max(_joules(one["charged_energy"]), _joules(one["energy"]) / 2))
    shown = _ranked(
        functions[: view.most if view.show_all or view.filter else view.most_rows or _MOST_FUNCTIONS],
        "charged_energy",
        view,
    )
    tables = [_table(summary, facts, "function", shown, "charged_energy", view)] if shown else []
    least = 2 * _WORTH_NAMING * _joules(facts["energy"])
    libraries = [one for one in summary["libraries"] if _joules(one["self_energy"]) >= least / 10]
    if sum(_joules(one["self_energy"]) >= least for one in libraries) > 1 and not view.filter:
        tables.append(
            _table(
                summary,
                facts,
                "library",
                libraries[: min(view.most or _MOST_LIBRARIES, _MOST_LIBRARIES)],
                "self_energy",
                view,
            )
        )
    return tables


def is_surely_largest(top: Figure | None, others: list[Figure | None], whole: Figure | None) -> bool:
    """Tell whether a part's range stays above the others. What it shares with the whole's does not count."""
    if not (top and whole and whole["low"]):
        return top is not None
    return top["low"] * whole["value"] / whole["low"] > max((value_of(one) or 0 for one in others), default=0)


def largest_function(summary: Summary) -> str:
    facts = summary["stacks"]
    top = max(summary["functions"], key=lambda one: _joules(one["charged_energy"]), default=None)
    if not (facts and top and tells_more(summary)):
        return ""
    if (share := _joules(top["charged_energy"]) / (_joules(facts["energy"]) or 1)) < _WORTH_NAMING:
        return ""
    others = [one["charged_energy"]["total"] for one in summary["functions"] if one is not top]
    if not is_surely_largest(top["charged_energy"]["total"], others, facts["energy"]["total"]):
        return ""
    # The work of a GPU may be more than any function's.
    if _joules(facts["outside"][GPU_AT_WORK]) > _joules(top["charged_energy"]):
        return ""
    noun = "Largest function" if place(top) else "Largest part"
    where = f" ({place(top)})" if top["line"] else ""
    of = f" of {shorten(facts['region'], 30)}" if facts["region"] else ""
    return f"{noun}: {shorten(top['display_name'], 60)}{where}, with about {share:.0%} of the energy{of}."


def waiting_sentences(summary: Summary) -> list[str]:
    """Say how long ranks were in MPI, and where the program was while no thread ran."""
    facts, found = summary["stacks"], []
    if not facts or facts["samples"] < _LEAST_SAMPLES or facts["region"]:
        return []
    ranks = [
        one for one in summary["ranks"] if one["mpi_seconds_range"] and one["rank"] >= 0 and one["seconds"]
    ]
    parts = sorted(((one["mpi_seconds"] or 0) / one["seconds"], one["rank"]) for one in ranks)
    if parts[1:] and (mean := statistics.fmean(part for part, _ in parts)) >= _WORTH_NAMING / 5:
        (least, first), (most, last) = parts[0], parts[-1]
        by_rank = {
            one["rank"]: [end / one["seconds"] for end in one["mpi_seconds_range"] or ()] for one in ranks
        }
        differ = f", from {least:.0%} in rank {first} to {most:.0%} in rank {last}"
        differ *= by_rank[first][1] < by_rank[last][0]
        found.append(f"Ranks spent about {mean:.0%} of their time in MPI{differ}.")
    if _joules(facts["outside"][NO_THREAD_RAN]) >= 2 * _WORTH_NAMING * _joules(facts["energy"]) > 0:
        blocked = [one for one in summary["functions"] if one["is_own"] and one["blocked_seconds"]]
        most_blocked = max((one["blocked_seconds"] for one in blocked), default=0)
        # Callers have their callees' time, so the one with the least of all time is the innermost.
        blocked = [one for one in blocked if one["blocked_seconds"] > most_blocked / 2]
        if top := min(blocked, key=lambda one: one["blocked_seconds"] + one["running_seconds"], default=None):
            name, seconds = shorten(top["display_name"], 60), duration(top["blocked_seconds"])
            found.append(f"Main threads were blocked for about {seconds} in {name}.")
    return found


def csv(summary: Summary, by: str) -> str:
    return as_csv(CODE_FIELDS, code_rows(summary, by))
