"""Calibrating a processor: its power from idle to full load, read where someone may read the counters."""

from __future__ import annotations

import json
import statistics
import time
from collections.abc import Callable

from hpcenergy.analysis.summary.build import Summarizer
from hpcenergy.errors import Error
from hpcenergy.experiments.record_workload import recorded
from hpcenergy.model.option_values import SOURCES
from hpcenergy.model.options import Options
from hpcenergy.model.profiles import CpuMeasurement, CpuProfile, LoadCurve
from hpcenergy.model.results.figure import Figure
from hpcenergy.model.results.summary import RegionEntry
from hpcenergy.sensors import registry
from hpcenergy.sensors.cpu.estimate import busy_fraction, read_ticks
from hpcenergy.sensors.machine import Machine
from hpcenergy.system import profiles
from hpcenergy.system.installation import python_module

#: The sources that read a package by itself.
_SOURCES = ["rapl", "perf", "amd_energy", "hsmp", "occ"]
#: An allowance for other chips of the model, other temperatures, and work beyond the three kinds.
_MARGIN = 0.1
#: So many busy CPUs are more than the system's own noise.
_BUSY_CPUS = 0.5
_TROUBLES = {"impossible_reading", "frozen_sensor", "sensors_disagree", "gap", "sensor_replaced"}


def _check_counters(machine: Machine) -> None:
    found = [registry.probe(source, machine) for source in _SOURCES]
    sensors = (sensor for one in found for reader in one.readers for sensor in reader.sensors)
    covered = {part for sensor in sensors if sensor.domain == "cpu" for part in sensor.covers}
    if covered >= {f"cpu:{socket}" for socket in machine.sockets}:
        return
    if problem := next((problem for one in found for problem in one.problems if problem.fix), None):
        raise Error(problem.reason, f"run this as root, or ask an administrator for: {problem.fix}")
    raise Error("this machine has no power counter for its processors", "calibrate on one that has RAPL")


def _is_busy(machine: Machine) -> bool:
    before = read_ticks(machine.procfs)
    time.sleep(0.5)
    return busy_fraction(before, read_ticks(machine.procfs), []) * len(before) > _BUSY_CPUS


def busy_counts(threads: int, threads_per_core: int) -> list[int]:
    """Choose how many of a socket's threads to keep busy. One core is the usual load of a GPU job."""
    cores = threads // threads_per_core
    return sorted({1, cores // 4, cores // 2, cores, threads} - {0})


def _measurement(region: RegionEntry, sockets: int) -> CpuMeasurement:
    def watts(joules: Figure | None) -> float | None:
        if not joules or joules["basis"] != "measured":
            return None
        return round(joules["value"] / region["seconds"] / sockets, 2)

    work, count = region["path"][-1].split()
    package = watts(region["energy"]["cpu"])
    if not package:
        raise Error("the processors' power counters gave no usable readings", "hpcenergy doctor says why")
    return CpuMeasurement(
        work=work, busy_threads=int(count), package_watts=package, ram_watts=watts(region["energy"]["ram"])
    )


def curve(points: list[tuple[int, float]], threads: int) -> LoadCurve:
    """Make a curve of (busy threads, watts): at each load the mean, in a range that holds them all."""
    counts = sorted({count for count, _ in points})
    seen = [[watts for count, watts in points if count == each] for each in counts]
    return {
        "load": [count / threads for count in counts],
        "value": [round(statistics.mean(watts), 2) for watts in seen],
        "low": [round(min(watts) * (1 - _MARGIN), 2) for watts in seen],
        "high": [round(max(watts) * (1 + _MARGIN), 2) for watts in seen],
    }


def _record(machine: Machine, counts: list[int], speed: float) -> tuple[list[CpuMeasurement], list[str]]:
    """Run the loads as a recorded job. Return what they drew, and any trouble with the sensors."""
    plan = [[machine.cores_first(socket) for socket in machine.sockets], counts, speed]
    workload = python_module("hpcenergy.experiments.calibration.cpu_load", json.dumps(plan))
    without_others = ",".join(f"-{name}" for name in SOURCES if name not in _SOURCES)
    options = Options(sysfs=machine.sysfs, sensors=without_others, gpus="none")
    with recorded([], workload, options) as (spool, status):
        if status:
            raise Error(f"the calibration's load ended with status {status}", "see its messages above")
        summarizer = Summarizer([spool.metadata], spool.regions)
        for node in spool.nodes():
            summarizer.add(node)
        summary = summarizer.result()
    if not summary["regions"]:
        raise Error("the calibration's load was not recorded", "hpcenergy doctor says why")
    troubles = [one["message"].rstrip(".") for one in summary["warnings"] if one["code"] in _TROUBLES]
    return [_measurement(region, len(machine.sockets)) for region in summary["regions"]], troubles


def measure(sysfs: str, force: bool, say: Callable[[str], None], speed: float = 1.0) -> CpuProfile:
    """Measure this node's packages and memory. ``speed`` shortens it, for tests."""
    machine = Machine(sysfs)
    _check_counters(machine)
    if (usable := min(machine.allowed_cpus, machine.held_cpus)) < machine.cpus:
        raise Error(
            f"this job may use only {usable} of the {machine.cpus} CPUs",
            "calibrate on a whole node, as with srun --exclusive",
        )
    warnings = ["Other work was running, so these figures are too high"] if _is_busy(machine) else []
    if warnings and not force:
        raise Error("other work keeps this node's CPUs busy", "calibrate on an idle node, or give --force")
    threads = machine.cpus // len(machine.sockets)
    counts = busy_counts(threads, machine.threads_per_core)
    say(f"measuring {machine.cpu_model} from idle to full load, which takes up to a minute")
    measurements, troubles = _record(machine, counts, speed)
    ram = [(one["busy_threads"], one["ram_watts"]) for one in measurements if one["ram_watts"]]
    return {
        "format": profiles.FORMAT,
        "format_version": profiles.FORMAT_VERSION,
        "model": machine.cpu_model,
        "threads": threads,
        "ram_gib": round(machine.socket_gib, 1),
        "date": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "package": curve([(one["busy_threads"], one["package_watts"]) for one in measurements], threads),
        "ram": curve(ram, threads) if len(ram) == len(measurements) else None,
        "measurements": measurements,
        "warnings": warnings + troubles,
    }
