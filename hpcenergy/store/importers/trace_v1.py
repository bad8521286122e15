"""The layouts of the Kokkos energy tools: trace format v1, and the connector's files."""

from __future__ import annotations

import bisect
import contextlib
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast, get_args

import numpy as np

from hpcenergy.errors import Error
from hpcenergy.model.facts import RankCounts, read_facts
from hpcenergy.model.metadata import JobMetadata, MachineFacts
from hpcenergy.model.recording import (
    EVENT,
    FOREIGN_PROCESS,
    ROOT,
    TOTAL,
    Edge,
    Fencing,
    Node,
    Rank,
    RegionTree,
    Rows,
    SensorRecord,
    Trace,
)
from hpcenergy.model.sensor import Domain, Gpu, Problem, Sensor
from hpcenergy.store.checks import DAMAGE, check_type
from hpcenergy.store.importers.csv_table import Table, key_of, read_text
from hpcenergy.store.importers.process import (
    DOMAINS,
    NO_PARENT,
    SOURCE,
    Call,
    Process,
    in_order,
    parents_by_containment,
    read_calls,
    read_power,
)

EXPORT_KEY, EXPORT_VERSION = "hpcenergy", 1
JOB_KEYS = ["command", "label", "launcher", "exit_code", "interrupted", "spaced", "work", "work_unit"]
#: As a part of the total.
NEGLIGIBLE_RANGE = 0.005


@contextlib.contextmanager
def _reading(process: Process) -> Iterator[dict[str, Any]]:
    """Yield what the export added to a process's metadata. Any misfit in the block becomes an Error."""
    path = process.path.with_name("metadata.json")
    if process.exported is None:
        raise Error(f'{path} lacks the "{EXPORT_KEY}" key that other ranks have', "export the job again")
    try:
        if process.exported["version"] != EXPORT_VERSION:
            raise Error(f"{path} was written by a newer hpcenergy", "upgrade to import it")
        yield process.exported
    except DAMAGE:
        cause = f'its "{EXPORT_KEY}" key is damaged, or does not fit the files beside it'
        raise Error(f"{path}: {cause}", "export the job again") from None


def exported_job(process: Process) -> JobMetadata:
    """Restore the metadata of the job that was exported."""
    with _reading(process) as extra:
        found = {key: extra["job"][key] for key in JOB_KEYS if key in extra["job"]}
        check_type(found, JobMetadata)
        return cast(JobMetadata, found)


def _marks(process: Process, marks: list[dict[str, Any]]) -> dict[str, dict[int, Any]]:
    """Expand the marks on ranges of events: for each fact, its value by the id of each event that has it."""
    ids = sorted(process.ids)
    found: dict[str, dict[int, Any]] = {
        key: {} for key in ("name", "kind", "lane", "fencing", "ending", "placeholder")
    }
    for mark in marks:
        for first, last in mark["ids"]:
            marked = ids[bisect.bisect_left(ids, first) : bisect.bisect_right(ids, last)]
            for key in found.keys() & mark.keys():
                found[key].update(dict.fromkeys(marked, mark[key]))
    return found


def _events(process: Process, marks: dict[str, dict[int, Any]], regions: RegionTree) -> Rows:
    """Restore a rank's events. Ids run lane by lane, in the order in which the calls began."""
    rows = []
    stack: list[tuple[int, int, int, int, int | None]] = []

    def close_down_to(parent: int) -> None:
        while (stack[-1][0] if stack else NO_PARENT) != parent:
            _, end_ns, region, lane, ending = stack.pop()
            if ending is not None:
                rows.append((end_ns, region, lane, int(Edge(ending)), int(Fencing.FENCED)))

    for number, at in sorted(zip(process.ids, range(len(process.ids)), strict=True)):
        if number in marks["placeholder"]:
            continue
        close_down_to(process.parents[at])
        call, lane = process.calls[at], marks["lane"].get(number, 0)
        name, kind = str(marks["name"].get(number, call.name)), str(marks["kind"].get(number, call.kind))
        region = regions.add(stack[-1][2] if stack else ROOT, name, kind)
        if (fencing := marks["fencing"].get(number, Fencing.FENCED)) is not None:
            rows.append((call.start_ns, region, lane, int(Edge.BEGIN), int(fencing)))
        stack.append((at, call.end_ns, region, lane, marks["ending"].get(number, Edge.END)))
    close_down_to(NO_PARENT)
    return np.array(rows, EVENT)


