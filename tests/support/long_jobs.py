"""Making small recordings count as long ones, and holding their results to those of the whole."""

import contextlib

import pytest

from hpcenergy.model import stored
from hpcenergy.store.spool import parser


@contextlib.contextmanager
def long_from(rows):
    """Every limit of the store shrinks in proportion."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stored, "MOST_ROWS", rows)
        patch.setattr(stored, "BLOCK_ROWS", max(rows // 32, 4))
        patch.setattr(stored, "PIECE_ROWS", max(rows // 32, 4) * 4)
        patch.setattr(parser, "SEGMENT_BYTES", rows * 8)
        yield


def values(breakdown):
    return {domain: figure["value"] for domain, figure in breakdown.items() if figure}


def assert_same_totals(cut, whole):
    """All that does not rest on a fit."""
    nested = {"hardware": 0, "tags": 0}
    assert cut["job"] | nested == pytest.approx(whole["job"] | nested)
    assert values(cut["energy"]) == pytest.approx(values(whole["energy"]), rel=1e-6)
    assert cut["job"]["hardware"] == whole["job"]["hardware"]
    for table, keys in {
        "ranks": ["rank", "seconds", "mpi_seconds"],
        "steps": ["seconds", "ranks", "gpus"],
        "sensors": ["id", "source", "counted", "ranks"],
    }.items():
        for one, other in zip(cut[table], whole[table], strict=True):
            assert [one[key] for key in keys] == [pytest.approx(other[key]) for key in keys]
            assert one["joules"]["value"] == pytest.approx(other["joules"]["value"], rel=1e-6, abs=1e-6)
    for one, other in zip(cut["regions"], whole["regions"], strict=True):
        exact = ["path", "calls", "ranks", "unclosed", "unfenced"]
        times = ["seconds", "seconds_min", "seconds_max", "self_seconds"]
        assert [one[key] for key in exact] == [other[key] for key in exact]
        assert [one[key] for key in times] == pytest.approx([other[key] for key in times], abs=1e-6)
