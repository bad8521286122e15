"""A script's steps, from made-up recordings of nodes that draw 100 W."""

import pytest

from hpcenergy.render.text.region_table import View
from hpcenergy.render.text.summary_table import full
from support.jobs import codes
from support.synthetic import Recording, counter, cpu, gpu, joules, ns, steady, visible


def scripted(steps, watched=None, seconds=100):
    """A script on n1. A step has its one rank's host, begin and end, the launcher's end, and more fields."""
    job = Recording(launcher="none", allocated_hosts="n[1-2]", end_epoch_ns=int(ns(seconds)))
    ranks = {"n1": [job.rank(0, 0, seconds, facts={"has_steps": True})], "n2": []}
    for number, (host, begin, end, launcher_end, fields) in enumerate(steps):
        facts = {"role": "launcher", "starts": str(number), "command": f"srun s{number}", "launcher": "srun"}
        ranks["n1"].append(job.rank(-1, begin, launcher_end, facts=facts))
        own = {"step": str(number), "size": 1} | fields.pop("facts", {})
        ranks[host].append(job.rank(0, begin, end, facts=own, **fields))
    for host, life in (watched or {}).items():
        job.job["watched_from_ns"] = int(ns(0))
        ranks[host].append(job.rank(-1, *life, facts={"role": "watcher"}))
    for host, own in ranks.items():
        is_whole = not any(rank.counts for rank in own)
        job.node(
            own, [cpu(host=host, energy=counter(100, seconds))], host, complete=is_whole
        ) if own else None
    return job


def test_the_scopes_differ_by_what_no_step_used():
    job = scripted([("n2", 10, 40, 40, {}), ("n1", 30, 50, 50, {})], {"n1": (-1, 101), "n2": (-1, 101)})
    for scope, rest in ("job", 8000), ("allocation", 15000):
        summary = job.summary(scope)
        assert [step["joules"]["value"] for step in summary["steps"]] == pytest.approx([3000, 2000])
        assert (summary["outside_steps"]["seconds"], summary["job"]["complete"]) == (60, True)
        assert summary["outside_steps"]["joules"]["value"] == pytest.approx(rest)
        assert joules(summary) == pytest.approx(5000 + rest)


@pytest.mark.parametrize(("launcher_end", "code"), [(41, "short_tail"), (60, "lost_node")])
def test_a_sampler_that_was_killed_with_its_step_is_judged_by_the_launcher_s_end(launcher_end, code):
    summary = scripted(
        [("n2", 10, 40, launcher_end, {"counts": {"unseen_end": 1}, "exited": False})]
    ).summary()
    assert (code in codes(summary), summary["job"]["complete"]) == (True, code == "short_tail")


def test_a_step_that_lacks_a_rank_makes_the_job_incomplete_although_another_step_has_that_number():
    summary = scripted([("n2", 10, 20, 20, {}), ("n2", 30, 40, 40, {"facts": {"size": 2}})]).summary()
    assert ("missing_ranks" in codes(summary), summary["job"]["complete"]) == (True, False)


@pytest.mark.parametrize(
    "watched", [{"n1": (0, 100)}, {"n1": (0, 100), "n2": (0, 50)}, {"n1": (30, 100), "n2": (0, 100)}]
)
def test_an_allocation_that_was_not_watched_throughout_is_incomplete(watched):
    job = scripted([("n1", 10, 20, 20, {})], watched)
    assert [job.summary(scope)["job"]["complete"] for scope in ("job", "allocation")] == [True, False]


def test_many_steps_fold_into_a_row_and_their_lines_stay_text():
    job = scripted([("n2", n, n + 0.5 + n / 1000, n + 1, {}) for n in range(60)])
    job.nodes[0].ranks[-1].facts["command"] = "srun \x1b[2J"
    text = full(job.summary(), View(verbose=True))
    assert ("(40 smaller steps)" in text, "srun \\x1b[2J" in text, "srun s0 " in text) == (True, True, False)
    assert max(map(len, text.splitlines())) <= 80


def test_a_region_at_a_step_s_edge_loses_nothing_to_the_time_between_steps():
    job = Recording(launcher="none", allocated_hosts="n1")
    ranks = [job.rank(0, 0, 4, facts={"has_steps": True}, gpus=[])]
    for name, begin in ("a", 1), ("b", 2.5):
        calls = [(name, begin + 0.06 * n, begin + 0.06 * n + 0.05) for n in range(10)]
        ranks.append(job.rank(0, begin, begin + 0.6, calls, facts={"step": name}, gpus=visible("GPU-a")))
    details = {"response": {"power": {"delay_ms": 3.8, "tau_ms": 13.5}}}
    summary = job.node(ranks, [gpu(users=(1, 2), power=steady(200, 4), details=details)]).summary()
    assert joules(summary) == pytest.approx(2 * 0.6 * 200)
    assert [one["energy"]["gpu"]["value"] for one in summary["regions"]] == pytest.approx(
        [100, 100], rel=0.002
    )
