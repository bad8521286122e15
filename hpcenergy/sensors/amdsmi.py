"""AMD GPUs through the vendor's ``amdsmi`` package, as ROCm 5.7 to 7.0 ship it."""

from __future__ import annotations

import contextlib
import importlib.util
import io
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.machinery import PathFinder
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from hpcenergy.errors import one_line
from hpcenergy.model.sensor import Problem
from hpcenergy.sensors.amdgpu import POLL_SECONDS, Card, survey
from hpcenergy.sensors.base import PID, Found, Reading

if TYPE_CHECKING:
    from hpcenergy.sensors.machine import Machine

SOURCE = "amdsmi"
DEFAULT_ROCM = "/opt/rocm"

# The counter moves every millisecond, but a wake and a call cost about 0.17 ms: this is 0.3% of a core.
_COUNTER_SECONDS = 0.05
# A count is 2^-16 J, as the kernel's driver says. The library rounds that to 15.3 microjoules.
_COUNT_MICROJOULES = 1e6 / 2**16
_TELEMETRY_SECONDS = 1.0
# A program that ends between two ticks still needs its process list, but not once for each rank.
_LAST_TELEMETRY_SECONDS = 0.05
# A field that the hardware lacks has all its bits set, or from ROCm 6 on may be the text "N/A".
_MISSING = {2**16 - 1, 2**32 - 1, 2**64 - 1}
# Before ROCm 7.2 all devices share one table of metrics, so two calls at once can swap their answers.
_LIBRARY_LOCK = threading.Lock()

#: Gives a value, or None if the call failed.
_Getter = Callable[[], float | None]


def probe(machine: Machine) -> Found:
    """Find the AMD GPUs that amdsmi can read."""
    cards, gpus = survey(machine)
    # A consumer APU has no counter, so the library adds nothing to hwmon.
    cards = [card for card in cards if not card.primary.consumer_apu]
    try:
        library = _load() if cards else None
        if library is None:
            return Found()
        dies = _open_dies(library)
    except Exception as error:
        return Found(problems=[Problem(SOURCE, "gpu", f"amdsmi does not start ({one_line(error)})")])

    found = Found(gpus=gpus)
    for card in cards:
        # A cgroup can hide the primary die from the library, but not from the amdgpu source.
        primary = dies.get(card.primary.address)
        if primary is None:
            continue
        if quantities := primary.quantities():
            seen = [dies[gpu] for gpu in card.gpu_ids if gpu in dies]
            found.readers.append(AmdSmiReader(card, primary, seen, quantities))
        else:
            reason = f"amdsmi gives no power or energy for GPU {card.primary.address}"
            found.problems.append(Problem(SOURCE, card.domain, reason))
    return found


def _load() -> Any:
    """Import the first copy of the package that loads. Return None if there is no copy."""
    if "amdsmi" in sys.modules:
        return sys.modules["amdsmi"]
    roots = filter(None, [os.environ.get("ROCM_PATH"), DEFAULT_ROCM])
    failures = []
    for path in (sys.path, *([f"{root}/share/amd_smi"] for root in roots)):
        spec = PathFinder.find_spec("amdsmi", path)
        if spec is None or spec.loader is None:
            continue
        module = sys.modules["amdsmi"] = importlib.util.module_from_spec(spec)
        try:
            # A copy that misses its C library, as one from PyPI may, prints that and then fails.
            with contextlib.redirect_stdout(io.StringIO()):
                spec.loader.exec_module(module)
        except Exception as error:
            failures.append(error)
            for name in [name for name in list(sys.modules) if name.partition(".")[0] == "amdsmi"]:
                del sys.modules[name]
        else:
            return module
    if failures:
        raise failures[0]
    return None


def _open_dies(library: Any) -> dict[str, _Die]:
    """Start the library, and return its GPUs by PCI address."""
    library.amdsmi_init()
    dies: dict[str, _Die] = {}
    for handle in library.amdsmi_get_processor_handles():
        die = _Die(library, handle)
        # Some releases give every partition the package's address. The first has the sensors.
        if address := die.call("amdsmi_get_gpu_device_bdf"):
            dies.setdefault(address.lower(), die)
    return dies


def _number(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) and value not in _MISSING else None


def _field(answer: object, *names: str) -> float | None:
    """Return the first of these fields that holds a reading."""
    numbers = (_number(answer.get(name)) for name in names) if isinstance(answer, dict) else ()
    return next((number for number in numbers if number is not None), None)


