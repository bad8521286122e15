"""From what a run's processes traced to the nodes, ranks and sensors of a job."""

from __future__ import annotations

import hashlib
from typing import NamedTuple, cast

import numpy as np

import hpcenergy
from hpcenergy.errors import Error
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.recording import Node, Rank, RegionTree, SensorRecord, Trace
from hpcenergy.model.sensor import REST, Domain, Problem, Sensor
from hpcenergy.store.importers import nesting, trace_v1_metadata
from hpcenergy.store.importers.discover import ForeignTrace
from hpcenergy.store.importers.process import SOURCE, Process
from hpcenergy.store.splice import splice_records

#: With fewer different values than this, the changes are the workload's steps and not the sensor's.
_LEVELS_TO_TELL = 10
#: No sensor is read this often, so such times are in another unit.
_ABSURD_SPACING_SECONDS = 1e-6


class Response(NamedTuple):
    """How a sensor follows a step in power: after a delay, with this time constant."""

    delay_ms: float
    tau_ms: float


class Imported(NamedTuple):
    """A trace in the form that a job file stores."""

    job: JobMetadata
    regions: RegionTree
    nodes: list[Node]


def update_period(trace: Trace) -> float | None:
    """Estimate the seconds between fresh values, which polling faster does not shorten.

    Return None if all the readings have the same time.
    """
    spacings = np.diff(trace.time_ns)
    if not spacings.any():
        return None
    period = float(np.median(spacings[spacings > 0]))
    read = ~np.isnan(trace.values)
    times, values = trace.time_ns[read], trace.values[read]
    if len(np.unique(values)) >= _LEVELS_TO_TELL:
        period = max(period, float(np.median(np.diff(times[1:][np.diff(values) != 0]))))
    return period / 1e9


def _rank(process: Process, regions: RegionTree) -> Rank:
    """Make a rank from a process.

    It lasts while anything was traced, so the total is the integral of the whole trace.
    """
    events = nesting.events(process.calls, process.parents, regions, str(process.path.parent))
    powers = [traces["power"] for traces in process.devices.values()]
    begin, end = min(int(p.time_ns[0]) for p in powers), max(int(p.time_ns[-1]) for p in powers)
    if begin == end:
        raise Error(f"{process.path} has samples of only one moment, and energy needs at least two")
    if all(0 < (update_period(power) or 0) < _ABSURD_SPACING_SECONDS for power in powers):
        raise Error(f"{process.path}: the samples are under a microsecond apart; give times in nanoseconds")
    if len(events):
        first, last = int(events["time_ns"][0]), int(events["time_ns"][-1])
        if first > end or last < begin:
            raise Error(
                f"{process.path}: its times ({begin} to {end}) miss those of the events ({first} to {last}); "
                "both must be nanoseconds of one run"
            )
        begin, end = min(begin, first), max(end, last)
    kernels = sum(call.kind.startswith("parallel") for call in process.calls)
    return Rank(process.rank, begin, end, counts={"kernels": kernels}, events=events)


def _records(process: Process, host: str, position: int) -> list[SensorRecord]:
    """Make a sensor for each device that a process traced."""
    records = []
    for (domain, number), traces in process.devices.items():
        name = f"{host}:{domain}{number}"
        covers = {"gpu": f"gpu:{name}", "node": REST}.get(domain, f"{domain}:{number}")
        sensor = Sensor(name, cast(Domain, domain), SOURCE, [covers])
        if domain == "gpu" and number in process.cards:
            sensor.name, sensor.details["driver"], sensor.limit_watts = process.cards[number]
        records.append(SensorRecord(sensor, traces, [position] if domain == "gpu" else []))
    return records


def _node(
    host: str, processes: list[Process], regions: RegionTree, response: Response | None, size: int
) -> Node:
    """Make a node from the processes of one host."""
    ranks = [_rank(process, regions) for process in processes]
    for rank in ranks:
        rank.facts = {"size": str(size)}
    # Every rank records all of its host's devices.
    records = splice_records([r for at, one in enumerate(processes) for r in _records(one, host, at)])
    parts = [part for record in records for part in record.sensor.covers if part != REST]
    for record in records:
        sensor = record.sensor
        periods = {quantity: update_period(trace) for quantity, trace in record.traces.items()}
        sensor.period_seconds = {quantity: period for quantity, period in periods.items() if period}
        if "energy" in sensor.period_seconds:
            sensor.details["counter_refresh_seconds"] = sensor.period_seconds["energy"]
        if sensor.domain == "node":
            sensor.covers = [*parts, REST]
        if sensor.domain == "gpu" and response:
            sensor.details["response"] = {"power": {"delay_ms": response.delay_ms, "tau_ms": response.tau_ms}}
    node = Node(host, records, ranks)
    if len(processes) > 1 and not processes[0].host:
        reason = "ranks with no hostname in metadata.json are taken to share one host and its devices"
        node.problems.append(Problem(SOURCE, "node", reason))
    if not parts:
        reason = "the trace has only the node's meter, which summarize --scope node counts"
        node.problems.append(Problem(SOURCE, "node", reason))
    return node


def _identity(regions: RegionTree, nodes: list[Node]) -> str:
    """Make a run's ID from its data.

    It is the same however the files were named or saved, so that the run never counts twice.
    """
    digest = hashlib.sha256(ascii((regions.parents, regions.names)).encode())
    for node in nodes:
        for rank in node.ranks:
            digest.update(rank.events.tobytes())
        for record in node.sensors:
            for time_ns, values in record.traces.values():
                digest.update(time_ns.tobytes() + values.tobytes())
    return digest.hexdigest()[:12]


def assemble(run: ForeignTrace, response: Response | None = None) -> Imported:
    """Read a trace, and build its job's metadata, regions and nodes."""
    processes = run.read()
    hosts: dict[str, list[Process]] = {}
    for process in processes:
        hosts.setdefault(process.host or run.name, []).append(process)
    # A hole in the ranks' numbers then shows as a rank that left nothing.
    size = processes[-1].rank + 1 if len(processes) > 1 else 0
    regions = RegionTree()
    is_export = any(process.exported is not None for process in processes)
    if is_export and response:
        raise Error(f"{run.path} is an exported job, which holds no raw samples; leave out --response")
    nodes = [
        trace_v1_metadata.node(host, group, regions)
        if is_export
        else _node(host, group, regions, response, size)
        for host, group in hosts.items()
    ]
    job: JobMetadata = {
        "run": _identity(regions, nodes),
        "command": [processes[0].program or run.name],
        "launcher": "import",
        "imported": True,
        "begin_epoch_ns": min(rank.begin_ns for node in nodes for rank in node.ranks),
        "versions": {"hpcenergy": hpcenergy.__version__},
    }
    job |= {"label": run.group} if run.group else {}
    if is_export:
        job |= trace_v1_metadata.job(processes[0])
    return Imported(job, regions, nodes)
