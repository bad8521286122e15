"""The calibrations of GPU models and processors, and their files. docs/calibrate.md gives the format."""

from __future__ import annotations

import glob
import json
import os
import re
import sys
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any, Generic, TypeVar, cast

from hpcenergy.errors import Error
from hpcenergy.model.profiles import CpuCurves, CpuProfile, Profile, QuantityFigures, ResponseFigures
from hpcenergy.model.sensor import Sensor
from hpcenergy.system import output_files, site_config

_Profile = TypeVar("_Profile", bound=Mapping[str, object])

#: The names that ``output_files.move_aside`` gives to STEM.json: a number, and for a moment 12 hex digits.
_NUMBERED = re.compile(r"(?P<stem>[a-z0-9-]+)\.([1-9][0-9]*|[0-9a-f]{12})\.json")


def is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e5


class ProfileFiles(Generic[_Profile]):
    """The profiles of one kind of hardware."""

    def __init__(
        self,
        folder: str,
        command: str,
        fault: Callable[[object], str | None],
        name: Callable[[_Profile], str],
    ) -> None:
        """``fault`` says what is wrong with a file's content. Of profiles with one ``name``, one counts."""
        self._folder, self._command, self._fault, self._name = folder, command, fault, name

    @property
    def _user_folder(self) -> str:
        return os.path.join(site_config.user_folder(), self._folder)

    def read(self, path: str) -> _Profile:
        """Read a profile. Raise Error if it is damaged."""
        fault: str | None
        try:
            with open(path, encoding="utf-8-sig") as file:
                profile: _Profile = json.load(file)
            json.dumps(profile, allow_nan=False)  # It goes into job files, which hold strict JSON.
        except OSError as error:
            fault = f"cannot be read: {error.strerror}"
        except (ValueError, RecursionError):
            fault = "is not valid JSON"
        else:
            fault = self._fault(profile)
        if fault:
            raise Error(f"the profile {path} {fault}", f"remove it, and run {self._command} for a new one")
        return profile

    def _file_stem(self, profile: _Profile) -> str:
        """Make the name, without ".json", under which ``save`` keeps a profile."""
        return re.sub(r"[^a-z0-9]+", "-", self._name(profile).lower()).strip("-") or "gpu"

    def _was_set_aside(self, path: str) -> bool:
        """Tell whether a file is an older profile that ``save`` renamed.

        The name alone does not tell, since a user may call a profile rtx.4090.json.
        """
        folder, name = os.path.split(path)
        numbered = _NUMBERED.fullmatch(name)
        if not numbered:
            return False
        try:
            return self._file_stem(self.read(path)) == numbered["stem"]
        except Error:
            # Its model is unknown, so go by the file that replaced it. Or a save has just renamed it again.
            is_replaced = os.path.exists(os.path.join(folder, f"{numbered['stem']}.json"))
            return is_replaced or not os.path.lexists(path)

    def load(self, skip_damaged: bool = False) -> dict[str, _Profile]:
        """Read the installed profiles, by name.

        The user's outrank the installation's, which outrank the machine's.
        """
        found = {}
        for root in ("/etc/hpcenergy", f"{sys.prefix}/etc/hpcenergy", site_config.user_folder()):
            paths = glob.glob(os.path.join(glob.escape(root), self._folder, "*.json"))
            for path in sorted(path for path in paths if not self._was_set_aside(path)):
                try:
                    profile = self.read(path)
                except Error:
                    if not skip_damaged:
                        raise
                else:
                    found[self._name(profile)] = profile
        return found

    def _unwritable(self) -> Error:
        return Error(f"cannot write to {self._user_folder}", "set XDG_CONFIG_HOME to a writable folder")

    def check_writable(self) -> None:
        """Raise Error unless a profile can be saved."""
        try:
            os.makedirs(self._user_folder, exist_ok=True)
            output_files.check_writable(os.path.join(self._user_folder, "trial"))
        except (OSError, Error):
            raise self._unwritable() from None

    def save(self, profile: _Profile) -> tuple[str, str | None]:
        """Save a profile among the user's. Return its path, and the new name of one that it replaced."""
        path = os.path.join(self._user_folder, f"{self._file_stem(profile)}.json")
        try:
            os.makedirs(self._user_folder, exist_ok=True)
            with output_files.draft_of(path) as draft:
                with open(draft, "w") as file:
                    print(json.dumps(profile, indent=2, allow_nan=False), file=file)
                return path, output_files.put_in_place(draft, path)
        except (OSError, Error):
            raise self._unwritable() from None


HEADER: Profile = {"format": "hpcenergy-profile", "format_version": 1}

_RESPONSE = ("delay_ms", "tau_ms", "delay_error_ms", "tau_error_ms")


def _shipped(*response_ms: float, idle_watts: float | None = None) -> Profile:
    power = cast(QuantityFigures, dict(zip(_RESPONSE, response_ms, strict=True)))
    return {"idle_watts": idle_watts, "quantities": {"power": power}}


#: The figures are in the order of _RESPONSE.
#: Measured with driver 580.178.04. Other boards of the same chip may well filter differently.
DEFAULTS = {
    "NVIDIA H100 80GB HBM3": _shipped(3.8, 13.5, 0.4, 1.0, idle_watts=112.0),
    "NVIDIA H200": _shipped(3.9, 14.0, 1.0, 2.0, idle_watts=123.0),
}
#: Takes in the measured GPUs, a delay of up to a whole sample, and a plain mean of about 10 to 70 ms.
PRIOR = _shipped(10.0, 20.0, 10.0, 15.0)


