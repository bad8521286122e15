import pickle

from hpcenergy.errors import Error
from hpcenergy.model.facts import read_facts, read_notes, stored_facts, stored_notes


def test_facts_get_their_types_and_are_stored_as_they_were():
    stored = {"size": "4", "has_steps": "1", "trouble": "no program; name one; or not", "newer": "7"}
    facts = read_facts(stored)
    assert facts == {
        "size": 4,
        "has_steps": True,
        "trouble": "no program",
        "trouble_advice": "name one; or not",
        "newer": "7",
    }
    assert stored_facts(facts) == stored


def test_notes_get_their_types_and_are_stored_as_they_were():
    stored = {"mpi_size": ["2", "4"], "CUDA_VISIBLE_DEVICES": ["0"]}
    assert read_notes(stored) == {"mpi_size": [2, 4], "CUDA_VISIBLE_DEVICES": ["0"]}
    assert stored_notes(read_notes(stored)) == stored


def test_a_number_that_is_none_is_dropped():
    assert read_facts({"size": "many", "LOCAL_RANK": "-1"}) == {}
    assert read_notes({"mpi_begin_ns": ["", "9" * 30, "5"]}) == {"mpi_begin_ns": [5]}


def test_an_error_keeps_its_cause_and_advice_apart_between_processes():
    error = pickle.loads(pickle.dumps(Error("cannot read a; b.h5", "check the name")))
    assert (error.cause, str(error)) == ("cannot read a; b.h5", "cannot read a; b.h5; check the name")
    assert str(Error("no advice")) == "no advice"
