"""The parts of a summary that a paper or an allocation report asks for."""

from __future__ import annotations

from typing import TypedDict

from hpcenergy.model.results.figure import EnergyDomain, Figure


class Footprint(TypedDict):
    """The job's energy in kWh, and what follows from it. A figure is None if its factor was not given."""

    #: The counted energy.
    kwh: Figure
    #: That times the PUE.
    facility_kwh: Figure | None
    #: The facility's energy, or without a PUE the counted energy, times the carbon intensity.
    co2e_grams: Figure | None
    #: The same energy times the price, in the price's currency.
    cost: Figure | None
    #: The value of --pue.
    pue: float | None
    #: The value of --carbon, in grams of CO2e per kWh.
    carbon: float | None
    #: The value of --price, per kWh.
    price: float | None
    #: The parts of the nodes that these figures lack, in words.
    left_out: list[str]


class AboveIdle(TypedDict):
    """What one domain drew beyond what it would have drawn with no job."""

    #: The domain.
    domain: EnergyDomain
    #: Its energy less ``idle_joules``.
    joules: Figure
    #: Its idle power times the job's time.
    idle_joules: Figure
    #: How that power is known, in words.
    method: str


class SetupFacts(TypedDict):
    """What a job ran on and was recorded with, beyond the names of its hardware."""

    #: The versions of hpcenergy that recorded it.
    recorded_by: list[str]
    #: The versions of the GPUs' drivers.
    gpu_drivers: list[str]
    #: The distinct power limits of the counted GPUs.
    gpu_limits_watts: list[float]
    #: The highest clock that a GPU had during the job, or None if it was not read.
    gpu_clock_mhz: float | None
    #: The distinct upper limits on the CPUs' clock.
    cpu_limits_mhz: list[float]


class Window(TypedDict):
    """The part of a job that --from and --to cut out, in seconds from its start."""

    #: Where it begins.
    begin_seconds: float
    #: Where it ends.
    end_seconds: float