def _header_fault(profile: object, name: str, version: int, kind: str) -> str | None:
    if not isinstance(profile, dict) or profile.get("format") != name:
        return f"is not an hpcenergy {kind}"
    if profile.get("format_version") != version:
        return f"has format version {profile.get('format_version')!r}, which this hpcenergy cannot read"
    return None


def _gpu_fault(profile: Any) -> str | None:
    """Say what is wrong with the parts of a profile that jobs use, or return None."""
    if fault := _header_fault(profile, HEADER["format"], HEADER["format_version"], "profile"):
        return fault
    if not isinstance(profile.get("model"), str):
        return "names no GPU model"
    if profile.get("idle_watts") is not None and not is_amount(profile["idle_watts"]):
        return "has no valid idle_watts"
    if not isinstance(profile.get("quantities"), dict) or not profile["quantities"]:
        return "has no quantities"
    for quantity, figures in profile["quantities"].items():
        for key in (*_RESPONSE, "period_ms", "window_ms"):
            if not isinstance(figures, dict) or not is_amount(figures.get(key)):
                return f"has no valid {key} for {quantity}"
    return None


GPU_FILES = ProfileFiles[Profile](
    "profiles", "hpcenergy calibrate", _gpu_fault, lambda profile: profile["model"]
)


def _response(quantity: str, figures: QuantityFigures) -> ResponseFigures:
    """Take from a profile's figures the response that a job's readings have."""
    response: ResponseFigures = {
        "delay_ms": figures["delay_ms"],
        "tau_ms": figures["tau_ms"],
        "delay_error_ms": figures["delay_error_ms"],
        "tau_error_ms": figures["tau_error_ms"],
    }
    if quantity == "power_instant":
        # The delay was measured to the moment of an update. A job's poll comes up to a period later.
        for key in ("delay_ms", "delay_error_ms"):
            response[key] = round(response[key] + figures["period_ms"] / 2, 2)
    return response


def apply_to_gpu(sensor: Sensor, calibrated: object) -> None:
    """Describe an NVIDIA GPU's sensor by the best profile. ``calibrated`` is a job's copy of the profiles."""
    if (sensor.source, sensor.domain) != ("nvml", "gpu"):
        return
    kind, profile = ("default", DEFAULTS[sensor.name]) if sensor.name in DEFAULTS else ("prior", PRIOR)
    quantities = profile["quantities"]
    if isinstance(calibrated, dict) and not _gpu_fault(calibrated.get(sensor.name)):
        kind, profile = "calibrated", calibrated[sensor.name]
        quantities = quantities | profile["quantities"]
    sensor.details["profile"] = kind
    sensor.details["response"] = {
        name: _response(name, quantities[name]) for name in ("power", "power_instant") if name in quantities
    }
    if profile.get("idle_watts") is not None:
        sensor.details["idle_watts"] = profile["idle_watts"]
    if "power_average" in quantities:
        sensor.average_seconds = quantities["power_average"]["window_ms"] / 1000


FORMAT, FORMAT_VERSION = "hpcenergy-cpu-profile", 1


def _is_curve(curve: object) -> bool:
    lines = [curve.get(key) for key in ("load", "low", "value", "high")] if isinstance(curve, dict) else []
    lists = [line for line in lines if isinstance(line, list) and line and all(map(is_amount, line))]
    if len(lists) < 4 or len(set(map(len, lists))) > 1:
        return False
    loads, *watts = lists
    spans_every_load = (loads[0], loads[-1]) == (0, 1) and all(a < b for a, b in pairwise(loads))
    return spans_every_load and all(0 < low <= value <= high for low, value, high in zip(*watts, strict=True))


def _cpu_fault(profile: Any) -> str | None:
    """Say what is wrong with the parts of a profile that jobs use, or return None."""
    if fault := _header_fault(profile, FORMAT, FORMAT_VERSION, "CPU profile"):
        return fault
    is_valid = {
        "model": isinstance(profile.get("model"), str),
        "date": isinstance(profile.get("date"), str),
        "threads": is_amount(profile.get("threads")),
        "ram_gib": is_amount(profile.get("ram_gib")),
        "package": _is_curve(profile.get("package")),
        "ram": profile.get("ram") is None or _is_curve(profile["ram"]),
    }
    return next((f"has no valid {key}" for key in is_valid if not is_valid[key]), None)


def _name(profile: CpuProfile) -> str:
    """Name a kind of node. A site may have one processor with several sizes of memory."""
    return f"{profile['model']}, {profile['threads']} threads, {profile['ram_gib']:.0f} GiB"


CPU_FILES = ProfileFiles[CpuProfile]("profiles/cpu", "hpcenergy calibrate --cpu", _cpu_fault, _name)


def cpu_curves() -> list[CpuCurves]:
    """Return as much of each sound profile as a sampler needs."""
    return [
        CpuCurves(
            model=one["model"],
            threads=one["threads"],
            ram_gib=one["ram_gib"],
            date=one["date"],
            package=one["package"],
            ram=one.get("ram"),
        )
        for one in CPU_FILES.load(skip_damaged=True).values()
    ]
