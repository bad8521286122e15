"""The sentences about a job: those that its summary leads with, its notes, and a paper's methods."""

from __future__ import annotations

from hpcenergy.analysis import wording
from hpcenergy.analysis.comparison.comparability import is_of_an_uncounted_meter
from hpcenergy.analysis.summary.advice import may_be_ahead
from hpcenergy.analysis.summary.share import as_shown
from hpcenergy.analysis.wording import all_of, joule_unit, number, plural, watt_unit
from hpcenergy.api.columns import Row, energy_row, kernel_rows, mean_power
from hpcenergy.model.recording import PHASE_KIND
from hpcenergy.model.results.figure import DOMAINS, Breakdown, Figure, Message
from hpcenergy.model.results.summary import Finding, SensorEntry, Summary
from hpcenergy.model.slurm import COVERS_WORDS
from hpcenergy.render.text.cells import (
    DOMAIN_NAMES,
    between,
    is_unresolved,
    rate_unit,
    shorten,
    value_of,
    written,
)
from hpcenergy.render.text.function_table import is_surely_largest, largest_function, tells_more
from hpcenergy.render.text.kernel_table import whole_of_shares
from hpcenergy.render.text.region_table import flattened, told_apart

#: From this many kWh on, the first line gives them too.
_WORTH_KWH, _WORTH_A_WORD = 0.1, 0.05
_MPI_PHASE_START = "MPI_Init"


def _energy(figure: Figure | None) -> str:
    return written(value_of(figure), joule_unit)


def _power(joules: Figure | None, seconds: float = 1.0) -> str:
    return written(value_of(mean_power(joules, seconds)), watt_unit)


def _estimated_share(energy: Breakdown) -> float:
    """Return the part of a total that rests on models alone."""
    total, parts = energy["total"], (energy[domain] for domain in DOMAINS)
    modelled = sum(one["value"] for one in parts if one and one.get("basis") == "estimated")
    return modelled / total["value"] if total and total["value"] else 0.0


def has_steps(summary: Summary) -> bool:
    """Tell whether the steps say more than the job's own figures do."""
    is_more = summary["outside_steps"] is not None and summary["scope"] != "node"
    return len(summary["steps"]) > 1 or is_more


def size_facts(summary: Summary) -> list[str]:
    job = summary["job"]
    nodes = plural(job["nodes"], "node")
    nodes += f" of {job['allocated_nodes']} allocated" if (job["allocated_nodes"] or 0) > job["nodes"] else ""
    return [nodes, plural(job["ranks"], "rank"), *([plural(job["gpus"], "GPU")] if job["gpus"] else [])]


def state_facts(summary: Summary) -> list[str]:
    job = summary["job"]
    facts = [f"exit {job['exit_code']}"] if job["exit_code"] else []
    facts += ["RUNNING"] if job["running"] else [] if job["complete"] else ["INCOMPLETE"]
    return [*facts, "PERTURBED"] if job["perturbed"] else facts


def energy_sentence(summary: Summary) -> str:
    """Give the headline of a summary ``as_shown``."""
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
    so_far, share = " so far" * job["running"], _estimated_share(summary["energy"])
    text = f"{_energy(total)}{kwh}{so_far} in {when}, at a mean of {_power(total, job['seconds'])}."
    ends = between(total, joule_unit)
    if job["present_watts"]:
        text += f" It now draws {_power(job['present_watts'])}."
    if whole := summary["job_share"]:
        text += (
            f" That is the job's estimated share of shared hardware, which drew {_energy(whole['total'])}."
        )
    elif total["basis"] != "measured":
        part = "All" if total["basis"] == "estimated" else f"{share:.0%}" if 0.005 < share < 0.995 else "Some"
        text += f" {part} of it is estimated" + (f", and the range is {ends}." if ends else ".")
    elif ends:
        text += f" The range is {ends}."
    return text


