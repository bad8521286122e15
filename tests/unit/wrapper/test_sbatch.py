"""The options that a queued script carries."""

import json
import shlex

import pytest

from hpcenergy.model.options import Options
from hpcenergy.wrapper import sbatch

#: As release 9d117a1 wrote them, but for those that had their defaults.
EARLIER = {
    "name": "a.sh",
    "work_sum": True,
    "phases": {"solve": "^Step"},
    "factors": {"pue": 1.2, "price": 0.25},
    "kernels": True,
    "replay": {"ends_program": True, "after_seconds": 2.5, "skips": ["nccl"]},
    "preload": False,
    "merge": False,
    "tdp_watts": 200.0,
}
MEANT = Options(
    work_sum=True,
    phases={"solve": "^Step"},
    pue=1.2,
    price=0.25,
    kernels=True,
    replay=True,
    replay_exit=True,
    replay_after=2.5,
    replay_skip=["nccl"],
    preload=False,
    merge=False,
    tdp_watts=200.0,
)


@pytest.mark.parametrize("place", ["a word", "the last line"])
def test_a_script_that_was_queued_before_an_upgrade_keeps_its_options(place, tmp_path):
    if place == "a word":
        words = ["batch-job", "", json.dumps(EARLIER | {"words": 2}), "/bin/sh", "copy.sh", "x"]
    else:
        (tmp_path / "copy.sh").write_text(f"true\n# hpcenergy's options: {json.dumps(EARLIER)}\n")
        words = ["batch-script /bin/sh", str(tmp_path / "copy.sh"), "x"]
    assert sbatch.stored_settings(words) == (["a.sh", "x"], MEANT)


def test_a_script_starts_with_the_options_that_it_was_submitted_with():
    script = sbatch.with_our_lines(b"#!/bin/sh\ntrue\n", "a.sh", MEANT).decode()
    [stored] = [word for word in shlex.split(script.splitlines()[2]) if word.startswith('{"name"')]
    assert sbatch.stored_settings(["batch-job", "", stored, "/bin/sh", "copy.sh"]) == (["a.sh"], MEANT)
