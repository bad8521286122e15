"""Whole jobs under real Slurm, Open MPI and MPICH, against sensors of known power."""

import json
import re
import sys
import time

import h5py
import numpy as np
import pytest

import hpcenergy
from support.hardware import FakeGpu, FakeNvml, FakeRapl, packages
from support.jobs import (
    HPCENERGY,
    PROGRAMS,
    ROOT,
    assert_adds_up,
    calls,
    codes,
    need_program,
    regions,
    wait_until,
    watts,
)

GPU_WATTS, CPU_WATTS, RAM_WATTS = [300, 170], 90, 14
FOUR_RANKS = ["srun", "-N2", "--ntasks-per-node=2"]
LOCAL_RANK = "${OMPI_COMM_WORLD_LOCAL_RANK:-${MPI_LOCALRANKID:-$SLURM_LOCALID}}"


def phases(seconds=0.2):
    return [sys.executable, PROGRAMS / "phases.py", seconds]


def script(shell, name, text):
    (shell.folder / name).write_text(f"#!/bin/sh\n{text}\n")
    (shell.folder / name).chmod(0o755)
    return f"./{name}"


def sbatch(slurm, *words, **options):
    """The job's id and exit status. `sbatch --wait` would look only after 2 s, and then after 10."""
    job = slurm.run("sbatch", "--parsable", *words, **options).stdout.strip()
    ended = r"(?s)JobState=(?:COMPLETED|FAILED).*?\bExitCode=(\d+)"
    return job, int(wait_until(lambda: re.search(ended, slurm.run("scontrol", "show", "job", job).stdout))[1])


def gpu_ranks(summary):
    return {s["id"]: s["ranks"] for s in summary["sensors"] if s["domain"] == "gpu" and s["counted"]}


def ranks_by_host(summary):
    return {s["node"]: s["ranks"] for s in summary["sensors"] if s["domain"] == "cpu"}


class WatchedRapl(FakeRapl):
    """On a loaded machine the thread that advances the counters stalls. This knows for how long."""

    stale_seconds = 0.0
    _shown_at = None

    def set_elapsed(self, seconds):
        begin = time.monotonic()
        super().set_elapsed(seconds)
        if seconds and self._shown_at:
            self.stale_seconds = max(self.stale_seconds, time.monotonic() - self._shown_at)
        self._shown_at = begin


@pytest.fixture
def nvml(shell):
    nvml = FakeNvml(shell.folder / "nvml", [FakeGpu(watts) for watts in GPU_WATTS])
    shell.env |= nvml.env
    return nvml


@pytest.fixture
def rapl(shell):
    with WatchedRapl(shell.folder / "sys", *packages(CPU_WATTS, RAM_WATTS)) as rapl:
        shell.env |= rapl.env
        yield rapl


def node_seconds(shell, stdout, began):
    """Each node's span in the job file, which must hold its ranks' lives and lie within the command's."""
    lives = [json.loads(line) for line in stdout.splitlines()]
    with h5py.File(shell.folder / "job.h5") as file:
        hosts, ranks = file["nodes"]["host"].astype(str), file["ranks"][:]
    seconds = {}
    for number, host in enumerate(hosts):
        here = ranks[ranks["node"] == number]
        begin, end = here["begin_ns"].min() / 1e9, here["end_ns"].max() / 1e9
        assert began < begin < min(life["begin"] for life in lives if life["host"] == host)
        assert max(life["end"] for life in lives if life["host"] == host) < end < time.time()
        seconds[host] = end - begin
    return seconds


def record_known_power(shell, nvml, rapl, *line):
    """Record a job that uses both GPUs of each node, and hold its joules against what was supplied."""
    began = time.time()
    result = shell.hpcenergy(*line, *phases(2))
    seconds, summary = node_seconds(shell, result.stdout, began), shell.summary()

    supplied = {}
    for host, span in seconds.items():
        supplied |= {(host, nvml.uuid(n, host)): power * span for n, power in enumerate(GPU_WATTS)}
        supplied |= {(host, "cpu"): CPU_WATTS * span, (host, "ram"): RAM_WATTS * span}
    sensors = {(s["node"], s["id"] if s["domain"] == "gpu" else s["domain"]): s for s in summary["sensors"]}
    assert len(summary["sensors"]) == len(supplied)
    slack = {"cpu": CPU_WATTS * rapl.stale_seconds, "ram": RAM_WATTS * rapl.stale_seconds}
    for (host, name), joules in supplied.items():
        error = sensors[host, name]["joules"]["value"] - joules
        assert abs(error) < 0.01 * joules + slack.get(name, 0), (host, name)

    total, expected = summary["energy"]["total"], sum(supplied.values())
    print(f"error of the total: {total['value'] / expected - 1:+.3%}")
    assert total["value"] == pytest.approx(expected, rel=0.01, abs=len(seconds) * sum(slack.values()))
    assert total["basis"] == "measured"
    assert summary["job"]["complete"]
    assert_adds_up(summary)
    return summary


