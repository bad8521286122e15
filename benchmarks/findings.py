"""Each finding's predicted saving, against a run without the fault; and stages against a program's timer."""

import os
import shutil
import statistics
import sys
from pathlib import Path

from common import HERE, HPCENERGY, Row, run
from stacks import MPIRUN, NO_LAMMPS

import hpcenergy

DATA = HERE.parent / "tests/data/h200-stacks"
LAMMPS = """units lj
processors 2 1 1
lattice fcc 0.8442
region box block 0 32 0 12 0 12
region atoms block 0 {width} 0 12 0 12
create_box 1 box
create_atoms 1 region atoms
mass 1 1
velocity all create 0.3 1
pair_style lj/cut 2.5
pair_coeff * * 1 1
neigh_modify every 10 delay 0 check no
{more}
fix 1 all nve
run 0
shell date +%s.%N >begin.txt
run {steps} pre no
"""
SILICON = """&control
 pseudo_dir='/usr/share/espresso/pseudo'
/
&system
 ibrav=2, celldm(1)=10.2, nat=2, ntyp=1, ecutwfc=70, nbnd=60
/
&electrons
/
ATOMIC_SPECIES
Si 28.086 Si.pz-vbc.UPF
ATOMIC_POSITIONS alat
Si 0 0 0
Si 0.25 0.25 0.25
K_POINTS automatic
4 4 4 1 1 1
"""
WATER = """#include "oplsaa.ff/forcefield.itp"
#include "oplsaa.ff/spc.itp"
[ system ]
water
[ molecules ]
"""
SMALL_PRODUCTS = """import numpy, time
a = numpy.ones((200, 200))
for _ in range(1000):
    a @ a
    sum(range(400_000))
print(time.process_time())
"""
SLOW_LAUNCH = """#include <time.h>
void cuLaunchKernel(void) { for (clock_t end = clock() + 2000; clock() < end;); }
"""


def _summary(*command, scope="job", **variables):
    run(*HPCENERGY, "-q", *command, env=os.environ | variables)
    return hpcenergy.load("job.h5").summary(scope=scope)


def _lammps(width, steps, more=""):
    Path("in.lj").write_text(LAMMPS.format(width=width, steps=steps, more=more))
    return _summary(*MPIRUN, "--bind-to", "none", "lmp", "-in", "in.lj", "-screen", "none")


def _gromacs(threads):
    Path("topol.top").write_text(WATER)
    Path("grompp.mdp").write_text("nsteps = 500\ndt = 0.001\ncoulombtype = PME\n")
    run(*["gmx_mpi", "-nobackup", "solvate", "-cs", "-box", "3", "-o", "conf.gro", "-p", "topol.top"])
    run("gmx_mpi", "-nobackup", "grompp")
    return _summary(*MPIRUN, "--bind-to", "none", "gmx_mpi", "-nobackup", "mdrun", "-ntomp", threads)


def _loop(summary):
    return summary["stages"][1] if summary["stages"] else {**summary, "seconds": summary["job"]["seconds"]}


def _joules(summary):
    return _loop(summary)["energy"]["total"]["value"]


def _seconds(summary):
    return _loop(summary)["seconds"]


def _row(what, code, faulty, mended, measure=_joules):
    """Start-up varies from run to run, so the main loops are compared. Each side is a list of summaries."""
    found = [next((one for one in summary["findings"] if one["code"] == code), None) for summary in faulty]
    if None in found:
        return Row(what, f"{code} was not found in {found.count(None)} of {len(found)} runs", "25%", False)
    figures = [one["evidence"]["seconds_saved"] if measure is _seconds else one["saving"] for one in found]
    value, low, high = (statistics.median(one[end] for one in figures) for end in ("value", "low", "high"))
    saved = statistics.median(map(measure, faulty)) - statistics.median(map(measure, mended))
    left = max(
        ((one["saving"] or {"value": 0})["value"] / summary["energy"]["total"]["value"]
        for summary in mended for one in summary["findings"]), default=0,
    )  # fmt: skip
    unit = "s" if measure is _seconds else "J"
    result = (
        f"{code}: {value:.4g} {unit} ({low:.4g} to {high:.4g}) against {saved:.4g}, {value / saved - 1:+.0%}"
    )
    is_met = (abs(value / saved - 1) <= 0.25 or low <= saved <= high) and left <= 0.05
    return Row(what, f"{result}; then {left:.0%} is left to save", "25%, or in its range; 5%", is_met)


