"""Cut, damaged and foreign files give what they still hold, or one clear line."""

import functools
import io
import json
import os
import pickle
import random
import shutil
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

import hpcenergy
from hpcenergy.api.merge import write_job
from hpcenergy.cli.main import run
from hpcenergy.model.recording import RegionTree
from hpcenergy.store.job_file import layout
from hpcenergy.store.scratch import Scratch
from hpcenergy.store.spool import parser
from hpcenergy.store.spool.format import FRAME, MAGIC, VERSION, Frame
from hpcenergy.store.spool.reader import assemble
from support.cuda import FakeCuda
from support.hardware import FakeGpu
from support.jobs import Shell, assert_adds_up, calls
from support.synthetic import gpu, one_rank, steady

PROGRAM = """
import time, hpcenergy
for step in range(12):
    with hpcenergy.region("step"), hpcenergy.region("flux"):
        time.sleep(0.1)
"""
CALLS = {"step": 12, "step/flux": 12}


@functools.lru_cache(1)
def contents(records, *payloads):
    """The records, the clock, the last status and the columns. Many cuts in a row give the same."""
    rows = {
        kind: np.frombuffer(data, dtype)
        for (kind, dtype), data in zip(parser.DTYPES.items(), payloads, strict=True)
    }
    clock_ns = rows.pop(Frame.CLOCK)["time_ns"].max(initial=0)
    statuses = [row.tobytes() for row in rows.pop(Frame.STATUS)[-1:]]
    columns = {}
    for kind, own in rows.items():
        owners = own["series" if kind == Frame.READINGS else "rank"]
        columns |= {(kind, n): own[owners == n].tobytes() for n in set(owners.tolist())}
    return (
        [one for one in map(json.loads, records) if one["type"] != "other_work"],
        clock_ns,
        statuses,
        columns,
    )


class Original:
    """A real spool, with events, totals and GPU rows from two ticks or more, and its job file."""

    def __init__(self, folder):
        shell = Shell(folder)
        program = FakeCuda(shell, [FakeGpu()]).program(f"gpu.start(); gpu.launch('fill'){PROGRAM}")
        options = "--no-merge", "--spool", "spool", "--max-events", 24, "--gpus", "all", "--kernels"
        shell.hpcenergy(*options, "run", "--", *program)
        shell.hpcenergy("merge", "spool", "--keep-spool")
        (self.file,) = folder.glob("spool/**/*.rec")
        self.data = self.file.read_bytes()
        self.job_file = (folder / "job.h5").read_bytes()

        #: (start, end, type), found without the code under test.
        self.frames = []
        start = len(MAGIC) + 1
        while start < len(self.data):
            length, _, kind = FRAME.unpack_from(self.data, start)
            self.frames.append((start, start + FRAME.size + length, kind))
            start += FRAME.size + length
        assert {kind for _, _, kind in self.frames} == set(Frame) - {Frame.EDGES}

    def frame_start(self, position):
        return max((start for start, _, _ in self.frames if start <= position), default=0)

    def whole_before(self, cut):
        """The payloads by type, less the record or the row that is cut."""
        payloads = {kind: [] for kind in (Frame.RECORD, *parser.DTYPES)}
        for start, end, kind in self.frames:
            if start < cut and kind in payloads and (end <= cut or kind != Frame.RECORD):
                payloads[kind].append(self.data[start + FRAME.size : min(end, cut)])
        whole = [tuple(payloads[Frame.RECORD])]
        for kind, dtype in parser.DTYPES.items():
            data = b"".join(payloads[kind])
            whole.append(data[: len(data) - len(data) % dtype.itemsize])
        return whole

    def assert_holds_all_before(self, cut, file):
        statuses = [row.tobytes() for row in file.statuses.values()]
        columns = {key: column.whole().tobytes() for key, column in file.columns.items()}
        assert (file.records, file.clock_ns, statuses, columns) == contents(*self.whole_before(cut)), cut

    def spool_with(self, data, folder):
        spool = shutil.copytree(self.file.parent, folder / "spool", dirs_exist_ok=True)
        (spool / self.file.name).write_bytes(data)
        # An old file is not waited for.
        os.utime(spool / self.file.name, (0, 0))
        return spool


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return Original(tmp_path_factory.mktemp("original"))


@pytest.fixture
def command(capsys):
    """The command line in this process, which is quick enough for hundreds of files."""

    def command(*words):
        status = run([str(word) for word in words])
        return status, *capsys.readouterr()

    return command


def flipped(data, position, mask):
    return data[:position] + bytes([data[position] ^ mask]) + data[position + 1 :]


def parse(data, name):
    return parser.parse(io.BytesIO(data), name, Scratch())


