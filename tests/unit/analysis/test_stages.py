"""Stages on real recordings and on made-up jobs whose loop is known, or which have none."""

import numpy as np
import pytest

import hpcenergy
from hpcenergy.errors import Error
from support.jobs import ROOT
from support.repeats import as_json
from support.sampled_jobs import sampled
from support.synthetic import Recording, counter, cpu, gpu, one_rank, steady

DATA = ROOT / "tests/data"


def loop_of(summary):
    assert [one["name"] for one in summary["stages"]] == ["start-up", "main loop", "end"]
    assert sum(one["seconds"] for one in summary["stages"]) == pytest.approx(summary["job"]["seconds"])
    for part, whole in summary["energy"].items():
        if whole:
            assert sum(one["energy"][part]["value"] for one in summary["stages"]) == pytest.approx(
                whole["value"]
            )
    loop = summary["stages"][1]
    return loop["begin_seconds"], loop["begin_seconds"] + loop["seconds"]


def card(watts, seconds=40, name="GPU-a"):
    times = np.arange(-1, seconds + 1, 0.02)
    return gpu(name, power=(times, watts(times)))


def between(times, begin, end):
    return (times > begin) & (times <= end)


@pytest.mark.parametrize(("name", "truth"), [("resnet-fed", (10.02, 12.01)), ("resnet-wait", (10.93, 24.60))])
def test_a_resnet_s_loop_is_where_its_own_timer_has_it(name, truth):
    assert loop_of(hpcenergy.load(DATA / f"h200-stacks/{name}.h5").summary()) == pytest.approx(
        truth, abs=0.15
    )


def test_pyfr_s_loop_is_found_in_an_older_recording_with_the_period_of_its_50_checks():
    summary = hpcenergy.load(DATA / "h200-programs/pyfr.h5").summary()
    begin, end = loop_of(summary)
    assert (end - begin) / summary["stages"][1]["period_seconds"] == pytest.approx(50, abs=1)


@pytest.mark.parametrize("name", ["h200-solo.h5", "h100-kernels/brief-solo.h5", "h100-replays/euler.h5"])
def test_real_kernels_that_run_one_after_another_and_a_paused_run_have_no_stages(name):
    assert hpcenergy.load(DATA / name).summary()["stages"] == []


@pytest.mark.parametrize("seed", range(8))
def test_a_loop_of_bursts_is_told_from_a_warm_up_and_an_end(seed):
    random = np.random.default_rng(seed)
    begin, end, period, duty = random.uniform([6, 30, 0.2, 0.2], [12, 36, 1, 0.8])

    def watts(t):
        bursts = between(t, begin, end) & ((t - begin) % period < duty * period)
        return 120 + 400 * (bursts | between(t, 1, 1.2)) + random.normal(0, 2, len(t))

    summary = one_rank(40, card(watts)).summary()
    assert loop_of(summary) == pytest.approx((begin, end), abs=period)
    assert summary["stages"][1]["period_seconds"] == pytest.approx(period, rel=0.03)


def test_a_start_up_that_draws_more_than_the_loop_is_no_part_of_it():
    summary = one_rank(40, card(lambda t: 100 + 200 * between(t, 2, 38) + 350 * between(t, 2, 5))).summary()
    assert loop_of(summary) == pytest.approx((5, 38), abs=0.1)
    assert summary["stages"][1]["energy"]["total"]["value"] == pytest.approx(33 * 300, rel=0.01)


@pytest.mark.parametrize(
    "watts",
    [
        lambda t: 100 + 0 * t,
        lambda t: 100 + 12 * t,
        lambda t: 100 + 400 * between(t, 20, 21),
        lambda t: 100 + 400 * (between(t, 2, 10) | between(t, 28, 36)),
        lambda t: 100 + 200 * between(t, 2, 14) + 500 * between(t, 14, 26) + 100 * between(t, 26, 38),
    ],
    ids=["flat", "ramp", "one burst", "two bursts", "three phases"],
)
def test_no_loop_is_invented(watts):
    assert one_rank(40, card(watts)).summary()["stages"] == []