def loop_sentence(summary: Summary) -> str:
    if not summary["stages"]:
        return ""
    start, loop, _ = summary["stages"]
    seconds, joules = wording.duration(loop["seconds"]), loop["energy"]["total"]
    text = (
        f"Main loop: {_energy(joules)} in {seconds}, at {_power(joules, loop['seconds'])}"
        if joules
        else f"Main loop: {seconds}"
    )
    text += f", with a period of {wording.duration(period)}" if (period := loop["period_seconds"]) else ""
    if start["seconds"] < _WORTH_A_WORD * loop["seconds"]:
        return f"{text}."
    cost = f" and {_energy(joules)}" if (joules := start["energy"]["total"]) else ""
    return f"{text}. Start-up took {wording.duration(start['seconds'])}{cost}."


def lead(summary: Summary) -> list[str]:
    """Give the first sentences about a summary ``as_shown``."""
    sentences = energy_sentence, efficiency_sentence, loop_sentence, largest_sentence
    return list(filter(None, (sentence(summary) for sentence in sentences)))


def savings(summary: Summary) -> list[tuple[Finding, str]]:
    """Give each finding that has advice with its whole text, the best first."""
    found, total = [], value_of(summary["energy"]["total"])
    for one in (one for one in summary["findings"] if one["advice"]):
        text = f"{one['message']} {one['advice']}"
        if saving := one["saving"]:
            ends = between(saving, joule_unit)
            text += f" That would save about {_energy(saving)}" + f" ({ends})" * bool(ends)
            # Hardware that stood idle may be no part of the total.
            is_part = total and one["code"] not in ("gpu_idle", "node_idle", "ranks_piled")
            text += f", {saving['value'] / total:.0%} of the job." if total and is_part else "."
        found.append((one, text))
    return found


def efficiency_sentence(summary: Summary) -> str:
    if not (efficiency := summary["efficiency"]):
        return ""
    speed, thrift = efficiency["per_second"], efficiency["per_kilojoule"]
    per_second = rate_unit(efficiency["unit"], "s", speed["value"])
    per_energy = rate_unit(efficiency["unit"], "kJ", thrift["value"])
    of = f" of {shorten(efficiency['region'], 30)}" if efficiency["region"] else ""
    ends = between(thrift, ("", per_energy[1]))
    doubts = [ends, "unresolved" if is_unresolved(thrift) else ""]
    remark = f" ({', '.join(filter(None, doubts))})" if any(doubts) else ""
    return (
        f"Efficiency{of}: {wording.amount(speed['value'], per_second)}, "
        f"{wording.amount(thrift['value'], per_energy)}{remark}."
    )


def consumers(summary: Summary) -> tuple[str, str, list[Row]]:
    """Divide the energy as finely as is known. Return the parts' noun, their whole, and their rows, ranked.

    A row ``is_work`` if the program did it, as against time in which nothing is known to have run.
    """
    regions = summary["regions"]
    if any(one["share"] and one["calls"] for one in summary["kernels"]):
        rows = [row | {"is_work": bool(row["calls"])} for row in kernel_rows(summary) if row["share"]]
        return "kernel", whole_of_shares(summary), rows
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
    rows = [energy_row(name, joules, None, summary) | {"is_work": True} for name, joules in parts]
    if noun == "region":
        rows = [row | {"may_be_ahead": may_be_ahead(one)} for row, one in zip(rows, chosen, strict=True)]
        rows.append(energy_row("(outside regions)", summary["outside_regions"]["total"], None, summary))
    rows = [row | {"whole": summary["energy"]["total"]} for row in rows if row["share"] is not None]
    return noun, "the energy", sorted(rows, key=lambda row: -row["share"])


