import random

import numpy as np
import pytest
from pytest import approx  # noqa: PT013

from hpcenergy.model.recording import EVENT, TOTAL, Edge, Fencing
from support.jobs import assert_adds_up, codes, regions
from support.synthetic import Recording, counter, covers, cpu, estimate, gpu, joules, ns, one_rank, steady


def own(summary, part="total"):
    return {path: region["self_energy"][part]["value"] for path, region in regions(summary).items()}


def test_a_region_includes_its_children_and_owns_the_rest():
    calls = [("solve", 1, 9), ("solve/flux", 2, 5), ("solve/flux", 6, 7)]
    summary = one_rank(10, cpu(energy=counter(100, 10)), calls=calls).summary()
    solve, flux = summary["regions"]
    assert (solve["calls"], solve["seconds"], solve["energy"]["cpu"]["value"]) == approx((1, 8, 800))
    assert (flux["path"], flux["calls"]) == (["solve", "flux"], 2)
    assert own(summary) == approx({"solve": 400, "solve/flux": 400})
    assert summary["outside_regions"]["total"]["value"] == approx(200)


def test_ranks_share_a_sensor_equally_while_they_live():
    recording = Recording()
    ranks = [recording.rank(0, 0, 10, [("long", 0, 10)]), recording.rank(1, 0, 4, [("brief", 0, 4)])]
    summary = recording.node(ranks, [cpu(energy=counter(100, 10))]).summary()
    assert joules(summary) == approx(1000)
    assert own(summary) == approx({"long": 800, "brief": 200})


def test_each_gpu_goes_to_its_own_rank():
    recording = Recording()
    ranks = [recording.rank(n, 0, 10, [(name, 0, 10)]) for n, name in enumerate(["cool", "hot"])]
    sensors = [gpu("GPU-a", [0], power=steady(100, 10)), gpu("GPU-b", [1], power=steady(500, 10))]
    assert own(recording.node(ranks, sensors).summary()) == approx({"cool": 1000, "hot": 5000})


def test_threads_split_the_time_in_which_they_overlap():
    calls = [("main", 0, 6, 0), ("worker", 4, 10, 1)]
    summary = one_rank(10, cpu(energy=counter(100, 10)), calls=calls).summary()
    assert own(summary) == approx({"main": 500, "worker": 500})
    assert regions(summary)["worker"]["seconds"] == approx(6)


def test_calls_are_summed_over_ranks_and_seconds_are_their_mean():
    recording = Recording()
    ranks = [recording.rank(0, 0, 10, [("a", 0, 2)]), recording.rank(1, 0, 10, [("a", 0, 4), ("c", 5, 6)])]
    found = regions(recording.node(ranks, [cpu(energy=counter(100, 10))]).summary())
    assert [(r["calls"], r["seconds"], r["ranks"]) for r in found.values()] == [(2, 3, 2), (1, 1, 1)]


def test_open_regions_end_with_their_rank_and_are_marked():
    summary = one_rank(10, cpu(energy=counter(100, 10)), calls=[("a", 2, None), ("a/b", 6, None)]).summary()
    assert own(summary) == approx({"a": 400, "a/b": 400})
    assert [region["unclosed"] for region in summary["regions"]] == [1, 1]
    assert "unclosed" in codes(summary)


def test_regions_quicker_than_the_sensor_are_unresolved_but_their_loop_is_not():
    starts = np.arange(1, 9, 0.01)
    calls = [("loop", 1, 9), *(("loop/hot", t, t + 0.004) for t in starts)]
    calls += [("loop/cool", t + 0.004, t + 0.0099) for t in starts]
    found = regions(one_rank(10, cpu(energy=counter(100, 10)), calls=calls).summary())
    assert found["loop"]["energy"]["cpu"]["resolution"] == "measured"
    assert found["loop/hot"]["energy"]["cpu"]["resolution"] == "unresolved"
    assert covers(found["loop/hot"]["energy"]["cpu"], 3.2 * 145)


def test_quick_calls_that_fill_their_parent_are_as_sure_as_it_is():
    calls = [("loop", 1, 9), *(("loop/step", t, t + 0.00999) for t in np.arange(1, 8.995, 0.01))]
    found = regions(one_rank(10, cpu(energy=counter(100, 10)), calls=calls).summary())
    assert found["loop/step"]["energy"]["cpu"]["resolution"] == "measured"


