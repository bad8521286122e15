"""The summary's lists of ranks and of programs."""

from __future__ import annotations

from hpcenergy.analysis.figures import add_figures, figure
from hpcenergy.analysis.regions.rank_totals import RankTotals
from hpcenergy.model.results.summary import ProgramEntry, RankEntry


def rank_entries(ranks: list[RankTotals]) -> list[RankEntry]:
    """List the ranks in the order of their numbers."""
    return [_rank_entry(rank) for rank in sorted(ranks, key=lambda rank: rank.number)]


def _rank_entry(rank: RankTotals) -> RankEntry:
    has_mpi = rank.bases and rank.mpi_seconds is not None
    return RankEntry(
        rank=rank.number,
        node=rank.host,
        program=rank.program,
        seconds=rank.seconds,
        joules=figure(rank.joules.tolist(), rank.bases) if rank.bases else None,
        mpi_seconds=rank.mpi_seconds,
        mpi_joules=figure(rank.mpi_joules.tolist(), rank.bases) if has_mpi else None,
    )


def program_entries(ranks: list[RankEntry]) -> list[ProgramEntry]:
    """Add up the ranks of each program, in the order of the programs' first ranks."""
    groups: dict[str, list[RankEntry]] = {}
    for rank in ranks:
        groups.setdefault(rank["program"], []).append(rank)
    return [
        ProgramEntry(
            name=name,
            ranks=len(group),
            seconds=sum(rank["seconds"] for rank in group) / len(group),
            joules=add_figures([rank["joules"] for rank in group], skip_unknown=True),
        )
        for name, group in groups.items()
    ]
