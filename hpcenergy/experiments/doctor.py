"""What each node can measure, found out by recording a brief job there."""

from __future__ import annotations

import os
import platform
from importlib import metadata

import h5py

from hpcenergy.analysis.summary.build import Summarizer
from hpcenergy.errors import Error
from hpcenergy.experiments.record_workload import recorded
from hpcenergy.model import option_values
from hpcenergy.model.facts import RankNotes
from hpcenergy.model.options import Options
from hpcenergy.model.recording import Node
from hpcenergy.model.results import SCHEMA
from hpcenergy.model.results.doctor import (
    CuptiCheck,
    DoctorReport,
    Estimated,
    NodeCheck,
    ProblemEntry,
    SensorCheck,
    SlurmCheck,
)
from hpcenergy.model.results.summary import Summary
from hpcenergy.model.sensor import STACKS, Domain
from hpcenergy.model.slurm import PLUGINS
from hpcenergy.store.spool.reader import SpoolReader
from hpcenergy.system.installation import python_module
from hpcenergy.system.version import full_version
from hpcenergy.wrapper.ranks import own_rank
from hpcenergy.wrapper.slurm_energy import SlurmCommands

_GET_CUPTI = (
    "load the CUDA module, or pip install nvidia-cuda-cupti (nvidia-cuda-cupti-cu12 for CUDA 12), "
    "or give --cupti PATH"
)
#: By the hook's note.
_CUPTI_PROBLEMS = {
    "cupti": None,
    "absent": f"libcupti was not found; {_GET_CUPTI}",
    "version": f"this libcupti is not of CUDA 11.8 to 13; {_GET_CUPTI}",
    "refused": "this libcupti does not work with the driver; give --cupti one no newer than the driver",
    "other_tool": "another profiler has CUPTI; run without it, and unset CUDA_INJECTION64_PATH",
}
_NO_CUDA = "CUDA did not start, or did not load the hook; check that a CUDA program runs here"
_OF_INTEREST = {
    "dead_sensor",
    "impossible_reading",
    "frozen_sensor",
    "sensors_disagree",
    "sensor_absent",
    "unmeasured",
    "includes_ram",
}
_OF_INTEREST |= {"polled_power", "parts_exceed_node", "shared_node", "gap", "no_space"}


def versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {
        "hpcenergy": full_version(),
        "python": platform.python_version(),
        "system": platform.platform(),
        "hdf5": h5py.version.hdf5_version,
    }
    for name in ("numpy", "h5py", "nvidia-ml-py", "typer", "mpi4py"):
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = None
    return found


def examine(launcher: list[str], options: Options) -> DoctorReport:
    options = options._replace(gpus="all", kernels=True, spaced=False, fence="auto")
    workload = python_module("hpcenergy.experiments.doctor_workload")
    with recorded(launcher, workload, options) as (spool, status):
        if not spool.hosts:
            raise Error(
                f"the trial job recorded nothing, and ended with status {status}", "see its messages above"
            )
        nodes = [_describe(node, spool, options.stacks) for node in spool.nodes()]
    is_under_slurm = spool.metadata.get("launcher") == "srun" or (
        "SLURM_JOB_ID" in os.environ and not own_rank().rank
    )
    slurm = (
        _check_slurm() if is_under_slurm and option_values.parse_sensors(options.sensors).asks_slurm else None
    )
    return {"schema": SCHEMA, "versions": versions(), "nodes": nodes, "slurm_energy": slurm}


def _check_slurm() -> SlurmCheck | None:
    if (plugin := SlurmCommands().plugin()) is None:
        return None
    return {"plugin": plugin or None, "covers": PLUGINS[plugin].covers if plugin in PLUGINS else None}


def _describe(node: Node, spool: SpoolReader, has_stacks: bool) -> NodeCheck:
    summarizer = Summarizer([spool.metadata], spool.regions)
    summarizer.add(node)
    summary = summarizer.result()
    seconds = summary["job"]["seconds"]
    sensors = {
        (r.sensor.details.get("sum_with", r.sensor.id), r.sensor.source): r.sensor for r in node.sensors
    }
    entries = []
    for entry in summary["sensors"]:
        sensor = sensors.get((entry["id"], entry["source"]))
        entries.append(
            SensorCheck(
                id=entry["id"],
                domain=entry["domain"],
                source=entry["source"],
                name=entry["name"],
                covers=entry["covers"],
                counted=entry["counted"],
                period_seconds=entry["period_seconds"],
                basis=entry["joules"]["basis"],
                watts=entry["joules"]["value"] / seconds,
                method=sensor.model["method"] if sensor and sensor.model else None,
            )
        )
    samples = summary["stacks"]["samples"] if summary["stacks"] else 0
    estimated = sorted({entry["domain"] for entry in entries if entry["method"]})
    return {
        "host": node.host,
        "machine": node.machine,
        "drivers": sorted({driver for s in sensors.values() if (driver := s.details.get("driver"))}),
        "sensors": entries,
        "estimated": [_why_estimated(domain, node, summary) for domain in estimated],
        "problems": [
            ProblemEntry(source=p.source, domain=p.domain, reason=p.reason, fix=p.fix) for p in node.problems
        ],
        "warnings": [warning for warning in summary["warnings"] if warning["code"] in _OF_INTEREST],
        "hook": {"loads": bool(node.ranks) and all(len(rank.events) and rank.exited for rank in node.ranks)},
        "stacks": {
            "samples": samples,
            "complete": bool(samples) and all(p.source != STACKS for p in node.problems),
        }
        if has_stacks
        else None,
        "cupti": _check_cupti(node) if any(entry["source"] == "nvml" for entry in entries) else None,
    }


def _check_cupti(node: Node) -> CuptiCheck:
    notes = next((rank.notes for rank in node.ranks if "gpu_trace" in rank.notes), RankNotes())
    return {
        "path": (notes.get("cupti_path") or [""])[-1] or None,
        "version": (notes.get("cupti_version") or [0])[-1] or None,
        "problem": _CUPTI_PROBLEMS.get(notes.get("gpu_trace", [""])[-1], _NO_CUDA),
    }


def _why_estimated(domain: Domain, node: Node, summary: Summary) -> Estimated:
    # RAM counters need the same permission as the package's.
    problem = next((p for p in node.problems if p.domain in (domain, "cpu")), None)
    cpu_measured = any(
        s["domain"] == "cpu" and s["joules"]["basis"] == "measured" for s in summary["sensors"]
    )
    if problem and not (domain == "ram" and cpu_measured):
        return {"domain": domain, "reason": problem.reason, "fix": problem.fix or None}
    if any(record.sensor.domain == domain and not record.sensor.model for record in node.sensors):
        return {"domain": domain, "reason": "its sensor gives no readings", "fix": None}
    if node.machine.get("virtual") and not cpu_measured:
        return {"domain": domain, "reason": "this virtual machine has no energy counters", "fix": None}
    if domain == "cpu" and node.machine.get("arch") == "x86_64":
        return {"domain": domain, "reason": "no RAPL driver is loaded", "fix": "modprobe intel_rapl_msr"}
    return {"domain": domain, "reason": "this hardware has no counter for it", "fix": None}
