"""Traced kernels in a job's report."""

import pytest

from hpcenergy.api.open import StoredJob
from hpcenergy.render.report.job_page import MOST_KERNELS, top_consumers
from hpcenergy.render.text.grids import ENERGY
from hpcenergy.render.text.kernel_table import kernel_table
from hpcenergy.render.text.region_table import View
from support.jobs import amount
from support.synthetic import gpu, one_rank, steady
from support.traced_jobs import call, kokkos_in_a_window, traced, track


@pytest.fixture
def stored(tmp_path):
    return lambda job: StoredJob([job.write(tmp_path / "job.h5")])


def _kernel_section(summary):
    return kernel_table(summary, View(show_all=True, most_rows=MOST_KERNELS))


def column(table, name):
    header, *rows = table.texts()
    return [amount(text) for row in rows if (text := row[header.index(name)])]


def test_rows_keep_their_rank_and_add_up_with_the_small_kernels_in_one(stored):
    calls = [call(f"k{n}", n / 5, n / 5 + 0.2 - n / 1e6) for n in range(MOST_KERNELS + 10)]
    summary = stored(traced(calls)).summary()
    (table,) = _kernel_section(summary)
    names = [row["name"] for row in table.rows]
    assert names[0] == "(before and after the kernels)"
    assert names[1:-2] == [entry["name"] for entry in summary["kernels"][1 : MOST_KERNELS + 1]]
    assert names[-2:] == ["(idle between kernels)", "(10 smaller kernels)"]
    assert sum(column(table, "Calls")) == len(calls)
    assert sum(column(table, "Time")) == pytest.approx(10, rel=0.005)
    assert sum(column(table, "Share")) == pytest.approx(100, rel=0.005)
    assert sum(column(table, "Energy")) == pytest.approx(3000, rel=0.005)


def test_extrapolated_figures_are_marked_and_the_traced_share_is_given(stored):
    summary = stored(kokkos_in_a_window()).summary()
    (table,) = _kernel_section(summary)
    _, _, energy, seconds, calls, *_ = next(row for row in table.texts() if row[0] == "flux")
    assert (calls, seconds[0], energy[0]) == ("10", "~", "~")
    assert " to " in ENERGY.range(next(row for row in table.rows if row["name"] == "flux"))
    assert f"traced {summary['job']['traced_fraction']:.0%}" in " ".join(table.notes)


def test_extrapolated_calls_are_marked_also_in_the_sum_of_small_kernels(stored):
    calls = [call(f"k{n % 40}", n / 200, (n + 1) / 200) for n in range(400)]
    (table,) = _kernel_section(stored(traced(calls, track([(0, 2)]))).summary())
    assert [row[4] for row in table.texts()[1:] if row[4]] == [*["~50"] * MOST_KERNELS, "~500"]


def test_without_power_readings_energy_is_unknown_and_not_zero():
    job = traced([call(f"k{n}", n / 5, n / 5 + 0.1) for n in range(MOST_KERNELS + 2)])
    job.nodes[0].sensors.clear()
    (table,) = _kernel_section(job.summary())
    assert {cell for row in table.texts()[1:] for cell in (*row[1:3], *row[5:]) if cell} == {"-"}


def test_a_job_without_traced_kernels_has_no_table():
    assert _kernel_section(one_rank(10, gpu(power=steady(300, 10))).summary()) == []


def test_the_plot_of_the_largest_kernels_folds_idle_time_with_the_small_ones():
    calls = [call(f"k{n}", n / 2, n / 2 + 0.499) for n in range(20)]
    [plot] = top_consumers(traced(calls).summary())
    assert plot.data["top"][-1]["name"] == "(12 smaller kernels)"
