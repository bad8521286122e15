"""What is known of each GPU model's power sensor. docs/calibrate.md gives the format."""

from __future__ import annotations

import glob
import json
import os
import re
import sys
from typing import TYPE_CHECKING, Any

from hpcenergy.errors import Error
from hpcenergy.model.profile import Profile, QuantityFigures, ResponseFigures
from hpcenergy.system import output_files, site_config

if TYPE_CHECKING:
    from hpcenergy.model.sensor import Sensor


HEADER: Profile = {"format": "hpcenergy-profile", "format_version": 1}

_RESPONSE = ("delay_ms", "tau_ms", "delay_error_ms", "tau_error_ms")
#: The names that ``output_files.move_aside`` gives to STEM.json: a number, and for a moment 12 hex digits.
_NUMBERED = re.compile(r"(?P<stem>[a-z0-9-]+)\.([1-9][0-9]*|[0-9a-f]{12})\.json")


def _shipped(
    delay_ms: float,
    tau_ms: float,
    delay_error_ms: float,
    tau_error_ms: float,
    idle_watts: float | None = None,
) -> Profile:
    power = QuantityFigures(
        delay_ms=delay_ms, tau_ms=tau_ms, delay_error_ms=delay_error_ms, tau_error_ms=tau_error_ms
    )
    return {"idle_watts": idle_watts, "quantities": {"power": power}}


#: Measured with driver 580.178.04. Other boards of the same chip may well filter differently.
DEFAULTS = {
    "NVIDIA H100 80GB HBM3": _shipped(3.8, 13.5, 0.4, 1.0, idle_watts=112.0),
    "NVIDIA H200": _shipped(3.9, 14.0, 1.0, 2.0, idle_watts=123.0),
}
#: Takes in the measured GPUs, a delay of up to a whole sample, and a plain mean of about 10 to 70 ms.
PRIOR = _shipped(10.0, 20.0, 10.0, 15.0)


def _user_folder() -> str:
    return os.path.join(site_config.user_folder(), "profiles")


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e5


def _fault(profile: object) -> str | None:
    """Say what is wrong with the parts of a profile that jobs use, or return None."""
    if not isinstance(profile, dict) or profile.get("format") != HEADER["format"]:
        return "is no hpcenergy profile"
    if profile.get("format_version") != HEADER["format_version"]:
        return f"has format version {profile.get('format_version')}, which this hpcenergy cannot read"
    if not isinstance(profile.get("model"), str):
        return "names no GPU model"
    if profile.get("idle_watts") is not None and not _is_amount(profile["idle_watts"]):
        return "has no valid idle_watts"
    if not isinstance(profile.get("quantities"), dict) or not profile["quantities"]:
        return "has no quantities"
    for quantity, figures in profile["quantities"].items():
        for key in (*_RESPONSE, "period_ms", "window_ms"):
            if not isinstance(figures, dict) or not _is_amount(figures.get(key)):
                return f"has no valid {key} for {quantity}"
    return None


def read(path: str) -> Profile:
    """Read a profile. Raise Error if it is damaged."""
    fault: str | None
    try:
        with open(path, encoding="utf-8-sig") as file:
            profile: Profile = json.load(file)
        json.dumps(profile, allow_nan=False)  # It goes whole into job files, which hold strict JSON.
    except OSError as error:
        fault = f"cannot be read: {error.strerror}"
    except (ValueError, RecursionError):
        fault = "is not valid JSON"
    else:
        fault = _fault(profile)
    if fault:
        raise Error(f"the profile {path} {fault}; remove it, and run hpcenergy calibrate for a new one")
    return profile


def _file_stem(profile: Profile) -> str:
    """Make the name, without ".json", under which ``save`` keeps the profile of this model."""
    return re.sub(r"[^a-z0-9]+", "-", profile["model"].lower()).strip("-") or "gpu"


def _was_set_aside(path: str) -> bool:
    """Tell whether a file is an older profile that ``save`` renamed.

    The name alone does not tell, since a user may call a profile rtx.4090.json.
    """
    folder, name = os.path.split(path)
    numbered = _NUMBERED.fullmatch(name)
    if not numbered:
        return False
    try:
        return _file_stem(read(path)) == numbered["stem"]
    except Error:
        # Its model is unknown, so go by the file that replaced it. Or a save has just renamed it again.
        return os.path.exists(os.path.join(folder, f"{numbered['stem']}.json")) or not os.path.lexists(path)


def load(skip_damaged: bool = False) -> dict[str, Profile]:
    """Read the installed profiles, by GPU model.

    The user's outrank the installation's, which outrank the machine's.
    """
    found = {}
    for folder in ("/etc/hpcenergy/profiles", f"{sys.prefix}/etc/hpcenergy/profiles", _user_folder()):
        paths = glob.glob(os.path.join(glob.escape(folder), "*.json"))
        for path in sorted(path for path in paths if not _was_set_aside(path)):
            try:
                profile = read(path)
            except Error:
                if not skip_damaged:
                    raise
            else:
                found[profile["model"]] = profile
    return found


def _unwritable() -> Error:
    return Error(f"cannot write to {_user_folder()}; set XDG_CONFIG_HOME to a writable folder")


def check_writable() -> None:
    """Raise Error unless a profile can be saved."""
    try:
        os.makedirs(_user_folder(), exist_ok=True)
        output_files.check_writable(os.path.join(_user_folder(), "trial"))
    except (OSError, Error):
        raise _unwritable() from None


def save(profile: Profile) -> tuple[str, str | None]:
    """Save a profile among the user's. Return its path, and the new name of an older one that it replaced."""
    path = os.path.join(_user_folder(), f"{_file_stem(profile)}.json")
    try:
        os.makedirs(_user_folder(), exist_ok=True)
        with output_files.draft_of(path) as draft:
            with open(draft, "w") as file:
                print(json.dumps(profile, indent=2, allow_nan=False), file=file)
            return path, output_files.put_in_place(draft, path)
    except (OSError, Error):
        raise _unwritable() from None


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


def apply(sensor: Sensor, calibrated: object) -> None:
    """Describe an NVIDIA GPU's sensor by the best profile. ``calibrated`` is what a job kept of ``load``."""
    if (sensor.source, sensor.domain) != ("nvml", "gpu"):
        return
    kind, profile = ("default", DEFAULTS[sensor.name]) if sensor.name in DEFAULTS else ("prior", PRIOR)
    quantities = profile["quantities"]
    if isinstance(calibrated, dict) and not _fault(calibrated.get(sensor.name)):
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