def rows_of(file, frame):
    return sum(len(column) for (kind, _), column in file.columns.items() if kind == frame)


def zeroed(data, begin, end):
    return data[:begin] + bytes(len(data[begin:end])) + data[end:]


def merged(command, spool):
    """The summary, and what the merge said."""
    output = spool.parent / "merged.h5"
    status, _, said = command("merge", spool, "-o", output)
    assert status == 0, said
    assert command("summarize", output)[0] == 0
    summary = hpcenergy.load(output).summary()
    output.unlink()
    return summary, said


def test_a_spool_cut_at_any_byte_yields_everything_before_the_cut(original):
    assembled = None
    for cut in range(len(original.data) + 1):
        file = parse(original.data[:cut], "cut")
        original.assert_holds_all_before(cut, file)
        assert (file.damaged, file.ended) == (False, cut == len(original.data))
        # Most cuts fall inside a row or a record, and so give the same as the one before.
        columns = {key: column.whole().tobytes() for key, column in file.columns.items()}
        parsed = pickle.dumps(vars(file) | {"columns": columns})
        if parsed == assembled:
            continue
        assembled = parsed
        events, readings = rows_of(file, Frame.EVENTS), rows_of(file, Frame.READINGS)
        node = assemble("host", [file], RegionTree(), Scratch()).whole()
        assert sum(len(rank.events) for rank in node.ranks) == events
        assert sum(len(trace.values) for s in node.sensors for trace in s.traces.values()) == readings


def test_a_cut_spool_merges_as_incomplete_and_a_later_cut_never_has_fewer_calls(original, command, tmp_path):
    chance, size = random.Random(1), len(original.data)
    inside_each_frame = (chance.randrange(start, end) for start, end, _ in original.frames)
    # That is where a sampler stops when Slurm kills it after a job that ended well.
    between_ticks = {end for _, end, kind in original.frames if kind == Frame.CLOCK}
    cuts = {0, len(MAGIC), size - 1, size, *inside_each_frame, *chance.sample(range(size), 10)}
    before = {}
    for cut in sorted(cuts - between_ticks):
        summary, _ = merged(command, original.spool_with(original.data[:cut], tmp_path))
        assert summary["job"]["complete"] == (cut == size), cut
        assert all(calls(summary)[path] >= count for path, count in before.items()), cut
        before = calls(summary)
        if summary["energy"]["total"]:
            assert_adds_up(summary)
    assert before == CALLS


def test_a_flipped_byte_costs_only_its_frame_and_those_after(original):
    chance = random.Random(2)
    last_frame = original.frames[-1][0]
    for position in (*range(len(MAGIC)), *range(len(MAGIC) + 1, last_frame)):
        file = parse(flipped(original.data, position, chance.randrange(1, 256)), "flipped")
        original.assert_holds_all_before(original.frame_start(position), file)
        assert (file.damaged, file.ended) == (True, False), position


def test_a_flipped_length_in_a_killed_samplers_file_is_damage_and_not_a_cut(original):
    frames = original.frames[:-1]
    for start, _, _ in frames[:-1]:
        file = parse(flipped(original.data[: frames[-1][1]], start + 2, 0x10), "flipped")
        original.assert_holds_all_before(start, file)
        assert file.damaged, start


def test_a_tail_of_zeros_costs_only_the_frames_that_it_changes(original):
    data = original.data
    for begin in range(len(MAGIC) + 1, len(data)):
        file = parse(zeroed(data, begin, len(data)), "zeroed")
        first_change = len(data) - len(data[begin:].lstrip(b"\0"))
        original.assert_holds_all_before(original.frame_start(first_change), file)
        assert (file.damaged, file.ended) == (True, False), begin


@pytest.mark.parametrize("damage", ["flip", "zeros"])
def test_a_damaged_spool_is_merged_up_to_the_damage_and_kept(original, command, tmp_path, damage):
    data = original.data
    for start, end, _ in random.Random(3).sample(original.frames[:-1], 5):
        broken = flipped(data, end - 1, 0x10) if damage == "flip" else zeroed(data, start, len(data))
        # Inside the frame, since a file that stops between two ticks may lack only its last reading.
        expected, _ = merged(command, original.spool_with(data[: start + 1], tmp_path))
        spool = original.spool_with(broken, tmp_path)
        summary, said = merged(command, spool)
        assert summary == expected
        assert "is damaged" in said
        assert (spool / original.file.name).read_bytes() == broken


