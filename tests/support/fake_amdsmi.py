"""The text of a stand-in ``amdsmi`` package. support.amd copies it beside its settings."""

import ctypes
import enum
import json
import os
import random
import time
from pathlib import Path

_SETTINGS = json.loads(Path(__file__).with_name("settings.json").read_text())
_RELEASE = tuple(map(int, _SETTINGS["release"].split(".")))
_ABSENT = "N/A" if _RELEASE >= (6, 0) else 0xFFFF

AmdSmiClkType = enum.Enum("AmdSmiClkType", "GFX MEM")
AmdSmiTemperatureType = enum.Enum("AmdSmiTemperatureType", "EDGE JUNCTION")
AmdSmiTemperatureMetric = enum.Enum("AmdSmiTemperatureMetric", "CURRENT MAX")

#: Names of the functions that raise. A test in the same process may change it.
failing = set(_SETTINGS["failing"])


class AmdSmiLibraryException(Exception):
    pass


def _check(name, supported=True):
    if name in failing or not supported:
        raise AmdSmiLibraryException("Error code:\n\t2 | AMDSMI_STATUS_NOT_SUPPORTED")


_table = {}


def _metrics(die):
    """The real library fills one table for all devices, and then copies from it."""
    if not _SETTINGS["shares_table"]:
        return die
    _table.update(die)
    time.sleep(0.001)
    return dict(_table)


def amdsmi_init():
    _check("amdsmi_init")


def amdsmi_get_processor_handles():
    visible = os.environ.get("FAKE_AMDSMI_VISIBLE")
    return [
        die
        for index, die in enumerate(_SETTINGS["dies"])
        if die["allowed"] and (visible is None or str(index) in visible.split(","))
    ]


def amdsmi_get_gpu_device_bdf(die):
    return die["address"]


def amdsmi_get_energy_count(die):
    _check("amdsmi_get_energy_count", die["counter"] and not die["partition"])
    die = _metrics(die)
    watts = die["watts"] if die["counter_watts"] is None else die["counter_watts"]
    joules = (
        watts * (time.time() - _SETTINGS["origin_seconds"]) + die["counter_jitter_joules"] * random.random()
    )
    count = round(joules * 2**16)
    name = "energy_accumulator" if _RELEASE >= (6, 3) else "power"
    return {name: count, "counter_resolution": 15.300000190734863, "timestamp": time.monotonic_ns()}


def amdsmi_get_power_info(die):
    _check("amdsmi_get_power_info", not die["partition"])
    die = _metrics(die)
    watts, instant = round(die["watts"]), die["power_file"] == "power1_input"
    answer = {"average_socket_power": _ABSENT if instant else watts}
    if _RELEASE >= (6, 0):
        answer["current_socket_power"] = watts if instant else _ABSENT
    if _RELEASE >= (7, 0):
        answer["socket_power"] = watts
    return answer


def amdsmi_get_gpu_activity(die):
    return {"gfx_activity": _ABSENT if die["utilization"] is None else die["utilization"]}


def amdsmi_get_clock_info(die, kind):
    return {"clk" if _RELEASE >= (6, 2) else "cur_clk": 1700}


def amdsmi_get_temp_metric(die, place, metric):
    return 55


def amdsmi_get_gpu_process_list(die):
    _check("amdsmi_get_gpu_process_list", die["pids"] is not None or die["pid_file"])
    pids = list(die["pids"] or [])
    if die["pid_file"] and os.path.exists(die["pid_file"]):
        pids += [int(p) for p in Path(die["pid_file"]).read_text().split() if os.path.exists(f"/proc/{p}")]
    return [{"pid": pid, "name": "N/A"} if _RELEASE >= (6, 2) else ctypes.c_uint32(pid) for pid in pids]
