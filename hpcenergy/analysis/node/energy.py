"""Which of a node's sensors count, when, and for how many joules: the first stage of its analysis."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from hpcenergy.analysis.intervals import NEVER, Intervals
from hpcenergy.analysis.node.lives import held_spans, lives, running_spans
from hpcenergy.analysis.node.settings import AnalysisSettings
from hpcenergy.analysis.power import curve as curves
from hpcenergy.analysis.power import gpu_use, slurm_counters
from hpcenergy.analysis.power.curve import AGREEMENT, HIGH, LOW, VALUE, Curve
from hpcenergy.analysis.power.gpu_identity import match_accelerators
from hpcenergy.analysis.power.gpu_use import Use, UseEvidence
from hpcenergy.analysis.power.meters import Meter, build_meters, by_preference, reconcile, select_disjoint
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.model import roles
from hpcenergy.model.option_values import SLURM
from hpcenergy.model.recording import Floats, Node, Rank
from hpcenergy.model.results.figure import Basis, EnergyDomain
from hpcenergy.model.sensor import REST, STACKS, Part, SensorKey, job_key

_NAMES = {"cpu": "CPU package", "ram": "RAM", "gpu": "GPU"}
_POLLED = {"power_instant": "polled", "power_average": "polled from a moving average"}
#: A source that hangs or crashes cannot say which domain is missing, so these are known by name.
_GPU_SOURCES = {"nvml", "amdsmi", "amdgpu", "intel"}


def explain(
    node: Node,
    chosen: list[Meter],
    wanted: set[Part],
    uses: dict[str, Use],
    settings: AnalysisSettings,
    warnings: Warnings,
) -> None:
    """Warn of wanted parts that no chosen meter covers, and of anything less than a plain measurement."""
    for part in sorted(wanted.difference(*(meter.parts for meter in chosen))):
        message = f"A {_NAMES[part.kind]} could not be measured, and is missing from the total"
        warnings.add("unmeasured", message, part.name if part.kind == "gpu" else node.host)
    if wanted and not uses and _may_hide_gpus(node, settings):
        message = "No GPU could be read, so any that the job used are missing from the total"
        warnings.add("unmeasured", message, node.host, "If it used none, give --gpus none.")
    for meter in chosen:
        _explain_meter(meter, warnings)
    estimated = {meter.sensor.domain for meter in chosen if meter.sensor.model}
    measured = {part.kind for meter in chosen for part in meter.parts} - estimated
    if missing := [problem for problem in node.problems if problem.source == STACKS]:
        fixes = " && ".join(problem.fix for problem in missing if problem.fix)
        message = f"Stacks are missing: {'; '.join(problem.reason for problem in missing)}"
        warnings.add("stacks_missing", message, node.host, fixes and f"An administrator can run: {fixes}")
    for problem in (problem for problem in node.problems if problem.source != STACKS):
        # A refusal by one source is of no interest if another got through.
        is_moot = problem.fix and problem.domain in measured
        # Many servers have an ACPI meter that does not work, and scope job has no use for it.
        if not (is_moot or (problem.source == "acpi" and settings.scope == "job")):
            advice = problem.fix and f"An administrator can run: {problem.fix}"
            warnings.add("sensor_problem", f"{problem.source}: {problem.reason}", node.host, advice)
    for index in sorted({rank.input_index for rank in node.ranks}):
        _explain_absent_sources(node, index, settings, warnings)
    for gpu, use in uses.items():
        if use.evidence is UseEvidence.IN_DOUBT:
            message = "Nothing shows whether the job used a GPU, so it is counted, with a range down to none"
            warnings.add("gpu_in_doubt", message, gpu, "--gpus chooses which ones count.")


def _may_hide_gpus(node: Node, settings: AnalysisSettings) -> bool:
    """Tell whether a source of GPUs failed, in a job whose GPUs would count."""
    failed = any(problem.domain == "gpu" or problem.source in _GPU_SOURCES for problem in node.problems)
    return failed and any(settings.inputs[rank.input_index].gpus != ["none"] for rank in node.ranks)


def _explain_absent_sources(node: Node, index: int, settings: AnalysisSettings, warnings: Warnings) -> None:
    choice = settings.inputs[index].sensors
    present = {
        (record.sensor.domain, record.sensor.source) for record in node.sensors if index in record.inputs
    }
    for source in choice.required:
        chosen_for = {(domain, name) for domain, name in choice.for_domain.items() if name == source}
        if source not in {name for _, name in present} or chosen_for - present:
            warnings.add("sensor_absent", f"--sensors asked for {source}, which was not there", node.host)


def _explain_meter(meter: Meter, warnings: Warnings) -> None:
    sensor = meter.sensor
    if sensor.model:
        warnings.add("estimated", f"{_NAMES[sensor.domain]} is estimated: {sensor.model['method']}")
    elif sensor.source == "nvml" and meter.curve.quantity in _POLLED:
        message = f"GPU power was {_POLLED[meter.curve.quantity]}, as there was no sample buffer"
        warnings.add("polled_power", message, meter.id)
    elif sensor.domain == "cpu" and any(part.kind == "ram" for part in meter.parts):
        warnings.add("includes_ram", "One sensor covers a CPU package and its RAM, and counts as CPU package")


#: How long a rank may have run on after the last reading that was written.
TICK_SECONDS = 1.5


@dataclass(frozen=True)
class Contribution:
    """What one meter adds to the total. Joules are arrays of value, low and high."""

    meter: Meter
    domain: EnergyDomain
    #: When it counts, which for a GPU may be less than all of the job's time on the node.
    spans: Intervals
    #: The meter's curve, with no energy in the job's other time.
    curve: Curve
    joules: Floats
    #: The positions in ``Node.ranks`` of the ranks that share it.
    ranks: tuple[int, ...]
    #: The job's part of the joules, or None if nothing suggests that others shared the hardware.
    job_fraction: Floats | None


@dataclass
class NodeEnergy:
    """A node's power, before any of it is divided among regions."""

    node: Node
    #: When the job held the node. The curves' seconds count from the first span's start.
    spans: Intervals
    #: When each of its ranks has a share of the sensors. A launcher or a watcher never has.
    lives: list[Intervals]
    #: How each GPU was used, as far as the evidence goes, and as --gpus then has it.
    observed_uses: dict[str, Use]
    uses: dict[str, Use]
    #: The entries of --gpus that named a GPU here.
    matched_entries: set[str]
    warnings: Warnings
    #: Every sensor that gave readings, and those of them that may count, best first.
    meters: list[Meter] = field(default_factory=list)
    preferred: list[Meter] = field(default_factory=list)
    #: The meters that the total rests on.
    counted: list[Meter] = field(default_factory=list)
    #: The meter of the whole node, if it has one. It counts only in scope node.
    node_meter: Meter | None = None
    contributions: list[Contribution] = field(default_factory=list)
    #: A node's meter knows the total better than the ranges of its parts say: value, low and high.
    total_correction: Floats = field(default_factory=lambda: np.zeros(3))
    total_bases: set[Basis] = field(default_factory=set)

    @property
    def origin_ns(self) -> int:
        return int(self.spans.begins[0])

    @property
    def gpu_spans(self) -> dict[SensorKey, Intervals]:
        """When each GPU counts here."""
        gpus = (one for one in self.contributions if one.domain == "gpu")
        return {job_key(self.node.host, one.meter.id): one.spans for one in gpus}

    def seconds(self, during: Intervals) -> Intervals:
        """Move times to the curves' clock."""
        return during.since(self.origin_ns)

    def joules(self, curve: Curve, during: Intervals) -> Floats:
        """Return a curve's value, low and high over spans. The range allows for their edges."""
        joules = curve.during(self.seconds(during))
        least, most = curve.seen_watts
        edges = min(len(during) * curve.period / 2, during.seconds) * (most - least)
        has_unseen_end = during and any(rank.counts.get("unseen_end") for rank in self.node.ranks)
        joules += [0, -edges, edges + (TICK_SECONDS * most if has_unseen_end else 0)]
        return joules.clip(min=0)

    def uses_of(self, meter: Meter) -> list[Use]:
        return [self.uses[gpu] for gpu in meter.sensor.gpus]

    def ranks_of(self, meter: Meter) -> tuple[int, ...]:
        """Return the positions in ``Node.ranks`` of the ranks that share a meter."""
        everyone = {position for position, life in enumerate(self.lives) if life}
        users = {rank for use in self.uses_of(meter) for rank in use.ranks} & everyone
        # Where each rank has a superchip, that one is its own.
        plain = {position for position in everyone if not _only_serves(self.node.ranks[position])}
        on_gpus = plain <= {rank for use in self.uses.values() for rank in use.ranks}
        is_own = meter.sensor.domain == "gpu" or (meter.sensor.domain == "combined" and users and on_gpus)
        return tuple(sorted(users if is_own else everyone))

    def counted_spans(self, meter: Meter) -> Intervals:
        """Return when a meter is in the total, which may be never."""
        if meter not in self.counted:
            return NEVER
        return next((one.spans for one in self.contributions if one.meter is meter), self.spans)


