"""Which of a node's GPUs were traced, and what their kernels give the node's result."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from hpcenergy.analysis.arrays import sums_by
from hpcenergy.analysis.intervals import NEVER, Intervals, union_of
from hpcenergy.analysis.kernels.attribute import KernelTotals, Sum, TracedGpu, attribute_kernels
from hpcenergy.analysis.kernels.coverage import Source, find_coverage, sources_on
from hpcenergy.analysis.kernels.device import Calls, Device, Host, Time
from hpcenergy.analysis.kernels.replayed import Prediction
from hpcenergy.analysis.kernels.window import Window
from hpcenergy.analysis.ledger import Ledger
from hpcenergy.analysis.node.energy import Contribution, NodeEnergy
from hpcenergy.analysis.node.lives import running_spans
from hpcenergy.analysis.node.settings import AnalysisSettings
from hpcenergy.analysis.power.curve import VALUE, Curve, only_during
from hpcenergy.analysis.regions.timeline import Timeline, TreeIndex
from hpcenergy.analysis.replay import Replays
from hpcenergy.model.recording import Floats, Mask, Rank, are_tracers
from hpcenergy.model.sensor import job_key

#: With more of its time untraced, a GPU's time for a region would be only a part of the region's.
_MOST_UNTRACED = 0.02


@dataclass
class NodeKernels:
    """What tracing adds to the analysis of a node."""

    totals: KernelTotals = field(default_factory=KernelTotals)
    #: The contributions that were divided by their kernels, with what each region got of them.
    attributed: list[tuple[Contribution, Ledger]] = field(default_factory=list)
    #: By a rank's position, for each of its GPUs: the regions that the GPU times, and their own time.
    _times: dict[int, list[tuple[Mask, Floats]]] = field(default_factory=dict)

    def has_regions_of(self, position: int) -> bool:
        return any((own * timed)[1:].any() for timed, own in self._times.get(position, []))

    def region_seconds(self, position: int, timeline: Timeline) -> tuple[Floats, Floats]:
        """Return a rank's time in each region, with and without its children.

        The host leaves a region long before the GPU has done its work. So a region that launched any has
        its time on the GPU's side, which is what fences would have given it.
        """
        if position not in self._times:
            return timeline.seconds, timeline.own_elapsed
        timed, own = (np.array(side) for side in zip(*self._times[position], strict=True))
        gpus = timed.sum(axis=0)
        whole, own = (
            (timed * each).sum(axis=0) / np.maximum(gpus, 1)
            for each in (timeline.tree.with_descendants(own), own)
        )
        return np.where(gpus, whole, timeline.seconds), np.where(gpus, own, timeline.own_elapsed)

    def add(
        self,
        energy: NodeEnergy,
        settings: AnalysisSettings,
        sources: list[Source],
        one: Contribution | None,
        part: NodeEnergy | None,
    ) -> bool:
        """Analyse one GPU, which has no contribution if it gave no readings. False if nothing was traced.

        With --from or --to, only a ``part`` of the node's time is kept.
        """
        ranks, origin_ns, tree = energy.node.ranks, energy.origin_ns, settings.regions
        traced = {source.position for source in sources}
        sharers = sorted(traced.union(one.ranks if one else ()))
        blind = [(ranks[n].begin_ns, ranks[n].end_ns) for n in sharers if one and _is_blind(energy, one, n)]
        held = energy.seconds(one.spans if one else energy.spans)
        pauses = energy.seconds(settings.replays.pauses)
        coverage = find_coverage(sources, held, energy.seconds(union_of(blind)), pauses, origin_ns)
        calls = Calls(sources, coverage.traced, origin_ns)
        self.totals.has_calls = True
        if not len(calls.begins):
            return False
        timelines = {n: Timeline.of_rank(ranks[n], tree, origin_ns) for n in sharers if len(ranks[n].events)}
        host = Host([(ranks[n], t) for n, t in timelines.items()], tree, calls.times, coverage, origin_ns)
        del timelines

        is_all = len(sources) == sum(len(ranks[n].gpu_traces) for n in sharers) and not len(coverage.untraced)
        device = Device(calls, coverage, host, tree)
        kept, window = _in_part(one, part), None
        if part:
            spans = kept.spans if kept else part.spans
            window = Window(energy.seconds(spans), kept.joules[VALUE] if kept else 0.0)
        gpu = attribute_kernels(
            device,
            one.curve if one else _no_readings(held),
            one.meter.sensor.details.get("idle_watts") if one else None,
            _launching_calls(sources, host, tree) * is_all,
            _prediction(device, one, settings.replays, {ranks[n].input_index for n in traced}),
            window,
        )
        if one := kept:
            self.attributed.append((one, gpu.regions))
            gpu.kernels.models = {one.meter.sensor.name}
            gpu.kernels.is_shared = any(use.has_foreign_processes for use in energy.uses_of(one.meter))
            # The sensor's own range, as the job's total has it.
            rows = gpu.kernels.kernels.sum(axis=1) + gpu.kernels.other.sum(axis=1)
            gpu.kernels.other[: Sum.HIGH + 1, Time.OUTSIDE] += one.joules - rows[: Sum.HIGH + 1]
        else:
            gpu.kernels.forget_energy()
        gpu.kernels.gpus = {job_key(energy.node.host, sources[0].track.gpu)}
        self.totals.merge(gpu.kernels)
        is_whole = coverage.untraced.seconds <= _MOST_UNTRACED * held.seconds
        for position in traced:
            own = [source for source in sources if source.position == position]
            self._note_times(position, own, gpu, tree, is_whole)
        return True

    def _note_times(
        self, position: int, sources: list[Source], gpu: TracedGpu, tree: TreeIndex, is_whole: bool
    ) -> None:
        counts = np.sum([sums_by(source.calls["region"], None, tree.size) for source in sources], axis=0)
        timed = (tree.with_descendants(counts) > 0) & (tree.is_kokkos_work | is_whole)
        self._times.setdefault(position, []).append((timed, gpu.own_seconds))


def _files_of(energy: NodeEnergy, one: Contribution) -> set[int]:
    return {energy.node.ranks[position].input_index for position in one.ranks}


def _like(one: Contribution, energy: NodeEnergy) -> list[Contribution]:
    return [own for own in energy.contributions if (own.meter.id, own.domain) == (one.meter.id, one.domain)]


def _turns(energy: NodeEnergy, one: Contribution) -> dict[tuple[int, ...], Intervals]:
    """Return each file's ranks with their time, if several files used a traced GPU one after another."""
    ranks = energy.node.ranks
    groups = [tuple(n for n in one.ranks if ranks[n].input_index == file) for file in _files_of(energy, one)]
    if len(groups) < 2 or not (one.meter.sensor.gpus and any(ranks[n].gpu_traces for n in one.ranks)):
        return {}
    times = [running_spans(ranks[n] for n in group).within(one.spans) for group in groups]
    if NEVER.union(*times).lengths.sum() < sum(part.lengths.sum() for part in times):
        return {}
    # What no file held goes to the first.
    return dict(zip(groups, [one.spans.without(*times[1:]), *times[1:]], strict=True))