def largest_sentence(summary: Summary) -> str:
    noun, whole, ranked = consumers(summary)
    top = next((row for row in ranked if row.get("is_work")), None)
    if noun == "part" or not top:
        return largest_function(summary)
    unseen = next((row for row in ranked if row.get("kind") == "untraced"), None)
    if unseen and unseen["share"] > top["share"]:
        return f"The largest kernel is not known, as {unseen['share']:.0%} of {whole} was not traced."
    if top.get("may_be_ahead"):
        return "It is not known which region drew the most, as the GPU may have done their work later."
    others = [row["joules"] for row in ranked if row is not top and row.get("is_work")]
    if not is_surely_largest(
        top["joules"], others, summary["energy_as_read"]["gpu" if noun == "kernel" else "total"]
    ):
        return ""
    doubt = ", by its share of the time" if is_unresolved(top["joules"]) else ""
    text = f"Largest {noun}: {shorten(top['name'], 60)}, with {top['share']:.0%} of {whole}{doubt}."
    if top is not ranked[0]:
        text += f" The time {ranked[0]['name'].strip('()')} took {ranked[0]['share']:.0%}."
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
        f"{DOMAIN_NAMES[one['domain']]} {_power(one['idle_joules'], seconds)}, {one['method']}"
        for one in summary["above_idle"]
    ]
    return f"Idle power: {'; '.join(parts)}." if parts else ""


def slurm_sentence(summary: Summary) -> str:
    """Set Slurm's own figure beside ours, or return nothing."""
    if not (slurm := summary["slurm_energy"]):
        return ""
    own, covered = slurm["own_joules"], COVERS_WORDS[slurm["covers"]]
    text = f"Slurm's accounting ({slurm['plugin']}) saw {slurm['seen_fraction']:.0%} of the job: "
    text += f"{_energy(slurm['joules'])} for the {covered}"
    if own:
        what = "the parts that hpcenergy counts" if slurm["covers"] == "node" else "hpcenergy's own figure"
        text += f", against {'about ' * (own['basis'] != 'measured')}{_energy(own)} for {what} in that time"
    if slurm["counted"]:
        return f"{text}. The total takes the mean difference as the rest of each node."
    has_more = slurm["covers"] == "node" and summary["scope"] == "job"
    return f"{text}." + (" --scope node counts the whole nodes." if has_more else "")


#: These say that the totals are not those of the whole job.
_FIRST = {
    *("incomplete", "perturbed", "unmeasured", "lost_node", "missing_ranks", "unrecorded_step"),
    *("spool_error", "unrecorded_nodes", "requeued", "unmerged_spool"),
}
#: These leave the totals alone, and tell how to learn more. Any other warning may bear on the totals.
_ADVICE = {
    *("unresolved", "unfenced", "never_traced", "no_events", "kernels_only", "container"),
    *("old_kokkos", "no_mpi", "binned", "unclosed", "unbalanced", "limit", "few_replays", "unseen_work"),
    "stacks_missing",
}
#: The tables show these already, or nothing can be done about them.
_DETAIL = {"estimated", "polled_power", "includes_ram"}
#: The few lines in a job's log leave these to the full summary.
_NOT_IN_A_LOG = {"unresolved", "gpu_in_doubt", "never_traced"}
_MOST_ADVICE = 3


def _unresolved_part(summary: Summary) -> float:
    own = (
        one["self_energy"]["gpu"] or one["self_energy"]["combined"]
        for one in summary["regions"]
        if "advice" in one
    )
    return sum(one["value"] for one in own if one) / (value_of(summary["energy"]["total"]) or 1)


def _rank(warning: Message, summary: Summary) -> int:
    code = warning["code"]
    if code in _DETAIL or is_of_an_uncounted_meter(warning, summary):
        return 3
    # Phases or functions stand in their place.
    if code == "no_events" and (summary["regions"] or (tells_more(summary) and not summary["job"]["gpus"])):
        return 3
    if code == "unresolved" and _unresolved_part(summary) < 2 * _WORTH_A_WORD:
        return 3
    return 0 if code in _FIRST else 2 if code in _ADVICE else 1


def ranked_notes(summary: Summary) -> tuple[list[str], list[str], list[str]]:
    """Return the warnings that change the result, the advice, and the details."""
    ranks: list[list[str]] = [[], [], [], []]
    for warning in summary["warnings"]:
        ranks[_rank(warning, summary)].append(warning["message"])
    return ranks[0] + ranks[1], ranks[2], ranks[3]


def notes(summary: Summary, verbose: bool, more_advice: list[str]) -> list[str]:
    grave, advice, details = ranked_notes(summary)
    found, advice = [one["message"] for one in summary["findings"] if not one["advice"]], advice + more_advice
    if not verbose and (hidden := advice[_MOST_ADVICE:]):
        advice[_MOST_ADVICE:] = [f"--verbose has {plural(len(hidden), 'more note')}."]
    return [*grave, *found, *advice, *(details if verbose else [])]


