"""The Euler example is a correct solver, on any number of ranks."""

import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "euler.py"
MPIEXEC = Path(sys.executable).with_name("mpiexec")
WITHOUT_MPI4PY = (
    "import runpy, sys; sys.modules['mpi4py'] = None; sys.argv.pop(0);"
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)

euler = SimpleNamespace(**runpy.run_path(str(SCRIPT)))


def run_until(solver, time):
    while solver.time < time:
        solver.step()
    return solver.gather()


def in_process(cells, steps):
    solver = euler.Solver(cells)
    for _ in range(steps):
        solver.step()
    return solver.gather()


def as_program(command, directory, cells, steps, *options):
    saved = directory / "state.npy"
    arguments = [SCRIPT, f"--cells={cells}", f"--steps={steps}", "--save", saved, *options]
    done = subprocess.run([*command, *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return np.load(saved), done.stdout


def test_mass_momentum_and_energy_are_conserved():
    def drifting_box(x, y):
        density, _, _, pressure = euler.shock_box(x, y)
        return density, 0.3, -0.7, pressure

    solver = euler.Solver(32, initial=drifting_box)
    start, totals = solver.gather(), solver.totals()
    end = run_until(solver, 1.0)
    assert abs(end - start).max() > 0.5
    np.testing.assert_allclose(solver.totals(), totals, rtol=1e-13)


@pytest.mark.parametrize("along", ["x", "y"])
def test_a_shock_tube_reaches_sods_star_state(along):
    def tube(x, y):
        dense = abs((x if along == "x" else y) - 0.5) < 0.25
        return 0.125 + 0.875 * dense, 0.0, 0.0, 0.1 + 0.9 * dense

    cells = 160
    solver = euler.Solver(cells, initial=tube)
    state = run_until(solver, 0.12)
    line = state[:, 0, :] if along == "x" else state[:, :, 0]
    momentum = line[euler.MOMENTUM_X if along == "x" else euler.MOMENTUM_Y]

    # In the exact solution the contact moves at 0.92745, with pressure 0.30313 on both sides.
    contact = int((0.75 + 0.92745 * solver.time) * cells)
    assert (momentum / line[euler.MASS])[contact] == pytest.approx(0.92745, rel=0.01)
    assert euler.pressure(line)[contact] == pytest.approx(0.30313, rel=0.01)


def test_an_advected_wave_converges_at_first_order():
    def density(x, y, time):
        return 1 + 0.2 * np.sin(2 * np.pi * ((x - time) + (y - 0.5 * time)))

    def error(cells):
        solver = euler.Solver(cells, initial=lambda x, y: (density(x, y, 0), 0.5, 1.0, 1.0))
        state = run_until(solver, 0.1)
        centres = (np.arange(cells) + 0.5) / cells
        return abs(state[euler.MASS] - density(centres, centres[:, None], solver.time)).mean()

    assert error(48) / error(96) == pytest.approx(2, rel=0.1)


@pytest.mark.skipif(not MPIEXEC.exists(), reason="MPI: no mpiexec beside this Python")
@pytest.mark.parametrize(("ranks", "cells"), [(1, 25), (2, 25), (3, 25), (3, 4)])
def test_the_answer_does_not_depend_on_the_number_of_ranks(ranks, cells, tmp_path):
    state, output = as_program([MPIEXEC, "-n", str(ranks), sys.executable], tmp_path, cells, 30)
    # A mismatched launcher would start separate one-rank worlds, which also agree.
    assert output.count(f" {ranks} rank(s)") == 1
    np.testing.assert_array_equal(state, in_process(cells, 30))


def test_it_runs_as_one_rank_without_mpi4py(tmp_path):
    state, output = as_program([sys.executable, "-c", WITHOUT_MPI4PY], tmp_path, 16, 5)
    assert " 1 rank(s)" in output
    np.testing.assert_array_equal(state, in_process(16, 5))


def test_the_stray_copy_changes_no_answer(tmp_path):
    state, _ = as_program([sys.executable, "-c", WITHOUT_MPI4PY], tmp_path, 16, 5, "--stray-copy")
    np.testing.assert_array_equal(state, in_process(16, 5))