class _Die:
    """One of the library's GPUs. What it cannot tell is None."""

    def __init__(self, library: Any, handle: object) -> None:
        self._library = library
        self._handle = handle

    def call(self, name: str, *constants: str) -> Any:
        """Call a function of the library for this GPU. Return None if it fails.

        The library's constants are given by name, since a release may lack any of them too.
        """
        try:
            arguments = [attrgetter(constant)(self._library) for constant in constants]
            with _LIBRARY_LOCK:
                return getattr(self._library, name)(self._handle, *arguments)
        except Exception:  # Besides its own errors, a package that mismatches its library has any.
            return None

    def quantities(self) -> dict[str, _Getter]:
        """Find the energy counter and the best power that this GPU gives. Each checks the other."""
        powers: list[tuple[str, _Getter]] = [
            ("power_instant", partial(self._watts, "current_socket_power")),
            ("power_average", partial(self._watts, "average_socket_power")),
            ("power_average", partial(self._watts, "socket_power")),  # either kind, so the coarser
        ]
        found: dict[str, _Getter] = {} if self._joules() is None else {"energy": self._joules}
        return found | dict([(quantity, get) for quantity, get in powers if get() is not None][:1])

    def _joules(self) -> float | None:
        answer = self.call("amdsmi_get_energy_count")
        count = _field(answer, "energy_accumulator", "power")  # "power" up to ROCm 6.2
        microjoules = _field(answer, "counter_resolution")
        if not count or not microjoules:
            return None
        return count * (_COUNT_MICROJOULES if round(microjoules, 1) == 15.3 else microjoules) / 1e6

    def _watts(self, name: str) -> float | None:
        return _field(self.call("amdsmi_get_power_info"), name) or None

    def utilization_percent(self) -> float | None:
        return _field(self.call("amdsmi_get_gpu_activity"), "gfx_activity")

    def clock_mhz(self) -> float | None:
        answer = self.call("amdsmi_get_clock_info", "AmdSmiClkType.GFX")
        return _field(answer, "clk", "cur_clk")  # "cur_clk" in the earlier releases

    def celsius(self) -> float | None:
        """Read the temperature at the junction, since the MI300 has no edge sensor."""
        constants = "AmdSmiTemperatureType.JUNCTION", "AmdSmiTemperatureMetric.CURRENT"
        return _number(self.call("amdsmi_get_temp_metric", *constants))

    def pids(self) -> set[int] | None:
        processes = self.call("amdsmi_get_gpu_process_list")
        if not isinstance(processes, list):
            return None
        # The earlier releases give each pid as a ctypes integer.
        pids = {p.get("pid") if isinstance(p, dict) else getattr(p, "value", p) for p in processes}
        return {pid for pid in pids if isinstance(pid, int)}


class AmdSmiReader:
    """Reads one card's energy and power, and its telemetry."""

    def __init__(self, card: Card, primary: _Die, dies: list[_Die], quantities: dict[str, _Getter]) -> None:
        self.key = f"{SOURCE}:{card.primary.address}"
        # Beside a counter, the power is only a check, and is read with the telemetry.
        main, *checks = quantities
        self.interval_seconds = _COUNTER_SECONDS if main == "energy" else POLL_SECONDS
        periods = {main: self.interval_seconds} | dict.fromkeys(checks, _TELEMETRY_SECONDS)
        self.sensors = [card.sensor(SOURCE, periods)]
        self._dies, self._main = dies, (main, quantities[main])
        self._telemetry_at = -math.inf

        gauges: dict[str, _Getter] = {
            "clock": primary.clock_mhz,
            "temperature": primary.celsius,
        }
        # With a die hidden from us, an empty process list would wrongly show the card to be unused.
        whole = len(dies) == len(card.gpu_ids)
        if whole:
            gauges["utilization"] = self._utilization_percent
        self._gauges = {name: quantities[name] for name in checks}
        self._gauges |= {name: gauge for name, gauge in gauges.items() if gauge() is not None}
        self._has_pids = whole and self._pids() is not None

    def read(self, last: bool) -> Iterator[Reading]:
        # The firmware updates the counter about every millisecond, so the last read need not wait.
        quantity, get = self._main
        yield self._reading(quantity, get())
        now = time.monotonic()
        if now - self._telemetry_at >= (_LAST_TELEMETRY_SECONDS if last else _TELEMETRY_SECONDS):
            self._telemetry_at = now
            yield from self._telemetry()

    def _telemetry(self) -> Iterator[Reading]:
        if self._has_pids:
            pids = self._pids()
            yield self._reading("processes", None if pids is None else float(len(pids)))
            yield from (self._reading(PID, float(pid)) for pid in sorted(pids or []))
        for quantity, get in self._gauges.items():
            yield self._reading(quantity, get())

    def _reading(self, quantity: str, value: float | None) -> Reading:
        return Reading(self.sensors[0], quantity, time.monotonic_ns(), math.nan if value is None else value)

    def _utilization_percent(self) -> float | None:
        known = [percent for die in self._dies if (percent := die.utilization_percent()) is not None]
        return sum(known) / len(known) if known else None

    def _pids(self) -> set[int] | None:
        found: set[int] = set()
        for die in self._dies:
            if (pids := die.pids()) is None:
                return None
            found |= pids
        return found
