"""What the GPUs wait for. The sensors say for how long they rest, and the stacks divide that among causes."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hpcenergy.analysis.findings.saving import Savings
from hpcenergy.analysis.kernels.attribute import KernelTotals, Sum
from hpcenergy.analysis.kernels.device import Time
from hpcenergy.analysis.names import short_function
from hpcenergy.analysis.node.gpu_activity import LEAST_SECONDS, Activity
from hpcenergy.analysis.stacks import frames
from hpcenergy.analysis.stacks.attribute import InLoop, wilson
from hpcenergy.analysis.stacks.calls import Calls
from hpcenergy.analysis.stacks.rest import Rests
from hpcenergy.analysis.wording import sensor_label
from hpcenergy.model.recording import Floats
from hpcenergy.model.results.summary import Evidence, Finding
from hpcenergy.model.stacks import PYTHON, StackFrame

_HEAVY_BYTES_PER_SECOND, _WELL_USED_PERCENT, _WELL_USED_PART_OF_LIMIT = 1e9, 90, 0.6
#: A place is named if it has this part of the rests, and a callee instead if that has most of them.
_A_CAUSE, _MOST = 0.2, 0.7
#: Code that the main threads are in for this part of the time is the loop itself, and no cause.
_WHOLE_LOOP = 0.95
#: With fewer moments in a place, chance would name it.
_LEAST_MOMENTS = 2.5
#: Fused kernels or a graph close only some of the gaps between launches. But the utilization misses the
#: shortest: traces of four programs found 1.2 to 2.5 times as much.
_OF_LAUNCH_GAPS = np.array([1, 0.3, 2])

#: For each code: what a GPU waits for, and what to try.
_KINDS = {
    "gpu_waits_for_host": (
        "host code",
        "Run that code less often, move it to the GPU, or overlap it with kernels.",
    ),
    "gpu_waits_for_io": (
        "input or output",
        "Read ahead and write behind in other threads or workers, or do so less often.",
    ),
    "pcie_traffic": (
        "copies to or from the host",
        "Keep the data on the GPU, or copy it less often.",
    ),
    "gpu_waits_for_mpi": (
        "MPI",
        "Overlap messages with kernels, use a GPU-aware MPI, or give each GPU more work.",
    ),
    "gpu_waits_for_launches": (
        "launches",
        "Give each kernel more work, fuse kernels, or use a CUDA graph.",
    ),
}
_TESTS = {
    "gpu_waits_for_mpi": frames.is_mpi,
    "pcie_traffic": frames.copies,
    "gpu_waits_for_io": frames.does_io,
}


class _Cause(NamedTuple):
    code: str
    #: Its part of the rests.
    share: float
    frame: StackFrame | None = None


def place_of(frame: StackFrame) -> str:
    name = short_function(frame.function) or frame.library
    if not frame.line:
        return name
    return f"{os.path.basename(frame.file)}:{frame.line}" + f" ({name})" * (name != "<module>")


def _places(calls: Calls, rests: Floats, resting_part: float) -> Iterator[list[int]]:
    """Go down the user's code for as long as one function has most of the rests, and give its lines' stacks.

    The way ends early in a file that the loop has called into, if the GPU rests for most of the time there.
    What that file calls is then only its tools.
    """
    tree, is_own = calls.tree, calls.own_code() & ~frames.stacks_with(calls.tree, frames.does_io)
    main = calls.index.with_descendants(calls.in_loop[InLoop.MAIN])
    is_loop, files = main >= _WHOLE_LOOP * main[0], [tree.frames[leaf].file for leaf in tree.leaves]
    loop_files = {"", *(files[stack] for stack in np.flatnonzero(is_loop))}
    only_waits = rests / rests[0] * resting_part * main[0] >= _MOST * main
    callers = calls.index.nearest(is_own)[calls.index.parents]
    below: dict[int, dict[object, list[int]]] = {}
    for stack in sorted(np.flatnonzero(is_own & (rests > 0)).tolist(), key=lambda stack: -rests[stack]):
        function = (*tree.frames[tree.leaves[stack]][:2], files[stack])
        below.setdefault(int(callers[stack]), {}).setdefault(function, []).append(stack)

    def from_(stack: int) -> Iterator[list[int]]:
        functions = below.get(stack, {}).values()
        lines = max(functions, key=lambda own: rests[own].sum(), default=[])
        if not lines or (only_waits[stack] and files[stack] not in {*loop_files, files[lines[0]]}):
            yield from [[stack]] if stack else []
        elif rests[lines[0]] >= _MOST * rests[stack]:
            yield from from_(lines[0])
        elif rests[lines].sum() >= _MOST * rests[stack] and main[lines].sum() < _WHOLE_LOOP * main[0]:
            yield lines
        elif not is_loop[stack]:
            yield [stack]
        else:
            for one in (one for own in functions for one in own if rests[one] >= _A_CAUSE * rests[0]):
                yield from from_(one)

    return from_(0)


def _causes(calls: Calls, gpu: Rests, has_traffic: bool) -> list[_Cause]:
    usual = (
        "pcie_traffic" if has_traffic else "gpu_waits_for_launches" if gpu.are_brief else "gpu_waits_for_host"
    )
    if calls.totals.moments_in_loop[0] < _LEAST_MOMENTS:
        return [_Cause(usual, 1)]
    tree, own = calls.tree, calls.in_loop[InLoop.GPU_RESTS]
    rests, left, found = calls.index.with_descendants(own), own.copy(), []
    kinds = {code: frames.stacks_with(tree, test) for code, test in _TESTS.items()}
    launches = frames.stacks_with(tree, frames.launches) * calls.in_loop[InLoop.MAIN]
    has_native = own @ frames.stacks_with(tree, lambda frame: frame.library != PYTHON) > rests[0] / 2

    def code_of(weights: Floats, may_launch: bool) -> str:
        code = next((code for code, marked in kinds.items() if weights @ marked > weights.sum() / 2), usual)
        return "gpu_waits_for_host" if code == "gpu_waits_for_launches" and not may_launch else code

    for stacks in _places(calls, rests, gpu.part[0]):
        if (share := rests[stacks].sum() / rests[0]) * calls.totals.moments_in_loop[0] < _LEAST_MOMENTS:
            continue
        inside = calls.index.nearest(np.isin(np.arange(len(tree)), stacks)) > 0
        code = code_of(own * inside, bool(launches @ inside) or not has_native)
        found.append(_Cause(code, share, tree.frames[tree.leaves[stacks[0]]]))
        left[inside] = 0
    found.append(_Cause(code_of(left, True), left.sum() / rests[0]))
    # Launches are one cause, wherever they are made.
    brief = [one for one in found if one.code == "gpu_waits_for_launches"]
    found = [one for one in found if one not in brief]
    if brief:
        found.append(max(brief, key=lambda one: one.share)._replace(share=sum(one.share for one in brief)))
    return [one for one in found if one.share >= _A_CAUSE]


def _traffic(activities: list[Activity]) -> Evidence | None:
    """Describe the heaviest traffic of a GPU that is under-used. Low power is under-use too."""
    heavy = [
        (one.traffic, one)
        for one in activities
        if one.traffic and one.traffic.bytes_per_second >= _HEAVY_BYTES_PER_SECOND
        if (one.busy_percent or 100) < _WELL_USED_PERCENT
        or (one.watts or np.inf) < _WELL_USED_PART_OF_LIMIT * one.limit_watts
    ]
    if not heavy:
        return None
    traffic, worst = max(heavy, key=lambda pair: pair[0].bytes_per_second)
    return Evidence(
        gpus=len(heavy),
        gpu=worst.id,
        node=worst.host,
        direction="to_gpu" if traffic.direction == "rx" else "from_gpu",
        bytes_per_second=traffic.bytes_per_second,
        lower_bound=traffic.lower_bound,
        busy_percent=worst.busy_percent,
        watts=worst.watts,
    )


def gpu_waits(
    savings: Savings, calls: Calls, activities: list[Activity], kernels: KernelTotals
) -> list[Finding]:
    if not (gpus := sorted(savings.judged.gpus, key=lambda gpu: gpu.part[0])):
        return []
    # The job ends no sooner than its busiest GPUs do. The very least of many would be chance.
    gpu, traffic, found = gpus[len(gpus) // 10], _traffic(activities), []
    brief, long = kernels.other[Sum.SECONDS, [Time.BRIEF_IDLE, Time.LONG_IDLE]] / max(len(kernels.gpus), 1)
    if brief > long and not (gpu.has_utilization or kernels.is_shared):
        gpu = gpu._replace(part=np.full(3, min(brief / savings.seconds, 1)), are_brief=True)
    for code, share, frame in _causes(calls, gpu, traffic is not None):
        ends = wilson(np.array(share), calls.totals.moments_in_loop[0]) if frame else (share, share)
        more = max(gpu.seen - gpu.part[0], 0) * (code == "pcie_traffic") * np.array([1, 0, 1])
        part = (gpu.part + more).clip(0, 1) * [share, *ends]
        if code == "gpu_waits_for_launches":
            part = np.minimum(part * _OF_LAUNCH_GAPS, max(part[2], 0.9))
        what, advice = _KINDS[code]
        where = f" in {place_of(frame)}" if frame else ""
        message = f"{'Each' if gpus[1:] else 'The'} GPU waits for {what}{where}"
        message += f" for {part[0]:.0%} of {savings.when}."
        evidence = Evidence(gpus=len(gpus), gpu=gpu.id, node=gpu.host, fraction=float(part[0]))
        evidence |= traffic if traffic and code == "pcie_traffic" else Evidence()
        place = place_of(frame) if frame else sensor_label(gpu.host, gpu.id)
        function = (frame.function or frame.library) if frame else None
        found += savings.sooner(
            part * savings.seconds, savings.finding(code, message, advice, evidence, place, function)
        )
    if traffic and not found and savings.seconds >= LEAST_SECONDS:
        # The utilization counts copies as work, so the time that they take is not known.
        place, rate = sensor_label(traffic["node"], traffic["gpu"]), traffic["bytes_per_second"] / 1e9
        message = (
            f"{place} is under-used, and {'receives' if traffic['direction'] == 'to_gpu' else 'sends'} "
            f"{'at least' if traffic['lower_bound'] else 'about'} {rate:.1f} GB/s over PCIe."
        )
        found.append(savings.finding("pcie_traffic", message, _KINDS["pcie_traffic"][1], traffic, place))
    return found
