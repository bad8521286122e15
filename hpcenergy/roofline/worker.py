"""The program that hpcenergy roofline records, once a rank."""

from __future__ import annotations

import os
import signal
import sys
import traceback

from hpcenergy.errors import Error
from hpcenergy.roofline import cpu, gpu
from hpcenergy.roofline.cpu import Cpu
from hpcenergy.roofline.plan import MEMORIES, Plan
from hpcenergy.roofline.sweep import Device, Progress, RankGroup, Sweep, note, share_cpus, share_gpus


def _open_devices(plan: Plan, group: RankGroup, progress: Progress) -> dict[str, Device]:
    """Open this rank's share of the node's GPUs and CPUs."""
    cupy, addresses = None, list[str]()
    if plan.on != "cpu":
        with progress.skipping("gpu"):
            cupy, addresses = gpu.find()
    near, me = group.gather_on_node((sorted(os.sched_getaffinity(0)), addresses, cpu.free_bytes()))
    cpus, visible, free = map(list, zip(*near, strict=True))
    # Half of what is free, for all of a node's ranks, and for both devices when they run at once.
    host_bytes = min(free) // 2 // len(near) // (2 if plan.on == "together" else 1)
    devices: dict[str, Device] = {}
    if addresses:
        with progress.skipping("gpu"):
            if (address := share_gpus(visible)[me]) is None:
                raise Error("a node has more ranks than GPUs, so some ranks have none")
            devices["gpu"] = opened = gpu.Gpu(cupy, addresses.index(address), host_bytes)
            for precision, peak in opened.peaks.items():
                note(f"roofline_peak_gpu_{precision}", repr(peak))
    if plan.on != "gpu":
        with progress.skipping("cpu"):
            if not (mine := share_cpus(cpus)[me]):
                raise Error("a node has more ranks than CPUs, so some ranks have none")
            devices["cpu"] = Cpu(mine, host_bytes)
    return devices


def _schedule(plan: Plan, present: set[str]) -> list[tuple[dict[str, str], str]]:
    """List the series to run, each as the memory of every device in it and the precision."""
    runs = [{"cpu": "system"}] if "cpu" in present else []
    for memory in MEMORIES:
        if "gpu" in present and memory in plan.memories:
            runs.append({"gpu": memory})
            if plan.on == "together" and "cpu" in present and memory == plan.memories[0]:
                runs.append({"gpu": memory, "cpu": "system"})
    return [(memories, precision) for memories in runs for precision in plan.precisions]


def measure(plan: Plan, group: RankGroup) -> bool:
    """Run the whole plan on this rank, and tell whether there is anything to show."""
    progress = Progress(group.rank, plan.quiet)
    if group.problem:
        if group.rank:
            return True
        progress.skip("every rank but the first", group.problem)
    devices = _open_devices(plan, group, progress)
    present = {kind for kinds in group.gather(list(devices)) for kind in kinds}
    if not present:
        return False
    if plan.on == "together" and len(present) < 2 and not group.rank:
        progress.skip("together", "it needs both a GPU and a CPU")
    # A CPU's power may be known only once a second, and without a GPU there is time to spare.
    seconds = plan.seconds or (1.0 if "gpu" in present else 2.0)
    whose = " on the first rank" if group.size > 1 else ""
    progress.tell(f"measuring {' and '.join(map(str, devices.values()))}{whose}, {seconds:g} s per point")
    sweep, schedule = Sweep(group, progress, devices, plan.data, seconds), _schedule(plan, present)
    sweep.references()
    for number, (memories, precision) in enumerate(schedule):
        sweep.series(memories, precision, f"{number + 1}/{len(schedule)}")
    progress.finish()
    return any(group.gather(sweep.measured))


def main() -> int:
    # A point that Ctrl-C cuts short has no counts, and there is nothing to tidy.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    plan, group = Plan.from_words(sys.argv[1:]), RankGroup()
    try:
        return 0 if measure(plan, group) else 1
    except Exception:
        traceback.print_exc()
        group.abort()
        return 1


if __name__ == "__main__":
    sys.exit(main())
