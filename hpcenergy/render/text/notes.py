"""Which of a summary's warnings to show, and in what order."""

from __future__ import annotations

from collections.abc import Sequence

from hpcenergy.analysis.comparison.comparability import is_of_an_uncounted_meter
from hpcenergy.analysis.wording import plural
from hpcenergy.model.results.figure import Message
from hpcenergy.model.results.summary import Summary
from hpcenergy.render.text.cells import paragraph

#: These say that the totals are not those of the whole job.
_FIRST = {
    *("incomplete", "perturbed", "unmeasured", "lost_node", "missing_ranks", "unrecorded_step"),
    *("spool_error", "unrecorded_nodes", "requeued", "unmerged_spool"),
}
#: These leave the totals alone, and tell how to learn more. Any other warning may bear on the totals.
_ADVICE = {
    *("unresolved", "not_fenced", "unfenced", "never_traced", "no_events", "kernels_only", "container"),
    *("old_kokkos", "no_mpi", "binned", "unclosed", "unbalanced", "limit", "few_replays"),
}
#: The tables show these already, or nothing can be done about them.
_DETAIL = {"estimated", "polled_power", "includes_ram"}
#: The few lines in a job's log leave these to the full summary.
_NOT_IN_A_LOG = {"not_fenced", "unresolved", "gpu_in_doubt", "never_traced"}
_MOST_ADVICE = 3


def _rank(warning: Message, summary: Summary) -> int:
    code = warning["code"]
    if code in _DETAIL or is_of_an_uncounted_meter(warning, summary):
        return 3
    # Phases are what the user asked for in place of regions.
    if code == "no_events" and summary["regions"]:
        return 3
    return 0 if code in _FIRST else 2 if code in _ADVICE else 1


def ranked_notes(summary: Summary) -> tuple[list[str], list[str], list[str]]:
    """Return the warnings that change the result, the advice, and the details."""
    ranks: list[list[str]] = [[], [], [], []]
    for warning in summary["warnings"]:
        ranks[_rank(warning, summary)].append(warning["message"])
    return ranks[0] + ranks[1], ranks[2], ranks[3]


def notes(summary: Summary, verbose: bool, more_advice: list[str]) -> list[str]:
    grave, advice, details = ranked_notes(summary)
    found, advice = [one["message"] for one in summary["findings"]], advice + more_advice
    if verbose:
        return [*grave, *found, *advice, *details]
    hidden = [f"--verbose has {plural(len(advice) - _MOST_ADVICE, 'more note')}."] * (
        len(advice) > _MOST_ADVICE
    )
    return [*grave, *found, *advice[:_MOST_ADVICE], *hidden]


def notes_for_a_log(summary: Summary) -> list[str]:
    kept = [warning for warning in summary["warnings"] if warning["code"] not in _NOT_IN_A_LOG]
    return notes({**summary, "warnings": kept}, False, [])


def warning_lines(warnings: Sequence[Message]) -> list[str]:
    return [line for warning in warnings for line in paragraph(warning["message"], "- ")]
