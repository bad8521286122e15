"""Whole fixture machines through the real command line."""

import json
import os

import pytest

from support.amd import FakeAmdSmi, add_amdgpu, mi250x, mi300a
from support.hardware import FakeGpu, FakeNvml, FakeRapl, Zone, packages
from support.jobs import HPCENERGY, codes, need, watts
from support.machines import MI300A, XEON, FakeNode, can_open_perf
from support.shapes import RESULTS, assert_is
from support.variorum import FakeVariorum

SLEEP = ["sleep", "2"]


@pytest.fixture
def node(shell):
    node = FakeNode(shell.folder / "sys")
    shell.env |= node.env
    return node


def nvml(shell, *gpus):
    library = FakeNvml(shell.folder / "nvml", gpus)
    shell.env |= library.env
    return library


def assert_watts(summary, **expected):
    """A fixture's counter is up to a step behind, and Cray's steps are a tenth of a second."""
    found = {name: watts(summary, name) for name, figure in summary["energy"].items() if figure}
    assert found == pytest.approx(expected | {"total": sum(expected.values())}, rel=0.08)


def sources(summary):
    return {sensor["source"] for sensor in summary["sensors"] if sensor["counted"]}


def each_rank_gets(variable, ranks):
    """On a busy machine, the thread that moves the counters may stand still for 0.3 s."""
    return ["mpiexec", "-n", ranks, "bash", "-c", f"{variable}=$PMI_RANK exec sleep 4"]


def test_two_xeons_with_two_a100s(shell, node):
    node.cpus(2, 8, model=XEON)
    nvml(shell, *[FakeGpu(180, name="NVIDIA A100-SXM4-40GB", architecture=7)] * 2)
    overlapping = [
        Zone("intel-rapl:0:1", "core", 60),
        Zone("intel-rapl:2", "psys", 900),
        Zone("intel-rapl-mmio:0", "package-0", 85),
    ]
    with FakeRapl(node.root, *packages(85, 10, sockets=2), *overlapping):
        summary = shell.record(*each_rank_gets("CUDA_VISIBLE_DEVICES", 2))
    assert_watts(summary, gpu=360, cpu=170, ram=20)
    assert summary["energy"]["total"]["basis"] == "measured"


def test_an_epyc_with_root_only_rapl_is_estimated_and_told_the_fix(shell, node):
    node.cpus(2, 8)
    FakeRapl(node.root, *packages(100, sockets=2, root_only=True))
    summary = shell.record("run", "--", *SLEEP)
    assert (summary["energy"]["total"]["basis"], sources(summary)) == ("estimated", {"estimate"})
    assert 2 * 0.4 * 280 <= watts(summary, "cpu") <= 2 * 280
    assert sum("chmod" in warning["message"] for warning in summary["warnings"]) == 1


def test_an_epyc_with_root_only_rapl_is_measured_through_perf(shell, node):
    need(can_open_perf(1), "perf events")
    FakeRapl(node.cpus(1, 8).perf(pkg=140).root, *packages(100, root_only=True))
    summary = shell.record("run", "--", *SLEEP)
    assert watts(summary, "cpu") == pytest.approx(140, rel=0.02)
    assert summary["energy"]["ram"]["basis"] == "estimated"
    assert "sensor_problem" not in codes(summary)


def test_a_cray_with_mi250x(shell, node):
    dies = mi250x((89, 93, 88, 88))
    node.cpus(1, 8).cray(node=700, cpu=130, memory=80, accel0=89, accel1=93, accel2=88, accel3=88)
    shell.env |= add_amdgpu(node.root, dies) | FakeAmdSmi(shell.folder / "rocm", dies).env
    with node:
        summary = shell.record(*each_rank_gets("ROCR_VISIBLE_DEVICES", 8))
    assert_watts(summary, gpu=358, cpu=130, ram=80)
    assert (summary["job"]["gpus"], summary["job_share"]) == (8, None)
    assert watts(shell.summary("job.h5", "--scope", "node")) == pytest.approx(700, rel=0.08)


def test_a_rank_on_an_odd_die_gets_its_card_marked_shared(shell, node):
    shell.env |= add_amdgpu(node.cpus(1, 8).root, mi250x((89, 93, 88, 88)))
    summary = shell.record("run", "--", *SLEEP, env={"ROCR_VISIBLE_DEVICES": 3})
    assert watts(summary, "gpu") == pytest.approx(93)
    assert "shared_gpu" in codes(summary)


def test_a_cray_with_four_gh200s(shell, node):
    parts = {f"{part}{n}": each for part, each in (("cpu", 150), ("accel", 400)) for n in range(4)}
    node.cpus(4, 8, model="Grace").grace(150, 600).cray(node=2700, cpu=600, **parts)
    nvml(shell, *(FakeGpu(400, module_watts=600, near_cpu=n) for n in range(4)))
    with node:
        summary = shell.record(*each_rank_gets("CUDA_VISIBLE_DEVICES", 4))
    assert_watts(summary, combined=2400)
    assert watts(shell.summary("job.h5", "--scope", "node")) == pytest.approx(2700, rel=0.08)


