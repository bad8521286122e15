"""The types of results say what the results hold, to people and to a type checker."""

import ast
import json

import pytest

from hpcenergy.model.metadata import JobMetadata
from hpcenergy.model.results.figure import Figure
from hpcenergy.store.job_file.reader import JobFile
from support.jobs import ROOT
from support.shapes import RESULTS, assert_is, mismatches

MODEL = ROOT / "hpcenergy/model"


@pytest.mark.parametrize(
    "path",
    [*MODEL.glob("results/*.py"), MODEL / "metadata.py", *MODEL.glob("*profile.py")],
    ids=lambda path: path.name,
)
def test_every_field_is_documented(path):
    lines = path.read_text().splitlines()
    classes = [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.ClassDef)]
    fields = [field for one in classes for field in one.body if isinstance(field, ast.AnnAssign)]
    assert [
        field.target.id for field in fields if not lines[field.lineno - 2].lstrip().startswith("#:")
    ] == []


def test_a_released_profile_is_of_its_type():
    assert_is(json.loads((ROOT / "tests/data/profile-v1.json").read_text()), RESULTS["calibrate"])


def test_a_recorded_jobs_metadata_is_of_its_type():
    assert_is(JobFile(str(ROOT / "tests/data/job-v1.h5")).metadata, JobMetadata)


def test_the_check_sees_a_missing_key_an_unknown_one_and_a_wrong_value():
    assert len(list(mismatches({"value": 1.0, "low": "0", "basis": "guessed", "more": 1}, Figure))) == 4
