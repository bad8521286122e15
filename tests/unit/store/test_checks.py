"""The types of what a file held."""

import math

import pytest

from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.recording import GpuTrace, Rank
from hpcenergy.model.sensor import Gpu
from hpcenergy.store.checks import DAMAGE, check_type


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        ({"later": [1], "work": 5, "label": None}, JobMetadata),
        ({"command": ["caf\udce9"], "tags": {"\udce9": "\udce9"}, "max_events": 2**64 - 1}, JobMetadata),
        (Rank(-1, 1, 2, facts={"\udce9": "\udce9"}, gpus=[Gpu("a", "cuda", [])]), Rank),
    ],
)
def test_unknown_keys_and_bytes_that_are_not_utf8_pass_and_are_kept(value, kind):
    before = repr(value)
    check_type(value, kind)
    assert repr(value) == before


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        ({"work": "many"}, JobMetadata),
        ({"work": math.nan}, JobMetadata),
        ({"work": math.inf}, JobMetadata),
        ({"begin_epoch_ns": -(2**64)}, JobMetadata),
        ({"slurm": {"job_id": "1"}}, JobMetadata),
        (Rank(0, 1, 2, gpus=[Gpu("a", "cuda", [1])]), Rank),
        (Rank(0, 1, 2, gpu_traces=[GpuTrace("a", (1,), [], [])]), Rank),
    ],
)
def test_a_wrong_type_or_an_impossible_number_is_damage(value, kind):
    with pytest.raises(DAMAGE):
        check_type(value, kind)
