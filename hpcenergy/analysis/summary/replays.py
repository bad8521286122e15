"""Reading a job's replays, and how well they predict the job."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

import numpy as np

from hpcenergy.analysis import wording
from hpcenergy.analysis.intervals import NEVER, Intervals, union_of
from hpcenergy.analysis.kernels.attribute import Sum
from hpcenergy.analysis.kernels.coverage import sources_on
from hpcenergy.analysis.names import demangled
from hpcenergy.analysis.node.energy import NodeEnergy
from hpcenergy.analysis.node.measured import MeasuredNode
from hpcenergy.analysis.node.result import NodeResult
from hpcenergy.analysis.node.settings import AnalysisSettings
from hpcenergy.analysis.replay import GpuReadings, KernelPowers, Replays, add_replays
from hpcenergy.analysis.warnings import Warnings
from hpcenergy.analysis.wording import some_of
from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.recording import COPY_KINDS, FINAL_OUTCOMES, Node, RegionTree, Replay
from hpcenergy.model.results.summary import KernelEntry, RejectedReplay, ReplayFacts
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
                is_final = one.outcome in FINAL_OUTCOMES
                pauses.append((one.begin_ns, max(one.end_ns, end_ns) if is_final else one.end_ns))
                awaited.discard(rank.input_index)
        if any(rank.replays for rank in ranks):
            _add_node(powers, MeasuredNode(node, AnalysisSettings.of(metadata, "node")).whole(with_rows=True))
        if not awaited:
            break
    return Replays(
        powers, union_of(pauses), frozenset(n for n, one in enumerate(metadata) if one.get("replay"))
    )


def _add_node(powers: KernelPowers, energy: NodeEnergy) -> None:
    replays = [one for rank in energy.node.ranks for one in rank.replays if one.symbol]
    for gpu in sorted({one.gpu for one in replays}):
        own = sorted((one for one in replays if one.gpu == gpu), key=lambda one: one.begin_ns)
        add_replays(powers, own, _readings(energy, gpu))


def _readings(energy: NodeEnergy, gpu: str) -> GpuReadings | None:
    for one in energy.contributions:
        if one.domain in ("gpu", "combined") and gpu in one.meter.sensor.gpus:
            calls = [source.calls for source in sources_on(one.meter.sensor.gpus, energy.node.ranks)]
            busy = NEVER.union(*(Intervals(rows["time_ns"], rows["end_ns"]) for rows in calls)).since(
                energy.origin_ns
            )
            return GpuReadings(one.meter.sensor, one.curve, energy.origin_ns, busy)
    return None


#: Less coverage, or a larger miss, is worth a warning.
_GOOD_COVERAGE, _LARGE_MISS = 0.75, 0.1
#: What the hook notes when it gives up: the cause, and the way out.
_FAILURES = {
    "no_library": ("libcheckpoint.so is not beside libcupti", "Give --cupti a folder that has both."),
    "no_memory": (
        "there was no room for a copy of the GPU's memory",
        "Ask for more of the host's memory, or use a problem that fills under half of the GPU's.",
    ),
    "no_step": (
        "the GPU was over half full, and no step repeated on the same memory",
        "Use a problem that fills under half of it.",
    ),
    "not_held": ("this CUPTI does not save all kinds of the program's memory", "Give --cupti a newer one."),
    "old_driver": ("the driver is older than CUDA 11.8", "Use a node with a newer driver."),
    "not_saved": (
        "CUPTI could not save the GPU's memory",
        "Give --cupti the library of the program's own CUDA.",
    ),
    "peers": (
        "the program uses NCCL or NVSHMEM, whose messages a replay could lose",
        "Replay it on one GPU, and give that file to --kernel-power.",
    ),
    "never_idle": ("the GPU never came to rest", "A kernel that waits for the program cannot be paused."),
}
_NO_LOOP = "A replay needs a loop that runs CUDA kernels for a few seconds, on the first rank's node."


def _name(replay: Replay) -> str:
    return replay.label or demangled(replay.symbol)


def _rejected(powers: KernelPowers) -> list[RejectedReplay]:
    """List each kind of work once, and not at all if another try at it succeeded."""
    seen = [one.replay for one in powers.accepted]
    entries = []
    for replay, reason in reversed(powers.rejected):
        if not any(
            (other.symbol, other.blocks) == (replay.symbol, replay.blocks)
            and abs(other.call_ns - replay.call_ns) < 0.1 * replay.call_ns
            for other in seen
        ):
            entries.append(
                RejectedReplay(name=_name(replay), seconds_per_call=replay.call_ns / 1e9, reason=reason)
            )
            seen.append(replay)
    return entries[::-1]


def replay_facts(totals: NodeResult, replays: Replays, regions: RegionTree) -> ReplayFacts | None:
    if replays.powers is None:
        return None
    kernels = totals.kernels
    seconds, predicted, measured = map(float, kernels.replay_test)
    numbers = [number for number in kernels.launchers if regions.kinds[number] not in COPY_KINDS]
    known, whole = kernels.kernels[[Sum.REPLAYED_SECONDS, Sum.HELD_SECONDS]][:, numbers].sum(axis=1)
    return ReplayFacts(
        accepted=len(replays.powers.accepted),
        rejected=_rejected(replays.powers),
        paused_seconds=totals.spans.seconds - totals.spans.without(replays.pauses).seconds,
        replayed_fraction=float(known / whole) if whole else 0.0,
        predicted_watts=predicted / seconds if seconds else None,
        measured_watts=measured / seconds if seconds else None,
    )


def advise_kernels(entries: list[KernelEntry], facts: ReplayFacts | None) -> None:
    """Give each unresolved kernel its ``advice``."""
    reasons = {one["name"]: one["reason"] for one in reversed(facts["rejected"])} if facts else {}
    for entry in entries:
        if entry["kind"] != "kernel" or not entry["joules"] or entry["joules"]["resolution"] != "unresolved":
            continue
        if not facts:
            entry["advice"] = "It is too short to measure in place. Run the program once with --replay."
        elif entry["watts"] and entry["watts"]["resolution"] == "replayed":
            entry["advice"] = (
                "Its power is known, but too few of its calls were traced. Record with --all-kernels."
            )
        elif entry["name"] in reasons:
            entry["advice"] = f"Its replay was rejected: {reasons[entry['name']]}."
        elif entry["power_capped"]:
            entry["advice"] = "Its replay ran into the GPU's power cap, so it may draw more."
        else:
            entry["advice"] = (
                "No replay stands for enough of its calls, or their time or power is too unsure."
            )


def check_replays(
    totals: NodeResult, replays: Replays, facts: ReplayFacts | None, is_own: bool, warnings: Warnings
) -> None:
    """Warn of what limits the replayed figures. ``is_own`` tells whether this run made replays."""
    if replays.powers is None or facts is None:
        return
    if is_own:
        _check_own_run(totals, replays.powers, facts, warnings)
    models = {one.model for one in replays.powers.accepted}
    if models and (others := sorted(totals.kernels.models - models)):
        message = (
            f"The replays were made on {some_of(sorted(models))}, and are not used for {some_of(others)}"
        )
        warnings.add("other_gpu", message, advice="Run --replay on that kind of GPU.")
    elif models and facts["replayed_fraction"] < _GOOD_COVERAGE:
        message = f"The replays stand for only {facts['replayed_fraction']:.0%} of the kernels' time"
        advice = (
            "The rest is rejected replays, graphs that we cannot take apart, or work that came too late."
            if is_own
            else "Replay the same program, with the same problem size on each GPU."
        )
        warnings.add("few_replays", message, advice=advice)
    predicted, measured = facts["predicted_watts"], facts["measured_watts"]
    if predicted and measured and abs(predicted / measured - 1) > _LARGE_MISS:
        message = f"The replays predict {predicted:.0f} W where {measured:.0f} W was measured"
        warnings.add("replay_miss", message, advice="The kernels' ranges are wider by that miss.")


def _check_own_run(totals: NodeResult, powers: KernelPowers, facts: ReplayFacts, warnings: Warnings) -> None:
    if facts["paused_seconds"]:
        paused = wording.duration(facts["paused_seconds"])
        message = f"Replays paused this run for {paused}, so its totals are not the job's"
        warnings.add(
            "perturbed",
            message,
            advice="Use only its kernels' figures, and do not keep the program's results.",
        )
    for replay, reason in powers.rejected:
        if replay.outcome in FINAL_OUTCOMES:
            # Up to anything that a terminal or a shell's quotes would act on.
            name = re.split("[^ -&(-~]", _name(replay))[0][:60] or replay.symbol[:60]
            advice = f"To go past this kernel, add --replay-skip '{name}'."
            warnings.add(
                "replay_failed", f"The job was ended at the replay of {name!r}: {reason}", advice=advice
            )
    causes = sorted(totals.completeness.replay_notes & _FAILURES.keys())
    for cause, advice in (_FAILURES[cause] for cause in causes):
        result = "Replaying stopped early" if powers.accepted else "No kernel was replayed"
        warnings.add("not_replayed", f"{result}: {cause}", advice=advice)
    if not (causes or powers.accepted or powers.rejected):
        warnings.add("not_replayed", "No kernel was replayed", advice=_NO_LOOP)
