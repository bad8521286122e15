"""The meters that need no root, and nodes that the job does not have to itself."""

import json
import sys

import pytest

from hpcenergy.store.job_file.reader import JobFile
from support.hardware import FakeGpu, FakeNvml
from support.jobs import assert_adds_up, codes, watts
from support.machines import FakeNode

SLEEP = ["run", "--", "sleep", "1.5"]
SPIN = [sys.executable, "-c", "import time\nend = time.time() + 3\nwhile time.time() < end: pass"]


@pytest.fixture
def node(shell):
    node = FakeNode(shell.folder / "sys")
    shell.env |= node.env
    return node


def parts(summary):
    assert_adds_up(summary)
    return {name: watts(summary, name) for name, figure in summary["energy"].items() if figure}


def doctor(shell):
    (report,) = json.loads(shell.hpcenergy("doctor", "--format", "json").stdout)["nodes"]
    return report


@pytest.mark.parametrize("in_device", [True, False])
def test_an_acpi_meter_gives_the_node_and_hsmp_the_packages(shell, node, in_device):
    node.cpus(2, 8).hsmp(110, 130).power_meter(
        "Intel(R) Node Manager", 800, interval_ms=1000, in_device=in_device
    )
    shell.env |= FakeNvml(shell.folder / "nvml", [FakeGpu(300)]).env
    job = shell.record("--ram-watts", 40, *SLEEP)
    assert parts(job) == pytest.approx({"gpu": 300, "cpu": 240, "ram": 40, "total": 580})
    whole = shell.summary("job.h5", "--scope", "node")
    assert parts(whole) == pytest.approx(parts(job) | {"other": 220, "total": 800})
    assert (job["energy"]["cpu"]["basis"], whole["energy"]["total"]["basis"]) == ("measured", "measured")


def test_a_power9_gives_its_node_chips_and_memory_and_no_rail_twice(shell, node):
    labels = {"System": 900, "APSS 0": 500, "Chip 0 Vdd": 80, "Chip 0 GPU": 0}
    labels |= {"Chip 0 ": 120, "Chip 8 ": 140, "Chip 0 Memory": 20, "Chip 8 Memory": 25}
    with node.cpus(2, 8, model="POWER9", package_ids=[0, 8]).occ(labels):
        assert parts(shell.record(*SLEEP)) == pytest.approx({"cpu": 260, "ram": 45, "total": 305}, rel=0.08)
    assert watts(shell.summary("job.h5", "--scope", "node")) == pytest.approx(900, rel=0.08)


def test_doctor_shows_each_of_them(shell, node):
    with node.cpus(1, 8).hsmp(110).power_meter("", 500).occ({"System": 500, "Chip 0": 110}):
        assert {"acpi", "hsmp", "occ"} <= {sensor["source"] for sensor in doctor(shell)["sensors"]}


@pytest.mark.parametrize(
    ("meters", "says"),
    [([(0, 1000)], "gives no reading"), ([(400, 300_000)], "means of 300 s"), ([(400, 1000)] * 2, "2 ACPI")],
)
def test_an_acpi_meter_that_is_of_no_use_is_explained_only_where_it_is_missed(shell, node, meters, says):
    for meter_watts, interval_ms in meters:
        node.power_meter("HPE", meter_watts, interval_ms=interval_ms)
    assert "ACPI" not in shell.hpcenergy("run", "--", "true").stderr
    whole = shell.summary("job.h5", "--scope", "node")
    assert whole["energy"]["other"] is None
    assert any(says in warning["message"] for warning in whole["warnings"])


def test_a_meter_that_misses_the_gpus_does_not_pass_for_the_node(shell, node):
    node.cpus(1, 8).hsmp(110).power_meter("", 250)
    shell.env |= FakeNvml(shell.folder / "nvml", [FakeGpu(600)]).env
    shell.hpcenergy("--ram-watts", 40, *SLEEP)
    whole = shell.summary("job.h5", "--scope", "node")
    assert parts(whole) == pytest.approx({"gpu": 600, "cpu": 110, "ram": 40, "total": 750})
    assert "parts_exceed_node" in codes(whole)


def test_hsmp_of_only_one_socket_does_not_pass_for_both(shell, node):
    node.cpus(2, 8).hsmp(110)
    summary = shell.record("run", "--", "true")
    assert summary["energy"]["cpu"]["basis"] == "estimated"
    assert "sensor_problem" in codes(summary)


@pytest.mark.parametrize(
    ("files", "share"),
    [
        ({"cpuset.cpus.effective": "0-31,64-95"}, 1 / 2),
        ({"cpuset.cpus.effective": "0-63"}, None),
        ({"cpu.max": "1600000 100000"}, 1 / 8),
        ({"cpu/cpu.cfs_quota_us": 1600000, "cpu/cpu.cfs_period_us": 100000}, 1 / 8),
        ({"cpu.max": "max 100000", "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, None),
    ],
    ids=["half of the cores", "one thread of every core", "quota", "quota in cgroup v1", "no quota"],
)
def test_a_job_that_is_confined_to_a_part_of_128_threads_gets_its_share(shell, node, files, share):
    node.cpus(1, 128, threads=2).hsmp(200)
    for name, text in files.items():
        node.write(f"fs/cgroup/{name}", text)
    summary = shell.record("run", "--", "true")
    assert ("shared_node" in codes(summary)) == bool(share)
    found = summary["job_share"] and summary["job_share"]["cpu"]["value"] / summary["energy"]["cpu"]["value"]
    assert found == pytest.approx(share)


@pytest.mark.parametrize("whose", ["a stranger's", "the job's", "its daemon's"])
def test_a_stranger_s_cpu_time_is_told_from_the_job_s(shell, node, whose):
    """The node lists only this one process, or the tests that run beside it would be strangers too."""
    node.cpus(1, 2)
    spinner = ["sh", "-c", f'mkdir {node.root}/proc/$$; exec "$@"', "sh", *SPIN]
    if whose == "a stranger's":
        with shell.start(*spinner):
            shell.hpcenergy("run", "--", "sleep", 2.5)
    else:
        start = '"$@" &' if whose == "the job's" else '(setsid "$@" &);'
        shell.hpcenergy("run", "--", "sh", "-c", f"{start} sleep 3.2", "sh", *spinner)
    (recorded,) = JobFile(str(shell.folder / "job.h5")).nodes()
    assert (recorded.machine["others_cpus"] > 0.1) == (whose == "a stranger's")
    assert recorded.machine["busy_cpus"] > 0.5