def by_file(energy: NodeEnergy, whole: NodeEnergy) -> NodeEnergy:
    """Give files that took turns on a traced GPU a contribution each, as each has its own method.

    Under --from and --to, ``energy`` is a part of the ``whole``.
    """
    found = []
    for one in energy.contributions:
        turns = next((_turns(whole, own) for own in _like(one, whole)), {})
        parts = []
        for positions, turn in turns.items():
            if spans := turn.within(one.spans):
                curve = only_during(one.curve, during := energy.seconds(spans))
                parts.append(
                    replace(one, spans=spans, curve=curve, joules=curve.during(during), ranks=positions)
                )
        if parts:
            # The range of the whole also allows for its edges.
            parts[0] = replace(parts[0], joules=one.joules - sum(part.joules for part in parts[1:]))
        found += parts or [one]
    return replace(energy, contributions=found)


def _in_part(one: Contribution | None, part: NodeEnergy | None) -> Contribution | None:
    """Find what is left of a contribution under --from and --to."""
    if not (one and part):
        return one
    return next((own for own in _like(one, part) if own.spans.within(one.spans)), None)


def trace_node(energy: NodeEnergy, settings: AnalysisSettings, part: NodeEnergy | None) -> NodeKernels:
    """Divide the energy of each traced GPU, and keep what lies in a ``part`` of the time."""
    found, ranks = NodeKernels(), energy.node.ranks
    found.totals.losses = {cause for rank in ranks for cause in rank.notes.get("gpu_lost", [])}
    unread = {track.gpu for rank in ranks for track in rank.gpu_traces}
    for one in energy.contributions:
        gpus = list(one.meter.sensor.gpus) if one.domain in ("gpu", "combined") else []
        unread.difference_update(gpus)
        if not (gpus and (kept := _in_part(one, part))):
            continue
        is_split = sum(other.meter is one.meter for other in energy.contributions) > 1
        sources = [
            source
            for source in sources_on(gpus, ranks)
            if not is_split or ranks[source.position].input_index in _files_of(energy, one)
        ]
        if not (sources and found.add(energy, settings, sources, one, part)) and one.domain == "gpu":
            kind = Time.UNTRACED if any(_is_blind(energy, one, n) for n in one.ranks) else Time.OUTSIDE
            found.totals.merge(
                KernelTotals.without_kernels(kind, kept.spans.seconds, kept.joules, one.curve.bases)
            )
    for gpu in sorted(unread):
        found.add(energy, settings, sources_on([gpu], ranks), None, part)
    return found


