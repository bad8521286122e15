"""The job that a CPU's calibration records: each kind of work on more and more threads, as regions."""

from __future__ import annotations

import ctypes
import functools
import json
import sys
import threading
import time
from collections.abc import Callable

import hpcenergy
from hpcenergy.errors import Error
from hpcenergy.roofline.cpu import Cpu, bind, free_bytes

#: A package may draw more than its limit for a moment, and takes time to fall asleep.
_SETTLE_SECONDS = 1.0
_MEASURE_SECONDS = 2.0
#: Near the roofline's ridge, where both the vector units and the memory are busy.
_FLOPS_PER_BYTE = 8.0


def _wait(cpus: list[int], seconds: float) -> None:
    """Spin on a lock, as a rank does that waits for MPI or for its GPU."""
    libc, lock = ctypes.CDLL(None), ctypes.pointer(ctypes.c_int())

    def spin(cpu: int) -> None:
        bind(cpu)
        libc.pthread_spin_lock(lock)
        libc.pthread_spin_unlock(lock)

    libc.pthread_spin_init(lock, 0)
    libc.pthread_spin_lock(lock)
    threads = [threading.Thread(target=spin, args=(cpu,), daemon=True) for cpu in cpus]
    for thread in threads:
        thread.start()
    time.sleep(seconds)
    libc.pthread_spin_unlock(lock)
    for thread in threads:
        thread.join()


def _measure(name: str, work: Callable[[float], object], speed: float) -> None:
    work(_SETTLE_SECONDS / speed)
    with hpcenergy.region(name):
        work(_MEASURE_SECONDS / speed)


def main(sockets: list[list[int]], counts: list[int], speed: float) -> None:
    """Keep the first ``count`` CPUs of every socket busy, for each count in turn."""
    _measure("idle 0", time.sleep, speed)
    for count in counts:
        cpus = [cpu for socket in sockets for cpu in socket[:count]]
        device = Cpu(cpus, free_bytes() // 2)
        device.allocate("fp64", "device", "random")
        _measure(f"waiting {count}", functools.partial(_wait, cpus), speed)
        _measure(f"memory {count}", device.run_reference, speed)
        _measure(f"arithmetic {count}", functools.partial(device.run, _FLOPS_PER_BYTE), speed)
        device.release()


if __name__ == "__main__":
    try:
        main(*json.loads(sys.argv[1]))
    except Error as error:
        sys.exit(f"hpcenergy: {error}")
