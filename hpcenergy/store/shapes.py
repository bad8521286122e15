"""Checking that what a file held has the types that the model declares. Users edit files with h5py."""

from __future__ import annotations

import dataclasses
import functools
import math
import types
import typing
from typing import Any

_hints = functools.cache(typing.get_type_hints)


@functools.cache
def _parts(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    return typing.get_origin(kind), typing.get_args(kind)


def fits(value: object, kind: Any) -> bool:
    """Tell whether a value is of a type. Unknown keys pass, and so does any array."""
    if kind in (str, bool, types.NoneType):
        return isinstance(value, kind)
    if kind is int:
        return isinstance(value, int) and abs(value) < 2**64
    if kind is float:
        return fits(value, int) or (isinstance(value, float) and math.isfinite(value))
    origin, inner = _parts(kind)
    if origin in (typing.Union, types.UnionType):
        return any(fits(value, choice) for choice in inner)
    if origin is typing.Literal:
        return value in inner
    if origin is list:
        return isinstance(value, list) and all(fits(item, inner[0]) for item in value)
    if origin is tuple:
        return isinstance(value, list | tuple) and len(value) == len(inner) and all(map(fits, value, inner))
    if origin is dict:
        return isinstance(value, dict) and all(fits(item, inner[1]) for item in value.values())
    if typing.is_typeddict(kind):
        return (
            isinstance(value, dict)
            and kind.__required_keys__ <= value.keys()
            and all(fits(value[key], hint) for key, hint in _hints(kind).items() if key in value)
        )
    if dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"):
        return all(fits(getattr(value, key), hint) for key, hint in _hints(kind).items())
    return True
