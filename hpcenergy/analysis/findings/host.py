"""Waste on the host: an uneven load, too many threads, threads that spin, and a slow BLAS."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import NormalDist

import numpy as np

from hpcenergy.analysis.figures import add_figures, figure
from hpcenergy.analysis.findings.saving import Savings
from hpcenergy.analysis.regions.totals import RankTotals, TimeTable
from hpcenergy.analysis.stacks import frames
from hpcenergy.analysis.stacks.attribute import InLoop, wilson
from hpcenergy.analysis.stacks.calls import Calls
from hpcenergy.analysis.wording import duration
from hpcenergy.model.recording import ROOT, Floats, Mask, RegionTree
from hpcenergy.model.results.figure import Figure
from hpcenergy.model.results.summary import Evidence, Finding, StageEntry

#: With fewer moments of samples, or less time, nothing is judged.
_LEAST_MOMENTS, _LEAST_SECONDS = 20, 2.0
_BALANCE = "Divide the work more evenly among the ranks."
#: How often sampling may make an even load look uneven.
_BY_CHANCE = 0.005
#: No real division of work is quite even.
_OF_IMBALANCE = np.array([1, 0.7, 1])


def separate_worlds(savings: Savings, ranks: int) -> Iterator[Finding]:
    """Report that so many ranks were each an MPI world of their own, if any were."""
    if ranks:
        yield savings.finding(
            "separate_worlds",
            f"{ranks:,} ranks each ran alone, as rank 0 of an MPI world of size 1.",
            "If they were meant to work together, give srun the --mpi=pmi2 or --mpi=pmix that this MPI "
            "needs, or use its own mpirun.",
            Evidence(ranks=ranks, world_size=1),
        )


def imbalance(
    savings: Savings, ranks: list[RankTotals], times: TimeTable, regions: RegionTree, steady_seconds: float
) -> list[Finding]:
    """Judge the load by the time in MPI, or else in regions. Events cover the last ``steady_seconds``."""
    if savings.seconds < _LEAST_SECONDS:
        return []
    if len(timed := [rank for rank in ranks if rank.mpi_seconds is not None]) > 1 and savings.is_steady:
        parts = np.array([rank.steady_mpi_seconds / steady_seconds for rank in timed])
        return _uneven_waits(savings, timed, parts, np.zeros(len(timed)))
    sampled = [rank for rank in ranks if rank.loop_mpi[2] >= _LEAST_MOMENTS and rank.number >= 0]
    if len(sampled) > 1 and any(rank.loop_mpi[0] for rank in sampled):
        inside, seconds, samples = np.array([rank.loop_mpi[:3] for rank in sampled]).T
        # Agresti and Coull's variance, which is not 0 for a rank that was never seen in MPI.
        likely = (inside / seconds * samples + 2) / (samples + 4)
        return _uneven_waits(savings, sampled, inside / seconds, likely * (1 - likely) / (samples + 4))
    return _uneven_region(savings, times, regions, steady_seconds) if savings.is_steady else []


def _uneven_waits(
    savings: Savings, ranks: list[RankTotals], parts: Floats, variances: Floats
) -> list[Finding]:
    """An even load saves the mean wait less the least. What even the busiest rank waits is communication.

    Among many sampled ranks the least is partly chance, so it is shrunk towards the mean as James and Stein
    did, and the range's low end allows for the number of ranks as Bonferroni did.
    """
    least, mean, count = int(parts.argmin()), float(parts.mean()), len(parts)
    gap, chance = mean - parts[least], variances.mean()
    error = np.sqrt(variances[least] * (1 - 2 / count) + chance / count)
    shrunk = gap * max(1 - chance / max(parts.var(ddof=1), 1e-12), 0)
    value = max(shrunk, low := gap - NormalDist().inv_cdf(1 - _BY_CHANCE / count) * error)
    busiest, seconds = ranks[least], savings.seconds
    finding = savings.finding(
        "load_imbalance",
        f"The load is uneven: ranks are in MPI for {mean:.0%} of {savings.when} on average, but rank "
        f"{busiest.number} on {busiest.host}, the busiest, for only {parts[least]:.0%}.",
        _BALANCE,
        Evidence(
            source="stacks" if chance else "mpi",
            seconds=seconds,
            mean_seconds=mean * seconds,
            min_seconds=float(parts[least] * seconds),
            max_seconds=float(parts.max() * seconds),
            busiest_rank=busiest.number,
        ),
        f"rank {busiest.number}",
    )
    part = np.array([value, low, min(gap + 1.96 * error, mean)]) * _OF_IMBALANCE
    return savings.sooner(savings.while_gpus_rest(part), finding)


def _uneven_region(
    savings: Savings, times: TimeTable, regions: RegionTree, steady_seconds: float
) -> list[Finding]:
    means = times.steady_seconds / np.maximum(times.ranks, 1)
    excess = times.steady_most - means
    excess[ROOT] = 0
    # A parent inherits its child's imbalance, and the child says more.
    worst = max(np.flatnonzero(excess >= 0.9 * excess.max()).tolist(), key=lambda n: len(regions.path(n)))
    mean, most = float(means[worst] / steady_seconds), float(times.steady_most[worst] / steady_seconds)
    seconds, name = savings.seconds, regions.names[worst][:40]
    finding = savings.finding(
        "load_imbalance",
        f"The load is uneven: ranks are in {name!r} for {mean:.0%} of the time on average, "
        f"and one for {most:.0%}.",
        _BALANCE,
        Evidence(
            source="regions",
            region=regions.path(worst),
            seconds=seconds,
            mean_seconds=mean * seconds,
            max_seconds=most * seconds,
        ),
        name,
    )
    # The region may itself be a wait.
    return savings.sooner(savings.while_gpus_rest((most - mean) * np.array([1, 0.1, 1])), finding)


def time_in_mpi(savings: Savings, ranks: list[RankTotals], total: Figure | None) -> Iterator[Finding]:
    """Report the time and energy spent in blocking MPI calls, if those were recorded."""
    ranks = [rank for rank in ranks if rank.mpi_seconds is not None]
    if not ranks:
        return
    seconds = sum(rank.mpi_seconds or 0.0 for rank in ranks)
    fraction = seconds / max(sum(rank.seconds for rank in ranks), 1e-9)
    mean = seconds / len(ranks)
    message = f"A rank spent {duration(mean)} in blocking MPI calls on average, {fraction:.0%} of its time"
    known = [figure(rank.mpi_joules.tolist(), rank.bases) for rank in ranks if rank.bases]
    joules = add_figures(known) if total and total["value"] else None
    if total and joules:
        about = "about " * (joules["basis"] != "measured")
        message += f". That took {about}{joules['value'] / total['value']:.0%} of the energy"
    yield savings.finding(
        "mpi_wait", f"{message}.", None, Evidence(mean_seconds=mean, fraction=fraction, joules=joules)
    )


def _part(calls: Calls, weights: Floats, whole: Floats) -> Floats:
    """Return what part of a whole some weights are, with the ends of its sampling error."""
    part = np.array(weights.sum() / max(whole.sum(), 1e-12))
    return np.array([part, *wilson(part, calls.totals.moments_in_loop[1])])


def _largest_library(calls: Calls, weights: Floats, among: Mask) -> str:
    """Name the library of the innermost frames ``among`` some stacks' that have the most weight."""
    tree, found = calls.tree, dict[str, float]()
    for stack, weight in zip(calls.index.nearest(among)[weights > 0], weights[weights > 0], strict=True):
        library = tree.frames[tree.leaves[stack]].library
        found[library] = found.get(library, 0) + weight
    return max(found, key=found.__getitem__, default="")


