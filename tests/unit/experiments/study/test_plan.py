"""What tells one study from another."""

from dataclasses import asdict

from hpcenergy.experiments.study.plan import Plan
from hpcenergy.wrapper.options import Options

#: Recording options that change no figure, that the study sets for each run, or that it refuses.
INCIDENTAL = {"output", "spool", "merge", "quiet", "work", "tdp_table", "cupti", "replay", "allocation"}
INCIDENTAL |= {"factors", "swept"}


def test_every_recording_option_that_changes_a_figure_is_in_a_studys_identity():
    options = Options(**{name: f"some {name}" for name in asdict(Options())} | {"tags": {"a": "b"}})
    identity = Plan(["true"], [], {}, None, options, repeats=1, warm_ups=0, seed=0).identity()
    expected = {name: value for name, value in asdict(options).items() if name not in INCIDENTAL}
    assert identity == {
        "command": ["true"],
        "ranks": [],
        "variants": {},
        "sweeps": {},
        "work": None,
        **expected,
    }