def _only_serves(rank: Rank) -> bool:
    return roles.is_parent(rank) or roles.role(rank) == roles.HELPERS


def find_use(node: Node, settings: AnalysisSettings) -> NodeEnergy:
    """Find when the job held a node, and which ranks used which GPU. Neither argument is changed."""
    node = match_accelerators(node)
    observed = gpu_use.infer_gpu_use(node)
    uses, matched = gpu_use.apply_overrides(observed, node, [one.gpus for one in settings.inputs])
    return NodeEnergy(
        node, held_spans(node, settings), lives(node, settings), observed, uses, matched, Warnings()
    )


def measure(energy: NodeEnergy, settings: AnalysisSettings) -> None:
    """Fill in the meters of a node that the job held, and what they contribute."""
    wanted = _wanted_parts(energy, settings)
    parts = _choose_meters(energy, settings, wanted)
    whole = _whole_node(energy, settings, parts) if settings.scope != "job" else None
    explain(energy.node, parts, set() if whole else wanted, energy.uses, settings, energy.warnings)
    if whole:
        _count_with_node_meter(energy, settings, whole, parts)
    else:
        _count(energy, settings, parts)
        energy.total_bases.update(*(meter.curve.bases for meter in parts))


def _counts_unused(use: Use, settings: AnalysisSettings) -> bool:
    """Tell whether a GPU counts even if the job did not use it. On a shared node some are other jobs'."""
    return settings.scope == "node" or (settings.scope == "allocation" and use.is_available)