#: Cores are too few if threads wait for one for this part of the time in which they could run.
_CROWDED = 0.25
#: The part of a busy CPU's power that goes when its cores sleep, from the curves of the estimate.
_OF_BUSY_WATTS = np.array([0.55, 0.2, 0.85])


def threads(savings: Savings, calls: Calls) -> Iterator[Finding]:
    """With too few cores, all polling takes a core from work. With enough, it only draws power."""
    running, ready, workers = calls.in_loop[[InLoop.RUNNING, InLoop.READY, InLoop.WORKERS]]
    if calls.totals.moments_in_loop[1] < _LEAST_MOMENTS or savings.seconds < _LEAST_SECONDS:
        return
    tree, judged = calls.tree, savings.judged
    spins, wanting = frames.spinning(tree), (running + ready).sum() / savings.seconds
    is_crowded = ready.sum() >= _CROWDED * (running + ready).sum()
    # Other people's work makes threads wait too.
    if is_crowded and (wanting > (1 + _CROWDED) * judged.cpus or judged.others_cpus < 0.5):
        polls = spins | frames.stacks_with(tree, frames.is_mpi)
        part, cores = (
            _part(calls, (running + ready) * polls, running + ready),
            running.sum() / savings.seconds,
        )
        finding = savings.finding(
            "too_many_threads",
            f"About {wanting:.0f} threads want to run, but they get only {max(cores, 1):.0f} "
            f"core{'s' * (round(cores) > 1)}, and spend {part[0]:.0%} of their time waiting for one another.",
            "Set OMP_NUM_THREADS to each rank's number of cores, and check how the ranks are bound.",
            Evidence(threads=float(wanting), cores=float(cores), fraction=float(part[0])),
            _largest_library(calls, (running + ready) * polls, frames.ending_in(tree, frames.may_poll))
            or None,
        )
        # Some waiting remains with a core for each thread.
        yield from savings.sooner(savings.while_gpus_rest(part * [1, 0.5, 1]), finding)
    elif (idle := workers * spins).any() and "cpu" in judged.watts:
        part, library = (
            _part(calls, idle, running),
            _largest_library(calls, idle, frames.ending_in(tree, frames.may_poll)),
        )
        saving = savings.joules({"cpu": judged.watts["cpu"][:3] * savings.seconds * part * _OF_BUSY_WATTS})
        variable = "OPENBLAS_NUM_THREADS=1" if "openblas" in library else "OMP_WAIT_POLICY=passive"
        if savings.is_large(saving, 0):
            yield savings.finding(
                "spinning_threads",
                f"Threads of {library} spin with no work, for {part[0]:.0%} of the CPU time.",
                f"Try {variable}, or fewer threads.",
                Evidence(fraction=float(part[0]), cpu_seconds=float(idle.sum())),
                library,
                library,
                saving,
            )


