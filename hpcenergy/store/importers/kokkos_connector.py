"""The Kokkos energy connector's layout: PREFIX-nvml-power.csv, -regions.csv and -kernels.csv."""

from __future__ import annotations

import re
from pathlib import Path

from hpcenergy.errors import Error
from hpcenergy.store.importers.csv_table import Table
from hpcenergy.store.importers.nesting import Call, parents_by_containment, read_calls
from hpcenergy.store.importers.process import Process, in_order, read_power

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


def _calls(path: Path) -> list[Call]:
    table = Table(path, ["name", "type", _START, _END], free_text="name")
    calls = read_calls(table, "type", _START, _END)
    # Round times may be true ones. Only a duration that they do not give shows that digits were lost.
    if "duration_ns" in table and not any(t % _SPREADSHEET_NS for call in calls for t in call[2:]):
        for row, (call, cell) in enumerate(zip(calls, table.texts("duration_ns"), strict=True)):
            if cell.isdecimal() and 0 < abs(int(cell) - (call.end_ns - call.start_ns)) <= _SPREADSHEET_NS:
                cause = "the times were rounded to 15 digits, as spreadsheets do; use the original file"
                raise table.error(row, cause)
    return calls


def read(prefix: Path, files: dict[str, Path]) -> list[Process]:
    """Read one run's files, which always describe one process and one GPU."""
    if "power" not in files:
        raise Error(f"{prefix}-nvml-power.csv is missing, so there is no energy to import")
    table = Table(files["power"], ["time_epoch_ns", "power_w"])
    power = in_order(table.times("time_epoch_ns"), read_power(table, "power_w"))
    rows = (call for part in ("kernels", "regions") if part in files for call in _calls(files[part]))
    calls = list(dict.fromkeys(rows))
    return [Process(table.path, {("gpu", 0): {"power": power}}, calls, parents_by_containment(calls))]
