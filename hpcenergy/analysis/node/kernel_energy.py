"""Which of a node's GPUs were traced, and what their kernels give the node's result."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from hpcenergy.analysis import spans
from hpcenergy.analysis.arrays import sums_by
from hpcenergy.analysis.intervals import Pieces, union
from hpcenergy.analysis.kernels.attribute import KernelTotals, Sum, TracedGpu, attribute_kernels
from hpcenergy.analysis.kernels.coverage import Source, find_coverage, sources_on
from hpcenergy.analysis.kernels.device import Calls, Device, Host, Time
from hpcenergy.analysis.kernels.replayed import Prediction
from hpcenergy.analysis.node.energy import Contribution, NodeEnergy
from hpcenergy.analysis.node.settings import AnalysisSettings
from hpcenergy.analysis.power.curve import Curve
from hpcenergy.analysis.regions.attribute import Attribution
from hpcenergy.analysis.regions.timeline import Timeline, TreeIndex
from hpcenergy.analysis.replay import KernelPowers
from hpcenergy.model.recording import Floats, Mask, Rank

#: With more of its time untraced, a GPU's time for a region would be only a part of the region's.
_MOST_UNTRACED = 0.02


@dataclass
class NodeKernels:
    """What tracing adds to the analysis of a node."""

    totals: KernelTotals = field(default_factory=KernelTotals)
    #: The contributions that were divided by their kernels, with what each region got of them.
    attributed: list[tuple[Contribution, Attribution]] = field(default_factory=list)
    #: By a rank's position, for each of its GPUs: the regions that the GPU times, and their own time.
    _times: dict[int, list[tuple[Mask, Floats]]] = field(default_factory=dict)

    def region_seconds(self, position: int, timeline: Timeline) -> tuple[Floats, Floats]:
        """Return a rank's time in each region, with and without its children.

        The host leaves a region long before the GPU has done its work. So a region that launched any has
        its time on the GPU's side, which is what fences would have given it.
        """
        if position not in self._times:
            return timeline.seconds, timeline.own_seconds
        timed, own = (np.array(side) for side in zip(*self._times[position], strict=True))
        gpus = timed.sum(axis=0)
        whole, own = (
            (timed * each).sum(axis=0) / np.maximum(gpus, 1)
            for each in (timeline.tree.with_descendants(own), own)
        )
        return np.where(gpus, whole, timeline.seconds), np.where(gpus, own, timeline.own_seconds)

    def add(
        self, energy: NodeEnergy, settings: AnalysisSettings, sources: list[Source], one: Contribution | None
    ) -> bool:
        """Analyse one GPU, which has no contribution if it gave no readings. False if nothing was traced."""
        ranks, origin_ns, tree = energy.node.ranks, energy.origin_ns, settings.regions
        traced = {source.position for source in sources}
        sharers = sorted(traced.union(one.ranks if one else ()))
        blind = [(ranks[n].begin_ns, ranks[n].end_ns) for n in sharers if one and _is_blind(energy, one, n)]
        held = energy.seconds(one.spans if one else energy.spans)
        pauses = energy.seconds(settings.replays.pauses)
        coverage = find_coverage(sources, held, union(energy.seconds(blind)), pauses, origin_ns)
        calls = Calls(sources, coverage.traced, origin_ns)
        self.totals.has_calls = True
        if not len(calls.begins):
            return False
        timelines = {n: Timeline(ranks[n], tree, origin_ns) for n in sharers if len(ranks[n].events)}
        work = Pieces(calls.begins, calls.ends, calls.regions)
        host = Host([(ranks[n], t) for n, t in timelines.items()], tree, work, coverage, origin_ns)
        del timelines

        is_all = len(sources) == sum(len(ranks[n].gpu_tracks) for n in sharers) and not len(coverage.untraced)
        device = Device(calls, coverage, host, tree)
        gpu = attribute_kernels(
            device,
            one.curve if one else _no_readings(held),
            one.meter.sensor.details.get("idle_watts") if one else None,
            _launching_calls(sources, host, tree) * is_all,
            _prediction(device, one, settings.replays.powers),
        )
        if one:
            self.attributed.append((one, gpu.regions))
            gpu.kernels.models = {one.meter.sensor.name}
            gpu.kernels.is_shared = any(use.has_foreign_processes for use in energy.uses_of(one.meter))
            # The sensor's own range, as the job's total has it.
            rows = gpu.kernels.kernels.sum(axis=1) + gpu.kernels.other.sum(axis=1)
            gpu.kernels.other[: Sum.HIGH + 1, Time.OUTSIDE] += one.joules - rows[: Sum.HIGH + 1]
        else:
            gpu.kernels.forget_energy()
        self.totals.merge(gpu.kernels)
        is_whole = np.diff(coverage.untraced).sum() <= _MOST_UNTRACED * np.diff(held).sum()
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


def trace_node(energy: NodeEnergy, settings: AnalysisSettings) -> NodeKernels:
    """Divide the energy of each GPU on which kernels were traced."""
    found, ranks = NodeKernels(), energy.node.ranks
    unread = {track.gpu for rank in ranks for track in rank.gpu_tracks}
    for one in energy.contributions:
        gpus = list(one.meter.sensor.gpus) if one.domain in ("gpu", "combined") else []
        sources = sources_on(gpus, ranks)
        unread.difference_update(gpus)
        if not (sources and found.add(energy, settings, sources, one)) and one.domain == "gpu":
            kind = Time.UNTRACED if any(_is_blind(energy, one, n) for n in one.ranks) else Time.OUTSIDE
            seconds = spans.seconds(one.spans)
            found.totals.merge(KernelTotals.without_kernels(kind, seconds, one.joules, one.curve.bases))
    for gpu in sorted(unread):
        found.add(energy, settings, sources_on([gpu], ranks), None)
    return found


def _prediction(device: Device, one: Contribution | None, powers: KernelPowers | None) -> Prediction | None:
    """Predict a GPU's power, if replays were made on its model."""
    if not (one and powers and (model := one.meter.sensor.name) in powers.idle_watts):
        return None
    usable = [power for power in powers.accepted if power.model == model]
    return Prediction(device, one.curve, usable, powers.idle_watts[model])