#: The part of its time that an optimized BLAS saves in a product of matrices, and in any other routine.
_OF_LEVEL_3, _OF_OTHER_BLAS = np.array([0.9, 0.7, 0.98]), np.array([0.4, 0.1, 0.8])


def reference_blas(savings: Savings, calls: Calls) -> list[Finding]:
    tree, main = calls.tree, calls.in_loop[InLoop.MAIN]
    slow = frames.ending_in(tree, frames.is_reference_blas)
    if calls.totals.moments_in_loop[1] < _LEAST_MOMENTS or not main @ slow:
        return []
    part, library = _part(calls, main * slow, main), _largest_library(calls, main * slow, slow)
    level_3 = main @ (slow & frames.ending_in(tree, frames.is_level_3_blas)) / (main @ slow)
    finding = savings.finding(
        "reference_blas",
        f"The reference BLAS in {library} takes {part[0]:.0%} of {savings.when}.",
        "Load or link an optimized BLAS, such as OpenBLAS, MKL or BLIS.",
        Evidence(fraction=float(part[0])),
        library,
        library,
    )
    gain = level_3 * _OF_LEVEL_3 + (1 - level_3) * _OF_OTHER_BLAS
    return savings.sooner(savings.while_gpus_rest(part * gain), finding)


def long_start_up(savings: Savings, stages: list[StageEntry]) -> Iterator[Finding]:
    """Report a start-up of over a minute that is no small part of the job. What it needs is not known."""
    if stages and (seconds := stages[0]["seconds"]) >= max(60, stages[1]["seconds"] / 9):
        finding = savings.finding(
            "long_start_up",
            f"Start-up takes {duration(seconds)}.",
            "Do more work in each job, or see where it goes with --region start-up.",
            Evidence(seconds=seconds),
            stages[0]["name"],
        )
        yield {**finding, "begin_seconds": 0.0, "seconds": seconds}
