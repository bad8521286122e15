"""What --replay gets right, on a real GPU. It leaves its job files here.

python benchmarks/replay.py [cycle] [alone] [flow] [euler] [poisson] [spectral] [graphed] [water]
python benchmarks/replay.py NAME -- COMMAND...      any other program

They need peclet-flow-cu13, mpi4py, CuPy, JAX, torchvision and openmm[cuda13], and take minutes each.
"""

import hashlib
import sys
from pathlib import Path

from common import HERE, HPCENERGY, Row, against_solo, run, short_kernels

import hpcenergy

EULER = [HERE.parent / "examples/euler.py", "--gpu", "--cells", 4096, "--steps", 300, "--save", "state.npy"]
SOLVERS = {
    "flow": [sys.executable, HERE / "flow.py", 256, 30],
    "euler": ["mpirun", "-n", 2, sys.executable, *EULER],
    "poisson": [sys.executable, HERE / "poisson.py", 256, 25],
    "spectral": [sys.executable, HERE / "spectral.py", 600],
    "graphed": [sys.executable, HERE / "graphed.py", 250],
}


def record(name, *words):
    return run(*HPCENERGY, "-q", "-o", f"{name}.h5", *words)


def of_short_kernels(name, options, *words):
    record(name, *options, "run", "--", short_kernels(), *words)
    return hpcenergy.load(f"{name}.h5").summary()


def cycle():
    """A fixed cycle of four kernels of 0.15 to 0.5 ms, against the same calls of each alone."""
    solo = of_short_kernels("cycle-solo", [], "cycle-solo", 1.5)
    cases = {"cycle": ["cycle", 6], "graph": ["cycle-graph", 6], "graph-full": ["cycle-graph", 75, 80]}
    for case, words in cases.items():
        yield from against_solo(of_short_kernels(case, ["--replay"], *words), solo, f"{case}: ")


def alone():
    """Loops of one kernel that needs copies between its repeats. So the loop's power is that kernel's."""
    for name in ("fading", "cached"):
        yield from judged(name, of_short_kernels(name, ["--replay"], name, 5))


def judged(name, summary, key="joules"):
    kernels = [entry for entry in summary["kernels"] if entry["kind"] == "kernel"]

    def part(holds):
        whole = sum(entry["seconds"]["value"] for entry in kernels)
        return sum(entry["seconds"]["value"] for entry in kernels if holds(entry[key])) / whole

    narrow = part(lambda one: 0.9 * one["value"] <= one["low"] and one["high"] <= 1.1 * one["value"])
    resolved, facts = part(lambda one: one["resolution"] != "unresolved"), summary["replay"]
    yield Row(
        f"{name}: kernel time within ±10%; resolved", f"{narrow:.0%}; {resolved:.0%}", "90%", narrow >= 0.9
    )
    if predicted := facts["predicted_watts"]:
        miss = predicted / facts["measured_watts"] - 1
        yield Row(
            f"{name}: predicted power", f"{predicted:.0f} W, {miss:+.1%}", "within 6%", abs(miss) <= 0.06
        )


def program(name, command, *options):
    finished = record(name, "--replay", *options, "run", "--", *command)
    summary = hpcenergy.load(f"{name}.h5").summary()
    facts = summary["replay"]
    yield Row(f"{name}: replays", f"{facts['accepted']} in {facts['paused_seconds']:.0f} s")
    yield from judged(name, summary)
    return finished


def answer(finished):
    """The hash that a solver printed, or that of the state that it saved."""
    printed = [line for line in finished.stdout.splitlines() if line.startswith("answer")]
    return printed or hashlib.sha256(Path("state.npy").read_bytes()).hexdigest()


def solver(name):
    """Also hold its answer to a bare run's, and apply its powers to an undisturbed run."""
    bare = answer(run(*SOLVERS[name]))
    Path("state.npy").unlink(missing_ok=True)
    is_same = answer((yield from program(name, SOLVERS[name]))) == bare
    yield Row(f"{name}: the answer", "the same" if is_same else "differs", "bit-identical", is_same)
    record(f"{name}-kernels", "--kernels", "run", "--", *SOLVERS[name])
    summary = hpcenergy.load(f"{name}-kernels.h5").summary(kernel_power=f"{name}.h5")
    yield from judged(f"{name}'s watts with --kernel-power", summary, "watts")


def main(words):
    parts = {"cycle": cycle(), "alone": alone(), **{name: solver(name) for name in SOLVERS}}
    parts["water"] = program("water", [sys.executable, HERE / "water.py", 56, 10**6], "--replay-exit")
    if words[1:2] == ["--"]:
        parts, words = {words[0]: program(words[0], words[2:])}, words[:1]
    print("| | Result | Target |\n| --- | --- | --- |")
    for name in words or parts:
        for row in parts[name]:
            missed = ": **missed**" if row.met is False else ""
            print(f"| {row.what} | {row.result} | {row.target}{missed} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
