"""Findings about GPUs. Each rule speaks once for the job, with the numbers of its worst GPU."""

from __future__ import annotations

from collections.abc import Iterator

from hpcenergy.analysis import amounts
from hpcenergy.analysis.findings.gpu_activity import Activity, Traffic
from hpcenergy.analysis.wording import plural, sensor_label, some_of
from hpcenergy.model.results.summary import Evidence, Finding

_HEAVY_BYTES_PER_SECOND = 1e9
_WELL_USED_PERCENT = 90
#: Utilisation counts any activity, however slight, so low power is under-use too.
_WELL_USED_PART_OF_LIMIT = 0.6
_THROTTLED_PART = 0.25


def find(gpus: list[Activity]) -> Iterator[Finding]:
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
        cost = "" if joules is None else f", and drew {amounts.energy(joules)}"
        yield Finding(
            code="gpu_idle",
            message=(
                f"{plural(len(idle), 'GPU')} allocated to the job stood idle for "
                f"{amounts.duration(seconds)}{cost} ({some_of([_name(gpu) for gpu in idle])}). "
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
