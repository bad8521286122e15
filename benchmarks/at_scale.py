"""Merging and summarizing long and wide synthetic jobs. The largest need 25 GB of disk."""

import os
import sys
from pathlib import Path
from statistics import median

import synthetic_spool
from common import HERE, HPCENERGY, Row, run

READ_AND_SORT = """
import time, numpy as np
row = np.dtype([("time_ns", "<i8"), ("region", "<u4"), ("lane", "<u2"), ("edge", "<u2")])
events = np.zeros(10_000_000, row)
events["time_ns"] = np.sort(np.random.default_rng(1).integers(0, 10**12, (4, 2_500_000))).ravel()
events.tofile("events.bin")
begin = time.perf_counter()
events = np.fromfile("events.bin", row)
events = events.take(np.argsort(events["time_ns"]))
print(time.perf_counter() - begin)
"""


def _job(nodes, ranks_per_node, events_per_rank):
    # In a process of its own: a child's peak memory starts from its parent's.
    spool_bytes = int(
        run(
            sys.executable, HERE / "synthetic_spool.py", "spool", nodes, ranks_per_node, events_per_rank
        ).stdout
    )
    os.sync()
    merge, summarize = (
        run(*HPCENERGY, "merge", "spool", "-o", "big.h5"),
        run(*HPCENERGY, "summarize", "big.h5"),
    )
    sizes = f"spool {spool_bytes / 1e9:.2f} GB, job file {os.path.getsize('big.h5') / 1e9:.2f} GB"
    return merge, summarize, max(merge.peak_mib, summarize.peak_mib), sizes


def long():
    numpy_seconds = float(run(sys.executable, "-c", READ_AND_SORT).stdout)
    merge, summarize, mib, _ = _job(1, 4, 2_500_000)
    ratio = (merge.seconds + summarize.seconds) / numpy_seconds
    result = f"{ratio * numpy_seconds:.2f} s, {ratio:.1f} times NumPy's {numpy_seconds:.2f} s; {mib:.0f} MiB"
    yield Row("Merge and summarize, 10 million events", result, "5 times; 1 GiB", ratio <= 5 and mib < 1024)


def launches():
    seconds = []
    for steps in (2000, 8000):
        synthetic_spool.write_script(f"spool{steps}", steps)
        seconds.append(run(*HPCENERGY, "merge", f"spool{steps}", "-o", f"{steps}.h5").seconds)
    ratio = seconds[1] / seconds[0]
    result = f"{seconds[1]:.1f} s: {ratio:.1f} times that of 2,000"
    yield Row("Merge of a script with 8,000 launches", result, "4.5 times", ratio <= 4.5)


def wide():
    merge, summarize, mib, sizes = _job(1024, 4, 10_000)
    result = f"merge {merge.seconds:.1f} s, summarize {summarize.seconds:.2f} s; {mib:.0f} MiB"
    met = merge.seconds < 60 and summarize.seconds < 5 and mib < 2048
    yield Row("1,024 nodes, 4,096 ranks, 10 minutes", result, "60 s, 5 s; 2 GiB", met)
    yield Row("Its size", sizes)
    again = run(*HPCENERGY, "summarize", "big.h5", "--scope", "node")
    yield Row("Its analysis redone from the raw readings", f"{again.seconds:.1f} s")
    os.unlink("big.h5")

    more, more_summarize, more_mib, sizes = _job(1024, 4, 100_000)
    ratio = (more.seconds + more_summarize.seconds) / (merge.seconds + summarize.seconds)
    result = f"{ratio:.1f} times the time, {more_mib / mib:.2f} times the memory; {sizes}"
    yield Row("Ten times its events", result, "12 times; 2 times", ratio <= 12 and more_mib <= 2 * mib)


def shared():
    """The merge on one rank has one core, as it would otherwise start a child."""
    run(sys.executable, HERE / "synthetic_spool.py", "spool", 1024, 4, 10_000)
    os.sync()
    seconds, summaries = {1: [], 2: []}, set()
    # A machine's speed drifts, so there are five pairs, which take turns to go first.
    for ranks in (1, 2, 2, 1, 1, 2, 2, 1, 1, 2):
        launch = "mpiexec", "-n", ranks, "-bind-to", "core"
        merge = run(*launch, *HPCENERGY, "merge", "spool", "--keep-spool", "-o", "big.h5")
        seconds[ranks].append(merge.seconds)
        if "works alone" in Path("stderr.txt").read_text():
            sys.exit("mpi4py does not fit this mpiexec")
        summaries.add(run(*HPCENERGY, "summarize", "big.h5", "--format", "json").stdout)
        size = os.path.getsize("big.h5")
        os.unlink("big.h5")
    gains = [one / two for one, two in zip(seconds[1], seconds[2], strict=True)]
    result = (
        f"{median(seconds[1]):.1f} s and {median(seconds[2]):.1f} s: "
        f"{median(gains):.2f} times as fast, from {min(gains):.2f} to {max(gains):.2f}"
    )
    yield Row("The 1,024 nodes on one MPI rank and on two", result, "1.7", median(gains) >= 1.7)
    yield Row("Their summaries", f"{len(summaries)} distinct", "1", len(summaries) == 1)
    whole, alone = map(float, run(sys.executable, HERE / "serial_part.py", "spool", "big.h5").stdout.split())
    result = f"{alone:.1f} s of {whole:.1f} s, {alone / whole:.1%}"
    yield Row("What rank 0 must do alone", result, "under 10%", alone < whole / 10)
    yield Row("The job file", f"{size / 1e9:.2f} GB", "half of 3.34 GB", size < 3.34e9 / 2)


def week():
    for name, length in (("an hour", 3600), ("a week", 7 * 86400)):
        spool, totals = map(int, run(sys.executable, HERE / "long_spool.py", "spool", length).stdout.split())
        merge = run(*HPCENERGY, "merge", "spool", "-o", "long.h5")
        result = f"spool {spool / 1e9:.1f} GB, {merge.seconds:.0f} s, {merge.peak_mib:.0f} MiB"
        yield Row(
            f"Merge of 128 ranks, 4 GPUs and 200 regions, for {name}", result, "600 MiB", merge.peak_mib < 600
        )
    yield Row("A rank's totals for the week", f"{totals / 1e6:.1f} MB", "under 50 MB", totals < 50e6)
    for what in ("report", "export"):
        done = run(*HPCENERGY, what, "long.h5")
        yield Row(f"`{what}` of the week", f"{done.seconds:.0f} s, {done.peak_mib:.0f} MiB")
