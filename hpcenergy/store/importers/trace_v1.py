"""The two layouts of the Kokkos energy tools: trace format v1, and the connector's files."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from hpcenergy.errors import Error
from hpcenergy.model.recording import Trace
from hpcenergy.store.importers import trace_v1_metadata
from hpcenergy.store.importers.csv_table import Table, read_text
from hpcenergy.store.importers.process import (
    DOMAINS,
    NO_PARENT,
    Call,
    Process,
    in_order,
    parents_by_containment,
    read_calls,
    read_power,
)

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
        extra = metadata.get(trace_v1_metadata.KEY)
        # An exported job keeps the ranks of a node whose sensors gave nothing.
        devices = {} if isinstance(extra, dict) and extra.get("series") == [] else _devices(files[POWER])
        calls, parents, ids = _calls(files[EVENTS]) if EVENTS in files else ([], [], [])
        host, program = (str(metadata.get(key) or "").strip() for key in ("hostname", "app_name"))
        rank = rank_of(folder) or 0
        processes.append(Process(files[POWER], devices, calls, parents, rank, host, program, extra, ids))
    return sorted(processes, key=lambda process: process.rank)


_FILE = re.compile(r"([^.].*)-nvml-(\w+)\.csv", re.IGNORECASE)
_START, _END = "start_time_epoch_ns", "end_time_epoch_ns"
#: What is left of an epoch time's resolution in a spreadsheet's 15 digits.
_SPREADSHEET_NS = 10_000


def prefix_of(file_name: str) -> str | None:
    """Return the PREFIX in the name of one of the connector's files, or None for any other name."""
    match = _FILE.fullmatch(file_name)
    return match[1] if match else None


def runs_among(files: list[Path]) -> dict[str, dict[str, Path]]:
    """Group the connector's files by their prefix, and then by what they hold."""
    runs: dict[str, dict[str, Path]] = {}
    for file in files:
        if match := _FILE.fullmatch(file.name):
            runs.setdefault(match[1], {})[match[2].lower()] = file
    return runs


def _connector_calls(path: Path) -> list[Call]:
    table = Table(path, ["name", "type", _START, _END], free_text="name")
    calls = read_calls(table, "type", _START, _END)
    # Round times may be true ones. Only a duration that they do not give shows that digits were lost.
    if "duration_ns" in table and not any(t % _SPREADSHEET_NS for call in calls for t in call[2:]):
        for row, (call, cell) in enumerate(zip(calls, table.texts("duration_ns"), strict=True)):
            if cell.isdecimal() and 0 < abs(int(cell) - (call.end_ns - call.start_ns)) <= _SPREADSHEET_NS:
                cause = "the times were rounded to 15 digits, as spreadsheets do"
                raise table.error(row, cause, "use the original file")
    return calls


def read_connector(prefix: Path, files: dict[str, Path]) -> list[Process]:
    """Read one run's files, which always describe one process and one GPU."""
    if "power" not in files:
        raise Error(f"{prefix}-nvml-power.csv is missing, so there is no energy to import")
    table = Table(files["power"], ["time_epoch_ns", "power_w"])
    power = in_order(table.times("time_epoch_ns"), read_power(table, "power_w"))
    rows = (
        call for part in ("kernels", "regions") if part in files for call in _connector_calls(files[part])
    )
    calls = list(dict.fromkeys(rows))
    return [Process(table.path, {("gpu", 0): {"power": power}}, calls, parents_by_containment(calls))]