@pytest.mark.parametrize("module_watts", [600, None], ids=["nvml and hwmon", "hwmon alone"])
def test_a_lone_gh200(shell, node, module_watts):
    nvml(shell, FakeGpu(400, module_watts=module_watts))
    with node.cpus(1, 8, model="Grace").grace(150, 600):
        assert_watts(shell.record("run", "--", *SLEEP), combined=600)
    assert "CPU+GPU" in shell.hpcenergy("summarize", "job.h5").stdout


def test_an_mi300a_node_does_not_add_its_cpus_again(shell, node):
    dies = mi300a((400, 410, 420, 430))
    shell.env |= (
        add_amdgpu(node.cpus(4, 8, model=MI300A).root, dies) | FakeAmdSmi(shell.folder / "rocm", dies).env
    )
    with FakeRapl(node.root, *packages(90, sockets=4)):
        assert_watts(shell.record(*each_rank_gets("ROCR_VISIBLE_DEVICES", 4)), combined=1660)


def test_a_virtual_machine_with_a_dead_psys(shell, node):
    need(can_open_perf(1), "perf events")
    node.cpus(1, 8, virtual=True).perf(psys=0)
    shell.hpcenergy("run", "--", *SLEEP)
    summary = shell.summary("job.h5", "--scope", "node")
    assert (sources(summary), summary["energy"]["other"]) == ({"estimate"}, None)
    assert 0 < watts(summary, "cpu") < 280 / 4
    assert "dead_sensor" in codes(summary)


def test_an_intel_card_counts_without_its_tiles(shell, node):
    with node.cpus(1, 8).intel_gpu("0000:18:00.0", 500, tiles=2).intel_gpu("0000:42:00.0", 100, tiles=2):
        summary = shell.record("run", "--", *SLEEP, env={"ZE_AFFINITY_MASK": "0,1"})
    assert watts(summary, "gpu") == pytest.approx(500, rel=0.08)


def test_a_gpu_with_neither_buffer_nor_counter_is_polled_and_says_so(shell):
    nvml(shell, FakeGpu(200, buffer=False, counter=False))
    summary = shell.record("run", "--", *SLEEP)
    assert watts(summary, "gpu") == pytest.approx(200)
    assert "polled_power" in codes(summary)


def test_two_mig_slices_count_their_parent_once_marked_shared(shell):
    library = nvml(shell, FakeGpu(200, mig=4), FakeGpu(70))
    slices = " ".join(library.mig_uuid(0, child) for child in range(2))
    pick = f"slices=({slices}); CUDA_VISIBLE_DEVICES=${{slices[PMI_RANK]}} exec sleep 1"
    summary = shell.record("mpiexec", "-n", 2, "bash", "-c", pick)
    assert watts(summary, "gpu") == pytest.approx(200)
    assert summary["job_share"]["gpu"]["value"] == pytest.approx(summary["energy"]["gpu"]["value"] / 2)


def test_a_job_on_part_of_a_slurm_node_gets_an_estimated_share(slurm, node):
    with FakeRapl(node.cpus(1, 16).root, *packages(160)):
        summary = slurm.record("srun", "-n", 2, *SLEEP)
    assert summary["job_share"]["cpu"]["value"] == pytest.approx(summary["energy"]["cpu"]["value"] * 2 / 16)


class TestChoosingSources:
    @pytest.fixture
    def variorum(self, shell, node):
        node.cpus(1, 8)
        library = FakeNvml(shell.folder / "nvml", [FakeGpu(300)])
        shell.env |= FakeVariorum(shell.folder / "variorum", cpu_watts=120, ram_watts=15, nvml=library).env

    @pytest.mark.usefixtures("variorum")
    @pytest.mark.parametrize(
        ("option", "expected"),
        [("auto", {"nvml", "variorum"}), ("variorum", {"variorum"}), ("gpu=variorum", {"variorum"})],
    )
    def test_variorum_takes_what_no_other_source_has_or_what_it_is_given(self, shell, option, expected):
        summary = shell.record("--sensors", option, "run", "--", *SLEEP)
        assert sources(summary) == expected
        assert_watts(summary, gpu=300, cpu=120, ram=15)

    @pytest.mark.usefixtures("variorum")
    def test_an_excluded_source_leaves_the_estimate(self, shell):
        assert sources(shell.record("--sensors", "-variorum", "run", "--", "true")) == {"nvml", "estimate"}

    def test_a_variorum_that_exits_costs_only_its_own_readings(self, shell):
        shell.env |= FakeVariorum(shell.folder / "variorum", fault="exit").env
        summary = shell.record("run", "--", "sleep", "0.5")
        assert (summary["job"]["complete"], sources(summary)) == (True, {"estimate"})
        assert "sensor_problem" in codes(summary)

    @pytest.mark.parametrize(
        ("option", "says"),
        [("cray", "not on this machine"), ("nvlm", "not a source"), ("disk=rapl", "not a domain")],
    )
    def test_a_source_that_is_absent_is_refused_before_the_launch(self, shell, node, option, says):
        assert says in shell.refused("--sensors", option, "run", "--", "touch", "ran")
        assert not (shell.folder / "ran").exists()

    def test_a_source_that_a_remote_node_lacks_is_named_afterwards(self, slurm):
        assert (
            "asked for cray, which was not there (node1)"
            in slurm.hpcenergy("--sensors", "cray", "srun", "true").stderr
        )


