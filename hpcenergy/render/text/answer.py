"""The sentences that a summary leads with."""

from __future__ import annotations

from typing import NamedTuple

from hpcenergy.analysis import wording
from hpcenergy.analysis.wording import all_of, number, plural
from hpcenergy.model.recording import PHASE_KIND
from hpcenergy.model.results.figure import DOMAINS, Figure
from hpcenergy.model.results.summary import Summary
from hpcenergy.model.slurm import COVERS_WORDS
from hpcenergy.render.text import units
from hpcenergy.render.text.cells import shorten
from hpcenergy.render.text.known_by import estimated_share, known_by
from hpcenergy.render.text.region_table import flattened, told_apart
from hpcenergy.render.text.step_table import has_steps

DOMAIN_NAMES = {
    "gpu": "GPU",
    "cpu": "CPU package",
    "ram": "RAM",
    "combined": "CPU+GPU",
    "other": "rest of node",
}
#: From this many kWh on, the first line gives them too.
_WORTH_KWH = 0.1
_MPI_PHASE_START = "MPI_Init"


def size_facts(summary: Summary) -> list[str]:
    job = summary["job"]
    nodes = plural(job["nodes"], "node")
    nodes += f" of {job['allocated_nodes']} allocated" if (job["allocated_nodes"] or 0) > job["nodes"] else ""
    return [nodes, plural(job["ranks"], "rank"), *[plural(job["gpus"], "GPU")] * bool(job["gpus"])]


def state_facts(summary: Summary) -> list[str]:
    job = summary["job"]
    facts = [f"exit {job['exit_code']}"] if job["exit_code"] else []
    facts += ["RUNNING"] if job["running"] else [] if job["complete"] else ["INCOMPLETE"]
    return facts + ["PERTURBED"] * job["perturbed"]


def energy_sentence(summary: Summary) -> str:
    job, total, footprint = summary["job"], summary["energy"]["total"], summary["footprint"]
    when = wording.duration(job["seconds"])
    if window := summary["window"]:
        when += (
            f", from {wording.duration(window['begin_seconds'])} to "
            f"{wording.duration(window['end_seconds'])} of the job"
        )
    if not (total and footprint):
        return f"The energy is unknown, as no sensor gave a reading. The job ran for {when}."
    kwh = f" ({number(footprint['kwh']['value'])} kWh)" if footprint["kwh"]["value"] >= _WORTH_KWH else ""
    so_far, share = " so far" * job["running"], estimated_share(summary["energy"])
    text = f"{units.energy(total)}{kwh}{so_far} in {when}, at a mean of {units.power(total, job['seconds'])}."
    if job["present_watts"]:
        text += f" It now draws {units.power(job['present_watts'])}."
    if total["basis"] != "measured":
        part = "All" if total["basis"] == "estimated" else f"{share:.0%}" if 0.005 < share < 0.995 else "Some"
        ends = units.between(total, wording.joule_unit(total["value"]))
        text += f" {part} of it is estimated" + (f", and the range is {ends}." if ends else ".")
    return text


def efficiency_sentence(summary: Summary) -> str:
    if not (efficiency := summary["efficiency"]):
        return ""
    speed, thrift = efficiency["per_second"], efficiency["per_kilojoule"]
    per_second = units.rate_unit(efficiency["unit"], "s", speed["value"])
    per_energy = units.rate_unit(efficiency["unit"], "kJ", thrift["value"])
    of = f" of {shorten(efficiency['region'], 30)}" if efficiency["region"] else ""
    ends = units.between(thrift, per_energy).removesuffix(f" {per_energy[0]}")
    doubts = [ends, "unresolved" * (thrift.get("resolution") == "unresolved")]
    remark = f" ({', '.join(filter(None, doubts))})" if any(doubts) else ""
    return (
        f"Efficiency{of}: {wording.amount(speed['value'], per_second)}, "
        f"{wording.amount(thrift['value'], per_energy)}{remark}."
    )


class Consumer(NamedTuple):
    name: str
    joules: Figure
    share: float
    known_by: str
    #: Whether it is something that the program did, as against time in which nothing is known to have run.
    is_work: bool = True


