"""What each of a rank's tracks must declare, and that all of them are stored."""

import numpy as np
import pytest

from hpcenergy.model.recording import EVENT, GPU_CALL, TRACKS, GpuTrace, Rank
from hpcenergy.model.stored import StoredRank
from hpcenergy.store.combine import Combined, InMemory
from hpcenergy.store.job_file import layout
from hpcenergy.store.scratch import Scratch
from hpcenergy.store.spool.format import ROWS, Frame
from hpcenergy.store.spool.workers import LANE_TOTAL, Claim, Family, divide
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
        rank = job.rank(0, 0, 1, gpu_traces=[GpuTrace("GPU-a", (1, 2), [], [])])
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


def test_each_worker_gets_the_rows_of_its_own_lanes_and_gpus():
    rank = Rank(0, 1, 100, gpu_traces=[GpuTrace(gpu, (1, 100), [], []) for gpu in "abc"])
    rank.events = np.array([(10, 1, 0, 0, 0), (11, 2, 1, 0, 0), (12, 3, 2, 0, 0)], EVENT)
    rank.totals = np.array([(20, 0, 0, 0, 0, 0, 0), (21, 1, 5, 0, 0, 0, 1)], LANE_TOTAL)
    rank.gpu_calls = np.zeros(4, GPU_CALL)
    rank.gpu_calls["time_ns"], rank.gpu_calls["track"] = [30, 31, 32, 33], [2, 1, 0, 2]
    claims = [Claim(2, 7, 0, "", True), Claim(2, 8, 1, "", True)]
    divided, positions = divide(Family(StoredRank.of(rank), claims, [7, 8, 7]), Scratch())
    ranks = [one.whole() for one in divided]
    assert positions == {7: 1, 8: 2}
    assert [one.events["time_ns"].tolist() for one in ranks] == [[12], [10], [11]]
    assert [one.totals["time_ns"].tolist() for one in ranks] == [[20], [20], [20, 21]]
    gpus = [[one.gpu_traces[track].gpu for track in one.gpu_calls["track"]] for one in ranks]
    assert gpus == [[], ["c", "a", "c"], ["b"]]
