"""What sampling stacks costs, and how its functions agree with perf's."""

import collections
import math
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
from common import HPCENERGY, Row, run, samplers_of, status_mib

import hpcenergy
from hpcenergy.analysis.names import bare_function

#: Debian's LAMMPS is built with Open MPI.
MPIRUN = ["mpirun.openmpi", "--allow-run-as-root", "-n", "2"]
NO_LAMMPS = "skipped: needs Debian's lammps"
MELT = """units lj
lattice fcc 0.8442
region box block 0 14 0 14 0 14
create_box 1 box
create_atoms 1 box
mass 1 1
velocity all create 1.4 1
pair_style lj/cut 2.5
pair_coeff * * 1 1
neigh_modify every 10 delay 0 check no
fix 1 all nve
thermo_style custom step cpu
thermo_modify format float %.7f
thermo 1
run 0
shell date +%s%N >begin.txt
run {steps} pre no
"""


def _lammps(steps):
    Path("in.melt").write_text(MELT.format(steps=steps))
    return ["lmp", "-in", "in.melt", "-screen", "none"]


def stacks_slowdown(steps=20_000):
    """Whole runs vary by more than the target. So the steps around each look are held against later ones."""
    what = "Slowdown of LAMMPS by stacks, with a rank on every core"
    if not shutil.which("lmp"):
        yield Row(what, NO_LAMMPS)
        return
    run(*HPCENERGY, "-q", *MPIRUN, *_lammps(steps))
    rows = [line.split() for line in Path("log.lammps").read_text().splitlines()]
    ends = np.array([float(row[1]) for row in rows if len(row) == 2 and row[0].isdecimal()][-steps - 1 :])
    lengths = np.diff(ends).reshape(-1, 10)
    # Every tenth step also lists the neighbours.
    late = np.append(0, (lengths - np.median(lengths, axis=0)).cumsum())
    with h5py.File("job.h5") as file:
        times = np.sort(file["stack_samples"]["time_ns"] - int(Path("begin.txt").read_text())) / 1e9
    looks = times[(np.diff(times, prepend=-1) > 0.005) & (times > 0.1) & (times < ends[-1] - 0.1)]
    around, after = (
        np.diff(np.interp(looks[:, None] + span, ends, late))[:, 0]
        for span in ([-0.012, 0.012], [0.012, 0.036])
    )
    # The machine's own pauses are far longer than ours, and as often on one side as on the other.
    costs = np.clip(around - after, *np.quantile(around - after, [0.1, 0.9]))
    percent, error = (
        100 * len(looks) / ends[-1] * one for one in (costs.mean(), 2.5 * costs.std() / len(costs) ** 0.5)
    )
    result = f"{percent:+.2f}% ± {error:.2f}: {len(looks)} moments of {1e6 * costs.mean():.0f} µs"
    result += f" in {ends[-1]:.0f} s"
    yield Row(what, result, "under 0.5%", percent < 0.5)


def stacks_crowd(seconds=20):
    busy = ["nice", "-n", "19", "timeout", str(seconds + 10), "sh", "-c", "while :; do :; done"]
    with subprocess.Popen([*HPCENERGY, "-q", "mpiexec", "-n", "128", "sh", "-c", '"$@"; true', "sh", *busy]):
        time.sleep(8)
        (sampler,) = samplers_of(Path.cwd())
        pid = int(Path(f"/proc/{sampler}/task/{sampler}/children").read_text())
        before = time.clock_gettime(~pid << 3 | 2)
        time.sleep(seconds)
        percent, mib = 100 * (time.clock_gettime(~pid << 3 | 2) - before) / seconds, status_mib(pid, "VmHWM")
    result = f"{percent:.2f}% of a core; {mib:.0f} MiB"
    yield Row(
        "Collector of stacks, for 128 busy ranks", result, "under 2%; 100 MiB", percent < 2 and mib < 100
    )


def stacks_startup(pairs=15):
    def seconds(*options):
        return run(*HPCENERGY, *options, "mpiexec", "-n", "2", sys.executable, "-c", "").seconds

    added = statistics.median(seconds() - seconds("--no-stacks") for _ in range(pairs))
    yield Row("Time that stacks add to an empty two-rank job", f"{added:.3f} s", "under 0.1 s", added < 0.1)


def against_perf(command, kind="functions", launcher=MPIRUN):
    """Return perf's five largest rows with both shares of the time in user code, and their distance in
    standard errors. Waits differ between runs, so perf is attached to the same one."""
    attached = 'perf record -q -F 199 -e task-clock:u -o perf.$$.data -p $$ & sleep 0.3; exec "$@"'
    run(*HPCENERGY, "-q", *launcher, "sh", "-c", attached, "sh", *command)
    theirs, ours = collections.Counter(), collections.Counter()
    for path in Path().glob("perf.*.data"):
        for line in run("perf", "script", "-i", path, "-F", "ip,sym,dso").stdout.splitlines():
            symbol, _, library = line.strip().partition(" ")[2].rpartition(" (")
            is_named = kind == "functions" and symbol != "[unknown]"
            theirs[bare_function(symbol) if is_named else os.path.basename(library[:-1])] += 1
        path.unlink()
    summary = hpcenergy.load("job.h5").summary()
    for row in (row for row in summary[kind] if row["name"] != "(kernel)"):
        ours[bare_function(row["name"])] += row["self_energy"]["total"]["value"]
    for name, count in theirs.most_common(5):
        expected, found = count / theirs.total(), ours[name] / ours.total()
        error = math.sqrt(expected * (1 - expected) / summary["stacks"]["effective_samples"])
        yield name, expected, found, (found - expected) / error


def stacks_accuracy():
    what = "LAMMPS's five largest functions against perf's"
    if not (shutil.which("lmp") and shutil.which("perf")):
        yield Row(what, f"{NO_LAMMPS}, and perf")
        return
    worst = max(abs(distance) for *_, distance in against_perf(_lammps(8000)))
    yield Row(what, f"within {worst:.1f} standard errors", "3", worst < 3)


COUPLED = """void work(void) {
    #pragma omp parallel
    for (int step = 0; step < 100; step++) {
        for (volatile int i = 0; i < 20000; i++);
        #pragma omp barrier
    }
}
"""


def stacks_coupled():
    """Every core has a thread, with a barrier each 30 µs or so. A look must not catch them waiting for it."""
    what = "Time in OpenMP's runtime below Python, against perf's"
    if not shutil.which("perf"):
        yield Row(what, "skipped: needs perf")
        return
    Path("work.c").write_text(COUPLED)
    run("cc", "-shared", "-fPIC", "-fopenmp", "work.c", "-o", "work.so")
    command = sys.executable, "-c", "import ctypes\nfor _ in range(4000): ctypes.CDLL('./work.so').work()"
    run("perf", "record", "-q", "-F", "199", "-e", "task-clock:u", *command)
    theirs = statistics.fmean(
        "libgomp" in line for line in run("perf", "script", "-F", "ip,dso").stdout.splitlines()
    )
    run(*HPCENERGY, "-q", "run", "--", *command)
    joules = {
        row["name"]: row["self_energy"]["total"]["value"]
        for row in hpcenergy.load("job.h5").summary()["libraries"]
    }
    ours = sum(one for name, one in joules.items() if "libgomp" in name) / sum(joules.values())
    yield Row(what, f"{ours:.0%} against {theirs:.0%}", "within 10 points", abs(ours - theirs) < 0.1)
