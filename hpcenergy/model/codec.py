"""The stored form of the model's classes, which spools and job files share.

The keys here are part of the file formats, so a class's fields can be renamed freely and these
cannot. Decoding passes over keys that it does not know, which a later release may have added.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hpcenergy.model.sensor import Gpu, Problem, Sensor

#: A JSON object that is on its way to or from a file.
Stored = dict[str, Any]

#: The stored key of each field of ``Sensor``.
_SENSOR_KEYS = {
    "id": "id",
    "domain": "domain",
    "source": "source",
    "covers": "covers",
    "name": "name",
    "period_seconds": "period_seconds",
    "average_seconds": "average_seconds",
    "wrap_joules": "wrap_joules",
    "counts_from_open": "counts_from_open",
    "limit_watts": "limit_watts",
    "model": "model",
    "details": "details",
}


def encode_sensor(sensor: Sensor) -> Stored:
    return {key: getattr(sensor, field) for field, key in _SENSOR_KEYS.items()}


def decode_sensor(stored: Mapping[str, Any]) -> Sensor:
    return Sensor(**{field: stored[key] for field, key in _SENSOR_KEYS.items() if key in stored})


def encode_gpu(gpu: Gpu) -> Stored:
    return {"id": gpu.id, "runtime": gpu.runtime, "aliases": gpu.aliases}


def decode_gpu(stored: Mapping[str, Any]) -> Gpu:
    return Gpu(stored["id"], stored["runtime"], stored["aliases"])


def encode_problem(problem: Problem) -> Stored:
    return {"source": problem.source, "domain": problem.domain, "reason": problem.reason, "fix": problem.fix}


def decode_problem(stored: Mapping[str, Any]) -> Problem:
    return Problem(stored["source"], stored["domain"], stored["reason"], stored.get("fix", ""))
