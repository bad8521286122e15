"""The Euler example's communication: mpiexec -n 2 python -m pytest --with-mpi tests/integration/mpi

Each test finishes its collective calls before it asserts, so a failure leaves no rank waiting.
"""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

pytestmark = pytest.mark.mpi(min_size=2)

euler = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[3] / "examples" / "euler.py")))

CELLS = 13  # A prime, so that the slabs are uneven.


@pytest.fixture
def comm():
    # The import initialises MPI, which collecting tests must not do.
    from mpi4py import MPI

    return MPI.COMM_WORLD


def hottest_in_last_row(x, y):
    return 1 + x + 2 * y, 0.1 * y, 0.2 * x, 1 + 50 * y**4


def test_slabs_cover_every_row_once(comm):
    slabs = comm.allgather(euler.Solver(CELLS, comm).rows)
    assert [row for slab in slabs for row in slab] == list(range(CELLS))


def test_ghost_rows_hold_the_periodic_neighbours_edges(comm):
    whole = euler.Solver(CELLS, initial=hottest_in_last_row).gather()
    solver = euler.Solver(CELLS, comm, initial=hottest_in_last_row)
    solver.exchange_halos()
    rows = np.arange(solver.rows.start - 1, solver.rows.stop + 1) % CELLS
    np.testing.assert_array_equal(solver.state, whole[:, rows])


def test_every_rank_takes_the_timestep_of_the_fastest_cell(comm):
    alone = euler.Solver(CELLS, initial=hottest_in_last_row).stable_timestep()
    assert euler.Solver(CELLS, comm, initial=hottest_in_last_row).stable_timestep() == alone


def test_totals_cover_the_whole_square_on_every_rank(comm):
    alone = euler.Solver(CELLS, initial=hottest_in_last_row).totals()
    np.testing.assert_allclose(euler.Solver(CELLS, comm, initial=hottest_in_last_row).totals(), alone)