def test_four_ranks_on_two_nodes_cost_what_the_sensors_supplied(slurm, nvml, rapl):
    summary = record_known_power(slurm, nvml, rapl, *FOUR_RANKS, "--gpus-per-task=1")
    assert [summary["job"][key] for key in ("nodes", "ranks", "gpus")] == [2, 4, 4]
    assert gpu_ranks(summary) == {nvml.uuid(n % 2, f"node{n // 2 + 1}"): [n] for n in range(4)}
    assert calls(summary) == {"solve": 4, "solve/flux": 8}


def test_two_ranks_under_mpirun_cost_what_the_sensors_supplied(shell, mpirun, nvml, rapl):
    bind = script(shell, "bind", f'CUDA_VISIBLE_DEVICES={LOCAL_RANK} exec "$@"')
    summary = record_known_power(shell, nvml, rapl, *mpirun, "-n", 2, bind)
    assert gpu_ranks(summary) == {nvml.uuid(0): [0], nvml.uuid(1): [1]}
    assert calls(summary) == {"solve": 2, "solve/flux": 4}


def test_regions_get_their_own_power_from_a_square_wave(shell):
    period, high, low = 1.0, 400, 100
    shell.env |= FakeNvml(shell.folder / "nvml", [FakeGpu(high, low, period)]).env
    summary = shell.record("--fence=always", "run", sys.executable, PROGRAMS / "square_wave.py", period)

    def supplied(time_ns):
        cycles, phase = np.divmod(time_ns / 1e9, period)
        return cycles * period * (high + low) / 2 + low * phase + (high - low) * np.minimum(phase, period / 2)

    timeline = hpcenergy.load(shell.folder / "job.h5").calls()
    joules = supplied(timeline["end_ns"]) - supplied(timeline["begin_ns"])
    assert calls(summary) == {"high": 2, "low": 2}
    for name, region in regions(summary).items():
        # An edge that load has pushed into the same 20 ms sample as a step of the wave may be misplaced.
        blur = (high - low) * 0.02 / 4
        expected = joules[timeline["path"] == name].sum()
        assert region["energy"]["gpu"]["value"] == pytest.approx(expected, rel=0.01, abs=2 * blur)
    assert_adds_up(summary)


def test_ranks_that_each_see_only_their_own_gpu_0_have_different_gpus(slurm, nvml):
    # A task prolog runs before the shim, as a device cgroup would.
    confine = "echo export FAKE_NVML_VISIBLE=$SLURM_LOCALID; echo export CUDA_VISIBLE_DEVICES=0"
    prolog = slurm.folder / script(slurm, "prolog", confine)
    summary = slurm.record("srun", "-N1", "-n2", "-w", "node1", f"--task-prolog={prolog}", *phases(1))
    assert gpu_ranks(summary) == {nvml.uuid(0, "node1"): [0], nvml.uuid(1, "node1"): [1]}
    assert watts(summary, "gpu") == pytest.approx(sum(GPU_WATTS), rel=0.01)


def test_a_gpu_that_ranks_share_counts_once_and_one_they_cannot_use_not_at_all(shell, mpirun, nvml):
    summary = shell.record(*mpirun, "-n", 3, *phases(0.6), env={"CUDA_VISIBLE_DEVICES": 1})
    assert gpu_ranks(summary) == {nvml.uuid(1): [0, 1, 2]}
    assert [s["id"] for s in summary["sensors"] if not s["counted"]] == [nvml.uuid(0)]
    assert watts(summary, "gpu") == pytest.approx(GPU_WATTS[1], rel=0.01)
    assert_adds_up(summary)


def test_a_binding_script_that_does_not_exec_still_gives_each_rank_its_gpu(shell, launcher, nvml):
    bind = script(shell, "bind", f'export CUDA_VISIBLE_DEVICES=$((1 - {LOCAL_RANK}))\n"$@"\necho after')
    result = shell.hpcenergy(*launcher, "-n", 2, bind, *phases())
    summary = shell.summary()
    host = summary["sensors"][0]["node"]
    assert result.stdout.count("after\n") == 2
    assert gpu_ranks(summary) == {nvml.uuid(1, host): [0], nvml.uuid(0, host): [1]}
    assert calls(summary) == {"solve": 2, "solve/flux": 4}
    assert summary["job"]["complete"]


def test_gpu_telemetry_is_in_the_traces(shell):
    gpu = FakeGpu(utilization=73, clock_mhz=1410, celsius=61, throttle_reasons=4)
    nvml = FakeNvml(shell.folder / "nvml", [gpu])
    shell.hpcenergy("run", "sleep", 1.5, env=nvml.env)
    traces = hpcenergy.load(shell.folder / "job.h5").traces()
    found = {quantity: trace.values for (id, _, quantity), trace in traces.items() if id == nvml.uuid()}
    expected = {"utilization": {73}, "clock": {1410}, "temperature": {61}, "throttle_reasons": {4}}
    assert {quantity: set(found[quantity]) for quantity in expected} == expected
    assert found["pcie_tx"].sum() > 0
    assert found["pcie_rx"].sum() > 0