def test_calls_of_a_region_give_the_loop_without_a_slow_first_call():
    calls = [("read", 0, 2), ("step", 2, 5), *(("step", 5 + n / 10, 5.09 + n / 10) for n in range(100))]
    summary = one_rank(16, cpu(energy=counter(100, 16)), calls=calls).summary()
    assert loop_of(summary) == pytest.approx((5, 15), abs=0.02)
    assert summary["stages"][1]["period_seconds"] == pytest.approx(0.1, rel=0.01)


def with_stacks(stack_at, seconds=20, seed=0):
    tree, samples = sampled([stack_at], seconds, 0.1, seed)
    made = Recording()
    return made.node(
        [made.rank(0, 0, seconds, stack_samples=samples)], [cpu(energy=counter(100, seconds))], call_tree=tree
    )


def solver(t):
    if 9 < t < 18:
        return "main;run;" + ["force", "force", "force", "neighbours", "move"][int(t * 977) % 5]
    return "main;write" if t > 18 else "main;" + ["read", "mesh", "sort", "force"][int(t / 2.25)]


@pytest.mark.parametrize("seed", range(5))
def test_stacks_give_the_loop_of_a_program_whose_power_never_changes(seed):
    assert loop_of(with_stacks(solver, seed=seed).summary()) == pytest.approx((9, 18), abs=0.3)


@pytest.mark.parametrize(
    "stack_at",
    [lambda t: "main;sleep blocked", lambda t: "main;" + ["a", "b", "c", "d"][int(t / 5)]],
    ids=["asleep", "four phases"],
)
def test_stacks_invent_no_loop(stack_at):
    assert with_stacks(stack_at).summary()["stages"] == []


def nodes(*loops):
    made = Recording()
    for n, span in enumerate(loops):
        sensor = card(lambda t, span=span: 100 + 400 * between(t, *span), name=f"GPU-{n}")
        made.node([made.rank(n, 0, 40)], [sensor], host=f"n{n}")
    return made.summary()


def test_a_job_has_a_loop_if_most_of_its_nodes_agree():
    assert loop_of(nodes((5, 35), (5.2, 35), (5.1, 35), (0, 0))) == pytest.approx((5.1, 35), abs=0.05)
    assert nodes((2, 22), (18, 38))["stages"] == []


def test_a_stage_has_its_own_functions_and_efficiency(tmp_path):
    job = hpcenergy.load(with_stacks(solver).write(tmp_path / "job.h5"))
    summary = job.summary(region="main loop", work=900)
    assert summary["efficiency"]["per_second"]["value"] == pytest.approx(100, rel=0.04)
    assert {"force", "move"} <= (names := {one["name"] for one in summary["functions"]})
    assert not names & {"read", "mesh", "sort"}


def test_compare_and_scaling_go_by_the_main_loop(tmp_path, capsys):
    for name, begin in {"old": 2, "new": 12}.items():
        sensor = card(lambda t, begin=begin: 100 + 400 * between(t, begin, begin + 20))
        made = one_rank(begin + 21, sensor)
        made.job["label"] = name
        made.write(tmp_path / f"{name}.h5")
    files = tmp_path / "old.h5", tmp_path / "new.h5"
    changes = [
        as_json(capsys, "compare", *files, *more)["groups"][1]["change"]["joules"]["value"]
        for more in ([], ["--region", "main loop"])
    ]
    assert changes == pytest.approx([1000 / 10_300, 0], abs=0.003)
    points = as_json(capsys, "scaling", *files, "--region", "main loop")["points"]
    assert [one["seconds"]["value"] for one in points] == pytest.approx([20, 20], abs=0.05)


def test_asking_for_a_loop_that_is_not_there_names_the_way_out(tmp_path):
    job = hpcenergy.load(one_rank(10, gpu(power=steady(100, 10))).write(tmp_path / "job.h5"))
    with pytest.raises(Error, match="no steady loop"):
        job.summary(region="main loop")