def _exported_rank(process: Process, extra: dict[str, Any], regions: RegionTree) -> Rank:
    events = _events(process, _marks(process, extra["marks"]), regions)
    numbers = [ROOT]
    for parent, name, kind in extra["regions"]:
        numbers.append(regions.add(numbers[parent], str(name), str(kind)))
    pauses = np.array([*map(tuple, extra["pauses"])], EVENT)
    totals = np.array([*map(tuple, extra["totals"])], TOTAL)
    for table in (pauses, totals):
        table["region"] = np.array(numbers)[table["region"]]
    events = np.insert(events, np.array(extra["pause_places"], int) - np.arange(len(pauses)), pauses)
    facts = extra["rank"]
    return Rank(
        int(facts["number"]),
        int(facts["begin_ns"]),
        int(facts["end_ns"]),
        bool(facts["exited"]),
        facts=read_facts({key: str(value) for key, value in facts["facts"].items()}),
        gpus=[Gpu(str(gpu), "cuda", []) for gpu in facts["gpus"]],
        counts=cast(RankCounts, {key: int(value) for key, value in facts["counts"].items()}),
        events=events,
        totals=totals,
    )


def _record(process: Process, series: dict[str, Any]) -> SensorRecord:
    """Restore a sensor and its readings.

    It uses the energy column, which is exact, whereas the power column is a mean around each time.
    """
    if series["measures"] not in get_args(Domain):
        raise ValueError
    traces = process.devices[DOMAINS[series["domain"]], series["device_id"]]
    time_ns, joules = traces.get("energy") or (traces["power"].time_ns, 0 * traces["power"].values)
    covers, period = [*map(str, series["covers"])], float(series["period_seconds"])
    sensor = Sensor(str(series["id"]), series["measures"], SOURCE, covers, str(series["name"]))
    if series["basis"] == "measured" or sensor.domain in ("combined", "node"):
        # These two have no models, so what was estimated is gaps. The analysis fills them in again.
        for begin_ns, end_ns in series.get("gaps_ns", []):
            before, after = time_ns <= begin_ns, time_ns >= end_ns
            joules = np.concatenate([joules[before], [np.inf], joules[after]])
            time_ns = np.concatenate([time_ns[before], [int(begin_ns)], time_ns[after]])
        sensor.period_seconds = {"energy": period}
        return SensorRecord(sensor, {"energy": Trace(time_ns, joules)})
    # The analysis knows an estimate by its model. This one is a straight line, with power as the load.
    watts = np.append(0.0, np.diff(joules) / np.maximum(np.diff(time_ns), 1) * 1e9)
    most = float(watts.max()) or 1.0
    sensor.model = {
        "load": [0, 1],
        "method": str(series["method"]),
        "value": [0, most],
        "low": [0, most * float(series["low"])],
        "high": [0, most * float(series["high"])],
    }
    sensor.period_seconds = {"load": period}
    return SensorRecord(sensor, {"load": Trace(time_ns, watts / most)})


def exported_node(host: str, processes: list[Process], regions: RegionTree) -> Node:
    """Restore a node, with its ranks and sensors, from the processes of one host."""
    found, with_others = Node(host), set()
    for process in processes:
        with _reading(process) as extra:
            found.ranks.append(_exported_rank(process, extra, regions))
            with_others.update(extra["rank"]["gpus_shared_with_others"])
    # Every rank has the same samples.
    with _reading(processes[0]) as extra:
        found.complete = bool(extra["node"]["complete"])
        found.machine = cast(MachineFacts, dict(extra["node"]["machine"]))
        for series in extra["series"]:
            record = _record(processes[0], series)
            gpus = set(record.sensor.gpus)
            if record.sensor.domain != "node":
                users = [n for n, rank in enumerate(found.ranks) if gpus & {g.id for g in rank.gpus or []}]
                record.users = [FOREIGN_PROCESS, *users] if gpus & with_others else users
            found.sensors.append(record)
            if series["basis"] == "measured" and series["high"] - series["low"] > NEGLIGIBLE_RANGE:
                reason = (
                    f"{record.sensor.id} had gaps or errors in its readings; its range was "
                    f"{series['low']:.1%} to {series['high']:.1%} of its energy, which this one leaves out"
                )
                found.problems.append(Problem(SOURCE, record.sensor.domain, reason))
    return found