def savings_recorded():
    for what, code, *names in [
        ("PyFR's nancheck", "gpu_waits_for_host", ["pyfr", "pyfr-again"], ["pyfr-mended"]),
        ("The Euler example's stray copy", "pcie_traffic", ["euler-stray-copy"], ["euler"]),
        ("A ResNet that waits for its data", "gpu_waits_for_host", ["resnet-wait"], ["resnet-fed"]),
    ]:
        runs = ([hpcenergy.load(DATA / f"{name}.h5").summary() for name in own] for own in names)
        yield _row(f"{what}, on an H200", code, *runs)


def _in_turns(faulty, mended, pairs=3):
    return zip(*((faulty(), mended()) for _ in range(pairs)), strict=True)


def savings_on_cpus():
    """It needs two cores, and for the BLAS, the path of an optimized one in OPENBLAS."""
    if shutil.which("lmp"):
        runs = _in_turns(lambda: _lammps(20, 1500), lambda: _lammps(20, 1500, "balance 1.0 shift x 20 1.0"))
        yield _row("LAMMPS with most atoms on one rank", "load_imbalance", *runs, _seconds)
    else:
        yield Row("An uneven load", NO_LAMMPS)
    if shutil.which("gmx_mpi"):
        runs = _in_turns(lambda: _gromacs(2), lambda: _gromacs(1), pairs=1)
        yield _row("GROMACS with two threads for each core", "too_many_threads", *runs, _seconds)
    else:
        yield Row("Too many threads", "skipped: needs Debian's gromacs")
    if shutil.which("pw.x") and "OPENBLAS" in os.environ:
        Path("si.in").write_text(SILICON)
        command = *MPIRUN, "pw.x", "-in", "si.in"
        runs = _in_turns(
            lambda: _summary(*command), lambda: _summary(*command, LD_PRELOAD=os.environ["OPENBLAS"])
        )
        yield _row("Quantum ESPRESSO with Debian's BLAS", "reference_blas", *runs, _seconds)
    else:
        yield Row("The reference BLAS", "skipped: needs Debian's quantum-espresso, and OPENBLAS")
    spun, cpu_seconds = [], []
    for threads in "21":
        summary = _summary("run", "--", sys.executable, "-c", SMALL_PRODUCTS, OPENBLAS_NUM_THREADS=threads)
        spun.append(sum(one["evidence"].get("cpu_seconds", 0) for one in summary["findings"]))
        cpu_seconds.append(float(Path("stdout.txt").read_text()))
    error = spun[0] / (saved := cpu_seconds[0] - cpu_seconds[1]) - 1
    result = f"spinning_threads: {spun[0]:.3g} s of CPU time against {saved:.3g}, {error:+.0%}"
    yield Row("NumPy with OpenBLAS's threads", result, "25%", abs(error) <= 0.25 and not spun[1])


def savings_on_test_gpus():
    sys.path.insert(0, str(HERE.parent / "tests"))
    from support.hardware import working_gpus

    def loop(fault, ranks=1, gpus=1, scope="job"):
        command = f"{sys.executable} {HERE.parent}/tests/programs/gpu_loop.py {fault} 90"
        if fault == "input":
            command = f"(sleep 1; while sleep 0.25; do printf x; done) | {command}"
        return [
            _summary(
                "mpiexec", "-n", ranks, "sh", "-c", command, scope=scope, **working_gpus(Path.cwd(), gpus)
            )
        ]

    def whole(summary):
        return summary["energy"]["total"]["value"]

    Path("launch.c").write_text(SLOW_LAUNCH)
    run("cc", "-shared", "-fPIC", "launch.c", "-o", "launch.so")
    mended = loop("none")
    yield _row("A test GPU that waits for input", "gpu_waits_for_io", loop("input"), mended)
    yield _row("A test GPU that waits for launches", "gpu_waits_for_launches", loop("launches"), mended)
    yield _row("A spare test GPU", "gpu_idle", loop("none", 1, 2, "node"), mended, whole)
    yield _row(
        "Two ranks on one of two test GPUs", "ranks_piled", loop("piled", 2, 2, "node"), loop("none", 2, 2)
    )


def stages():
    what = "The main loop of LAMMPS against its own timer"
    if not shutil.which("lmp"):
        yield Row(what, NO_LAMMPS)
        return
    errors, findings = [], 0
    for _ in range(10):
        summary = _lammps(32, 800, "delete_atoms overlap 0.1 all all\nminimize 0 0 100 100")
        begin = float(Path("begin.txt").read_text()) - summary["job"]["begin_epoch_seconds"]
        errors.append(_loop(summary).get("begin_seconds", 0) - begin)
        findings += len(summary["findings"])
    yield Row("Findings in 10 even runs of LAMMPS", str(findings), "0", not findings)
    worst = max(errors, key=abs)
    yield Row(what, f"begins within {abs(worst):.2f} s, in 10 runs", "0.5 s", abs(worst) < 0.5)
