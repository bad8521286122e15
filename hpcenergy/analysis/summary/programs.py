"""Energy by program, for a job that runs several."""

from __future__ import annotations

from typing import Any

from hpcenergy.analysis.figures import figure
from hpcenergy.analysis.regions.rank_totals import RankTotals


def by_program(ranks: list[RankTotals]) -> list[dict[str, Any]]:
    """In the order of their first ranks. A program has its ranks' shares of the counted sensors."""
    groups: dict[str, list[RankTotals]] = {}
    for rank in sorted(ranks, key=lambda rank: rank.number):
        groups.setdefault(rank.program, []).append(rank)
    programs = []
    for name, group in groups.items():
        bases = set().union(*(rank.bases for rank in group))
        joules = [sum(rank.joules[row] for rank in group) for row in range(3)]
        seconds = sum(rank.seconds for rank in group) / len(group)
        programs.append(
            {
                "name": name,
                "ranks": len(group),
                "seconds": seconds,
                "joules": figure(joules, bases) if bases else None,
            }
        )
    return programs