def test_an_unfenced_region_is_unresolved_on_the_gpu_alone():
    sensors = gpu(power=steady(300, 10)), cpu(energy=counter(100, 10))
    summary = one_rank(10, *sensors, calls=[("launch", 1, 4)], fencing=Fencing.SKIPPED).summary()
    energy = summary["regions"][0]["energy"]
    assert (energy["gpu"]["resolution"], energy["cpu"]["resolution"]) == ("unresolved", "measured")
    assert covers(energy["gpu"], 0)
    assert covers(energy["gpu"], 2999)
    assert "unfenced" in codes(summary)


def test_an_estimate_marks_the_total_and_carries_its_range_into_regions():
    sensors = gpu(power=steady(300, 10)), estimate(50, 100, 200, 10)
    summary = one_rank(10, *sensors, calls=[("a", 0, 5)]).summary()
    assert [summary["energy"][part]["basis"] for part in ("gpu", "cpu", "total")] == [
        "measured",
        "estimated",
        "mixed",
    ]
    figure = summary["regions"][0]["energy"]["cpu"]
    assert (figure["low"], figure["value"], figure["high"]) == approx((250, 500, 1000))
    assert summary["energy"]["ram"] is None


def test_time_in_a_pause_is_attributed_from_the_totals_of_each_bin():
    times = np.arange(-1, 5.01, 0.1)
    energy = times, np.interp(times, [-1, 2, 5], [0, 300, 1200])  # 100 W, then 300 W
    recording = one_rank(4, cpu(energy=energy))
    a, b = recording.region("a"), recording.region("b")
    rank = recording.nodes[0].ranks[0]
    rank.events = np.array([(ns(0), a, 0, Edge.BEGIN, 0), (ns(1), a, 0, Edge.PAUSE, 0)], EVENT)
    bins = [(2, a, 9, 1.0), (3, a, 5, 0.25), (3, b, 7, 0.5), (4, b, 3, 1.0)]
    rank.totals = np.array(
        [(ns(end), region, n, seconds * 1e9, 0, 0) for end, region, n, seconds in bins], TOTAL
    )
    summary = recording.summary()
    assert own(summary) == approx({"a": 275, "b": 450})
    assert [(r["calls"], r["seconds"]) for r in summary["regions"]] == [(15, 2.25), (10, 1.5)]
    assert "binned" in codes(summary)
    assert_adds_up(summary)


def random_calls(rng, begin, end, parent, lane):
    """Nested calls on a grid of whole ticks."""
    cuts = sorted(rng.sample(range(begin, end + 1), min(end - begin + 1, 6) // 2 * 2))
    for start, stop in zip(cuts[::2], cuts[1::2], strict=True):
        path = f"{parent}/{rng.choice('abc')}".lstrip("/")
        yield path, start, stop, lane
        if path.count("/") < 2:
            yield from random_calls(rng, start, stop, path, lane)


@pytest.mark.parametrize("seed", range(40))
def test_attribution_equals_the_rule_applied_tick_by_tick(seed):
    rng, ticks = random.Random(seed), 200
    watts = np.array([rng.uniform(50, 400) for _ in range(ticks)])
    lives = [(0, ticks)] + [tuple(sorted(rng.sample(range(ticks), 2))) for _ in range(rng.randrange(4))]
    calls = [
        [c for lane in range(rng.randint(1, 3)) for c in random_calls(rng, *life, "", lane)] for life in lives
    ]

    expected = dict.fromkeys((call[0] for rank in calls for call in rank), 0.0)
    for tick in range(ticks):
        alive = [rank for rank, (begin, end) in zip(calls, lives, strict=True) if begin <= tick < end]
        for rank in alive:
            innermost = {lane: path for path, start, stop, lane in rank if start <= tick < stop}
            for path in innermost.values():
                expected[path] += watts[tick] / len(alive) / len(innermost)

    recording = Recording()
    ranks = [recording.rank(n, *life, rank) for n, (life, rank) in enumerate(zip(lives, calls, strict=True))]
    summary = recording.node(
        ranks, [cpu(energy=(np.arange(ticks + 1), np.append(0, watts.cumsum())))]
    ).summary()
    assert own(summary) == approx(expected, abs=1e-6)
    assert_adds_up(summary)
