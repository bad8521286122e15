"""The paragraph that a paper's methods section needs."""

from __future__ import annotations

import hpcenergy
from hpcenergy.analysis import amounts
from hpcenergy.analysis.wording import plural
from hpcenergy.model.results.summary import SensorEntry, Summary
from hpcenergy.render.text import answer
from hpcenergy.render.text.answer import DOMAIN_NAMES
from hpcenergy.render.text.known_by import estimated_share
from hpcenergy.render.text.notes import ranked_notes

_SOURCES = {
    "nvml": "NVIDIA's NVML",
    "rapl": "RAPL",
    "perf": "RAPL, through perf",
    "amdsmi": "AMD SMI",
    "cray": "Cray's pm_counters",
    "variorum": "Variorum",
    "slurm": "Slurm's energy accounting",
    "import": "an imported log",
}
_READINGS = {
    "power": "power samples",
    "power_instant": "polled power",
    "power_average": "a polled moving average of power",
    "energy": "an energy counter",
}
_SCOPES = {
    "job": "from the first rank's start on each node to the last one's end",
    "node": "from the first rank's start on each node to the last one's end, unused GPUs included",
    "allocation": "on every allocated node for the whole allocation, unused GPUs included",
}


def _and(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def _hardware(summary: Summary) -> str:
    setup, job = summary["setup"], summary["job"]
    facts = [f"GPU driver {_and(setup['gpu_drivers'])}"] if setup["gpu_drivers"] else []
    if limits := setup["gpu_limits_watts"]:
        facts.append(f"a GPU power limit of {_and([f'{watts:g}' for watts in limits])} W")
    facts += [f"a GPU clock of up to {clock:g} MHz"] if (clock := setup["gpu_clock_mhz"]) else []
    if limits := setup["cpu_limits_mhz"]:
        facts.append(f"a CPU clock of up to {_and([f'{mhz:g}' for mhz in limits])} MHz")
    names = f" ({_and(job['hardware'])})" if job["hardware"] else ""
    size = _and([plural(job["nodes"], "node"), *[plural(job["gpus"], "GPU")] * bool(job["gpus"])])
    return (
        f"The job ran as {plural(job['ranks'], 'rank')} on "
        f"{size}{names}{', with ' * bool(facts)}{_and(facts)}."
    )


def _sensor(one: SensorEntry) -> str:
    part, source = DOMAIN_NAMES.get(one["domain"], "Whole-node"), _SOURCES.get(one["source"], one["source"])
    if one["quantity"] == "load":
        return f"{part} energy was not measured, but estimated from the CPU's load with a model."
    if not (reading := _READINGS.get(one["quantity"])):
        return f"{part} energy was taken from {source}."
    period = amounts.amount(period := one["period_seconds"], amounts.time_unit(period), 2)
    return f"{part} energy was integrated from {source} ({reading}, with a resolution of {period})."


def methods(summary: Summary) -> str:
    """State the hardware, the sensors, their sampling, the boundary, and what is estimated."""
    versions = _and(summary["setup"]["recorded_by"]) or hpcenergy.__version__
    sensors = {
        (one["domain"], one["source"], one["quantity"]): one for one in summary["sensors"] if one["counted"]
    }
    sentences = [
        f"Energy was recorded with hpcenergy {versions}.",
        _hardware(summary),
        *map(_sensor, sensors.values()),
    ]
    sentences += [one["message"] for one in summary["warnings"] if one["code"] == "estimated"]
    sentences.append(
        f"Energy is counted {_SCOPES[summary['scope']]}, with CPU packages and RAM counted whole."
    )
    if window := summary["window"]:
        edges = (amounts.duration(window[key]) for key in ("begin_seconds", "end_seconds"))
        sentences.append("Only the time from {} to {} after the job's start is used.".format(*edges))
    if (efficiency := summary["efficiency"]) and efficiency["region"]:
        sentences.append(f"Efficiency is that of the part of the run named {efficiency['region']}.")
    sentences += answer.footprint_sentences(summary, always=True)
    if share := estimated_share(summary["energy"]):
        sentences.append(f"Estimates make up {share:.0%} of the total.")
    tolerance = ", which NVIDIA gives as 5%" * any(source == "nvml" for _, source, _ in sensors)
    sentences.append(
        "Ranges cover the sensors' resolution, gaps in their readings and any model, at about 95%. "
        f"They leave out the sensors' own tolerance{tolerance}."
    )
    return " ".join([*sentences, *ranked_notes(summary)[0]])
