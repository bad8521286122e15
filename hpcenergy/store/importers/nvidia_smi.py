"""The logs of ``nvidia-smi --query-gpu=timestamp,index,power.draw,... --format=csv``."""

from __future__ import annotations

import re
from datetime import datetime
from pathlib import Path

import numpy as np

from hpcenergy.errors import Error
from hpcenergy.model.recording import Ints
from hpcenergy.store.importers.csv_table import Table, read_text
from hpcenergy.store.importers.process import Process, in_order

QUERY = "nvidia-smi --query-gpu=timestamp,index,power.draw --format=csv -lms 100"

_POWERS = ["power.draw.instant", "power.draw", "power.draw.average"]
_IDENTITIES = ["index", "uuid", "gpu_uuid", "pci.bus_id", "gpu_bus_id", "serial"]
_STATE = {
    "utilization": ("utilization.gpu", "%"),
    "clock": ("clocks.current.sm", "MHz"),
    "temperature": ("temperature.gpu", "C"),
}
_UNIT = re.compile(r" ?\[(W|%|MHz|MiB)\]")
#: Such as [N/A], [Not Supported] and [Unknown Error].
_NO_VALUE = re.compile(r"\[[A-Za-z/ ]+\]|ERR!")
_STAMP = re.compile(r"(\d{4})[/-](\d\d)[/-](\d\d)[ T](\d\d?):(\d\d):(\d\d)(?:[.,](\d{1,9}))?")
#: Its other outputs: a log with no header, the table that it prints by default, and that of dmon.
_SIGNS = re.compile(
    r"power\.draw|^\W*timestamp\W|^\d{4}/\d\d/\d\d \d\d:|NVIDIA-SMI|^# *gpu +pwr", re.I | re.M
)


def looks_like_one(path: Path, sure: bool = False) -> bool:
    """Tell whether a file begins as nvidia-smi's output, or with ``sure``, as a log of power."""
    try:
        with open(path, "rb") as file:
            head = file.read(4096).replace(b"\0", b"").decode(errors="replace")
    except OSError:
        return False
    return "power.draw" in head.lower() if sure else bool(_SIGNS.search(head))


def _times(table: Table) -> Ints:
    """Read the time stamps, which are in the local time of day."""
    times, seconds = [], dict[tuple[str, ...], int]()
    for row, cell in enumerate(table.texts("timestamp")):
        try:
            *clock, fraction = _STAMP.fullmatch(cell).groups("")  # type: ignore[union-attr]
            if (key := tuple(clock)) not in seconds:
                seconds[key] = int(datetime(*map(int, clock)).timestamp())  # type: ignore[arg-type]
        except (AttributeError, ValueError, OverflowError):
            raise table.error(
                row, f"timestamp {cell[:40]!r} is not like 2026/01/31 14:05:59.123", "use the original file"
            ) from None
        times.append(seconds[key] * 10**9 + int(fraction.ljust(9, "0")))
    if times and not 0 < min(times) <= max(times) < 2**62:
        raise table.error(0, "a timestamp is before 1970 or after 2115", "use the original file")
    return np.array(times, np.int64)


def _gpus(table: Table, times_ns: Ints) -> Ints:
    """Number each row's GPU. With no column for that, each query gives a burst of rows, one for each GPU."""
    if name := next((name for name in _IDENTITIES if name in table), None):
        cells = table.texts(name)
        if name == "index":
            return table.integers(name)
        numbers = {cell: number for number, cell in enumerate(dict.fromkeys(cells))}
        return np.array([numbers[cell] for cell in cells])
    gaps = np.diff(times_ns)
    if len(gaps) < 2 or (
        np.median(gaps) > np.percentile(gaps, 97) / 3 and np.percentile(gaps, 25) > np.median(gaps) / 3
    ):
        return np.zeros(len(times_ns), int)
    firsts = np.flatnonzero(np.append(True, gaps > np.percentile(gaps, 97) / 3))
    sizes = np.diff(firsts, append=len(times_ns))
    if len(set(sizes[:-1].tolist())) != 1:
        raise Error(
            f"{table.path} seems to hold several GPUs, and no column says which is which",
            f"log with: {QUERY}",
        )
    return np.asarray(np.arange(len(times_ns)) - firsts.repeat(sizes))


def read(path: Path) -> list[Process]:
    text = _NO_VALUE.sub("", _UNIT.sub("", read_text(path))).replace("clocks.sm", "clocks.current.sm")
    head = text[:8192].lower()
    if not (power := next((name for name in _POWERS if re.search(rf"{re.escape(name)}(?!\.)", head)), None)):
        lacks = "no column power.draw" if "timestamp" in head else "no CSV header, so its columns are unknown"
        raise Error(f"{path} has {lacks}", f"log with: {QUERY}")
    if "timestamp" not in head:
        raise Error(f"{path} has no column timestamp, so its energy is unknown", f"log with: {QUERY}")
    # A logger that was killed leaves half a line, whose number may have lost digits.
    lines = text.splitlines(keepends=True)
    is_cut = (
        not text.endswith(("\n", "\r")) and len(lines) > 2 and len(lines[-1].strip()) < len(lines[-2].strip())
    )
    table = Table(path, ["timestamp", power], text="".join(lines[:-1]) if is_cut else text)
    times_ns, watts = _times(table), table.numbers(power, "W")
    if np.isnan(watts).all():
        raise Error(f"{path} has no power reading: {power} is [N/A] or empty in every row")
    gpus, process = _gpus(table, times_ns), Process(path, {}, [], [], program=path.name)
    state = {quantity: table.numbers(*column) for quantity, column in _STATE.items() if column[0] in table}
    limits = [table.numbers(name, "W") for name in ("enforced.power.limit", "power.limit") if name in table]
    texts = {name: table.texts(name) for name in ("name", "driver_version") if name in table}
    for gpu in np.unique(gpus).tolist():
        rows = np.flatnonzero(gpus == gpu)
        columns = {
            "power": watts,
            **{name: column for name, column in state.items() if np.isfinite(column[rows]).any()},
        }
        process.devices["gpu", gpu] = {
            name: in_order(times_ns[rows], column[rows]) for name, column in columns.items()
        }
        limit = float(np.nan_to_num(limits[0][rows]).max()) if limits else 0.0
        name, driver = (texts[key][rows[0]] if key in texts else "" for key in ("name", "driver_version"))
        process.cards[gpu] = name, driver, limit
    return [process]
