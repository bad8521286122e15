"""The energy of a long node, put together from its stretches.

Its curves have few knots, and are exact at each of them: at every moment that a total begins or ends, and at
some thousands more. So what holds for the whole node is worked out from them as for any other.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from hpcenergy.analysis import spans
from hpcenergy.analysis.arrays import running_sum, union
from hpcenergy.analysis.node.energy import Contribution, NodeEnergy
from hpcenergy.analysis.power.curve import Curve
from hpcenergy.analysis.power.response import Samples
from hpcenergy.analysis.power.select_sensors import Meter
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.model.recording import Floats, Mask

_EVEN_KNOTS = 4096
#: A meter's id and source.
_Key = tuple[str, str]


class _Curve:
    """The pieces of one curve. Between two pieces that do not meet, it has no energy."""

    def __init__(self, first: Curve) -> None:
        self._like = _without_knots(first)
        self._knots: list[Floats] = []
        self._steps: list[Floats] = []
        self._unread: list[Mask] = []
        self._samples: list[Samples] = []

    def add(self, curve: Curve, knots: Floats, offset: float, detail: Floats) -> None:
        """Take a stretch at these ``knots``, and at all of its own within the spans of ``detail``."""
        changes = curve.seconds[1:-1][curve.unread[1:] != curve.unread[:-1]]
        more = np.append(changes, curve.seconds[_within(detail, curve.seconds)])
        knots = union(knots, more[(more > knots[0]) & (more < knots[-1])])
        self._knots.append(knots + offset)
        self._steps.append(np.c_[np.zeros(3), np.broadcast_to(np.diff(curve.at(knots)), (3, len(knots) - 1))])
        self._unread.append(np.append(False, curve.unread_at(knots)))
        if samples := curve.samples:
            kept = _within(detail, samples.seconds)
            self._samples.append(
                Samples(samples.seconds[kept] + offset, samples.watts[kept], samples.response)
            )
        like = self._like
        like.period, like.lag_error = max(like.period, curve.period), max(like.lag_error, curve.lag_error)
        like.seen_watts = _hull(like.seen_watts, curve.seen_watts)
        like.possible_watts = _hull(like.possible_watts, curve.possible_watts)
        like.bases = like.bases | curve.bases

    def whole(self) -> Curve:
        knots, joules = np.concatenate(self._knots), running_sum(np.hstack(self._steps))[:, 1:]
        is_new = np.append(True, np.diff(knots) > 1e-9)
        samples = None
        if self._samples:
            seconds, watts = (np.concatenate([one[n] for one in self._samples]) for n in (0, 1))
            samples = Samples(seconds, watts, self._samples[0].response)
        unread = np.concatenate(self._unread)[is_new][1:]
        return replace(
            self._like, seconds=knots[is_new], joules=joules[:, is_new], unread=unread, samples=samples
        )


def _without_knots(curve: Curve) -> Curve:
    return replace(
        curve, seconds=np.zeros(0), joules=np.zeros((1, 0)), unread=np.zeros(0, bool), samples=None
    )


def _within(during: Floats, seconds: Floats) -> Mask:
    return np.asarray(np.searchsorted(during.ravel(), seconds, "right") % 2 == 1)


def _hull(one: tuple[float, float], other: tuple[float, float]) -> tuple[float, float]:
    return min(one[0], other[0]), max(one[1], other[1])


def _key(meter: Meter) -> _Key:
    return meter.id, meter.sensor.source


class JoinedEnergy:
    """Takes the stretches of a node in turn, and keeps none of them."""

    def __init__(self, whole: NodeEnergy, moments_ns: list[int]) -> None:
        """Start from a node that is not measured yet. The curves will be exact at ``moments_ns`` too."""
        self._whole = replace(whole, warnings=Warnings())
        lives = [(rank.begin_ns, rank.end_ns) for rank in whole.node.ranks]
        edges = np.ravel([*lives, *whole.spans, *(span for life in whole.lives for span in life)])
        even = np.linspace(0, whole.spans[-1][1] - whole.origin_ns, _EVEN_KNOTS).astype(np.int64)
        self._knots_ns = np.unique(np.r_[edges, np.array(moments_ns, np.int64), even + whole.origin_ns])
        #: By the list of ``NodeEnergy`` that they are in, or by the domain that they contribute to.
        self._meters: dict[tuple[str, _Key], tuple[Meter, _Curve]] = {}
        self._contributions: dict[tuple[str, _Key], Contribution] = {}
        self._preferred: dict[_Key, None] = {}
        self._total, self._has_node_meter = np.zeros(3), False

    def add(self, energy: NodeEnergy, detail: spans.Spans) -> None:
        whole, ends_ns = self._whole, [energy.origin_ns, energy.spans[-1][1]]
        counted_ns = [edge for one in energy.contributions for span in one.spans for edge in span]
        knots_ns = np.unique(np.append(self._knots_ns, [*ends_ns, *counted_ns]).clip(ends_ns[0], ends_ns[1]))
        place = (knots_ns - energy.origin_ns) / 1e9, (energy.origin_ns - whole.origin_ns) / 1e9
        lists = {
            "meters": energy.meters,
            "counted": energy.counted,
            "node": filter(None, [energy.node_meter]),
        }
        found = [(name, meter, meter.curve) for name, meters in lists.items() for meter in meters]
        for name, meter, curve in found + [
            (one.domain, one.meter, one.curve) for one in energy.contributions
        ]:
            if (name, _key(meter)) not in self._meters:
                self._meters[name, _key(meter)] = replace(meter, curve=_without_knots(curve)), _Curve(curve)
            self._meters[name, _key(meter)][1].add(curve, *place, energy.seconds(detail))
        for one in energy.contributions:
            meter = self._meters[one.domain, _key(one.meter)][0]
            before = self._contributions.get((one.domain, _key(meter)), one)
            self._contributions[one.domain, _key(meter)] = replace(
                before,
                meter=meter,
                curve=meter.curve,
                spans=spans.union(span for span in before.spans + one.spans if span[0] < span[1]),
                ranks=tuple(sorted({*before.ranks, *one.ranks})),
            )
        self._preferred |= dict.fromkeys(map(_key, energy.preferred))
        self._total += energy.total_correction + sum(one.joules for one in energy.contributions)
        self._has_node_meter |= any(one.domain == "other" for one in energy.contributions)
        whole.total_bases = whole.total_bases | energy.total_bases
        whole.warnings.merge_new_kinds(energy.warnings)
        whole.node = replace(
            whole.node,
            sensors=[
                replace(record, sensor=placed.sensor)
                for record, placed in zip(whole.node.sensors, energy.node.sensors, strict=True)
            ],
        )

    def result(self) -> NodeEnergy:
        whole = self._whole
        meters = {key: replace(meter, curve=curve.whole()) for key, (meter, curve) in self._meters.items()}
        whole.meters, whole.counted, of_node = (
            [meter for (name, _), meter in meters.items() if name == wanted]
            for wanted in ("meters", "counted", "node")
        )
        whole.node_meter, whole.contributions = next(iter(of_node), None), []
        whole.preferred = [meters["meters", key] for key in self._preferred]
        for (domain, key), one in self._contributions.items():
            own = meters[domain, key]
            meter = own if domain == "other" else meters["counted", key]
            joules = whole.joules(own.curve, one.spans)
            whole.contributions.append(replace(one, meter=meter, curve=own.curve, joules=joules))
        if self._has_node_meter:
            whole.total_correction = self._total - sum(one.joules for one in whole.contributions)
        return whole
