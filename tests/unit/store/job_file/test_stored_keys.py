"""What a later release may add to a job file or a spool does not stop this one from reading it."""

import json
import shutil
from inspect import signature

import h5py
import numpy as np
import pytest
from numpy.lib import recfunctions

import hpcenergy
from hpcenergy.model.recording import GpuTrace, Replay
from hpcenergy.model.sensor import Gpu, Problem, Sensor
from hpcenergy.store.spool.format import FRAME, MAGIC, Frame
from hpcenergy.store.spool.writer import frame_bytes, record_bytes
from support.jobs import ROOT

DATA = ROOT / "tests/data"


def with_new_keys(stored):
    """Adds a key to an object, and to each of its sensors, GPUs and problems."""
    for inner in [*(stored.get("gpus") or []), *stored.get("problems", []), stored.get("sensor")]:
        if isinstance(inner, dict):
            inner["later"] = 1
    return stored | {"later": 1}


def replace_table(file, name, change):
    table = change(file[name][:])
    del file[name]
    file[name] = table


def with_new_details(table):
    details = np.array([json.dumps(with_new_keys(json.loads(text))).encode() for text in table["details"]])
    rest = recfunctions.drop_fields(table, "details", usemask=False)
    return recfunctions.append_fields(rest, "details", details, usemask=False)


def with_new_column(table):
    return recfunctions.append_fields(table, "later", np.ones(len(table)), usemask=False)


@pytest.mark.parametrize(
    ("name", "change"),
    [(name, with_new_details) for name in ("sensors", "ranks", "nodes")]
    + [
        (name, with_new_column)
        for name in ("sensors", "ranks", "nodes", "regions", "events", "samples/power/index")
    ],
)
def test_a_job_file_with_an_unknown_field_opens_whole(tmp_path, name, change):
    path = shutil.copy(DATA / "job-v1.h5", tmp_path)
    with h5py.File(path, "r+") as file:
        replace_table(file, name, change)
    assert hpcenergy.load(path).summary() == hpcenergy.load(DATA / "job-v1.h5").summary()


def test_a_spool_with_unknown_fields_opens_whole(tmp_path):
    [path] = shutil.copytree(DATA / "spool-v1", tmp_path / "spool").glob("*.rec")
    data, offset = path.read_bytes(), len(MAGIC) + 1
    pieces = [data[:offset]]
    while offset < len(data):
        length, _, frame = FRAME.unpack_from(data, offset)
        offset += FRAME.size + length
        payload = data[offset - length : offset]
        is_record = frame == Frame.RECORD
        pieces.append(
            record_bytes(with_new_keys(json.loads(payload))) if is_record else frame_bytes(frame, payload)
        )
    path.write_bytes(b"".join(pieces))
    assert hpcenergy.load(path.parent).summary() == hpcenergy.load(DATA / "spool-v1").summary()


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        (Sensor, "id domain source covers name period_seconds average_seconds wrap_joules"),
        (Sensor, "counts_from_open limit_watts model details"),
        (Gpu, "id runtime aliases"),
        (Problem, "source domain reason fix"),
        (Replay, "gpu symbol label blocks call_ns begin_ns end_ns outcome stretches"),
        (GpuTrace, "gpu life windows lost"),
    ],
)
def test_no_field_is_renamed_that_stored_files_have_as_a_key(kind, keys):
    assert set(keys.split()) <= signature(kind).parameters.keys()
