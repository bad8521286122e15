"""A node's power, for a node of any length: in stretches of time, or put together from them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from hpcenergy.analysis import spans
from hpcenergy.analysis.node import stretches
from hpcenergy.analysis.node.energy import NodeEnergy, find_use, measure
from hpcenergy.analysis.node.joined import JoinedEnergy
from hpcenergy.analysis.node.lives import held_spans
from hpcenergy.analysis.node.outline import outline
from hpcenergy.analysis.node.phases import phase_edges_ns
from hpcenergy.analysis.node.settings import AnalysisSettings
from hpcenergy.analysis.power.match_accelerators import match_accelerators
from hpcenergy.analysis.spans import Spans
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.model.recording import Node, Rank
from hpcenergy.model.sensor import SensorKey
from hpcenergy.model.stored import StoredNode, StoredRank

#: Joined curves keep every reading that is about this near to an event or a kernel.
_NEAR_NS = 250_000_000


class MeasuredNode:
    """A node of ordinary length is its own outline and its only stretch."""

    def __init__(self, node: Node | StoredNode, settings: AnalysisSettings) -> None:
        self._node, self._settings = node, settings
        self.is_long = isinstance(node, StoredNode) and node.is_long
        self.outline = node if isinstance(node, Node) else outline(node) if self.is_long else node.whole()
        #: Whether the job held it at all, in this scope.
        held = held_spans(self.outline, settings)
        self.counts = bool(spans.common(held, *settings.window) if settings.window else held)
        self.is_cut = self.is_long or settings.window is not None
        #: When each GPU was counted, in the stretches so far.
        self.gpu_spans: dict[SensorKey, Spans] = {}

    @cached_property
    def stored(self) -> StoredNode:
        return StoredNode.of(self._node)

    @cached_property
    def use(self) -> NodeEnergy:
        """Who used what and when, over all of its time. Nothing is measured in this."""
        use = find_use(self.outline, self._settings)
        if window := self._settings.window:
            use.node = replace(use.node, ranks=[stretches.cut_rank(rank, *window) for rank in use.node.ranks])
            use.spans, *use.lives = (spans.common(during, *window) for during in (use.spans, *use.lives))
        return use

    def stretches(self, within: tuple[int, int] | None = None) -> Iterator[NodeEnergy]:
        """Measure the stretches in turn, or those that reach into a span. Only a short node's have events."""
        if self.counts and not self.is_cut and (not within or spans.common(self.use.spans, *within)):
            yield self._measure(self.use.node, self.use.spans, self.use.lives)
        for span in stretches.cuts(self.stored, self._settings.window) if self.counts and self.is_cut else ():
            held = spans.common(self.use.spans, *span)
            if spans.common(held, *(within or span)):
                yield self._stretch(span, held)

    def _stretch(self, span: tuple[int, int], held: Spans) -> NodeEnergy:
        node = match_accelerators(stretches.readings_in(self.stored, *span))
        energy = self._measure(node, held, [spans.common(life, *span) for life in self.use.lives])
        # A fit would take the work of the next stretch for time outside regions.
        lives = [edge for rank in self.outline.ranks for edge in (rank.begin_ns, rank.end_ns)]
        is_cut = np.array([span[0] > min(lives), span[1] < max(lives)])
        ends = np.where(is_cut, energy.seconds([span])[0], [-np.inf, np.inf])
        for curve in (one.curve for one in energy.contributions):
            if samples := curve.samples:
                inside = slice(*samples.seconds.searchsorted(ends))
                curve.samples = samples._replace(seconds=samples.seconds[inside], watts=samples.watts[inside])
        return energy

    def _measure(self, node: Node, held: Spans, lives: list[Spans]) -> NodeEnergy:
        use = self.use
        energy = NodeEnergy(node, held, lives, use.observed_uses, use.uses, use.matched_entries, Warnings())
        measure(energy, self._settings)
        spans.merge_into(self.gpu_spans, energy.gpu_spans)
        return energy

    def joiner(self) -> JoinedEnergy:
        asked = self._settings.slurm_counters.stretches
        edges_ns = [edge for one in asked for edge in (one.begin_ns, one.end_ns)]
        return JoinedEnergy(self.use, edges_ns + phase_edges_ns(self.outline, self._settings))

    def whole(self, with_rows: bool = False) -> NodeEnergy:
        """Measure a node that ``counts``, as one.

        ``with_rows`` gives a long node's ranks all their rows, and its curves every reading near those.
        """
        if not self.is_cut:
            return next(self.stretches())
        ranks = list(map(self._with_rows, self.stored.ranks, self.use.node.ranks)) if with_rows else []
        joiner, detail = self.joiner(), _near(ranks)
        for energy in self.stretches():
            joiner.add(
                energy, spans.common(detail, energy.origin_ns - _NEAR_NS, energy.spans[-1][1] + _NEAR_NS)
            )
            del energy  # before the next is read
        whole = joiner.result()
        whole.node = replace(whole.node, ranks=ranks or whole.node.ranks)
        return whole

    def _with_rows(self, one: StoredRank, cut: Rank) -> Rank:
        """Traced calls stay whole, since those outside a window tell where tracing had gaps."""
        if self._settings.window is None:
            return one.whole()
        filled = stretches.RankCutter(one, self._settings.regions).fill(
            replace(cut, events=cut.events[:0], totals=cut.totals[:0])
        )
        return replace(filled, gpu_calls=one.gpu_calls.whole())


def _near(ranks: list[Rank]) -> Spans:
    """Return the time around these ranks' events, kernels and replays."""
    slots = np.zeros(0, np.int64)
    for rank in ranks:
        for times_ns in (rank.events["time_ns"], rank.gpu_calls["time_ns"], rank.gpu_calls["end_ns"]):
            slots = np.union1d(slots, times_ns // _NEAR_NS)
    near = [((slot - 1) * _NEAR_NS, (slot + 2) * _NEAR_NS) for slot in slots.tolist()]
    return spans.union(near + [(one.begin_ns, one.end_ns) for rank in ranks for one in rank.replays])


def measure_nodes(nodes: Iterable[Node | StoredNode], settings: AnalysisSettings) -> Iterator[MeasuredNode]:
    """Go through a job's nodes as its summary does. Each must be measured before the next is asked for."""
    counted: dict[SensorKey, Spans] = {}
    for node in nodes:
        measured = MeasuredNode(node, replace(settings, counted_elsewhere=counted))
        yield measured
        spans.merge_into(counted, measured.gpu_spans)
        del node, measured  # before the next is read
