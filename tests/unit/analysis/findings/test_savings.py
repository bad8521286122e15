"""Findings that rest on stacks and on a GPU's rests, with their places and savings."""

import re

import numpy as np
import pytest

import hpcenergy
from hpcenergy.render.text import summary_table
from support.jobs import ROOT
from support.sampled_jobs import sampled
from support.synthetic import Recording, counter, covers, cpu, gpu

DATA = ROOT / "tests/data"
SYNC = "main;step;cuStreamSynchronize@libcuda.so.1"


def summary_of(name):
    return hpcenergy.load(DATA / f"{name}.h5").summary()


def job(*ranks, sensors=(), seconds=30, span=0.05, **node):
    """A rank is a list of threads, as ``sampled`` takes them."""
    made, members, tree = Recording(), [], None
    for number, threads in enumerate(ranks):
        own, samples = sampled(threads, seconds, span, seed=number)
        tree = tree or own
        samples["stack"] = tree.adopt(*own.lists())[samples["stack"]]
        for key in ("pid", "thread"):
            samples[key] += 1000 * number
        members.append(made.rank(number, 0, seconds, stack_samples=samples))
    sensors = [cpu(energy=counter(100, seconds)), *sensors]
    return made.node(members, sensors, call_tree=tree, **node).summary()


def gpu_job(resting, part=0.5, begin=5, **node):
    """From ``begin`` on, the GPU rests for a part of each 0.4 s while the host is ``resting``."""
    times, looks = np.arange(-1, 31, 0.02), np.arange(31.0)

    def works(t):
        return (t > begin) & ((t - begin) % 0.4 < 0.4 * (1 - part))

    busy = [100 * works(np.linspace(t - 0.2, t, 50)).mean() for t in looks]
    card = gpu(power=(times, 120 + 380 * works(times - 0.01)), utilization=(looks, busy))
    return job(
        [lambda t: "main;setup" if t < begin else SYNC if works(t) else resting(t)], sensors=[card], **node
    )


def only(summary):
    [finding] = summary["findings"]
    return finding


@pytest.mark.parametrize(
    ("stack", "code"),
    [
        ("main;check", "gpu_waits_for_host"),
        ("main;check;read@libc.so.6 blocked", "gpu_waits_for_io"),
        ("main;check;H5Dwrite@libhdf5.so.200", "gpu_waits_for_io"),
        ("main;check;cuMemcpyDtoH@libcuda.so.1", "pcie_traffic"),
        ("main;check;PMPI_Allreduce@libmpi.so.40", "gpu_waits_for_mpi"),
    ],
)
def test_a_wait_names_its_cause_and_saves_the_host_s_energy_too(stack, code):
    finding = only(gpu_job(lambda t: stack))
    assert (finding["code"], finding["place"], finding["function"]) == (code, "check", "check")
    assert finding["saving"]["value"] == pytest.approx(12.5 * (120 + 100), rel=0.06)
    assert covers(finding["saving"], 12.5 * 220)
    assert finding["saving"]["basis"] == "estimated"


def test_two_causes_divide_the_rests_and_are_ranked_but_not_added():
    summary = gpu_job(lambda t: "main;log" if (t * 131) % 1 < 0.35 else "main;check")
    assert [one["place"] for one in summary["findings"]] == ["check", "log"]
    assert sum(one["saving"]["value"] for one in summary["findings"]) == pytest.approx(2750, rel=0.06)
    assert "do not add them up" in summary_table.full(summary)


def test_a_start_up_of_seconds_and_a_small_wait_are_no_findings():
    assert gpu_job(lambda t: "main;check", part=0.05, begin=20)["findings"] == []


def test_on_a_shared_node_only_the_job_s_share_of_the_host_is_saved():
    finding = only(gpu_job(lambda t: "main;check", machine={"cpus": 100, "held_cpus": 10}))
    assert finding["saving"]["value"] == pytest.approx(12.5 * (120 + 10), rel=0.06)


@pytest.mark.parametrize(
    ("faulty", "mended", "code", "place"),
    [
        ("pyfr", "pyfr-mended", "gpu_waits_for_host", "nancheck.py:19"),
        ("euler-stray-copy", "euler", "pcie_traffic", "euler.py:166"),
        ("resnet-wait", "resnet-fed", "gpu_waits_for_host", "GPU-"),
    ],
)
def test_a_saving_on_a_real_h200_is_what_mending_the_program_saved(faulty, mended, code, place):
    before, after = (summary_of(f"h200-stacks/{name}") for name in (faulty, mended))
    saved = before["stages"][1]["energy"]["total"]["value"] - after["stages"][1]["energy"]["total"]["value"]
    finding = only(before)
    assert (finding["code"], place in finding["place"]) == (code, True)
    assert finding["saving"]["value"] == pytest.approx(saved, rel=0.25)
    assert after["findings"] == []


