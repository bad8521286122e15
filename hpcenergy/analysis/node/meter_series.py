"""Each of a node's meters as a table of energy against time, for other tools."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from hpcenergy.analysis.figures import joint_basis
from hpcenergy.analysis.node.energy import NodeEnergy
from hpcenergy.analysis.power.meters import Meter
from hpcenergy.model.recording import Floats, Ints, Mask
from hpcenergy.model.results.figure import Basis


@dataclass
class MeterSeries:
    """A meter's energy from the job's first start on its node to the last end."""

    meter: Meter
    time_ns: Ints
    #: Up to each time. It starts at 0 and never falls.
    joules: Floats
    #: For each stretch between two times: whether it is in the total. The time between job steps is
    #: not, and nor is a GPU while another host counts it.
    counted: Mask
    #: For each stretch: whether its energy is filled in for want of readings.
    unread: Mask
    #: The ends of its range, as parts of its value.
    spread: tuple[float, float]

    @property
    def watts(self) -> Floats:
        return np.diff(self.joules) / np.diff(self.time_ns) * 1e9

    @property
    def basis(self) -> Basis:
        return joint_basis(self.meter.curve.bases)

    def averaged(self, span: tuple[int, int], step_ns: int) -> MeterSeries:
        """Cut to a span that it reaches into, and to about one time a step. Its energy stays as it is."""
        ends_ns = np.clip(span, self.time_ns[0], self.time_ns[-1])
        is_kept = np.diff(self.time_ns // step_ns, prepend=-1) != 0
        is_kept[1:-1] |= (self.counted[1:] != self.counted[:-1]) | (self.unread[1:] != self.unread[:-1])
        time_ns = np.unique(np.append(self.time_ns[is_kept], ends_ns).clip(*ends_ns))
        joules = np.interp(time_ns - self.time_ns[0], self.time_ns - self.time_ns[0], self.joules)
        was = np.searchsorted(self.time_ns, time_ns[:-1], "right") - 1
        return replace(
            self, time_ns=time_ns, joules=joules, counted=self.counted[was], unread=self.unread[was]
        )


def meter_series(energy: NodeEnergy) -> list[MeterSeries]:
    """Tabulate every sensor that the summary lists."""
    measured = [meter for meter in energy.meters if not meter.sensor.model]
    meters = [*measured, *energy.counted, *filter(None, [energy.node_meter])]
    # A meter that was checked against others takes the place of its plain self.
    return [_series(energy, meter) for meter in {(m.id, m.sensor.source): m for m in meters}.values()]


def _series(energy: NodeEnergy, meter: Meter) -> MeterSeries:
    curve, length_ns = meter.curve, max(energy.spans[-1][1] - energy.origin_ns, 1)
    edges = energy.counted_spans(meter).edges - energy.origin_ns
    knots = np.round(curve.seconds * 1e9).astype(np.int64)
    knots = np.unique(np.concatenate([knots, edges, [0, length_ns]]).clip(0, length_ns))
    joules = curve.at(knots / 1e9)
    joules -= joules[:, :1]
    value, low, high = np.broadcast_to(joules[:, -1], 3).tolist()
    # Taking out a sensor's lag can leave a moment of negative power.
    rising = np.minimum(np.maximum.accumulate(joules[0]), max(value, 0))
    spread = (low / value, high / value) if value > 0 else (1.0, 1.0)
    counted = np.searchsorted(edges, knots[:-1], "right") % 2 == 1
    # Rounding may have put a knot just before its stretch.
    unread = curve.unread_at((knots + 0.5) / 1e9)
    return MeterSeries(meter, knots + energy.origin_ns, rising, counted, unread, spread)
