"""A node's power, for a node of any length: in stretches of time, or put together from them.

Its curves have few knots, and are exact at each of them: at every moment that a total begins or ends, and at
some thousands more. So what holds for the whole node is worked out from them as for any other.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from hpcenergy.analysis.arrays import running_sum, union
from hpcenergy.analysis.intervals import NEVER, Intervals, merge_into, union_of
from hpcenergy.analysis.node import stretches
from hpcenergy.analysis.node.energy import Contribution, NodeEnergy, find_use, measure
from hpcenergy.analysis.node.lives import held_spans
from hpcenergy.analysis.node.settings import AnalysisSettings
from hpcenergy.analysis.node.stretches import RankCutter, outline
from hpcenergy.analysis.power.curve import Curve, Samples
from hpcenergy.analysis.power.gpu_identity import match_accelerators
from hpcenergy.analysis.power.meters import Meter
from hpcenergy.analysis.summary.phases import phase_edges_ns
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.model.recording import Floats, Mask, Node, Rank
from hpcenergy.model.sensor import SensorKey
from hpcenergy.model.stored import StoredNode, StoredRank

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

    def add(self, curve: Curve, knots: Floats, offset: float, detail: Intervals) -> None:
        """Take a stretch at these ``knots``, and at all of its own within the spans of ``detail``."""
        changes = curve.seconds[1:-1][curve.unread[1:] != curve.unread[:-1]]
        more = np.append(changes, curve.seconds[detail.contains(curve.seconds)])
        knots = union(knots, more[(more > knots[0]) & (more < knots[-1])])
        self._knots.append(knots + offset)
        self._steps.append(np.c_[np.zeros(3), np.broadcast_to(np.diff(curve.at(knots)), (3, len(knots) - 1))])
        self._unread.append(np.append(False, curve.unread_at(knots)))
        if samples := curve.samples:
            kept = detail.contains(samples.seconds)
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
        edges = Intervals.joined([Intervals.of(lives), whole.spans, *whole.lives]).edges
        even = np.linspace(0, whole.spans[-1][1] - whole.origin_ns, _EVEN_KNOTS).astype(np.int64)
        self._knots_ns = np.unique(np.r_[edges, np.array(moments_ns, np.int64), even + whole.origin_ns])
        #: By the list of ``NodeEnergy`` that they are in, or by the domain that they contribute to.
        self._meters: dict[tuple[str, _Key], tuple[Meter, _Curve]] = {}
        self._contributions: dict[tuple[str, _Key], Contribution] = {}
        self._preferred: dict[_Key, None] = {}
        self._total, self._has_node_meter = np.zeros(3), False

    def add(self, energy: NodeEnergy, detail: Intervals) -> None:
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
                spans=before.spans.union(one.spans),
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


#: Joined curves keep every reading that is about this near to an event or a kernel.
_NEAR_NS = 250_000_000


class MeasuredNode:
    """A node of ordinary length is its own outline and its only stretch."""

    def __init__(self, node: Node | StoredNode, settings: AnalysisSettings) -> None:
        self._node, self.settings = node, settings
        self.is_long = isinstance(node, StoredNode) and node.is_long
        self.outline = node if isinstance(node, Node) else outline(node) if self.is_long else node.whole()
        #: Whether the job held it at all, in this scope.
        held = held_spans(self.outline, settings)
        self.counts = bool(held.within(settings.window) if settings.window else held)
        self.is_cut = self.is_long or settings.window is not None
        #: When each GPU was counted, in the stretches so far.
        self.gpu_spans: dict[SensorKey, Intervals] = {}

    @cached_property
    def stored(self) -> StoredNode:
        return StoredNode.of(self._node)

    @cached_property
    def _whole_use(self) -> NodeEnergy:
        return find_use(self.outline, self.settings)

    @cached_property
    def use(self) -> NodeEnergy:
        """Who used what and when, over all of its time. Nothing is measured in this."""
        use = replace(self._whole_use)
        if window := self.settings.window:
            use.node = replace(use.node, ranks=[stretches.cut_rank(rank, *window) for rank in use.node.ranks])
            use.spans, *use.lives = (during.within(window) for during in (use.spans, *use.lives))
        return use

    def part(self, window: tuple[int, int] | None) -> MeasuredNode:
        """Return the same node with another window, without reading its outline again."""
        part = MeasuredNode(self.outline, replace(self.settings, window=window))
        part.stored, part._whole_use = self.stored, self._whole_use
        part.is_cut = self.is_long or window is not None
        return part

    def stretches(self, within: tuple[int, int] | None = None) -> Iterator[NodeEnergy]:
        """Measure the stretches in turn, or those that reach into a span. Only a short node's have events."""
        if self.counts and not self.is_cut and (not within or self.use.spans.within(within)):
            yield self._measure(self.use.node, self.use.spans, self.use.lives)
        cuts = stretches.cuts(self.stored) if self.counts and self.is_cut else NEVER
        for span in cuts.within(self.settings.window or cuts):
            held = self.use.spans.within(span)
            if held.within(within or span):
                yield self._stretch(span, held)

    def _stretch(self, span: tuple[int, int], held: Intervals) -> NodeEnergy:
        node = match_accelerators(stretches.readings_in(self.stored, *span))
        energy = self._measure(node, held, [life.within(span) for life in self.use.lives])
        # A fit would take the work of the next stretch for time outside regions.
        lives = [edge for rank in self.outline.ranks for edge in (rank.begin_ns, rank.end_ns)]
        is_cut = np.array([span[0] > min(lives), span[1] < max(lives)])
        ends = np.where(is_cut, energy.seconds(Intervals.of([span])).edges, [-np.inf, np.inf])
        for curve in (one.curve for one in energy.contributions):
            if samples := curve.samples:
                inside = slice(*samples.seconds.searchsorted(ends))
                curve.samples = samples._replace(seconds=samples.seconds[inside], watts=samples.watts[inside])
        return energy

    def _measure(self, node: Node, held: Intervals, lives: list[Intervals]) -> NodeEnergy:
        use = self.use
        energy = NodeEnergy(node, held, lives, use.observed_uses, use.uses, use.matched_entries, Warnings())
        measure(energy, self.settings)
        merge_into(self.gpu_spans, energy.gpu_spans)
        return energy

    def joiner(self) -> JoinedEnergy:
        asked = self.settings.slurm_counters.stretches
        edges_ns = [edge for one in asked for edge in (one.begin_ns, one.end_ns)]
        return JoinedEnergy(self.use, edges_ns + phase_edges_ns(self.outline, self.settings))

    def cutters(self) -> list[RankCutter]:
        return [RankCutter(one, self.settings.regions) for one in self.stored.ranks]

    def whole(self, with_rows: bool = False, cutters: list[RankCutter] | None = None) -> NodeEnergy:
        """Measure a node that ``counts``, as one.

        ``with_rows`` gives a long node's ranks all their rows, and its curves every reading near those. The
        ``cutters`` of an earlier window go on from there.
        """
        if not self.is_cut:
            return next(self.stretches())
        ranks = self.use.node.ranks
        if with_rows:
            ranks = list(map(self._with_rows, self.stored.ranks, ranks, cutters or self.cutters()))
        joiner, detail = self.joiner(), _near(ranks)
        for energy in self.stretches():
            joiner.add(energy, detail.within((energy.origin_ns - _NEAR_NS, energy.spans[-1][1] + _NEAR_NS)))
            del energy  # before the next is read
        whole = joiner.result()
        whole.node = replace(whole.node, ranks=ranks)
        return whole

    def _with_rows(self, one: StoredRank, cut: Rank, cutter: RankCutter) -> Rank:
        if (window := self.settings.window) is None:
            return one.whole()
        filled = cutter.fill(replace(cut, events=cut.events[:0], totals=cut.totals[:0]))
        return replace(filled, gpu_calls=stretches.calls_in(one.gpu_calls, *window))


def _near(ranks: list[Rank]) -> Intervals:
    """Return the time around these ranks' events, kernels and replays."""
    slots = np.zeros(0, np.int64)
    for rank in ranks:
        for times_ns in (rank.events["time_ns"], rank.gpu_calls["time_ns"], rank.gpu_calls["end_ns"]):
            slots = np.union1d(slots, times_ns // _NEAR_NS)
    near = [((slot - 1) * _NEAR_NS, (slot + 2) * _NEAR_NS) for slot in slots.tolist()]
    return union_of(near + [(one.begin_ns, one.end_ns) for rank in ranks for one in rank.replays])


def measure_nodes(nodes: Iterable[Node | StoredNode], settings: AnalysisSettings) -> Iterator[MeasuredNode]:
    """Go through a job's nodes as its summary does. Each must be measured before the next is asked for."""
    counted: dict[SensorKey, Intervals] = {}
    for node in nodes:
        measured = MeasuredNode(node, replace(settings, counted_elsewhere=counted))
        yield measured
        merge_into(counted, measured.gpu_spans)
        del node, measured  # before the next is read