def consumers(summary: Summary) -> tuple[str, str, list[Consumer]]:
    """Divide the energy as finely as is known. Return the parts' noun, their whole, and the parts, ranked."""
    total, regions = summary["energy"]["total"], summary["regions"]
    if any(one["share"] and one["calls"] for one in summary["kernels"]):
        found = [
            Consumer(
                one["display_name"],
                joules,
                one["share"],
                known_by(joules, summary["energy"]["gpu"]),
                bool(one["calls"]),
            )
            for one in summary["kernels"]
            if (joules := one["joules"]) and one["share"]
        ]
        has_replays = any(one["kind"] == "replay" for one in summary["kernels"])
        return "kernel", "the GPU energy" + " without the replays" * has_replays, found
    phases = [
        one
        for one in regions
        if one["kind"] == PHASE_KIND and not one["path"][0].startswith(_MPI_PHASE_START)
    ]
    parts: list[tuple[str, Figure | None]]
    if chosen := phases or flattened(told_apart(regions)):
        noun, parts = (
            "phase" if phases else "region",
            [(one["display_name"], one["energy"]["total"]) for one in chosen],
        )
    elif has_steps(summary) and summary["steps"]:
        noun, parts = "step", [(one["program"], one["joules"]) for one in summary["steps"]]
    else:
        noun, parts = "part", [(DOMAIN_NAMES[domain], summary["energy"][domain]) for domain in DOMAINS]
    if not (total and total["value"]):
        return noun, "", []
    found = [
        Consumer(name, one, one["value"] / total["value"], known_by(one, total)) for name, one in parts if one
    ]
    if noun == "region" and (outside := summary["outside_regions"]["total"]):
        share = outside["value"] / total["value"]
        found.append(Consumer("(outside regions)", outside, share, known_by(outside, total), False))
    return noun, "the energy", sorted(found, key=lambda one: -one.share)


def largest_sentence(summary: Summary) -> str:
    noun, whole, ranked = consumers(summary)
    if not (top := next((one for one in ranked if one.is_work), None)) or (
        noun == "part" and len(ranked) < 2
    ):
        return ""
    doubt = ", by its share of the time" * (top.known_by == "time share")
    text = f"Largest {noun}: {shorten(top.name, 60)}, with {top.share:.0%} of {whole}{doubt}."
    if top is not ranked[0]:
        text += f" The time {ranked[0].name.strip('()')} took {ranked[0].share:.0%}."
    return text.replace("with 0% of", "with under 1% of")


def footprint_sentences(summary: Summary, always: bool) -> list[str]:
    """Give the footprint if any factor was given, and say what it rests on and what it lacks."""
    one = summary["footprint"]
    if not one or not (always or one["facility_kwh"] or one["co2e_grams"] or one["cost"]):
        return []
    parts = [f"{number(one['kwh']['value'])} kWh"]
    if one["facility_kwh"]:
        parts.append(
            f"{number(one['facility_kwh']['value'])} kWh for the facility at a PUE of {one['pue']:g}"
        )
    if grams := one["co2e_grams"]:
        scale = ("t", 1e6) if grams["value"] >= 1e6 else ("kg", 1e3) if grams["value"] >= 1e3 else ("g", 1.0)
        parts.append(f"{wording.amount(grams['value'], scale)} CO2e at {one['carbon']:g} g/kWh")
    if one["cost"]:
        parts.append(f"a cost of {number(one['cost']['value'])} at {one['price']:g} per kWh")
    text = f"Footprint: {'; '.join(parts)}."
    if lacking := one["left_out"]:
        text += f" It leaves out {all_of(lacking)}."
    return [text + " It includes no cooling, as no --pue was given." * (not one["facility_kwh"])]


def idle_sentence(summary: Summary) -> str:
    seconds = summary["job"]["seconds"]
    parts = [
        f"{DOMAIN_NAMES[one['domain']]} {units.power(one['idle_joules'], seconds)}, {one['method']}"
        for one in summary["above_idle"]
    ]
    return f"Idle power: {'; '.join(parts)}." if parts else ""


def slurm_sentence(summary: Summary) -> str:
    """Set Slurm's own figure beside ours, or return nothing."""
    if not (slurm := summary["slurm_energy"]):
        return ""
    own, covered = slurm["own_joules"], COVERS_WORDS[slurm["covers"]]
    text = f"Slurm's accounting ({slurm['plugin']}) saw {slurm['seen_fraction']:.0%} of the job: "
    text += f"{units.energy(slurm['joules'])} for the {covered}"
    if own:
        what = "the parts that hpcenergy counts" if slurm["covers"] == "node" else "hpcenergy's own figure"
        text += (
            f", against {'about ' * (own['basis'] != 'measured')}{units.energy(own)} for {what} in that time"
        )
    if slurm["counted"]:
        return f"{text}. The total takes the mean difference as the rest of each node."
    has_more = slurm["covers"] == "node" and summary["scope"] == "job"
    return f"{text}." + (" --scope node counts the whole nodes." if has_more else "")