def _wanted_parts(energy: NodeEnergy, settings: AnalysisSettings) -> set[Part]:
    parts = {part for record in energy.node.sensors for part in record.sensor.parts}
    gpus = [gpu for gpu, use in energy.uses.items() if use.ranks or _counts_unused(use, settings)]
    return {part for part in parts if part.kind in ("cpu", "ram")} | {Part("gpu", gpu) for gpu in gpus}


def _choose_meters(energy: NodeEnergy, settings: AnalysisSettings, wanted: set[Part]) -> list[Meter]:
    """Fill in the node's meters, and return the best of them that cover ``wanted`` without overlap."""
    energy.meters = build_meters(energy.node, energy.origin_ns, energy.spans[-1][1], energy.warnings)
    energy.preferred = by_preference(energy.meters, _chosen_sources(energy, settings))

    def choose(candidates: list[Meter], parts: set[Part], warnings: Warnings) -> list[Meter]:
        return [
            reconcile(meter, candidates, energy.seconds(_held(energy, settings, meter)), warnings)
            for meter in select_disjoint(candidates, parts)
        ]

    chosen = choose(
        [meter for meter in energy.preferred if meter.sensor.domain != "node"], wanted, energy.warnings
    )
    of_node = [meter for meter in energy.preferred if meter.sensor.domain == "node"]
    warnings = energy.warnings if settings.scope != "job" else Warnings()
    energy.node_meter = next(iter(choose(of_node, {Part.parse(REST)}, warnings)), None)
    return chosen


def _chosen_sources(energy: NodeEnergy, settings: AnalysisSettings) -> dict[str, str]:
    """Return the source that --sensors chose for each domain, where all of the node's files agree."""
    choices = [
        settings.inputs[n].sensors.for_domain for n in {rank.input_index for rank in energy.node.ranks}
    ]
    agreed = {
        domain: name for domain, name in choices[0].items() if all(c.get(domain) == name for c in choices)
    }
    if any(choice != agreed for choice in choices):
        message = "The files chose different sources with --sensors, so the best one is used for all of them"
        energy.warnings.add("different_sensors", message, energy.node.host)
    return agreed


def _held(energy: NodeEnergy, settings: AnalysisSettings, meter: Meter) -> Intervals:
    """Return when the job held a meter's hardware. A GPU may belong to only some of its files and steps."""
    if meter.sensor.domain != "gpu" or settings.scope == "allocation":
        return energy.spans
    uses, ranks = energy.uses_of(meter), energy.node.ranks
    inputs = {n for use in uses for n in (use.known_to if settings.scope == "node" else use.counted_by)}
    holders = [rank for rank in ranks if rank.input_index in inputs and not roles.is_bystander(rank)]
    if settings.scope == "job" and any("step" in rank.facts or roles.is_script(rank) for rank in holders):
        using = {roles.launch_of(ranks[position]) for use in uses for position in use.ranks}
        holders = [rank for rank in holders if roles.launch_of(rank) in using]
    return running_spans(holders) or energy.spans


