"""Findings about how a job's ranks worked together."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from hpcenergy.analysis import amounts
from hpcenergy.analysis.figures import add_figures, figure
from hpcenergy.analysis.findings.gpu_activity import LEAST_SECONDS, START_UP
from hpcenergy.analysis.regions.rank_totals import RankTotals
from hpcenergy.analysis.regions.times import TimeTable
from hpcenergy.model.recording import ROOT, RegionTree
from hpcenergy.model.results.figure import Figure
from hpcenergy.model.results.summary import Evidence, Finding

#: An imbalance is worth naming when an even load would save this part of the time.
_WORTH_SAVING = 0.1


def separate_worlds(ranks: int) -> Iterator[Finding]:
    """Report that so many ranks were each an MPI world of their own, if any were."""
    if ranks:
        yield Finding(
            code="separate_worlds",
            message=(
                f"{ranks:,} ranks each ran alone, as rank 0 of an MPI world of size 1. If they were "
                "meant to work together, give srun the --mpi=pmi2 or --mpi=pmix that this MPI needs, "
                "or use its own mpirun."
            ),
            evidence=Evidence(ranks=ranks, world_size=1),
        )


def imbalance(
    ranks: list[RankTotals], times: TimeTable, regions: RegionTree, seconds: float
) -> Iterator[Finding]:
    """Report an uneven load, judged by the waits in MPI or else by the time in regions."""
    if seconds < LEAST_SECONDS:
        return
    steady_seconds = seconds * (1 - START_UP)
    waiting = [rank for rank in ranks if rank.mpi_seconds is not None]
    if len(waiting) > 1:
        yield from _uneven_waits(waiting, steady_seconds)
    else:
        yield from _uneven_region(times, regions, steady_seconds)


def _uneven_waits(ranks: list[RankTotals], steady_seconds: float) -> Iterator[Finding]:
    """Report uneven waits. What even the busiest rank waits is the cost of communication."""
    waits = np.array([rank.steady_mpi_seconds for rank in ranks])
    mean, least, slowest = float(waits.mean()), float(waits.min()), ranks[waits.argmin()]
    if mean - least >= _WORTH_SAVING * steady_seconds:
        yield Finding(
            code="load_imbalance",
            message=(
                f"The load is uneven: in the last {amounts.duration(steady_seconds)}, ranks waited in MPI "
                f"for {amounts.duration(mean)} on average, but rank {slowest.number} on {slowest.host}, "
                f"the busiest, for {amounts.duration(least)}."
            ),
            evidence=Evidence(
                source="mpi",
                seconds=steady_seconds,
                mean_seconds=mean,
                min_seconds=least,
                max_seconds=float(waits.max()),
                busiest_rank=slowest.number,
            ),
        )


def _uneven_region(times: TimeTable, regions: RegionTree, steady_seconds: float) -> Iterator[Finding]:
    means = times.steady_seconds / np.maximum(times.ranks, 1)
    excess = times.steady_most - means
    excess[ROOT] = 0
    if excess.max() >= _WORTH_SAVING * steady_seconds:
        # A parent inherits its child's imbalance, and the child says more.
        worst = max(np.flatnonzero(excess >= 0.9 * excess.max()).tolist(), key=lambda n: len(regions.path(n)))
        mean, most = float(means[worst]), float(times.steady_most[worst])
        yield Finding(
            code="load_imbalance",
            message=(
                f"The load is uneven: in the last {amounts.duration(steady_seconds)}, ranks spent "
                f"{amounts.duration(mean)} in {regions.names[worst][:40]!r} on average, "
                f"and one {amounts.duration(most)}. --mpi shows who waits."
            ),
            evidence=Evidence(
                source="regions",
                region=regions.path(worst),
                seconds=steady_seconds,
                mean_seconds=mean,
                max_seconds=most,
            ),
        )


def waiting(ranks: list[RankTotals], total: Figure | None) -> Iterator[Finding]:
    """Report the time and energy spent in blocking MPI calls, if those were recorded."""
    ranks = [rank for rank in ranks if rank.mpi_seconds is not None]
    if not ranks:
        return
    seconds = sum(rank.mpi_seconds or 0.0 for rank in ranks)
    fraction = seconds / max(sum(rank.seconds for rank in ranks), 1e-9)
    mean = seconds / len(ranks)
    message = (
        f"A rank spent {amounts.duration(mean)} in blocking MPI calls on average, {fraction:.0%} of its time"
    )
    known = [figure(rank.mpi_joules.tolist(), rank.bases) for rank in ranks if rank.bases]
    joules = add_figures(known) if total and total["value"] else None
    if total and joules:
        about = "" if joules["basis"] == "measured" else "an estimated "
        part = joules["value"] / total["value"]
        message += f". That took {about}{amounts.energy(joules['value'])}, {part:.0%} of the total"
    yield Finding(
        code="mpi_wait",
        message=(f"{message}."),
        evidence=Evidence(mean_seconds=mean, fraction=fraction, joules=joules),
    )
