"""The script that alone loads Variorum: IMPORT-PATH LIBRARY.

Its standard input is a socket. It sends a line of JSON about the library, and then one with the
power for each byte that it receives. A line with "error" is its last.

It never asks for the energy JSON. That has no GPU energy, calls a NULL pointer on most CPUs and in
every build for both CPU and GPU, and on Intel moves the start of the next power reading's window.
"""

from __future__ import annotations

import ctypes
import json
import math
import os
import re
import resource
import select
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypedDict

if TYPE_CHECKING:
    from hpcenergy.model.sensor import SensorDetails

_POWER_CALLS = {"0.8": "variorum_get_power_json", "0.7": "variorum_get_node_power_json"}
# The JSON does not say who measured, but a build exports one set_NAME_func_ptrs a platform.
_PLATFORMS = ["intel", "amd", "ibm", "arm", "nvidia", "amd_gpu"]
_KEY = re.compile(r"power_(cpu|io|mem|gpu)_watts(?:_socket_(\d+))?")
_SOCKET = re.compile(r"[Ss]ocket_(\d+)")
# A Neoverse N1 gives its package as cores and I/O. A single number for "gpu" is a socket's sum.
_KINDS = {"cpu": "cpu", "io": "cpu", "mem": "ram", "gpu": "socket_gpus"}


class NvidiaGpu(TypedDict):
    """What NVML says of a GPU, which Variorum knows only by its index."""

    #: NVML's number for it.
    index: int
    #: Its UUID, or its PCI address if the driver has no UUIDs.
    uuid: str
    #: Its model's name.
    name: str
    #: The UUIDs of its MIG devices.
    aliases: list[str]
    #: Whether NVML gives its power.
    has_power: bool
    #: Whether that power is a mean over 1 s.
    averages: bool
    #: Its power limit, or 0 if unknown.
    limit_watts: float
    #: What goes into its sensor's details.
    details: SensorDetails


class LibraryFacts(TypedDict):
    """The first line, if the library loads."""

    #: The version of Variorum's interface: "0.7" or "0.8".
    api: str
    #: The platforms that it was built for, such as "intel" and "nvidia".
    platforms: list[str]
    #: The NVIDIA GPUs that this process may use, if the library can read such GPUs.
    gpus: list[NvidiaGpu]


class LoadFailure(TypedDict):
    """The only line, if the library does not load."""

    #: Why it does not.
    error: str


class PowerAnswer(TypedDict):
    """The line that answers a request."""

    #: The power by the channels of ``parse``. It is empty if the call failed.
    watts: dict[str, float]
    #: When the call returned, on the monotonic clock.
    time_ns: int
    #: The CPU time that the call took.
    cpu_seconds: float


class Library:
    """Variorum, loaded into this process. Creating one raises OSError if it does not load."""

    def __init__(self, name: str) -> None:
        self._libc = ctypes.CDLL(None)
        dlopen, dlerror = self._libc.dlopen, self._libc.dlerror
        dlopen.restype, dlerror.restype = ctypes.c_void_p, ctypes.c_char_p
        # ctypes would bind every symbol now, and so refuse a driver that lacks one we never reach.
        handle = dlopen(os.fsencode(name), os.RTLD_LAZY)
        if not handle:
            raise OSError(os.fsdecode(dlerror() or name))
        library = ctypes.CDLL(name, handle=handle)
        self.platforms = [each for each in _PLATFORMS if hasattr(library, f"set_{each}_func_ptrs")]
        self.api = next((api for api, call in _POWER_CALLS.items() if hasattr(library, call)), "")
        if not self.api:
            raise OSError(f"{name} has no JSON power call")
        self._call = getattr(library, _POWER_CALLS[self.api])

    def watts(self) -> dict[str, float]:
        """Read the power, by the channels of ``parse``. The result is empty if the call failed."""
        text = ctypes.c_char_p()
        status = self._call(ctypes.byref(text))
        try:
            return parse(json.loads(text.value)) if status == 0 and text.value else {}
        except ValueError:
            return {}
        finally:
            self._libc.free(text)


def parse(document: object) -> dict[str, float]:
    """Turn Variorum's JSON into watts by channel.

    The channels are "node:0", "cpu:SOCKET", "ram:SOCKET", "gpu:INDEX" and "socket_gpus:SOCKET".
    """
    watts: dict[str, float] = {}
    for channel, value in _walk(document, 0):
        # Variorum gives -1 for what it does not support, and 0 for what it could not read.
        if isinstance(value, int | float) and 0 < value < math.inf:
            watts[channel] = watts.get(channel, 0.0) + value
    return watts


def _walk(level: object, socket_number: int) -> Iterator[tuple[str, object]]:
    """Yield each channel and its value in Variorum's JSON.

    0.7 is flat, and 0.8 nests the same names under the host and the socket.
    """
    for key, value in level.items() if isinstance(level, dict) else ():
        if isinstance(value, dict):
            inner = _SOCKET.fullmatch(key)
            yield from _walk(value, int(inner[1]) if inner else socket_number)
        elif key == "power_node_watts":
            yield "node:0", value
        elif gpu := re.fullmatch(r"GPU_(\d+)", key):
            yield f"gpu:{gpu[1]}", value
        elif part := _KEY.fullmatch(key):
            yield f"{_KINDS[part[1]]}:{part[2] or socket_number}", value


def _load_nvml() -> ctypes.CDLL | None:
    try:
        # Global, since Variorum's own build can leave NVML for the program to link.
        return ctypes.CDLL("libnvidia-ml.so.1", os.RTLD_GLOBAL)
    except OSError:
        return None


def _nvidia_gpus(nvml: ctypes.CDLL) -> list[NvidiaGpu]:
    """Describe the NVIDIA GPUs that this process may use.

    This leaves NVML open, so that Variorum's init and shutdown in each call only count.
    """
    from hpcenergy.sensors.nvidia.device import open_devices

    return [
        {
            "index": device.index,
            "uuid": device.id,
            "name": device.name,
            "aliases": device.mig_uuids(),
            "has_power": device.plain_watts() is not None,
            "averages": device.averages_power(),
            "limit_watts": device.limit_watts() or 0.0,
            "details": device.details(),
        }
        for device in open_devices(nvml)[0]
    ]


def _exit_on_hangup() -> None:
    """End this process when the sampler closes the socket.

    PR_SET_PDEATHSIG would fire when the thread that started us ends, not the sampler.
    """
    poller = select.poll()
    poller.register(0, select.POLLHUP)
    poller.poll()
    os._exit(0)


def _answers(name: str, channel: socket.socket) -> Iterator[LoadFailure | LibraryFacts | PowerAnswer]:
    """Load the library, and yield each line that is to be sent."""
    nvml = _load_nvml()
    try:
        library = Library(name)
    except OSError as error:
        yield {"error": str(error)}
        return
    gpus = _nvidia_gpus(nvml) if nvml and {"nvidia", "ibm"} & {*library.platforms} else []
    library.watts()  # The first call is slow, and on Intel only starts the first window.
    yield {"api": library.api, "platforms": library.platforms, "gpus": gpus}
    while channel.recv(1):
        begin = time.thread_time()
        watts = library.watts()
        yield {"watts": watts, "time_ns": time.monotonic_ns(), "cpu_seconds": time.thread_time() - begin}


def main(import_path: str, name: str) -> None:
    sys.path[:] = json.loads(import_path)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.Thread(target=_exit_on_hangup, daemon=True).start()
    channel = socket.socket(fileno=0)
    for answer in _answers(name, channel):
        channel.sendall(json.dumps(answer).encode() + b"\n")
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