def _contribution(
    energy: NodeEnergy, settings: AnalysisSettings, meter: Meter, domain: EnergyDomain
) -> Contribution:
    during = held = _held(energy, settings, meter)
    if domain == "gpu":
        during = held.without(settings.counted_elsewhere.get(job_key(energy.node.host, meter.id), NEVER))
    if during != held:
        energy.warnings.add("shared_gpu", "A GPU that several hosts report counts once", meter.id)
    curve = meter.curve if during == energy.spans else curves.only_during(meter.curve, energy.seconds(during))
    fraction = gpu_use.job_fraction(energy.node, meter, energy.uses_of(meter), energy.warnings)
    return Contribution(
        meter, domain, during, curve, energy.joules(curve, during), energy.ranks_of(meter), fraction
    )


def _count(energy: NodeEnergy, settings: AnalysisSettings, meters: list[Meter]) -> None:
    for meter in meters:
        domain = meter.sensor.domain
        energy.counted.append(meter)
        energy.contributions.append(
            _contribution(energy, settings, meter, "combined" if domain == "node" else domain)
        )


def _node_meters(energy: NodeEnergy, settings: AnalysisSettings, parts: list[Meter]) -> Iterator[Meter]:
    """Offer the node's own meter, and then one that rests on Slurm's accounting."""
    if energy.node_meter:
        yield energy.node_meter
    if settings.slurm_nodes and not gpu_use.part_of_node(energy.node):
        inside, seconds = _while_held(energy, settings, parts), (energy.spans[-1][1] - energy.origin_ns) / 1e9
        yield slurm_counters.node_meter(energy.node.host, inside, seconds, settings.slurm_nodes)


def _whole_node(energy: NodeEnergy, settings: AnalysisSettings, parts: list[Meter]) -> Meter | None:
    """Return the first meter of the whole node that can be believed."""
    for meter in _node_meters(energy, settings, parts):
        if not _misses_a_part(energy, settings, meter, parts):
            return meter
        message = f"A node's {meter.sensor.source} figure is far below its measured parts, so it is left out"
        energy.warnings.add("parts_exceed_node", message, energy.node.host)
    return None


def _while_held(energy: NodeEnergy, settings: AnalysisSettings, meters: list[Meter]) -> list[Curve]:
    """Return the meters' curves, each with no energy while the job did not hold its hardware."""
    held = [(meter.curve, _held(energy, settings, meter)) for meter in meters]
    return [
        curve if during == energy.spans else curves.only_during(curve, energy.seconds(during))
        for curve, during in held
    ]


def _misses_a_part(energy: NodeEnergy, settings: AnalysisSettings, whole: Meter, parts: list[Meter]) -> bool:
    """Tell whether a node's meter misses a part, as when the GPUs have power supplies of their own."""
    measured = (meter for meter in parts if not meter.sensor.model)
    least = sum(energy.joules(meter.curve, _held(energy, settings, meter))[LOW] for meter in measured)
    return bool(least * (1 - AGREEMENT) > energy.joules(whole.curve, energy.spans)[HIGH])


def _count_with_node_meter(
    energy: NodeEnergy, settings: AnalysisSettings, whole: Meter, parts: list[Meter]
) -> None:
    """Take the total from the node's meter. What the parts leave of it is the rest of the node."""
    total = energy.joules(whole.curve, energy.spans)
    energy.total_bases |= whole.curve.bases
    held = [(meter, _held(energy, settings, meter)) for meter in parts]
    inside = np.sum([np.zeros(3), *(energy.joules(meter.curve, during) for meter, during in held)], axis=0)
    if not parts or inside[VALUE] > total[VALUE]:
        if parts:
            message = "The parts add up to more than the node's meter, so only the meter is counted"
            energy.warnings.add("parts_exceed_node", message, energy.node.host)
        _count(energy, settings, [whole])
        return
    _count(energy, settings, parts)
    of_parts = curves.add(_while_held(energy, settings, parts))
    rest = Meter(whole.id, whole.sensor, curves.subtract(whole.curve, of_parts))
    if whole.sensor.source == SLURM:
        # Only its sum is known, and not how that is spread over nodes and time.
        rest.curve.bases = rest.curve.bases | {"estimated"}
    energy.counted.append(whole)
    energy.contributions.append(_contribution(energy, settings, rest, "other"))
    energy.total_correction = total - inside - energy.contributions[-1].joules
