"""--replay in a running program: what is repeated, and that the program is none the worse for it."""

import pytest

from support.cuda import FakeCuda
from support.hardware import FakeGpu

LOOP = """
def step():
    gpu.launch("large", 600e-6), gpu.launch("small", 300e-6), gpu.launch("trifle", 4e-6)
"""


def outcomes(traced):
    """The replays of all ranks, in time order."""
    replays = sorted((one for rank in traced.ranks for one in rank.replays), key=lambda one: one.begin_ns)
    return [(one.label or one.symbol, one.outcome) for one in replays]


def repeated(traced):
    return [name for name, outcome in outcomes(traced) if outcome == "repeated"]


def test_the_largest_kernels_are_replayed_first_and_the_memory_is_put_back(shell):
    script = LOOP + "steps = gpu.loop(step, 2); tell([steps, gpu.variable('memory').value])"
    traced = FakeCuda(shell).record(script, ["--replay"])
    [(steps, memory)] = traced.told
    assert repeated(traced) == ["large", "small"]
    assert memory == 3 * steps
    assert traced.counts() == {"large": steps, "small": steps, "trifle": steps}
    assert "hpcenergy: replaying 2 of about 2 (0.3 ms a call): small\n" in traced.stderr
    assert (len(traced.track.windows), traced.track.lost) == (1, [])
    print(traced.stderr, traced.rank.replays)