class TestSiteSettings:
    def settings(self, shell, text):
        (shell.folder / "site.toml").write_text(text)
        shell.env["HPCENERGY_CONFIG"] = "site.toml"

    def test_a_site_sets_tdps_and_defaults_which_the_user_outranks(self, shell, node):
        node.cpus(1, 8, model="Acme Rocket 9")
        self.settings(
            shell, '[defaults]\nlabel = "site"\nwork-unit = "atoms"\nwork = 5\n[tdp]\n"rocket" = 333\n'
        )
        summary = shell.record("--label", "mine", "run", "--", "true")
        assert (summary["job"]["label"], summary["efficiency"]["unit"]) == ("mine", "atoms")
        assert any("333 W TDP" in warning["message"] for warning in summary["warnings"])

    @pytest.mark.parametrize("text", ["[defaults", "[defaults]\nlable = 1", "tdp = 280", '[tdp]\nx = "hot"'])
    def test_a_bad_file_is_named(self, shell, text):
        self.settings(shell, text)
        assert "site.toml" in shell.refused("run", "--", "true")


class TestDoctor:
    def test_it_shows_sources_resolutions_estimates_the_fix_and_the_hook(self, shell, node):
        nvml(shell, FakeGpu(200))
        FakeRapl(node.cpus(1, 8).root, *packages(100, root_only=True))
        text = shell.hpcenergy("doctor").stdout
        assert ["nvml", "measured", "20", "ms", "200", "W"] in [
            line.split()[2:] for line in text.splitlines()
        ]
        assert all(
            words in text for words in ("CPU package is estimated", "chmod", "The hook loads.", "numpy")
        )
        assert {path.name for path in shell.folder.iterdir()} == {"sys", "nvml"}

    def test_it_says_when_the_hook_does_not_load(self, shell):
        report = json.loads(
            shell.hpcenergy(
                "--no-preload", "doctor", "--format", "json", env={"LD_PRELOAD": self.deaf(shell)}
            ).stdout
        )
        assert report["nodes"][0]["hook"] == {"loads": False}

    def deaf(self, shell):
        """A library that hides the hook, as a container may."""
        code = '__attribute__((constructor)) static void hide(void) { unsetenv("HPCENERGY_HOOK"); }'
        (shell.folder / "deaf.c").write_text(f"#include <stdlib.h>\n{code}\n")
        return shell.compile(shell.folder / "deaf.c", "-shared", "-fPIC")

    def test_under_a_launcher_each_node_reports_once(self, slurm):
        lines = slurm.run(
            "srun", "-N", 2, "-n", 4, HPCENERGY, "doctor", "--format", "json"
        ).stdout.splitlines()
        assert sorted(json.loads(line)["nodes"][0]["host"] for line in lines) == ["node1", "node2"]

    def test_given_a_launcher_it_makes_one_report(self, slurm):
        report = json.loads(slurm.hpcenergy("doctor", "--format", "json", "--", "srun", "-N", 2).stdout)
        assert_is(report, RESULTS["doctor"])
        assert [(node["host"], node["hook"]["loads"]) for node in report["nodes"]] == [
            ("node1", True),
            ("node2", True),
        ]
        assert report["versions"]["hpcenergy"]


def test_a_cpu_job_of_a_second_is_not_charged_for_idle_gpus(shell):
    nvml(shell, *[FakeGpu(70, utilization=0, pids=[])] * 2)
    assert shell.record("run", "--", "sleep", "1")["energy"]["gpu"] is None


def test_a_gpu_that_only_a_stranger_uses_does_not_count(shell):
    nvml(shell, FakeGpu(300, pids=[os.getppid()]))
    assert shell.record("run", "--", *SLEEP)["energy"]["gpu"] is None


def test_of_unlike_gpus_with_no_process_list_the_one_that_worked_counts(shell):
    nvml(shell, FakeGpu(30, name="NVIDIA T400", utilization=0), FakeGpu(400))
    summary = shell.record("run", "--", *SLEEP, env={"CUDA_VISIBLE_DEVICES": 0})
    assert watts(summary, "gpu") == pytest.approx(400)
