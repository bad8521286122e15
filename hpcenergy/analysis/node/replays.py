"""Reading a job's replays. One node makes them, and the analysis of every node needs them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from hpcenergy.analysis import spans
from hpcenergy.analysis.kernels.coverage import sources_on
from hpcenergy.analysis.kernels.pieces import union
from hpcenergy.analysis.node.energy import NodeEnergy
from hpcenergy.analysis.node.measured import MeasuredNode
from hpcenergy.analysis.node.settings import AnalysisSettings
from hpcenergy.analysis.replay.powers import GpuReadings, KernelPowers, Replays, add_replays
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.recording import Node
from hpcenergy.model.replay import FINAL_OUTCOMES
from hpcenergy.model.stored import StoredNode

_NEVER_NS = np.iinfo(np.int64).max


def read_replays(nodes: Iterable[Node | StoredNode], metadata: Sequence[JobMetadata]) -> Replays:
    """Gather the replays of a job's files. No more nodes are read than that takes."""
    awaited = {number for number, one in enumerate(metadata) if one.get("replay")}
    if not awaited:
        return Replays()
    powers, pauses = KernelPowers(), []
    for node in nodes:
        ranks = [one.rank for one in StoredNode.of(node).ranks]
        for rank in ranks:
            end_ns = metadata[rank.input_index].get("end_epoch_ns", _NEVER_NS)
            for one in rank.replays:
                pauses.append((one.begin_ns, max(one.end_ns, end_ns * (one.outcome in FINAL_OUTCOMES))))
                awaited.discard(rank.input_index)
        if any(rank.replays for rank in ranks):
            _add_node(powers, MeasuredNode(node, AnalysisSettings.of(metadata, "node")).whole(with_rows=True))
        if not awaited:
            break
    return Replays(powers, spans.union(pause for pause in pauses if pause[1] > pause[0]))


def _add_node(powers: KernelPowers, energy: NodeEnergy) -> None:
    replays = [one for rank in energy.node.ranks for one in rank.replays if one.outcome != "ended"]
    for gpu in sorted({one.gpu for one in replays}):
        own = sorted((one for one in replays if one.gpu == gpu), key=lambda one: one.begin_ns)
        add_replays(powers, own, _readings(energy, gpu))


def _readings(energy: NodeEnergy, gpu: str) -> GpuReadings | None:
    for one in energy.contributions:
        if one.domain in ("gpu", "combined") and gpu in one.meter.sensor.gpus:
            calls = [source.calls for source in sources_on(one.meter.sensor.gpus, energy.node.ranks)]
            busy = union(
                *((np.c_[rows["time_ns"], rows["end_ns"]] - energy.origin_ns) / 1e9 for rows in calls)
            )
            return GpuReadings(one.meter.sensor, one.curve, energy.origin_ns, busy)
    return None
