"""What --kernels gets right and what it costs, on a real GPU. It leaves its job files here.

python benchmarks/traced_kernels.py [watts] [cost] [PAIRS]

The cost needs peclet-flow-cu13, and about 50 s for each pair of runs.
"""

import os
import shutil
import sys

from common import HERE, HPCENERGY, Row, against_solo, run, short_kernels, slowdown

import hpcenergy

#: How long a run of the solver is to last.
SECONDS = 23


def record(name, *words):
    run(*HPCENERGY, "-q", "-o", f"{name}.h5", *words)
    return hpcenergy.load(f"{name}.h5").summary()


def watts():
    """Unfenced kernels of 0.05 to 0.7 ms in random order, against the same calls of each alone."""
    solo = record("brief-solo", "run", "--", short_kernels(), "brief-solo", 2)
    mix = record("brief-mix", "--kernels", "run", "--", short_kernels(), "brief-mix", 45)
    yield from against_solo(mix, solo)


def cost(pairs):
    """A launch-bound Kokkos solver on one core, and its times from windows against a full trace."""
    command = ["taskset", "-c", max(os.sched_getaffinity(0)), sys.executable, HERE / "flow.py", 64]
    command.append(round(SECONDS * 400 / float(run(*command, 400).stdout.split()[-2])))
    seconds = []

    def own_timing(stdout):
        seconds.append(float(stdout.split()[-2]))
        return seconds[-1]

    yield slowdown("Slowdown of `flow.py 64`", command, own_timing, pairs, 2, options=["--kernels"])
    yield Row("Its runs", f"{min(seconds):.1f} to {max(seconds):.1f} s", "20 s or more", min(seconds) >= 20)
    shutil.move("job.h5", "flow-windows.h5")
    windows = hpcenergy.load("flow-windows.h5").summary()
    full = record("flow-all", "--all-kernels", "run", "--", *command)
    yield Row("Traced by `--kernels`", f"{windows['job']['traced_fraction']:.1%}")
    yield Row(
        "Time with `--all-kernels`", f"{full['job']['seconds']:.1f} s for {windows['job']['seconds']:.1f}"
    )
    sampled, exact = (
        {entry["name"]: entry["seconds"]["value"] for entry in summary["kernels"] if entry["calls"]}
        for summary in (windows, full)
    )
    errors = [sampled[name] / exact[name] - 1 for name in sorted(exact, key=exact.get)[-10:]]
    result = f"{min(errors):+.1%} to {max(errors):+.1%}"
    yield Row("The ten largest kernels' times", result, "within 5%", max(map(abs, errors)) < 0.05)


def main(words):
    pairs = next((int(word) for word in words if word.isdigit()), 6)
    parts = {"watts": watts(), "cost": cost(pairs)}
    print("| | Result | Target |\n| --- | --- | --- |")
    for name in [word for word in words if word in parts] or parts:
        for row in parts[name]:
            missed = ": **missed**" if row.met is False else ""
            print(f"| {row.what} | {row.result} | {row.target}{missed} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
