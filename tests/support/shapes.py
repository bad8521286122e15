"""Checking plain JSON against the TypedDicts that describe it."""

import functools
import types
import typing
from collections.abc import Sequence

from hpcenergy.model.profiles import CpuProfile, Profile
from hpcenergy.model.results.comparison import Comparison, Scaling
from hpcenergy.model.results.doctor import DoctorReport
from hpcenergy.model.results.jobs import Jobs
from hpcenergy.model.results.summary import Summary
from hpcenergy.roofline.result import Rooflines

#: What each command prints as JSON.
RESULTS = {
    "summarize": Summary,
    "compare": Comparison,
    "scaling": Scaling,
    "jobs": Jobs,
    "roofline": Rooflines,
    "doctor": DoctorReport,
    "calibrate": Profile,
    "calibrate --cpu": CpuProfile,
}
_hints = functools.cache(typing.get_type_hints)


def _choices(kind):
    return typing.get_args(kind) if typing.get_origin(kind) in (typing.Union, types.UnionType) else [kind]


def mismatches(value, kind, path=""):
    """Yield a line for each place where the value is not what the type says."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if len(_choices(kind)) > 1:
        yield from min((list(mismatches(value, choice, path)) for choice in inner), key=len)
    elif typing.is_typeddict(kind) and isinstance(value, dict):
        hints = _hints(kind)
        yield from (f"{path}/{key} is missing" for key in kind.__required_keys__ - value.keys())
        for key, item in value.items():
            yield from (
                mismatches(item, hints[key], f"{path}/{key}")
                if key in hints
                else [f"{path}/{key} is unknown"]
            )
    elif origin in (list, dict, Sequence) and isinstance(value, origin):
        for item in value.values() if origin is dict else value:
            yield from mismatches(item, inner[-1], path)
    elif not (
        value in inner if origin is typing.Literal else type(value) in (kind, int if kind is float else kind)
    ):
        yield f"{path} is {value!r:.60}, and not {kind}"


def assert_is(value, kind):
    """Return the value, once it is seen to be of this type."""
    assert list(mismatches(value, kind)) == []
    return value