def _is_blind(energy: NodeEnergy, one: Contribution, position: int) -> bool:
    """Tell whether a rank may have run kernels on this GPU that nothing traced."""
    rank: Rank = energy.node.ranks[position]
    if statuses := rank.notes.get("gpu_trace"):
        # Where tracing failed half way, the track says from when.
        has_failed = statuses != ["cupti"] and not any(track.lost for track in rank.gpu_tracks)
        return has_failed or not (rank.gpu_tracks or rank.exited)
    # It may never have started CUDA.
    records = (
        record for record in energy.node.sensors if set(record.sensor.gpus) & set(one.meter.sensor.gpus)
    )
    is_step_traced = any(
        other.gpu_tracks for other in energy.node.ranks if other.input_index == rank.input_index
    )
    return any(position in record.users for record in records) or not is_step_traced


def _launching_calls(sources: list[Source], host: Host, tree: TreeIndex) -> Floats:
    """Return how many calls of each Kokkos kernel launched work. One over an empty range launches none."""
    started = sum(sums_by(one.calls["region"], one.calls["starts_call"], tree.size) for one in sources)
    timed = host.calls - host.binned_calls
    return np.asarray(host.calls * np.minimum(started / np.maximum(timed, 1), 1) * tree.is_kokkos_work)


def _no_readings(held: Floats) -> Curve:
    """Make a curve with no energy, so that the kernels of a GPU that is not counted still get their times."""
    return Curve(held.ravel()[[0, -1]], np.zeros((1, 2)), 1.0, (0, 0), (0, 0), np.zeros(1, bool))
