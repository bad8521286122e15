"""How sure the time of a printed line is."""

import time

import pytest

from hpcenergy.model.options import Options
from hpcenergy.store.spool.folder import SpoolFolder
from hpcenergy.wrapper.printed_lines import STDOUT, PrintedLines


@pytest.mark.parametrize(
    ("seconds", "earliest"),
    [([1, 2, 3], 4), ([], 0), ([0.1, 0.2, 0.3], 0.3)],
    ids=["steady", "silent", "stopped"],
)
def test_the_last_burst_may_be_a_buffer_unless_lines_came_steadily(tmp_path, monkeypatch, seconds, earliest):
    noted, clock = [], [0]
    monkeypatch.setattr(time, "time_ns", lambda: round(clock[0] * 1e9))
    monkeypatch.setattr(SpoolFolder, "note_printed", lambda _, found: noted.append(found))
    lines = PrintedLines(SpoolFolder(str(tmp_path)), Options(phases={"run": "^Step", "end": "^Loop"}))
    for clock[0], data in [(0, b"Step\n"), *((at, b"50\n") for at in seconds), (4, b"200\nLoop\nbye\n")]:
        lines.add(STDOUT, data, time.time_ns())
    lines.finish()
    assert noted[-1]["phase_starts"][1] == {"name": "end", "time_ns": 4e9, "earliest_ns": earliest * 1e9}
