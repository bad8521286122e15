"""What may have wasted energy. Each rule speaks once for the whole job."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from hpcenergy.analysis import wording
from hpcenergy.analysis.figures import add_figures, figure
from hpcenergy.analysis.kernels.attribute import KernelTotals, Sum
from hpcenergy.analysis.kernels.device import Time
from hpcenergy.analysis.node.gpu_activity import LEAST_SECONDS, START_UP, Activity, Traffic
from hpcenergy.analysis.regions.totals import RankTotals, TimeTable
from hpcenergy.analysis.wording import plural, sensor_label, some_of
from hpcenergy.model.recording import ROOT, RegionTree
from hpcenergy.model.results.figure import Figure
from hpcenergy.model.results.summary import Evidence, Finding, KernelEntry

_HEAVY_BYTES_PER_SECOND = 1e9
_WELL_USED_PERCENT = 90
#: Utilisation counts any activity, however slight, so low power is under-use too.
_WELL_USED_PART_OF_LIMIT = 0.6
_THROTTLED_PART = 0.25


def about_gpus(gpus: list[Activity]) -> Iterator[Finding]:
    yield from _piled(gpus)
    yield from _idle(gpus)
    yield from _pcie(gpus)
    for cause in ("power", "thermal"):
        yield from _throttling(gpus, cause)


def _name(gpu: Activity) -> str:
    return sensor_label(gpu.host, gpu.id)


def _likewise(count: int) -> str:
    return f" So it was on {plural(count - 1, 'more GPU')}." if count > 1 else ""


def _piled(gpus: list[Activity]) -> Iterator[Finding]:
    spare: dict[str, list[str]] = {}
    for gpu in gpus:
        if gpu.idle and gpu.available:
            spare.setdefault(gpu.host, []).append(gpu.id)
    piled = [gpu for gpu in gpus if len(gpu.ranks) > 1 and not gpu.idle and gpu.host in spare]
    if piled:
        worst = max(piled, key=lambda gpu: len(gpu.ranks))
        others = plural(len(spare[worst.host]), "other GPU")
        yield Finding(
            code="ranks_piled",
            message=(
                f"{len(worst.ranks)} ranks shared {_name(worst)}, while {others} "
                f"that the job could use on that node stood idle.{_likewise(len(piled))} "
                "Choose each rank's GPU by its local rank."
            ),
            evidence=Evidence(
                gpus=len(piled), gpu=worst.id, node=worst.host, ranks=worst.ranks, idle_gpus=spare[worst.host]
            ),
        )


def _idle(gpus: list[Activity]) -> Iterator[Finding]:
    idle = [gpu for gpu in gpus if gpu.idle and gpu.allocated]
    if idle:
        known = [gpu.joules for gpu in idle if gpu.joules is not None]
        joules = sum(known) if len(known) == len(idle) else None
        seconds = min(gpu.seconds for gpu in idle)
        cost = "" if joules is None else f", and drew {wording.energy(joules)}"
        yield Finding(
            code="gpu_idle",
            message=(
                f"{plural(len(idle), 'GPU')} allocated to the job stood idle for "
                f"{wording.duration(seconds)}{cost} ({some_of([_name(gpu) for gpu in idle])}). "
                "Ask for fewer, or check how ranks choose theirs."
            ),
            evidence=Evidence(
                gpus=len(idle), gpu=idle[0].id, node=idle[0].host, seconds=seconds, joules=joules
            ),
        )


def _under_used(gpu: Activity) -> bool:
    if gpu.busy_percent is None:
        return False
    low_power = gpu.watts is not None and gpu.watts < _WELL_USED_PART_OF_LIMIT * gpu.limit_watts
    return gpu.busy_percent < _WELL_USED_PERCENT or low_power


def _pcie(gpus: list[Activity]) -> Iterator[Finding]:
    heavy: list[tuple[Activity, Traffic]] = [
        (gpu, gpu.traffic)
        for gpu in gpus
        if gpu.traffic and gpu.traffic.bytes_per_second >= _HEAVY_BYTES_PER_SECOND and _under_used(gpu)
    ]
    if heavy:
        worst, traffic = max(heavy, key=lambda pair: pair[1].bytes_per_second)
        rate = f"{'at least' if traffic.lower_bound else 'about'} {traffic.bytes_per_second / 1e9:.1f} GB/s"
        power = (
            f" and drew {worst.watts:.0f} W of {worst.limit_watts:.0f}"
            if worst.watts and worst.limit_watts
            else ""
        )
        yield Finding(
            code="pcie_traffic",
            message=(
                f"{_name(worst)} {'received' if traffic.direction == 'rx' else 'sent'} {rate} over PCIe, "
                f"while it was {worst.busy_percent:.0f}% busy{power}.{_likewise(len(heavy))} "
                "Look for copies between host and device in the main loop."
            ),
            evidence=Evidence(
                gpus=len(heavy),
                gpu=worst.id,
                node=worst.host,
                direction="to_gpu" if traffic.direction == "rx" else "from_gpu",
                bytes_per_second=traffic.bytes_per_second,
                lower_bound=traffic.lower_bound,
                busy_percent=worst.busy_percent,
                watts=worst.watts,
            ),
        )


def _throttling(gpus: list[Activity], cause: str) -> Iterator[Finding]:
    slowed = [gpu for gpu in gpus if gpu.throttled.get(cause, 0) >= _THROTTLED_PART]
    if slowed:
        worst = max(slowed, key=lambda gpu: gpu.throttled[cause])
        state = [(worst.clock_mhz, "MHz"), (worst.watts, "W"), (worst.celsius, "C")]
        means = ", ".join(f"{value:.0f} {unit}" for value, unit in state if value is not None)
        on_average = f" (on average {means})" if means else ""
        yield Finding(
            code=f"{cause}_throttling",
            message=(
                f"{_name(worst)} was slowed by {'its power limit' if cause == 'power' else 'heat'} for "
                f"{worst.throttled[cause]:.0%} of its working time{on_average}."
                f"{_likewise(len(slowed))}"
            ),
            evidence=Evidence(
                gpus=len(slowed),
                gpu=worst.id,
                node=worst.host,
                fraction=worst.throttled[cause],
                clock_mhz=worst.clock_mhz,
                watts=worst.watts,
                limit_watts=worst.limit_watts or None,
                celsius=worst.celsius,
            ),
        )


#: Idle time is worth a word if it took this part of the GPUs' energy, and so long on each.
_LARGE_SHARE, _LEAST_SECONDS = 0.2, 1.0


def idle_between_kernels(entries: list[KernelEntry], totals: KernelTotals) -> Iterator[Finding]:
    for entry in [] if totals.is_shared else entries:
        seconds = entry["seconds"]["value"] / max(len(totals.gpus), 1)
        joules, share = entry["joules"], entry["share"] or 0
        if entry["kind"] != "idle" or not joules or share < _LARGE_SHARE or seconds < _LEAST_SECONDS:
            continue
        brief, long = totals.other[Sum.SECONDS, [Time.BRIEF_IDLE, Time.LONG_IDLE]]
        cause = (
            "Most gaps last under a millisecond, so the GPU is waiting for launches: "
            "give each kernel more work, fuse kernels, or use a CUDA graph."
            if brief > long
            else "Mostly it waits for the host: look at start-up, input and output, and messages."
        )
        yield Finding(
            code="idle_between_kernels",
            message=(
                f"{'Each' if len(totals.gpus) > 1 else 'The'} GPU stood idle between kernels for about "
                f"{wording.duration(seconds)}, which took about {wording.energy(joules['value'])}, "
                f"or {share:.0%} of the GPU energy. {cause}"
            ),
            evidence=Evidence(gpus=len(totals.gpus), seconds=seconds, joules=joules, fraction=share),
        )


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
                f"The load is uneven: in the last {wording.duration(steady_seconds)}, ranks waited in MPI "
                f"for {wording.duration(mean)} on average, but rank {slowest.number} on {slowest.host}, "
                f"the busiest, for {wording.duration(least)}."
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
                f"The load is uneven: in the last {wording.duration(steady_seconds)}, ranks spent "
                f"{wording.duration(mean)} in {regions.names[worst][:40]!r} on average, "
                f"and one {wording.duration(most)}. --mpi shows who waits."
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
        f"A rank spent {wording.duration(mean)} in blocking MPI calls on average, {fraction:.0%} of its time"
    )
    known = [figure(rank.mpi_joules.tolist(), rank.bases) for rank in ranks if rank.bases]
    joules = add_figures(known) if total and total["value"] else None
    if total and joules:
        about = "" if joules["basis"] == "measured" else "an estimated "
        part = joules["value"] / total["value"]
        message += f". That took {about}{wording.energy(joules['value'])}, {part:.0%} of the total"
    yield Finding(
        code="mpi_wait",
        message=(f"{message}."),
        evidence=Evidence(mean_seconds=mean, fraction=fraction, joules=joules),
    )