def _prediction(
    device: Device, one: Contribution | None, replays: Replays, inputs: set[int]
) -> Prediction | None:
    """Predict a GPU's power, if replays were made on its model, and are meant for these files."""
    powers = replays.powers if replays.inputs is None or replays.inputs & inputs else None
    if not (one and powers and (model := one.meter.sensor.name) in powers.idle_watts):
        return None
    usable = [power for power in powers.accepted if power.model == model]
    return Prediction(device, one.curve, usable, powers.idle_watts[model])


def _is_blind(energy: NodeEnergy, one: Contribution, position: int) -> bool:
    """Tell whether a rank may have run kernels on this GPU that nothing traced."""
    rank: Rank = energy.node.ranks[position]
    if statuses := rank.notes.get("gpu_trace"):
        # Where tracing failed half way, the trace says from when.
        has_failed = not are_tracers(statuses) and not any(track.lost for track in rank.gpu_traces)
        return has_failed or not (rank.gpu_traces or rank.exited)
    # It may never have started CUDA.
    records = (
        record for record in energy.node.sensors if set(record.sensor.gpus) & set(one.meter.sensor.gpus)
    )
    is_step_traced = any(
        other.gpu_traces for other in energy.node.ranks if other.input_index == rank.input_index
    )
    return any(position in record.users for record in records) or not is_step_traced


def _launching_calls(sources: list[Source], host: Host, tree: TreeIndex) -> Floats:
    """Return how many calls of each Kokkos kernel launched work. One over an empty range launches none."""
    started = sum(sums_by(one.calls["region"], one.calls["starts_call"], tree.size) for one in sources)
    timed = host.calls - host.binned_calls
    return np.asarray(host.calls * np.minimum(started / np.maximum(timed, 1), 1) * tree.is_kokkos_work)


def _no_readings(held: Intervals) -> Curve:
    """Make a curve with no energy, so that the kernels of a GPU that is not counted still get their times."""
    return Curve(held.edges[[0, -1]], np.zeros((1, 2)), 1.0, (0, 0), (0, 0), np.zeros(1, bool))
