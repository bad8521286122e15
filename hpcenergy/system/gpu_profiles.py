"""What is known of each GPU model's power sensor. docs/calibrate.md gives the format."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hpcenergy.model.profile import Profile, QuantityFigures, ResponseFigures
from hpcenergy.system.profile_files import ProfileFiles, is_amount

if TYPE_CHECKING:
    from hpcenergy.model.sensor import Sensor


HEADER: Profile = {"format": "hpcenergy-profile", "format_version": 1}

_RESPONSE = ("delay_ms", "tau_ms", "delay_error_ms", "tau_error_ms")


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


def _fault(profile: object) -> str | None:
    """Say what is wrong with the parts of a profile that jobs use, or return None."""
    if not isinstance(profile, dict) or profile.get("format") != HEADER["format"]:
        return "is not an hpcenergy profile"
    if profile.get("format_version") != HEADER["format_version"]:
        return f"has format version {profile.get('format_version')!r}, which this hpcenergy cannot read"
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


FILES = ProfileFiles[Profile]("profiles", "hpcenergy calibrate", _fault, lambda profile: profile["model"])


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
    """Describe an NVIDIA GPU's sensor by the best profile. ``calibrated`` is a job's copy of the profiles."""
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
