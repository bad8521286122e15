"""What one process traced, whichever layout it was written in."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from hpcenergy.errors import Error
from hpcenergy.model.recording import Floats, Ints, Trace
from hpcenergy.store.importers.csv_table import Table
from hpcenergy.store.importers.nesting import Call

SOURCE = "import"
#: Our names for those of trace format v1.
DOMAINS = {"GPU": "gpu", "CPU_PKG": "cpu", "CPU_DRAM": "ram", "NODE": "node"}


@dataclass
class Process:
    """The power samples and calls that one process traced."""

    #: The file of its power samples.
    path: Path
    #: By our name for the domain and the device's number, then by quantity.
    devices: dict[tuple[str, int], dict[str, Trace]]
    calls: list[Call]
    #: For each call, the position of the one that encloses it.
    parents: list[int]
    rank: int = 0
    host: str = ""
    program: str = ""
    #: What hpcenergy export added to the metadata, and the calls' ids, to which that refers.
    exported: dict[str, Any] | None = None
    ids: list[int] = field(default_factory=list)
    #: By a GPU's number, where known: its model, its driver and its power limit.
    cards: dict[int, tuple[str, str, float]] = field(default_factory=dict)


def read_power(table: Table, name: str) -> Floats:
    """Read a column of watts. Raise Error if it has no value at all."""
    watts = table.numbers(name, "W")
    if np.isnan(watts).all():
        raise Error(f"{table.path} holds no power samples, so there is no energy to import")
    return watts


def in_order(time_ns: Ints, values: Floats) -> Trace:
    """Sort readings by time. A repeated row counts once. Two values at one time are a step, and both stay."""
    order = np.argsort(time_ns, kind="stable")
    time_ns, values = time_ns[order], values[order]
    if (np.diff(time_ns) == 0).any():
        pairs = np.stack([time_ns, values.view(np.int64)], axis=1)
        firsts = np.sort(np.unique(pairs, axis=0, return_index=True)[1])
        time_ns, values = time_ns[firsts], values[firsts]
    return Trace(time_ns, values)
