"""What every format takes from a job: its nodes, and each node's power."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hpcenergy.analysis.node.energy import NodeAccount
from hpcenergy.analysis.node.result import Ledger
from hpcenergy.analysis.power import gpu_use
from hpcenergy.analysis.power.select_sensors import Meter
from hpcenergy.analysis.summary.build import Summary
from hpcenergy.model.recording import Floats, Ints, Mask, Node, RegionTree

_CHUNK = 1 << 16


class Source(NamedTuple):
    job: dict[str, Any]
    summary: Summary
    regions: RegionTree
    nodes: Iterable[Node]

    @property
    def origin_ns(self) -> int:
        """The job's start, to the microsecond, which is all that the summary's float holds."""
        return int((self.summary["job"]["begin_epoch_seconds"] or 0) * 1e6 - 1) * 1000


@dataclass
class MeterSeries:
    """A meter's energy while the job held its node, as the analysis sees it."""

    meter: Meter
    #: Whether it is in the job's total, and whether it is the meter that gives the node's.
    counted: bool
    whole_node: bool
    time_ns: Ints
    #: Up to each time. It starts at 0 and never falls.
    joules: Floats
    #: For each stretch between two times, whether its energy is filled in for want of readings.
    unread: Mask
    #: The ends of its range, as parts of its value.
    spread: tuple[float, float]

    @property
    def watts(self) -> Floats:
        return np.diff(self.joules) / np.diff(self.time_ns) * 1e9

    @property
    def basis(self) -> str:
        bases = self.meter.curve.bases
        return "mixed" if len(bases) > 1 else min(bases)


def rows(*columns: Any) -> Iterator[tuple[Any, ...]]:
    """Python's numbers are quick to format but large, so few are made at a time."""
    for at in range(0, len(columns[0]), _CHUNK):
        yield from zip(*(column[at : at + _CHUNK].tolist() for column in columns), strict=True)


def numbered(names: Iterable[str]) -> list[int]:
    """For each name, how many equal ones came before it."""
    seen: Counter[str] = Counter()
    numbers = []
    for name in names:
        numbers.append(seen[name])
        seen[name] += 1
    return numbers


def _series(meter: Meter, counted: bool, whole_node: bool, begin_ns: int, end_ns: int) -> MeterSeries:
    curve = meter.curve
    knots = np.round(curve.seconds * 1e9).astype(np.int64)
    knots = np.unique(np.append(knots, [0, end_ns - begin_ns]).clip(0, end_ns - begin_ns))
    joules = curve.at(knots / 1e9)
    joules -= joules[:, :1]
    value, low, high = np.broadcast_to(joules[:, -1], 3).tolist()
    # Taking out a sensor's lag can leave a moment of negative power.
    rising = np.minimum(np.maximum.accumulate(joules[0]), max(value, 0))
    spread = (low / value, high / value) if value > 0 else (1.0, 1.0)
    # Rounding may have put a knot just before its stretch.
    unread = curve.unread_at((knots + 0.5) / 1e9)
    return MeterSeries(meter, counted, whole_node, knots + begin_ns, rising, unread, spread)


def power(node: Node, job: dict[str, Any]) -> tuple[list[MeterSeries], dict[str, gpu_use.Use]]:
    """Every sensor that the summary lists, and which ranks used each GPU."""
    if not node.ranks:
        return [], {}
    account = NodeAccount(node, Ledger.of(job, "job"))
    begin_ns = account.spans[0][0]
    end_ns = max(account.spans[-1][1], begin_ns + 1)
    measured = [meter for meter in account.meters if not meter.sensor.model]
    listed, counted, whole = (
        {(meter.id, meter.sensor.source): meter for meter in meters}
        for meters in (measured, account.choose_parts(), account.choose_whole())
    )
    return [
        _series(meter, key in counted, key in whole, begin_ns, end_ns)
        for key, meter in (listed | counted | whole).items()
    ], account.uses
