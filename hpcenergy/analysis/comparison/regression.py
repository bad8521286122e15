"""Judging a comparison against a limit, for ``compare --fail-above``."""

from __future__ import annotations

from hpcenergy.analysis.comparison.statistics import MIN_RUNS
from hpcenergy.model.results.comparison import Check, Comparison, Group, GroupCheck, Outcome

#: With these warnings, a change in energy need not be the program's.
_UNLIKE = {
    "different_work": "the runs differ in work",
    "different_hardware": "the runs differ in hardware",
    "different_parts": "the runs count different parts",
    "different_scope": "the runs differ in scope",
    "different_basis": "the runs differ in how their energy is known",
}
_NO_VERDICT = {
    "too_few_runs": f"it takes {MIN_RUNS} sound runs in each group",
    "unresolved": "the region's energy is unresolved",
    "flawed": "a group has only failed, incomplete or perturbed runs",
}
#: From best to worst.
_OUTCOMES: list[Outcome] = ["pass", "undecided", "regression"]


def _judge(group: Group, limit: float) -> tuple[Outcome, str]:
    """Judge a group's change in energy, with and without its outliers, and give the reason."""
    changes = []
    for table in filter(None, (group, group["without_outliers"])):
        change = table["change"]["joules"] if table["change"] else None
        if change is None:
            return "undecided", "its energy or the first group's is unknown"
        if change["verdict"] in _NO_VERDICT:
            return "undecided", _NO_VERDICT[change["verdict"]]
        changes.append(change)
    told = ", and without outliers ".join(
        f"{one['value']:+.1%} ({one['low']:+.1%} to {one['high']:+.1%})" for one in changes
    )
    told = ("energy" if changes[0]["basis"] == "measured" else "estimated energy") + f" changed by {told}"
    if all(change["low"] > limit for change in changes):
        return "regression", told
    if all(change["high"] <= limit for change in changes):
        return "pass", told
    return "undecided", f"{told}, which may lie on either side of the limit; add runs"


def check(result: Comparison, percent: float) -> Check:
    """Tell whether energy rose by more than this. Only a range that is wholly within the limit passes."""
    unlike = [_UNLIKE[warning["code"]] for warning in result["warnings"] if warning["code"] in _UNLIKE]
    groups = []
    for group in result["groups"][1:]:
        outcome: Outcome
        outcome, reason = ("undecided", unlike[0]) if unlike else _judge(group, percent / 100)
        groups.append(GroupCheck(name=group["name"], outcome=outcome, reason=reason))
    worst = max((one["outcome"] for one in groups), key=_OUTCOMES.index)
    return Check(limit_percent=percent, outcome=worst, groups=groups)
