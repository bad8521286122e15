"""Several files count as one job, each as it was recorded and in any order."""

import itertools

import numpy as np
import pytest

import hpcenergy
from support.jobs import assert_adds_up, codes
from support.synthetic import Recording, cpu, gpu, joules, sensor, visible


def step(path, begin, host="n1", gpu_ids=("GPU-a",), more=(), **job):
    """Ten seconds of 100 W on the CPU and 300 W on each GPU, read only while the step ran."""
    times = np.arange(begin - 0.1, begin + 10.1, 0.02)
    sensors = [cpu(host=host, energy=(times, 100 * times + 500)), *(make(times) for make in more)]
    sensors += [gpu(name, power=(times, 300), details={"pci_bus_id": name}) for name in gpu_ids]
    recording = Recording(run=path.name, **job)
    rank = recording.rank(0, begin, begin + 10, [(path.stem, begin + 1, begin + 9)], gpus=visible(*gpu_ids))
    return recording.node([rank], sensors, host).write(path)


def summary_in_any_order(*files, **options):
    first, *others = (hpcenergy.load(*order).summary(**options) for order in itertools.permutations(files))
    assert all(other == first for other in others)
    assert_adds_up(first)
    return first


@pytest.mark.parametrize("second", [{"begin": 20}, {"begin": 0, "host": "n2", "gpu_ids": ["GPU-b"]}])
def test_each_file_keeps_the_gpus_option_that_it_was_recorded_with(tmp_path, second):
    files = step(tmp_path / "a.h5", 0, gpus="none"), step(tmp_path / "b.h5", **second)
    assert [joules(hpcenergy.load(file).summary()) for file in files] == pytest.approx([1000, 4000])
    summary = summary_in_any_order(*files)
    assert joules(summary) == pytest.approx(5000)
    assert sum(one["joules"]["value"] for one in summary["sensors"] if one["counted"]) == pytest.approx(5000)
    assert joules(summary_in_any_order(*files, gpus="all")) == pytest.approx(8000)
    assert joules(summary_in_any_order(*files, gpus="none")) == pytest.approx(2000)


@pytest.mark.parametrize("option", [None, "0", "all"])
def test_a_gpu_counts_only_during_the_files_that_had_it(tmp_path, option):
    a = step(tmp_path / "a.h5", 0, gpus=option)
    b = step(tmp_path / "b.h5", 5, gpu_ids=["GPU-b"], gpus=option)
    summary = summary_in_any_order(a, b)
    assert (joules(summary, "gpu"), joules(summary, "cpu")) == pytest.approx((6000, 1500))
    assert summary["energy"]["gpu"]["basis"] == "measured"


def variorum(times):
    return sensor("GPU-a", "gpu", ["gpu:GPU-a"], "variorum", [0], power=(times[::5], 290))


def test_each_file_keeps_its_choice_of_sensors_on_its_own_node(tmp_path):
    a = step(tmp_path / "a.h5", 0, more=[variorum], sensors="gpu=variorum")
    summary = summary_in_any_order(a, step(tmp_path / "b.h5", 0, host="n2", gpu_ids=["GPU-b"]))
    assert joules(summary, "gpu") == pytest.approx(2900 + 3000)
    assert "sensor_absent" not in codes(summary)


def test_files_that_chose_different_sensors_on_one_node_get_the_best_and_a_warning(tmp_path):
    a = step(tmp_path / "a.h5", 0, more=[variorum], sensors="gpu=variorum")
    summary = summary_in_any_order(a, step(tmp_path / "b.h5", 20))
    assert joules(summary, "gpu") == pytest.approx(6000)
    assert "different_sensors" in codes(summary)


def test_of_two_copies_of_one_run_the_finished_one_counts(tmp_path):
    times = np.arange(-1, 11, 0.1)
    files = []
    for name, seconds, job in (("early.h5", 4, {}), ("whole.h5", 10, {"exit_code": 0})):
        recording = Recording()
        recording.job = {"run": "same", "launcher": "srun", **job}
        recording.node([recording.rank(0, 0, seconds)], [cpu(energy=(times, 100 * times + 500))])
        files.append(recording.write(tmp_path / name))
    assert joules(summary_in_any_order(*files)) == pytest.approx(1000)


@pytest.mark.parametrize(
    ("second", "work"),
    [({"work": 5, "work_unit": "tokens"}, 1005), ({"work": 5, "work_unit": "ns"}, None), ({}, None)],
)
def test_the_work_of_files_adds_up_only_if_all_give_it_in_one_unit(tmp_path, second, work):
    files = step(tmp_path / "a.h5", 0, work=1000, work_unit="tokens"), step(tmp_path / "b.h5", 20, **second)
    summary = summary_in_any_order(*files)
    assert (summary["efficiency"] and summary["efficiency"]["work"]) == work
    assert ("no_efficiency" in codes(summary)) == (work is None)
    given = summary_in_any_order(*files, work=9)
    assert (given["efficiency"]["work"], "no_efficiency" in codes(given)) == (9, False)


def test_each_file_takes_its_work_from_its_own_log(tmp_path):
    for name, amount in ("a", 3), ("b", 4):
        (tmp_path / f"{name}.log").write_text(f"did {amount}")
    files = step(tmp_path / "a.h5", 0), step(tmp_path / "b.h5", 20)
    assert summary_in_any_order(*files, work_pattern=r"did (\d+)")["efficiency"]["work"] == 7


@pytest.mark.parametrize("ending", [{"exit_code": 124}, {"interrupted": True}])
def test_a_job_that_ended_early_has_no_efficiency_from_given_work(tmp_path, ending):
    job = hpcenergy.load(file := step(tmp_path / "a.h5", 0, work=1000, **ending))
    for summary in job.summary(), job.summary(work=1000), job.summary(region="a"):
        assert (summary["efficiency"], "no_efficiency" in codes(summary)) == (None, True)
    assert hpcenergy.scaling(file)["points"][0]["work"] is None
    assert job.summary(work=50, end=5)["efficiency"]["per_second"]["value"] == pytest.approx(10)
