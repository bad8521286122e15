"""Job files and spools that someone edited give a result or one line, and never a traceback."""

import json
import os
import random
import shutil

import h5py
import numpy as np
import pytest

import hpcenergy
from hpcenergy.cli import main
from hpcenergy.store.spool.format import Frame
from support.jobs import ROOT
from support.spools import file_of, frames_of
from support.synthetic import Recording, counter, cpu, gpu, steady

SEEDS = int(os.environ.get("HPCENERGY_TEST_SEEDS", "40"))
ODD_VALUES = [None, "text", "", [], {}, ["text"], [[1]], {"a": 1}, -1, 0, 7, 1.5, 10**30, 1e300, True]


@pytest.fixture
def job(tmp_path):
    recording = Recording(work=1e6, label="mine")
    ranks = [recording.rank(n, 0, 10, [("solve", 1, 9), ("solve/flux", 2, 5)]) for n in range(2)]
    recording.node(ranks, [cpu(energy=counter(100, 10, 0.1)), gpu("GPU-a", power=steady(200, 10, 0.02))])
    return recording.write(tmp_path / "job.h5")


def replace(file, name, rows):
    attributes = dict(file[name].attrs)
    del file[name]
    file.create_dataset(name, data=rows).attrs.update(attributes)


def edit_json(file, name, change):
    replace(file, name, np.array([json.dumps(change(json.loads(file[name][0]))).encode()]))


def set_cell(file, name, column, row, value):
    rows = file[name][:]
    if isinstance(value, bytes):
        rows = rows.astype(
            [
                (n, f"S{max(len(value), rows.dtype[n].itemsize)}" if n == column else rows.dtype[n])
                for n in rows.dtype.names
            ]
        )
    rows[column][row] = np.array(value).astype(rows.dtype[column])
    replace(file, name, rows)


def declare_rows(file, name):
    kind = file[name].dtype
    del file[name]
    file.create_dataset(name, (10**10,), kind, chunks=(1024,))


def assert_result_or_one_line(capsys, *words):
    status = main.run([*map(str, words)])
    said = capsys.readouterr().err
    assert status == 0 or (status, said.count("\n")) == (2, 1), said
    return said if status else None


@pytest.mark.parametrize(
    "edit",
    [
        lambda file: edit_json(file, "job", list),
        lambda file: edit_json(file, "job", lambda job: job | {"work": "many"}),
        lambda file: set_cell(file, "events", "region", 1, 999),
        lambda file: set_cell(file, "regions", "parent", 1, 999),
        lambda file: set_cell(file, "ranks", "event_count", 0, 10**10),
        lambda file: set_cell(file, "ranks", "begin_ns", 0, 1),
        lambda file: declare_rows(file, "ranks"),
    ],
    ids=["job is a list", "work is text", "region", "parent", "events", "time", "declared rows"],
)
def test_an_edit_that_breaks_the_layout_gets_one_line(job, capsys, edit):
    with h5py.File(job, "r+") as file:
        edit(file)
    assert "was edited" in assert_result_or_one_line(capsys, "summarize", job, "--scope", "node")


def test_an_edited_summary_is_made_again(job):
    before = hpcenergy.load(job).summary()
    with h5py.File(job, "r+") as file:
        edit_json(file, "summary", lambda summary: {"schema": 1})
    assert hpcenergy.load(job).summary() == before


def test_an_edited_label_shows(job):
    with h5py.File(job, "r+") as file:
        edit_json(file, "job", lambda job: job | {"label": "better"})
    assert hpcenergy.load(job).summary()["job"]["label"] == "better"


def spoiled(value, chance):
    """The same JSON, with one value somewhere in it replaced or taken out."""
    if not value or not isinstance(value, dict | list) or chance.random() < 0.1:
        return chance.choice(ODD_VALUES)
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if chance.random() < 0.2:
        del value[key]
    else:
        value[key] = spoiled(value[key], chance)
    return value


def mutate(file, chance):
    names = []
    file.visititems(
        lambda name, item: (
            names.append(name)
            if getattr(item, "size", 0) and hasattr(item, "dtype") and item.dtype.names
            else None
        )
    )
    name = chance.choice([*names, "job", "job", "sensors", "ranks"])
    if name == "job":
        edit_json(file, name, lambda job: spoiled(job, chance))
        return
    rows = file[name][:]
    columns = [*rows.dtype.names, *(3 * ["details"] if "details" in rows.dtype.names else [])]
    column, row = chance.choice(columns), chance.randrange(len(rows))
    if column in ("details", "tracks"):
        value = json.dumps(spoiled(json.loads(rows[column][row]), chance)).encode()
    else:
        value = b"text" if rows.dtype[column].kind == "S" else chance.choice([-1, 0, 1, 200, 2**31, 2**62])
    set_cell(file, name, column, row, value)


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("name", ["job-v1.h5", "h100-kernels/graph.h5"])
def test_a_seeded_edit_gives_a_result_or_one_line(tmp_path, capsys, name, seed):
    path = shutil.copy(ROOT / "tests/data" / name, tmp_path / "job.h5")
    with h5py.File(path, "r+") as file:
        mutate(file, random.Random(seed))
    for form in ("table", "json"):
        assert_result_or_one_line(capsys, "summarize", path, "--format", form)


def mutate_spool(spool, chance):
    """The checksums stay right, so that the change reaches the analysis."""
    path = chance.choice([*spool.glob("*.json"), *[*spool.glob("*.rec")] * 10])
    if path.suffix == ".json":
        path.write_text(json.dumps(spoiled(json.loads(path.read_text()), chance)))
        return
    data = path.read_bytes()
    frames = frames_of(data)
    frame, how = chance.choice(frames), chance.random()
    if how < 0.1:
        frames.remove(frame)
    elif how < 0.2:
        frames.insert(chance.randrange(len(frames)), frame)
    elif frame[0] == Frame.RECORD:
        frame[1] = spoiled(frame[1], chance)
    elif how < 0.3:
        frame[1] = frame[1][: chance.randrange(len(frame[1]) + 1)]
    elif frame[1]:
        at, noise = (
            chance.randrange(len(frame[1])),
            chance.choice([bytes(8), b"\xff" * 8, chance.randbytes(1)]),
        )
        frame[1] = (frame[1][:at] + noise + frame[1][at + len(noise) :])[: len(frame[1])]
    path.write_bytes(file_of(frames, data[16]))


@pytest.mark.parametrize("name", ["spool-v1", "spool-v2"])
@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_seeded_edit_of_a_spool_gives_a_result_or_one_line(tmp_path, capsys, name, seed):
    spool = shutil.copytree(ROOT / "tests/data" / name, tmp_path / "spool")
    mutate_spool(spool, random.Random(seed))
    for path in spool.iterdir():
        os.utime(path, (0, 0))  # Nobody waits for its sampler.
    assert_result_or_one_line(capsys, "summarize", spool, "--format", "json")
    if main.run(["merge", "-q", str(spool), "-o", str(tmp_path / "job.h5")]):
        assert (capsys.readouterr().err.count("\n"), spool.exists()) == (1, True)
    else:
        capsys.readouterr()
        assert not assert_result_or_one_line(capsys, "summarize", tmp_path / "job.h5", "--scope", "node")
