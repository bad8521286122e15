"""Finding the runs that a path stands for, and making nodes, ranks and sensors of them."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

from hpcenergy.errors import Error
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.profiles import ResponseFigures
from hpcenergy.model.recording import Node, Rank, RegionTree, SensorRecord
from hpcenergy.model.sensor import REST, Domain, Problem, Sensor
from hpcenergy.model.stored import StoredNode
from hpcenergy.store.combine import splice_records
from hpcenergy.store.importers import nvidia_smi, trace_v1
from hpcenergy.store.importers.log_lines import looks_like_log
from hpcenergy.store.importers.process import SOURCE, Process, events_of, update_period
from hpcenergy.system.version import full_version

_LOG_SUFFIXES = (".csv", ".tsv", ".log", ".txt", ".out")
_EXPECTED = f"PREFIX-nvml-power.csv or {trace_v1.POWER}"


class ForeignTrace(NamedTuple):
    """One run that another tool traced, found but not yet read."""

    #: Its own name, after those of the folders between it and the path that was given.
    name: str
    path: Path
    read: Callable[[], list[Process] | nvidia_smi.Log]
    #: In a tree of runs, the folders that it shares with its repeats.
    group: str = ""


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    except OSError as error:
        raise Error(f"cannot read {folder}: {error.strerror}") from None


def _read_v1(folders: list[Path]) -> list[Process]:
    return trace_v1.read({folder: _entries(folder) for folder in folders})


def _is_v1(folder: Path) -> bool:
    return any(entry.name.lower() in (trace_v1.POWER, trace_v1.EVENTS) for entry in _entries(folder))


def _connector_run(prefix: Path, files: dict[str, Path], above: list[str]) -> ForeignTrace:
    read = partial(trace_v1.read_connector, prefix, files)
    return ForeignTrace("_".join([*above, prefix.name]), prefix, read, "/".join(above))


def _log_run(path: Path, above: list[str]) -> ForeignTrace:
    return ForeignTrace("_".join([*above, path.stem]), path, partial(nvidia_smi.read, path), "/".join(above))


def _runs_in(folder: Path, above: list[str], seen: set[str]) -> Iterator[ForeignTrace]:
    """Yield the runs in a folder and in the folders below it."""
    # A link such as "latest" must not give a run twice, or lead in a circle.
    if os.path.realpath(folder) in seen:
        return
    seen.add(os.path.realpath(folder))
    name = "_".join(above) or os.path.basename(os.path.abspath(folder))
    try:
        entries = _entries(folder)
        inner = list(filter(os.path.isdir, entries))
        ranks = [one for one in inner if trace_v1.rank_of(one) is not None]
        ranks = ranks if any(map(_is_v1, ranks)) else []
    except Error as error:
        yield ForeignTrace(name, folder, partial(_fail, error))
        return
    if _is_v1(folder):
        yield ForeignTrace(name, folder, partial(_read_v1, [folder]), "/".join(above[:-1]))
    if ranks:
        yield ForeignTrace(name, folder, partial(_read_v1, ranks), "/".join(above[:-1]))
    for prefix, files in trace_v1.runs_among(entries).items():
        yield _connector_run(folder / prefix, files, above)
    for path in (one for one in entries if one.suffix.lower() in _LOG_SUFFIXES and one.is_file()):
        if looks_like_log(path):
            yield _log_run(path, above)
    for one in sorted(set(inner) - set(ranks), key=lambda one: (os.path.islink(one), one)):
        yield from _runs_in(one, [*above, one.name], seen)


def _fail(error: Error) -> list[Process]:
    """Raise the error of a folder that cannot be listed, so that it fails as one run and stops no others."""
    raise error


def find(trace: str) -> list[ForeignTrace]:
    """Find the runs that a path stands for. Raise Error if there is none."""
    path = Path(trace)
    folder = path.parent
    is_folder = os.path.isdir(path)
    if is_folder and (runs := list(_runs_in(path, [], set()))):
        return runs
    if os.path.isfile(path) and path.name.lower() in (trace_v1.POWER, trace_v1.EVENTS, trace_v1.METADATA):
        if trace_v1.rank_of(Path(os.path.abspath(folder))) is not None:
            folder = Path(os.path.normpath(folder / ".."))
        if runs := [run for run in _runs_in(folder, [], set()) if run.path == folder]:
            return runs
    beside = trace_v1.runs_among(_entries(folder)) if os.path.isdir(folder) else {}
    owners = (name for name, files in beside.items() if path in files.values())
    for name in (*owners, path.name, re.sub(r"-(nvml-?)?$", "", path.name)):
        if name in beside:
            return [_connector_run(folder / name, beside[name], [])]
    if is_folder:
        raise Error(
            f"{trace} holds no trace: no file in or below it is a log of nvidia-smi, or is named {_EXPECTED}"
        )
    if os.path.exists(path):
        return [_log_run(path, [])]
    raise Error(f"{trace} does not exist, and is not the prefix of a file PREFIX-nvml-power.csv")


#: No sensor is read this often, so such times are in another unit.
_ABSURD_SPACING_SECONDS = 1e-6


def _rank(process: Process, regions: RegionTree) -> Rank:
    """Make a rank from a process.

    It lasts while anything was traced, so the total is the integral of the whole trace.
    """
    events = events_of(process.calls, process.parents, regions, str(process.path.parent))
    powers = [traces["power"] for traces in process.devices.values()]
    begin, end = min(int(p.time_ns[0]) for p in powers), max(int(p.time_ns[-1]) for p in powers)
    if begin == end:
        raise Error(f"{process.path} has samples of only one moment, and energy needs at least two")
    if all(0 < (update_period(power) or 0) < _ABSURD_SPACING_SECONDS for power in powers):
        raise Error(f"{process.path}: the samples are under a microsecond apart", "give times in nanoseconds")
    if len(events):
        first, last = int(events["time_ns"][0]), int(events["time_ns"][-1])
        if first > end or last < begin:
            raise Error(
                f"{process.path}: its times ({begin} to {end}) miss those of the events ({first} to {last})",
                "both must be nanoseconds of one run",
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
        if not process.host:
            # Runs whose logs name no host are taken to be of one machine.
            sensor.details["identity"] = f"{domain}{number}"
        records.append(SensorRecord(sensor, traces, [position] if domain == "gpu" else []))
    return records


def _node(host: str, processes: list[Process], regions: RegionTree, size: int) -> Node:
    """Make a node from the processes of one host."""
    ranks = [_rank(process, regions) for process in processes]
    for rank in ranks:
        rank.facts = {"size": size}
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


def _traced_job(
    run: ForeignTrace, processes: list[Process], regions: RegionTree
) -> tuple[JobMetadata, list[Node]]:
    """Build the nodes of a trace of the Kokkos energy tools, and the metadata that it gives."""
    hosts: dict[str, list[Process]] = {}
    for process in processes:
        hosts.setdefault(process.host or run.name, []).append(process)
    job: JobMetadata = {"command": [processes[0].program or run.name]}
    if any(process.exported is not None for process in processes):
        nodes = [trace_v1.exported_node(host, group, regions) for host, group in hosts.items()]
        job |= trace_v1.exported_job(processes[0])
    else:
        # A hole in the ranks' numbers then shows as a rank that left nothing.
        size = processes[-1].rank + 1 if len(processes) > 1 else 0
        nodes = [_node(host, group, regions, size) for host, group in hosts.items()]
    return {"run": _identity(regions, nodes), **job}, nodes


def assemble(
    run: ForeignTrace, response: ResponseFigures | None = None
) -> tuple[JobMetadata, RegionTree, Sequence[StoredNode]]:
    """Read a trace, and build its job's metadata, regions and nodes."""
    found, regions = run.read(), RegionTree()
    if isinstance(found, nvidia_smi.Log):
        own, nodes = JobMetadata(run=found.identity, command=[run.path.name]), found.nodes
    elif response and any(process.exported is not None for process in found):
        raise Error(f"{run.path} is an exported job, which holds no raw samples", "leave out --response")
    else:
        own, traced = _traced_job(run, found, regions)
        nodes = list(map(StoredNode.of, traced))
    for sensor in (one.record.sensor for node in nodes for one in node.sensors):
        if sensor.domain == "gpu" and response:
            # It takes the place of any lag that was assumed.
            sensor.average_seconds = 0.0
            sensor.details["response"] = {
                "power_average" if "power_average" in sensor.period_seconds else "power": response
            }
    job: JobMetadata = {
        "launcher": "import",
        "imported": True,
        "begin_epoch_ns": min(one.rank.begin_ns for node in nodes for one in node.ranks),
        "versions": {"hpcenergy": full_version()},
    }
    if run.group:
        job["label"] = run.group
    return job | own, regions, nodes
