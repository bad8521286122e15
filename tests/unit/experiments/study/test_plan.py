"""What tells one study from another."""

from hpcenergy.experiments.study.plan import Plan
from hpcenergy.model.options import Options

#: Recording options that change no figure, that the study sets for each run, or that it refuses.
INCIDENTAL = {"output", "spool", "merge", "quiet", "work", "tdp_table", "cupti", "replay", "allocation"}
INCIDENTAL |= {"pue", "carbon", "price", "swept", "replay_exit", "replay_after", "replay_skip"}


def test_every_recording_option_that_changes_a_figure_is_in_a_studys_identity():
    options = Options(**{name: f"some {name}" for name in Options._fields} | {"tags": {"a": "b"}})
    identity = Plan(["true"], [], {}, None, options, repeats=1, warm_ups=0, seed=0).identity()
    expected = {name: value for name, value in options._asdict().items() if name not in INCIDENTAL}
    assert identity == {
        "command": ["true"],
        "ranks": [],
        "variants": {},
        "sweeps": {},
        "work": None,
        **expected,
    }
