import numpy as np
import pytest

from hpcenergy.model.recording import FOREIGN_PROCESS
from support.jobs import codes
from support.synthetic import gpu, joules, one_rank, steady, visible


def two_gpus(first=None, second=None, **rank):
    sensors = [
        gpu(name, **{"users": [], "power": steady(watts, 10)} | (more or {}))
        for name, watts, more in [("GPU-a", 300, first), ("GPU-b", 70, second)]
    ]
    return one_rank(10, *sensors, gpus=visible("GPU-a", "GPU-b"), **rank)


def counted(summary):
    return {sensor["id"]: sensor["evidence"] for sensor in summary["sensors"] if sensor["counted"]}


def each_second(value):
    return np.arange(11), value


def test_the_process_list_leaves_out_an_idle_gpu_which_scope_node_adds():
    recording = two_gpus({"users": [0]})
    summary = recording.summary()
    assert counted(summary) == {"GPU-a": "process list"}
    assert (joules(summary), len(summary["sensors"]), summary["job"]["gpus"]) == pytest.approx((3000, 2, 1))
    assert joules(recording.summary(scope="node")) == pytest.approx(3700)


def test_a_gpu_in_doubt_counts_with_a_warning():
    summary = two_gpus().summary()
    assert joules(summary) == pytest.approx(3700)
    assert "gpu_in_doubt" in codes(summary)


def test_the_programs_own_variable_outranks_what_the_shim_saw():
    summary = two_gpus(facts={"CUDA_VISIBLE_DEVICES": "0,1"}, notes={"CUDA_VISIBLE_DEVICES": ["1"]}).summary()
    assert counted(summary) == {"GPU-b": "device variables"}
    assert "gpu_in_doubt" not in codes(summary)


def test_the_kokkos_device_is_an_ordinal_among_the_visible_ones():
    summary = two_gpus(facts={"CUDA_VISIBLE_DEVICES": "1,0"}, notes={"kokkos_device": ["cuda:1"]}).summary()
    assert counted(summary) == {"GPU-a": "Kokkos device"}


def test_an_empty_process_list_proves_nothing_while_the_gpu_is_busy():
    busy, idle = ({"processes": each_second(0), "utilization": each_second(percent)} for percent in (90, 0))
    assert counted(two_gpus(busy, idle).summary()) == {"GPU-a": "in doubt"}


def test_another_process_on_our_gpu_gives_an_estimated_share():
    summary = two_gpus({"users": [FOREIGN_PROCESS, 0]}).summary()
    assert joules(summary) == pytest.approx(3000)
    assert summary["job_share"]["gpu"]["basis"] == "estimated"
    assert "shared_gpu" in codes(summary)


@pytest.mark.parametrize(("option", "expected"), [("all", 3700), ("1", 700), ("GPU-b", 700), ("0,1", 3700)])
def test_gpus_option_overrides_the_evidence(option, expected):
    assert joules(two_gpus({"users": [0]}).summary(gpus=option)) == pytest.approx(expected)


def test_gpus_option_that_names_nothing_is_reported():
    summary = two_gpus({"users": [0]}).summary(gpus="7")
    assert summary["energy"]["gpu"] is None
    assert "no_such_gpu" in codes(summary)


def test_one_gpu_under_two_host_names_counts_once():
    recording = one_rank(10, gpu(power=steady(300, 15)))
    recording.node([recording.rank(1, 5, 15)], [gpu(power=steady(300, 15))], host="container")
    assert joules(recording.summary()) == pytest.approx(4500)