def test_root_only_rapl_gives_a_labelled_estimate_and_the_fix(shell):
    rapl = FakeRapl(shell.folder / "sys", *packages(CPU_WATTS, RAM_WATTS, root_only=True))
    result = shell.hpcenergy("run", "sleep", 0.2, env=rapl.env)
    summary = shell.summary()
    for part in ("cpu", "ram", "total"):
        figure = summary["energy"][part]
        assert figure["basis"] == "estimated"
        assert 0 < figure["low"] < figure["value"] < figure["high"]
    assert "estimated" in codes(summary)
    assert "All of it is estimated" in result.stderr
    assert "chmod" in result.stderr


def test_tdp_and_ram_watts_set_the_estimates(shell):
    (shell.folder / "sys").mkdir()
    options = ["--tdp", 50_000, "--ram-watts", 33]
    summary = shell.record(*options, "run", "sleep", 0.2, env={"HPCENERGY_SYSFS": shell.folder / "sys"})
    assert 0.2 * 50_000 < watts(summary, "cpu") < 50_000
    assert watts(summary, "ram") == pytest.approx(33, rel=0.01)
    assert any("50000 W TDP (given)" in warning["message"] for warning in summary["warnings"])


@pytest.mark.parametrize(("mpi", "plugin"), [("mpich", "pmi2"), ("openmpi", "pmix")])
def test_an_mpi_program_under_srun_is_one_world(slurm, mpi, plugin):
    program = slurm.compile("mpi_sum.c", compiler=need_program(f"mpicc.{mpi}"))
    env = {"OMPI_MCA_btl_tcp_if_include": "lo"}
    result = slurm.hpcenergy(*FOUR_RANKS, f"--mpi={plugin}", program, env=env)
    summary = slurm.summary()
    assert result.stdout == "sum 10\n"
    assert ranks_by_host(summary) == {"node1": [0, 1], "node2": [2, 3]}
    assert calls(summary) == {"reduce": 4}
    assert summary["efficiency"]["work"] == 10


def test_a_job_that_exports_nothing_is_recorded_and_gets_nothing(slurm, nvml, rapl):
    bind = script(slurm, "bind", 'test -z "$MY_SETTING" && exec "$@"')
    summary = slurm.record("srun", "-N2", "--export=NONE", bind, *phases(), env={"MY_SETTING": 1})
    assert calls(summary) == {"solve": 2, "solve/flux": 4}
    assert {s["source"] for s in summary["sensors"]} == {"nvml", "rapl"}


def test_mpirun_inside_sbatch_numbers_its_own_ranks(slurm, mpirun):
    line = " ".join(map(str, [HPCENERGY, *mpirun, "-n", 4, *phases()]))
    sbatch(slurm, "-N2", "--ntasks-per-node=2", script(slurm, "batch", line))
    summary = slurm.summary()
    assert ranks_by_host(summary) == {"node1": [0, 1], "node2": [2, 3]}
    assert summary["job"]["complete"]


def test_squeue_shows_the_programs_name_for_the_step(slurm):
    solver = script(slurm, "solver", 'squeue -h -s -j "$SLURM_JOB_ID" -o %j; echo "job $SLURM_JOB_NAME"')
    assert slurm.hpcenergy("srun", solver).stdout == "solver\njob solver\n"
    inside = slurm.run("salloc", "--job-name=mine", HPCENERGY, "srun", solver)
    assert inside.stdout == "solver\njob mine\n"


def test_exec_and_merge_record_under_a_launcher_that_is_not_wrapped(shell, launcher):
    shell.run(*launcher, "-n", 2, HPCENERGY, "--spool", "spool", "--label", "mine", "exec", "--", *phases())
    assert not (shell.folder / "job.h5").exists()
    summary = shell.record("merge", "spool", "-o", "job.h5")
    assert list(ranks_by_host(summary).values()) == [[0, 1]]
    assert calls(summary) == {"solve": 2, "solve/flux": 4}
    assert (summary["job"]["label"], summary["job"]["complete"]) == ("mine", True)
    assert [path.name for path in shell.folder.iterdir()] == ["job.h5"]


def test_the_template_logs_the_summary_and_keeps_the_jobs_status(slurm):
    solver = script(slurm, "solver", '"$@"; exit 3')
    job, status = sbatch(slurm, ROOT / "slurm/job.sbatch", solver, *phases(), env={"HPCENERGY_WORK": "1e9"})
    assert status == 3
    log = (slurm.folder / f"slurm-{job}.out").read_text()
    assert log.count("1 node, 2 ranks") == 1
    assert "may not have done all of its work" in " ".join(log.split())
    assert slurm.summary(f"energy-{job}.h5")["job"]["work"] == 1e9