@pytest.mark.parametrize("verb", ["merge", "summarize"])
def test_a_newer_spool_is_refused_and_kept(original, shell, verb):
    newer = MAGIC + bytes([VERSION + 1]) + original.data[len(MAGIC) + 1 :]
    spool = original.spool_with(newer, shell.folder)
    words = ["-o", "new.h5"] if verb == "merge" else []
    assert "newer hpcenergy; upgrade" in shell.refused(verb, spool, *words)
    assert (spool / original.file.name).read_bytes() == newer
    assert os.listdir(shell.folder) == ["spool"]


def answer(command, path, scope):
    """The JSON, or None after one clear line."""
    status, printed, said = command("summarize", path, "--format", "json", "--scope", scope)
    if status == 0:
        return printed
    assert (status, printed, said.count("\n")) == (2, "", 1), said
    assert said.startswith(f"hpcenergy: {path} ")
    return None


@pytest.mark.parametrize("scope", ["job", "node"])
def test_a_damaged_job_file_gives_the_right_answer_or_one_line(original, command, tmp_path, scope):
    data, path, chance = original.job_file, tmp_path / "job.h5", random.Random(4)
    path.write_bytes(data)
    right = answer(command, path, scope)
    assert calls(json.loads(right)) == CALLS

    for cut in (0, 7, 8, 47, len(data) - 1, *chance.sample(range(len(data)), 10)):
        path.write_bytes(data[:cut])
        assert answer(command, path, scope) is None, cut

    # Much of a small file is padding, so aim at the bytes that hold something.
    answers = set()
    for position in chance.sample(np.flatnonzero(np.frombuffer(data, np.uint8)).tolist(), 30):
        for broken in (
            flipped(data, position, 1 << chance.randrange(8)),
            zeroed(data, position, position + 512),
        ):
            path.write_bytes(broken)
            answers.add(answer(command, path, scope))
            assert answers <= {right, None}, position
    assert None in answers


@pytest.mark.parametrize("name", ["events", "samples/power/time_ns", "samples/power/value"])
def test_a_lost_block_in_an_uncompressed_file_is_noticed(command, tmp_path, name):
    """Zeros have a Fletcher checksum of zero, so HDF5 itself accepts them."""
    recording = one_rank(10, gpu(power=steady(300, 10)), calls=[("solve", 1, 9)])
    path = tmp_path / "job.h5"
    write_job(str(path), recording.job, recording.regions, recording.nodes)
    with h5py.File(path, "r+") as file:
        # As the first release stored a large job.
        file.create_dataset(name, data=file.pop(name)[:], fletcher32=True)
        chunk = file[name].id.get_chunk_info(0)
    right = answer(command, path, "node")
    path.write_bytes(zeroed(path.read_bytes(), chunk.byte_offset, chunk.byte_offset + chunk.size))
    assert right
    assert answer(command, path, "node") is None


@pytest.mark.parametrize(
    ("attributes", "complaint"),
    [
        ({}, "not an hpcenergy job"),
        ({"format": [1, 2]}, "not an hpcenergy job"),
        ({"format": np.bytes_("openPMD")}, "not an hpcenergy job"),
        ({"format": np.bytes_(layout.FORMAT)}, "damaged"),
        ({"format": np.bytes_(layout.FORMAT), "format_version": layout.VERSION}, "damaged"),
        ({"format": np.bytes_(layout.FORMAT), "format_version": layout.VERSION + 1}, "newer hpcenergy"),
    ],
)
def test_a_foreign_or_newer_hdf5_file_gets_one_line(shell, attributes, complaint):
    with h5py.File(shell.folder / "other.h5", "w") as file:
        file["job"] = [1.0]
        file.attrs.update(attributes)
    assert complaint in shell.refused("summarize", "other.h5")


def test_an_empty_file_gets_one_line(shell):
    Path(shell.folder, "job.h5").touch()
    assert "not an hpcenergy job file" in shell.refused("summarize", "job.h5")


@pytest.mark.parametrize(("number", "locking"), [(524, None), (38, None), (37, None), (38, "TRUE")])
def test_recording_and_reading_need_no_locks_on_the_outputs_file_system(shell, number, locking):
    library = shell.compile("no_locks.c", "-shared", "-fPIC")
    shell.env |= {"LD_PRELOAD": library, "NO_LOCKS_IN": shell.folder.resolve(), "NO_LOCKS_ERRNO": number}
    shell.env |= {"HDF5_USE_FILE_LOCKING": locking} if locking else {}
    shell.hpcenergy("run", "--", sys.executable, "-c", PROGRAM.replace("0.1", "0"))
    assert calls(shell.summary("job.h5", "--scope", "node")) == CALLS
    if locking:
        plain = shell.run(sys.executable, "-c", "import h5py; h5py.File('job.h5')", status=1)
        assert f"errno = {number}" in plain.stderr
