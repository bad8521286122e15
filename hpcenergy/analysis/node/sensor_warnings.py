"""Telling the user what a node's total rests on, and what it lacks."""

from __future__ import annotations

from hpcenergy.analysis.node.settings import AnalysisSettings
from hpcenergy.analysis.power.gpu_use import Use, UseEvidence
from hpcenergy.analysis.power.select_sensors import Meter
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.model.recording import Node
from hpcenergy.model.sensor import Part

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
    for problem in node.problems:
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
            message = "Nothing shows whether the job used a GPU, so it is counted"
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