@pytest.mark.parametrize(
    "name", ["h100-kernels/launches", "h100-kernels/flow-windows", "h200-programs/generate"]
)
def test_real_programs_with_tiny_kernels_wait_for_launches(name):
    assert only(summary_of(name))["code"] == "gpu_waits_for_launches"


@pytest.mark.parametrize(
    "name", ["h100-edges/resnet", "h100-kernels/graph", "h100-edges/ranges-no-edges", "job-v1"]
)
def test_real_programs_that_keep_their_gpu_busy_get_no_advice(name):
    assert [one["code"] for one in summary_of(name)["findings"] if one["advice"]] == []


def rank(in_mpi, seed=0):
    random = np.random.default_rng(seed)
    return [lambda t: "main;PMPI_Wait@libmpi.so.40" if random.random() < in_mpi else "main;force"]


def test_an_uneven_load_is_found_from_stacks_alone():
    finding = only(job(rank(0.7), rank(0.1, 1)))
    assert (finding["code"], finding["place"]) == ("load_imbalance", "rank 1")
    assert finding["saving"]["value"] == pytest.approx(0.3 * 30 * 100, rel=0.15)


@pytest.mark.parametrize("seed", range(3))
def test_chance_among_many_thinly_sampled_ranks_is_no_imbalance(seed):
    assert job(*(rank(0.4, 100 * seed + n) for n in range(64)), span=1)["findings"] == []


def test_threads_that_outnumber_the_cores_waste_the_time_in_which_they_poll():
    def thread(n):
        return lambda t: (
            ["main;force", "main;@libgomp.so.1"][int(t * 37) % 2] + " ready" * (int(t * 101 + n) % 2)
        )

    threads = list(map(thread, range(4)))
    finding = only(job(threads, machine={"cpus": 2, "allowed_cpus": 2}))
    assert (finding["code"], finding["place"]) == ("too_many_threads", "libgomp.so.1")
    assert finding["saving"]["value"] == pytest.approx(1500, rel=0.1)
    beside_strangers = job(threads, machine={"cpus": 8, "allowed_cpus": 8, "others_cpus": 6})
    assert "too_many_threads" not in [one["code"] for one in beside_strangers["findings"]]


@pytest.mark.parametrize(
    ("worker", "count"), [("blas_thread_server", 1), ("blas_thread_server;dgemm_kernel", 0)]
)
def test_a_library_s_threads_waste_energy_only_if_they_spin(worker, count):
    stack = ";".join(f"{name}@libopenblas.so.0" for name in worker.split(";"))
    findings = job([lambda t: "main;force", lambda t: stack])["findings"]
    assert [(one["code"], "OPENBLAS_NUM_THREADS" in one["advice"]) for one in findings] == [
        ("spinning_threads", True)
    ] * count
    assert all(one["saving"]["value"] < 1500 for one in findings)


@pytest.mark.parametrize(
    ("frames", "is_slow"),
    [
        ("zgemm_@libblas.so.3.11.0", True),
        ("dgemm_", True),
        ("dgemm_;dgemm_kernel", False),
        ("dgemm_@libblas.so.3", False),
    ],
)
def test_the_reference_blas_is_told_from_an_optimized_one(frames, is_slow):
    findings = job([lambda t: f"main;{frames}" if int(t * 997) % 2 else "main;fft"])["findings"]
    assert [one["code"] for one in findings] == ["reference_blas"] * is_slow
    assert all(one["saving"]["value"] == pytest.approx(0.45 * 3000, rel=0.15) for one in findings)


def test_a_start_up_of_over_a_minute_is_a_finding_with_no_saving():
    finding = only(job([lambda t: f"main;read{t // 4}" if t < 80 else "main;step"], seconds=200, span=0.5))
    assert (finding["code"], finding["saving"], round(finding["seconds"])) == ("long_start_up", None, 80)


@pytest.mark.parametrize(
    "path",
    sorted(
        [
            *DATA.glob("h200-[ps]*/*.h5"),
            *DATA.glob("h200-replays/[jp]*.h5"),
            *DATA.glob("h100-replays/[ft]*.h5"),
        ]
    ),
    ids=lambda path: path.stem,
)
def test_the_answer_for_a_real_program_fits_one_screen(path):
    summary = hpcenergy.load(path).summary()
    text = summary_table.full(summary)
    assert len(text.splitlines()) <= 30
    if summary["kernels"] or summary["regions"]:
        assert re.search(r"^(Kernel|Region) ", text, re.M)
    for one in summary["findings"]:
        for shown in text, summary_table.short(summary, "job.h5"):
            assert one["advice"] in " ".join(shown.split())


def test_a_daemon_that_mpi_starts_is_no_time_in_mpi():
    tree, samples = sampled([rank(0.2)[0], lambda t: "main@orted;poll@libopen-pal.so.40 blocked"], 10)
    samples["pid"] = samples["thread"]
    made = Recording()
    summary = made.node([made.rank(0, 0, 10, stack_samples=samples)], [], call_tree=tree).summary()
    assert summary["ranks"][0]["mpi_seconds"] == pytest.approx(2, abs=0.4)
