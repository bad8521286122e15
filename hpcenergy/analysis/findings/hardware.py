"""Hardware that was held and not used, shared without need, or slowed."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from hpcenergy.analysis import wording
from hpcenergy.analysis.figures import add_figures, figure
from hpcenergy.analysis.findings.saving import Savings
from hpcenergy.analysis.node.gpu_activity import Activity
from hpcenergy.analysis.wording import plural, sensor_label, some_of
from hpcenergy.model.recording import Floats
from hpcenergy.model.results.summary import Evidence, Finding

_THROTTLED_PART = 0.25
#: The tolerance of a sensor that is not in the total.
_ABOUT = np.array([1, 0.95, 1.05])


def about_gpus(savings: Savings, gpus: list[Activity]) -> Iterator[Finding]:
    yield from _piled(savings, gpus)
    yield from _idle(savings, gpus)
    for cause in ("power", "thermal"):
        yield from _throttling(savings, gpus, cause)


def _name(gpu: Activity) -> str:
    return sensor_label(gpu.host, gpu.id)


def _likewise(count: int) -> str:
    return f" So it was on {plural(count - 1, 'more GPU')}." if count > 1 else ""


def _piled(savings: Savings, gpus: list[Activity]) -> Iterator[Finding]:
    """On g GPUs, the time for which the one is busy falls to 1 / g. The idle ones draw until the end, too."""
    spare: dict[str, list[Activity]] = {}
    for gpu in gpus:
        if gpu.idle and gpu.available:
            spare.setdefault(gpu.host, []).append(gpu)
    if not (piled := [gpu for gpu in gpus if len(gpu.ranks) > 1 and not gpu.idle and gpu.host in spare]):
        return
    worst = max(piled, key=lambda gpu: len(gpu.ranks))
    others, saving = spare[worst.host], None
    evidence = Evidence(
        gpus=len(piled),
        gpu=worst.id,
        node=worst.host,
        ranks=worst.ranks,
        idle_gpus=[gpu.id for gpu in others],
    )
    if worst.busy_percent is not None:
        part = worst.busy_percent / 100 * (1 - 1 / min(len(worst.ranks), 1 + len(others)))
        seconds = savings.seconds * part * np.array([1, 0.5, 1])
        watts = sum(
            (gpu.joules or 0) / gpu.seconds for own in spare.values() for gpu in own if not gpu.is_counted
        )
        saving = add_figures([savings.of_time(seconds), figure(seconds * watts * _ABOUT, ["estimated"])])
        evidence["seconds_saved"] = figure(seconds)
    yield savings.finding(
        "ranks_piled",
        f"{len(worst.ranks)} ranks shared {_name(worst)}, while {plural(len(others), 'other GPU')} "
        f"that the job could use on that node stood idle.{_likewise(len(piled))}",
        "Choose each rank's GPU by its local rank.",
        evidence,
        _name(worst),
        saving=saving,
    )


def _outside(are_counted: bool) -> str:
    return "" if are_counted else " That energy is not in the total."


def _idle(savings: Savings, gpus: list[Activity]) -> Iterator[Finding]:
    if idle := [gpu for gpu in gpus if gpu.idle and gpu.allocated]:
        known = [gpu.joules for gpu in idle if gpu.joules is not None]
        joules = sum(known) if len(known) == len(idle) else None
        seconds, names = min(gpu.seconds for gpu in idle), some_of([_name(gpu) for gpu in idle])
        cost = "" if joules is None else f", and drew {wording.energy(joules)}"
        yield savings.finding(
            "gpu_idle",
            f"{plural(len(idle), 'GPU')} allocated to the job stood idle for {wording.duration(seconds)}"
            f"{cost} ({names}).{_outside(joules is None or any(gpu.is_counted for gpu in idle))}",
            "Ask for fewer, or check how ranks choose theirs.",
            Evidence(gpus=len(idle), gpu=idle[0].id, node=idle[0].host, seconds=seconds, joules=joules),
            names,
            saving=None if joules is None else figure(joules * _ABOUT, ["estimated"]),
        )


def idle_nodes(savings: Savings, joules: dict[str, Floats], are_counted: bool) -> Iterator[Finding]:
    if joules:
        names, total = some_of(sorted(joules)), np.sum(list(joules.values()), axis=0)
        yield savings.finding(
            "node_idle",
            f"{plural(len(joules), 'node')} allocated to the job did nothing ({names})."
            + _outside(are_counted),
            "Ask for fewer nodes, or check the launch line.",
            Evidence(node=min(joules), nodes=len(joules)),
            names,
            saving=figure(total * _ABOUT, ["estimated"]) if total.any() else None,
        )


def _throttling(savings: Savings, gpus: list[Activity], cause: str) -> Iterator[Finding]:
    if slowed := [gpu for gpu in gpus if gpu.throttled.get(cause, 0) >= _THROTTLED_PART]:
        worst = max(slowed, key=lambda gpu: gpu.throttled[cause])
        state = [(worst.clock_mhz, "MHz"), (worst.watts, "W"), (worst.celsius, "C")]
        means = ", ".join(f"{value:.0f} {unit}" for value, unit in state if value is not None)
        on_average = f" (on average {means})" if means else ""
        yield savings.finding(
            f"{cause}_throttling",
            f"{_name(worst)} was slowed by {'its power limit' if cause == 'power' else 'heat'} for "
            f"{worst.throttled[cause]:.0%} of its working time{on_average}.{_likewise(len(slowed))}",
            # A well-tuned program often meets the power limit.
            None if cause == "power" else "Tell your site, as the card's cooling may be at fault.",
            Evidence(
                gpus=len(slowed),
                gpu=worst.id,
                node=worst.host,
                fraction=worst.throttled[cause],
                clock_mhz=worst.clock_mhz,
                watts=worst.watts,
                limit_watts=worst.limit_watts or None,
                celsius=worst.celsius,
            ),
            _name(worst),
        )
