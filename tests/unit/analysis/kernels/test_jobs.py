"""Jobs of several ranks, GPUs, steps and nodes, and those of which only a part was traced or measured."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcenergy.model.recording import MPI_KIND
from support.synthetic import counter, covers, cpu, gpu, steady, visible
from support.traced_jobs import IDLE, OUTSIDE, UNTRACED, Job, Work, is_sure, launches, loop, warning

A, B = {"a": (10, 500)}, {"b": (10, 300)}


def value(row, key="joules"):
    return row[key]["value"]


@pytest.mark.parametrize("is_kokkos", [False, True])
@pytest.mark.parametrize(("lost", "exited"), [((2, 4), True), ((3, 5), False)], ids=["overflow", "killed"])
def test_lost_time_has_its_own_row_and_what_is_left_is_not_shown_as_the_whole(lost, exited, is_kokkos):
    job, work = Job(5), loop({"step/a": (10, 500)}, 0.5, 5, is_kokkos=is_kokkos)
    job.process(work, [("step", 0.4, 5)], lost=[lost], exited=exited)
    summary, kernels, regions = job.finish().tables()
    assert value(kernels[UNTRACED]) == pytest.approx(1000, rel=0.02)
    assert value(kernels["a"]) == pytest.approx(1250, rel=0.02)
    assert summary["job"]["traced_fraction"] == pytest.approx(2.5 / 4.5, rel=0.02)
    assert covers(kernels["a"]["seconds"], job.truth("a")[1] - 0.02)
    assert covers(kernels["a"]["joules"], job.truth("a")[2] - 20)
    assert kernels["a"]["watts"]["high"] < 520
    assert regions["step"]["seconds"] == pytest.approx(4.6)
    assert regions["step"]["energy"]["gpu"]["value"] == pytest.approx(2260, rel=0.02)


def test_a_region_whose_kernels_were_all_lost_has_no_gpu_time_of_zero():
    job = Job(5)
    job.process([Work("a", 500, 1, 2), Work("b", 500, 3, 4, "late")], [("late", 2.9, 4)], lost=[(2.5, 5)])
    assert job.finish().tables()[2]["late"]["gpu_seconds"] is None


@pytest.mark.parametrize("status", [None, "absent", "cupti"])
def test_nothing_is_assumed_while_an_untraced_rank_shares_the_gpu(status):
    job = Job(6)
    job.process(loop(A, 0.5, 3))
    job.untraced(loop(B, 3, 5), life=(3, 5), status=status, exited=status != "cupti")
    _, kernels, _ = job.finish().tables()
    assert value(kernels[UNTRACED]) == pytest.approx(600, rel=0.02)
    assert (kernels["a"]["calls"], kernels["a"]["calls_estimated"]) == (job.truth("a")[0], False)


def test_a_gpu_that_an_untraced_rank_shares_throughout_does_not_blame_the_library():
    job = Job(4)
    job.process(loop(A, 0.5, 2))
    job.untraced(loop(B, 2, 3.5))
    summary = job.finish().summary()
    assert summary["kernels"] == []
    assert "libcupti" not in warning(summary, "not_traced")
    assert "shared" in warning(summary, "not_traced")


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_step_without_tracing_is_not_traced_and_the_time_between_steps_is_left_out(is_listed):
    job = Job(9)
    job.process(loop(A, 0.5, 2.5), life=(0, 3))
    job.untraced(loop(B, 6, 9), life=(6, 9), input_index=1, gpus=visible("GPU-a"))
    job.finish().nodes[0].sensors[0].users = [0, 1] * is_listed
    job.nodes[0].sensors[0].inputs = frozenset({0, 1})
    job.files = [job.job, job.job | {"kernels": False}]
    _, kernels, _ = job.tables()
    assert value(kernels[UNTRACED]) == pytest.approx(900, rel=0.02)
    assert value(kernels[OUTSIDE], "seconds") == pytest.approx(1, abs=0.02)


def test_the_time_between_two_traced_steps_is_not_idle_time():
    job = Job(9)
    job.process(loop(A, 0.5, 2.5), life=(0, 3))
    job.process(loop(A, 6.5, 8.5), life=(6, 9), input_index=1)
    job.files *= 2
    job.finish().nodes[0].sensors[0].inputs = frozenset({0, 1})
    _, kernels, _ = job.tables()
    assert value(kernels["a"]) == pytest.approx(job.truth("a")[2], rel=0.02)
    assert value(kernels[IDLE], "seconds") < 0.01
    assert value(kernels[OUTSIDE]) == pytest.approx(2 * 110, rel=0.1)


@pytest.mark.parametrize("layout", ["one rank", "two ranks", "two nodes"])
def test_two_gpus_add_up_and_a_region_s_time_is_their_mean(layout):
    job, regions = Job(4), [("step", 0.4, 0.41)]
    first, second = [Work("a", 500, 0.5, 3.5, "step")], [Work("a", 300, 0.5, 1.5, "step", "GPU-b")]
    for work in [first + second] if layout == "one rank" else [first, second]:
        job.process(work, regions)
        if layout == "two nodes" and work is first:
            job.finish("n0")
    _, kernels, regions = job.finish().tables()
    assert (kernels["a"]["calls"], value(kernels["a"], "seconds")) == (2, pytest.approx(4))
    assert [value(kernels["a"]), value(kernels["a"], "watts")] == pytest.approx([1800, 450], rel=0.01)
    assert [regions["step"]["seconds"], regions["step"]["gpu_seconds"]] == pytest.approx([2, 4], rel=0.01)


def test_a_kernel_that_is_paused_for_another_rank_s_does_not_get_that_time():
    job = Job(5)
    job.process([Work("long", 400, 1, 4)])
    job.process([Work("short", 400, 2, 3)])
    _, kernels, _ = job.finish().tables()
    assert [value(kernels[name]) for name in ("long", "short")] == pytest.approx([800, 400], rel=0.02)
    assert value(kernels["long"], "seconds") == pytest.approx(2)
    # Under MPS they would have run at once.
    assert covers(kernels["long"]["seconds"], 3)
    assert covers(kernels["long"]["joules"], 1000)


def test_ranks_on_one_gpu_with_different_windows_are_both_extrapolated():
    job = Job(10)
    job.process(loop({"a": (1, 500)}, 0.5, 9.9, 0.003), windows=[(0, 2), (5, 7), (9, 10)])
    job.process(loop({"b": (2, 500)}, 0.5015, 9.9, 0.002), windows=[(0, 3), (6, 8), (9, 10)])
    _, kernels, _ = job.finish().tables()
    for name in "ab":
        assert kernels[name]["calls"] == pytest.approx(job.truth(name)[0], rel=0.01)
        assert covers(kernels[name]["joules"], job.truth(name)[2])


@pytest.mark.parametrize("end", [5, 6.5])
def test_a_rank_that_starts_in_another_s_gap_does_not_give_its_energy_to_the_other(end):
    job = Job(7)
    job.process(loop({"a": (1, 500)}, 0.5, 6.9, 0.003), windows=[(0, 2), (6, 7)])
    job.process(loop({"b": (2, 500)}, 3.0015, end, 0.002))
    _, kernels, _ = job.finish().tables()
    assert covers(kernels["a"]["joules"], job.truth("a")[2])
    assert covers(kernels["a"]["watts"], 500)
    if end < 6:
        assert "b" not in kernels
        assert value(kernels[UNTRACED], "seconds") == pytest.approx(2, rel=0.01)
    else:
        assert kernels["b"]["calls"] == pytest.approx(job.truth("b")[0], rel=0.1)
        assert covers(kernels["b"]["joules"], job.truth("b")[2])


@pytest.mark.parametrize(("unread", "gpus"), [(["GPU-a"], None), ([], "none")])
def test_a_gpu_that_is_not_measured_gives_times_and_no_joules(unread, gpus):
    job = Job(6)
    job.process(loop(A, 0.5, 5.9), windows=[(0, 2), (5, 6)])
    _, kernels, _ = job.finish(unread=unread, more=[cpu(energy=counter(100, 6))]).tables(gpus=gpus)
    assert value(kernels["a"], "seconds") == pytest.approx(job.truth("a")[1], rel=0.01)
    assert {row[key] for row in kernels.values() for key in ("joules", "watts", "share")} == {None}


def test_a_gpu_with_no_sensor_beside_one_with_does_not_lower_the_watts_or_give_zero_joules():
    job = Job(4)
    job.process([Work("a", 500, 1, 3), Work("a", 500, 1, 3, gpu="GPU-b"), Work("b", 300, 3, 4, gpu="GPU-b")])
    _, kernels, _ = job.finish(unread=["GPU-b"]).tables()
    assert value(kernels["a"], "seconds") == pytest.approx(4)
    assert value(kernels["a"], "watts") == pytest.approx(500, rel=0.02)
    assert (kernels["b"]["joules"], kernels["b"]["watts"], kernels["b"]["share"]) == (None, None, None)


def test_scope_node_puts_an_unused_gpu_outside_the_kernels():
    job = Job(4)
    job.process([Work("a", 500, 1, 3)])
    job.finish(more=[gpu("GPU-b", users=(), power=steady(70, 4))])
    own, whole = (job.tables(scope=scope)[1] for scope in ("job", "node"))
    assert value(whole[OUTSIDE]) - value(own[OUTSIDE]) == pytest.approx(280)
    assert value(whole["a"]) == value(own["a"])


def test_a_wait_in_mpi_gets_the_idle_gpu_but_not_the_kernels_that_run_meanwhile():
    job = Job(5)
    job.process([Work("a", 500, 1, 2), Work("a", 500, 4, 4.5)], [("MPI_Wait", 1.001, 4)])
    job.regions.kinds[job.region("MPI_Wait")] = MPI_KIND
    summary, _, regions = job.finish().tables()
    assert regions["MPI_Wait"]["seconds"] == pytest.approx(2.999)
    assert regions["MPI_Wait"]["energy"]["gpu"]["value"] == pytest.approx(220, rel=0.05)
    assert is_sure(regions["MPI_Wait"]["energy"]["gpu"])
    assert summary["ranks"][0]["mpi_seconds"] == pytest.approx(2.999)


@pytest.mark.parametrize(
    ("status", "cause"),
    [
        ("absent", "libcupti was not found"),
        ("version", "not of CUDA 11.8 to 13"),
        ("refused", "would not start"),
        ("blind", "reported no launch"),
        ("cupti", "reported no launch"),
        ("other_tool", "another profiler"),
        ("no_space", "/dev/shm had no room"),
    ],
)
def test_a_warning_says_why_nothing_was_traced(status, cause):
    job = Job(2)
    job.untraced([Work("a", 500, 0.5, 1.5)], status=status)
    summary = job.finish().summary()
    assert warning(summary, "not_traced").startswith("No kernel was traced: ")
    assert cause in warning(summary, "not_traced")
    assert (summary["kernels"], summary["job"]["kernel_timing"]) == ([], None)


def test_the_warning_says_if_kokkos_was_fenced_instead_or_if_other_nodes_were_traced():
    job = Job(2)
    job.untraced([Work("a", 500, 0.5, 1.5)], status="absent", counts={"kernels": 1, "fences": 1})
    summary = job.finish().summary()
    assert warning(summary, "not_traced").startswith("Kokkos kernels were fenced: ")
    assert summary["job"]["kernel_timing"] == "fences"
    job.process([Work("a", 500, 0.5, 1.5, gpu="GPU-b")])
    summary, kernels, _ = job.finish("n2").tables()
    assert warning(summary, "not_traced").startswith("Some kernels were not traced: ")
    assert value(kernels[UNTRACED]) == pytest.approx(610, rel=0.02)


SPANS = st.lists(st.integers(0, 40), unique=True, max_size=6).map(
    lambda edges: [(a / 10, b / 10) for a, b in zip(sorted(edges)[::2], sorted(edges)[1::2], strict=False)]
)
WORK = st.builds(
    lambda name, begin, length, *rest: Work(name, 450, begin / 10, begin / 10 + length, *rest),
    st.sampled_from(["a", "b", "copy"]),
    st.integers(1, 30),
    st.sampled_from([1e-5, 0.05, 0.1, 0.9]),
    st.sampled_from(["", "x", "y"]),
    st.sampled_from(["GPU-a", "GPU-b"]),
)
PROCESS = st.tuples(st.lists(WORK, min_size=1, max_size=12), SPANS, SPANS, st.sampled_from([1, None]))


@settings(max_examples=50, deadline=None)
@given(st.lists(PROCESS, min_size=1, max_size=3))
def test_every_joule_and_second_of_any_job_is_in_one_row(processes):
    job = Job(4)
    for work, windows, lost, first_launch in processes:
        job.process(work, set(launches(one for one in work if one.region)), windows, lost[:1], first_launch)
    if job.finish().summary()["kernels"]:
        summary, kernels, _ = job.tables()
        assert sum(row["share"] for row in kernels.values()) == pytest.approx(1)
        assert sum(value(row, "seconds") for row in kernels.values()) >= 4 * summary["job"]["gpus"] - 1e-6


@pytest.mark.parametrize(("cause", "words"), [("killed", "was killed"), ("conditional_graph", "while nodes")])
@pytest.mark.parametrize(
    ("begin", "result"), [(3, "Some kernels were not traced: "), (0, "No kernel was traced: ")]
)
def test_a_warning_says_why_a_trace_was_lost(cause, words, begin, result):
    job = Job(5)
    job.process(loop(A, 0.5, 5), lost=[(begin, 5)]).notes["gpu_lost"] = [cause]
    message = warning(job.finish().summary(), "not_traced")
    assert message.startswith(result)
    assert words in message