def notes_for_a_log(summary: Summary) -> list[str]:
    kept = [warning for warning in summary["warnings"] if warning["code"] not in _NOT_IN_A_LOG]
    return notes({**summary, "warnings": kept}, False, [])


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


def _hardware(summary: Summary, subject: str) -> str:
    setup, job = summary["setup"], summary["job"]
    facts = [f"GPU driver {all_of(setup['gpu_drivers'])}"] if setup["gpu_drivers"] else []
    if limits := setup["gpu_limits_watts"]:
        facts.append(f"a GPU power limit of {all_of([f'{watts:g}' for watts in limits])} W")
    facts += [f"a GPU clock of up to {clock:g} MHz"] if (clock := setup["gpu_clock_mhz"]) else []
    if limits := setup["cpu_limits_mhz"]:
        facts.append(f"a CPU clock of up to {all_of([f'{mhz:g}' for mhz in limits])} MHz")
    names = f" ({all_of(job['hardware'])})" if job["hardware"] else ""
    size = plural(job["nodes"], "node") + (f" and {plural(job['gpus'], 'GPU')}" if job["gpus"] else "")
    return (
        f"{subject} ran as {plural(job['ranks'], 'rank')} on "
        f"{size}{names}{', with ' * bool(facts)}{all_of(facts)}."
    )


def _sensor(one: SensorEntry) -> str:
    part, source = _PARTS[one["domain"]], _SOURCES.get(one["source"], one["source"])
    if not (reading := _READINGS.get(one["quantity"])):
        return f"{part} energy was taken from {source}."
    period = wording.amount(period := one["period_seconds"], wording.time_unit(period), 2)
    return f"{part} energy was integrated from {source} ({reading}, with a resolution of {period})."


def methods(summary: Summary, subject: str = "The job") -> str:
    """State the hardware, the sensors, their sampling, the boundary, and what is estimated."""
    summary = as_shown(summary)
    versions = all_of(summary["setup"]["recorded_by"])
    sensors = {
        (one["domain"], one["source"], one["quantity"]): one for one in summary["sensors"] if one["counted"]
    }
    sentences = [
        f"Energy was recorded with hpcenergy {versions}".rstrip() + ".",
        _hardware(summary, subject),
        *(_sensor(one) for one in sensors.values() if one["quantity"] != "load"),
    ]
    if modelled := [_PARTS[domain] for domain, _, quantity in sensors if quantity == "load"]:
        sentences.append(f"{all_of(modelled)} energy was not measured, but modelled from the CPU's load.")
    sentences += [one["message"] for one in summary["warnings"] if one["code"] == "estimated"]
    sentences.append(
        f"Energy is counted {_SCOPES[summary['scope']]}, with "
        + (
            "the job's estimated share of hardware that others used too."
            if summary["job_share"]
            else "CPU packages and RAM counted whole."
        )
    )
    if facts := summary["stacks"]:
        sentences.append(f"Functions are known from {plural(facts['samples'], 'sample')} of stacks.")
    if window := summary["window"]:
        edges = (wording.duration(window[key]) for key in ("begin_seconds", "end_seconds"))
        sentences.append("Only the time from {} to {} after the job's start is used.".format(*edges))
    if (efficiency := summary["efficiency"]) and efficiency["region"]:
        sentences.append(f"Efficiency is that of the part of the run named {efficiency['region']}.")
    sentences += footprint_sentences(summary, always=True)
    if share := _estimated_share(summary["energy"]):
        sentences.append(f"Estimates make up {share:.0%} of the total.")
    tolerances = sorted({one["tolerance"] for one in sensors.values()} - {0})
    sentences.append(
        "Ranges cover the sensors' resolution, gaps in their readings and any model, at about 95%."
        + f" Those of totals add the sensors' tolerance of {all_of([f'{one:.0%}' for one in tolerances])}."
        * bool(tolerances)
    )
    return " ".join([*sentences, *ranked_notes(summary)[0]])
