"""What each of a rank's tracks must declare, and that all of them are stored."""

import numpy as np
import pytest

from hpcenergy.model.recording import TRACKS, GpuTrack, Rank
from hpcenergy.store.combine import Combined, InMemory
from hpcenergy.store.job_file import layout
from hpcenergy.store.spool.format import ROWS, Frame
from support.synthetic import Recording

each_track = pytest.mark.parametrize("track", TRACKS, ids=lambda track: track.name)


@each_track
def test_a_track_has_its_field_its_frame_and_its_index(track):
    assert getattr(Rank(0, 1, 2), track.name).dtype == track.dtype
    assert {"path" if name == "region" else name for name in track.dtype.names} | {"rank"} <= {
        *ROWS[Frame[track.frame]]
    }
    assert {*track.region_columns, *track.time_columns} <= {*track.dtype.names}
    assert {*track.index_columns} <= {*layout.TABLES[track.table]}


@each_track
def test_rows_keep_their_regions_when_two_files_are_one_job(track):
    inputs = []
    for name in ("first", "second"):
        job = Recording()
        rank = job.rank(0, 0, 1, gpu_tracks=[GpuTrack("GPU-a", (1, 2), [], [])])
        rows = np.zeros(3, track.dtype)
        for column in track.region_columns:
            rows[column] = job.regions.add(0, f"{name} {column}", "region")
        setattr(rank, track.name, rows)
        inputs.append(InMemory(name, job.job, job.regions, job.node([rank], []).nodes))
    both = Combined(inputs)
    node = both.stored("n1")
    for name, rank in zip(("first", "second"), node.ranks, strict=True):
        for column in track.region_columns:
            found = [both.regions.names[region] for region in rank.columns[track.name].whole()[column]]
            assert found == [f"{name} {column}"] * 3
