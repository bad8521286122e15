"""A trace that hpcenergy export wrote: metadata.json says what trace format v1 cannot."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Iterator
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
from hpcenergy.store.importers.process import DOMAINS, NO_PARENT, SOURCE, Process

KEY, VERSION = "hpcenergy", 1
JOB_KEYS = ["command", "label", "launcher", "exit_code", "interrupted", "spaced", "work", "work_unit"]
#: As a part of the total.
NEGLIGIBLE_RANGE = 0.005


@contextlib.contextmanager
def _reading(process: Process) -> Iterator[dict[str, Any]]:
    """Yield what the export added to a process's metadata. Any misfit in the block becomes an Error."""
    path = process.path.with_name("metadata.json")
    if process.exported is None:
        raise Error(f'{path} lacks the "{KEY}" key that other ranks have', "export the job again")
    try:
        if process.exported["version"] != VERSION:
            raise Error(f"{path} was written by a newer hpcenergy", "upgrade to import it")
        yield process.exported
    except DAMAGE:
        cause = f'its "{KEY}" key is damaged, or does not fit the files beside it'
        raise Error(f"{path}: {cause}", "export the job again") from None


def job(process: Process) -> JobMetadata:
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


def _rank(process: Process, extra: dict[str, Any], regions: RegionTree) -> Rank:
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


def node(host: str, processes: list[Process], regions: RegionTree) -> Node:
    """Restore a node, with its ranks and sensors, from the processes of one host."""
    found, with_others = Node(host), set()
    for process in processes:
        with _reading(process) as extra:
            found.ranks.append(_rank(process, extra, regions))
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