POWER, EVENTS, METADATA = "power_samples.csv", "events.csv", "metadata.json"


def rank_of(folder: Path) -> int | None:
    """Return the N of a folder named rank_N, or None for any other name."""
    match = re.fullmatch(r"rank_(\d{1,7})", folder.name, re.IGNORECASE)
    return int(match[1]) if match else None


def _metadata(path: Path) -> dict[str, Any]:
    try:
        metadata = json.loads(read_text(path).strip() or "{}")
    except json.JSONDecodeError as error:
        raise Error(f"{path}, line {error.lineno}: this is not JSON ({error.msg})") from None
    if not isinstance(metadata, dict):
        raise Error(f'{path}, line 1: it should hold one object, such as {{"hostname": "node1"}}')
    version = str(metadata.get("spec_version") or "1")
    if version.partition(".")[0] != "1":
        raise Error(f"{path}: spec_version is {version!r}, and only version 1 can be read")
    return metadata


def _devices(path: Path) -> dict[tuple[str, int], dict[str, Trace]]:
    """Read the power samples, by device and then by quantity."""
    table = Table(path, ["timestamp_ns", "domain", "device_id", "power_watts"])
    times, watts = table.times("timestamp_ns"), read_power(table, "power_watts")
    # The format defines this column as the hardware's cumulative counter.
    joules = table.numbers("energy_joules", "J") if "energy_joules" in table else np.full(len(table), np.nan)
    rows_of: dict[tuple[str, int], list[int]] = {}
    keys = zip(table.keywords("domain", DOMAINS), table.integers("device_id").tolist(), strict=True)
    for row, key in enumerate(keys):
        rows_of.setdefault(key, []).append(row)
    devices = {}
    for key in sorted(rows_of):
        rows = np.array(rows_of[key])
        devices[key] = {"power": in_order(times[rows], watts[rows])}
        filled = rows[~np.isnan(joules[rows])]
        if joules[filled].any():
            devices[key]["energy"] = in_order(times[filled], joules[filled])
    return devices


def _calls(path: Path) -> tuple[list[Call], list[int], list[int]]:
    """Read the events. Return the calls, the positions of their parents, and their ids."""
    table = Table(path, ["id", "parent_id", "name", "category", "start_ns", "end_ns"], free_text="name")
    calls = read_calls(table, "category", "start_ns", "end_ns")
    parent_ids = table.integers("parent_id", if_empty=0).tolist()
    row_of: dict[int, int] = {}
    for row, number in enumerate(table.integers("id").tolist()):
        if calls[row_of.setdefault(number, row)] != calls[row]:
            raise table.error(row, f"id {number} is also that of an earlier, different event")
    rows = list(row_of.values())
    position = {number: at for at, number in enumerate(row_of) if number}
    # A parent that never ended has no row.
    parents = [position.get(parent_ids[row], NO_PARENT) for row in rows]
    reached_from = [-1] * len(rows)
    for first in range(len(rows)):
        at = first
        while at != NO_PARENT and reached_from[at] < 0:
            reached_from[at], at = first, parents[at]
        if at != NO_PARENT and reached_from[at] == first:
            raise table.error(rows[at], "parent_id makes the event its own ancestor")
    return [calls[row] for row in rows], parents, list(row_of)


def read(folders: dict[Path, list[Path]]) -> list[Process]:
    """Read a process from each rank's folder. ``folders`` gives the files in each."""
    processes = []
    for folder, found in folders.items():
        files = {file.name.lower(): file for file in found}
        if POWER not in files:
            raise Error(f"{folder / POWER} is missing, so there is no energy to import")
        metadata = _metadata(files[METADATA]) if METADATA in files else {}
        extra = metadata.get(EXPORT_KEY)
        # An exported job keeps the ranks of a node whose sensors gave nothing.
        devices = {} if isinstance(extra, dict) and extra.get("series") == [] else _devices(files[POWER])
        calls, parents, ids = _calls(files[EVENTS]) if EVENTS in files else ([], [], [])
        host, program = (str(metadata.get(key) or "").strip() for key in ("hostname", "app_name"))
        rank = rank_of(folder) or 0
        processes.append(Process(files[POWER], devices, calls, parents, rank, host, program, extra, ids))
    return sorted(processes, key=lambda process: process.rank)


