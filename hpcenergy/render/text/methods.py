"""The paragraph that a paper's methods section needs."""

from __future__ import annotations

import hpcenergy
from hpcenergy.analysis import wording
from hpcenergy.analysis.wording import all_of, plural
from hpcenergy.model.results.summary import SensorEntry, Summary
from hpcenergy.render.text import answer
from hpcenergy.render.text.answer import DOMAIN_NAMES
from hpcenergy.render.text.known_by import estimated_share
from hpcenergy.render.text.notes import ranked_notes

_PARTS = DOMAIN_NAMES | {"node": "Whole-node"}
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


def _hardware(summary: Summary) -> str:
    setup, job = summary["setup"], summary["job"]
    facts = [f"GPU driver {all_of(setup['gpu_drivers'])}"] if setup["gpu_drivers"] else []
    if limits := setup["gpu_limits_watts"]:
        facts.append(f"a GPU power limit of {all_of([f'{watts:g}' for watts in limits])} W")
    facts += [f"a GPU clock of up to {clock:g} MHz"] if (clock := setup["gpu_clock_mhz"]) else []
    if limits := setup["cpu_limits_mhz"]:
        facts.append(f"a CPU clock of up to {all_of([f'{mhz:g}' for mhz in limits])} MHz")
    names = f" ({all_of(job['hardware'])})" if job["hardware"] else ""
    size = all_of([plural(job["nodes"], "node"), *[plural(job["gpus"], "GPU")] * bool(job["gpus"])])
    return (
        f"The job ran as {plural(job['ranks'], 'rank')} on "
        f"{size}{names}{', with ' * bool(facts)}{all_of(facts)}."
    )


def _sensor(one: SensorEntry) -> str:
    part, source = _PARTS[one["domain"]], _SOURCES.get(one["source"], one["source"])
    if not (reading := _READINGS.get(one["quantity"])):
        return f"{part} energy was taken from {source}."
    period = wording.amount(period := one["period_seconds"], wording.time_unit(period), 2)
    return f"{part} energy was integrated from {source} ({reading}, with a resolution of {period})."


def methods(summary: Summary) -> str:
    """State the hardware, the sensors, their sampling, the boundary, and what is estimated."""
    versions = all_of(summary["setup"]["recorded_by"]) or hpcenergy.__version__
    sensors = {
        (one["domain"], one["source"], one["quantity"]): one for one in summary["sensors"] if one["counted"]
    }
    sentences = [
        f"Energy was recorded with hpcenergy {versions}.",
        _hardware(summary),
        *(_sensor(one) for one in sensors.values() if one["quantity"] != "load"),
    ]
    if modelled := [_PARTS[domain] for domain, _, quantity in sensors if quantity == "load"]:
        sentences.append(f"{all_of(modelled)} energy was not measured, but modelled from the CPU's load.")
    sentences += [one["message"] for one in summary["warnings"] if one["code"] == "estimated"]
    sentences.append(
        f"Energy is counted {_SCOPES[summary['scope']]}, with CPU packages and RAM counted whole."
    )
    if window := summary["window"]:
        edges = (wording.duration(window[key]) for key in ("begin_seconds", "end_seconds"))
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