_FILE = re.compile(r"([^.].*)-nvml-(\w+)\.csv", re.IGNORECASE)
#: The earlier tools end their file of power so. Logs of nvidia-smi get such names too.
_EARLIER = re.compile(r"([^.].*?)(_gpu_power|-gpus)\.csv", re.IGNORECASE)
_CALL_FILES = ("kernels", "regions")
_EARLIER_TIME = "timestamp_nanoseconds"
#: What is left of an epoch time's resolution in a spreadsheet's 15 digits.
_SPREADSHEET_NS = 10_000


def _is_earlier(path: Path) -> bool:
    """Tell whether a file has the earlier tools' column of times."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return key_of(_EARLIER_TIME) in key_of(file.read(4096).decode("ascii", "ignore"))
    return False


def runs_among(files: list[Path]) -> dict[str, dict[str, Path]]:
    """Group the connector's files by their prefix, and then by what they hold."""
    runs: dict[str, dict[str, Path]] = {}
    for file in files:
        if match := _FILE.fullmatch(file.name):
            runs.setdefault(match[1], {})[match[2].lower()] = file
        elif (match := _EARLIER.fullmatch(file.name)) and _is_earlier(file):
            parts = {part: file.with_name(f"{match[1]}{match[2][0]}{part}.csv") for part in _CALL_FILES}
            runs[match[1]] = {"gpus": file} | {part: path for part, path in parts.items() if path in files}
    return runs


def _connector_calls(path: Path, is_earlier: bool) -> list[Call]:
    times = [f"{edge}_time_{'ns' if is_earlier else 'epoch_ns'}" for edge in ("start", "end")]
    table = Table(path, ["name", *([] if is_earlier else ["type"]), *times], free_text="name")
    calls = read_calls(table, "type", *times)
    # Round times may be true ones. Only a duration that they do not give shows that digits were lost.
    if "duration_ns" in table and not any(t % _SPREADSHEET_NS for call in calls for t in call[2:]):
        for row, (call, cell) in enumerate(zip(calls, table.texts("duration_ns"), strict=True)):
            if cell.isdecimal() and 0 < abs(int(cell) - (call.end_ns - call.start_ns)) <= _SPREADSHEET_NS:
                cause = "the times were rounded to 15 digits, as spreadsheets do"
                raise table.error(row, cause, "use the original file")
    return calls


def read_connector(prefix: Path, files: dict[str, Path]) -> list[Process]:
    """Read one run's files, which describe one process. Only the earlier layouts have several GPUs."""
    if is_earlier := "gpus" in files:
        table = Table(files["gpus"], [_EARLIER_TIME, "power_watts", "device_id"])
        times, watts = table.times(_EARLIER_TIME), read_power(table, "power_watts")
        gpus = table.integers("device_id")
    elif "power" in files:
        table = Table(files["power"], ["time_epoch_ns", "power_w"])
        times, watts = table.times("time_epoch_ns"), read_power(table, "power_w")
        gpus = np.zeros(len(table), int)
    else:
        raise Error(f"{prefix}-nvml-power.csv is missing, so there is no energy to import")
    devices = {
        ("gpu", gpu): {"power": in_order(times[gpus == gpu], watts[gpus == gpu])}
        for gpu in np.unique(gpus).tolist()
    }
    paths = [files[part] for part in _CALL_FILES if part in files]
    calls = list(dict.fromkeys(call for path in paths for call in _connector_calls(path, is_earlier)))
    # The earlier tools give their files the same names on every host.
    host = f"{prefix.name}-{zlib.crc32(np.sort(watts).tobytes()):08x}" if is_earlier else ""
    return [Process(table.path, devices, calls, parents_by_containment(calls), host=host)]
