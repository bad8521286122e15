"""gpu_loop.py FAULT STEPS: a loop on a test GPU whose power follows its work, with a fault or with "none".

Its GPU is the rank's own, or for the fault "piled" the first. See ``FakeGpu.work_file``.
The fault "launches" needs a launch.so with a slow cuLaunchKernel.
"""

import ctypes
import fcntl
import os
import struct
import sys
import time

fault, steps = sys.argv[1], int(sys.argv[2])
number = 0 if fault == "piled" else int(os.environ.get("PMI_RANK", 0))
with open(f"pids.{number}", "a") as pids:
    print(os.getpid(), file=pids)
queue = os.open(f"work.{number}", os.O_RDWR | os.O_CREAT | os.O_APPEND)
ROW = struct.Struct("ddd")


def launch(seconds):
    fcntl.flock(queue, fcntl.LOCK_EX)
    size = os.fstat(queue).st_size
    begin, end, before = ROW.unpack(os.pread(queue, ROW.size, size - ROW.size)) if size else (0, 0, 0)
    start = max(end, time.time())
    os.write(queue, ROW.pack(start, start + seconds, before + end - begin))
    fcntl.flock(queue, fcntl.LOCK_UN)
    return start + seconds


def synchronize(end):
    time.sleep(max(end - time.time(), 0))


def compute(seconds):
    end = time.time() + seconds
    while time.time() < end:
        pass


def read_batch():
    """Its input is slow, like a busy file system."""
    return os.read(0, 1)


time.sleep(1)
print("loop", time.time(), flush=True)
for _ in range(steps):
    if fault == "launches":
        for _ in range(100):
            end = launch(0.001)
            ctypes.CDLL("./launch.so").cuLaunchKernel()
    else:
        end = launch(0.1)
    synchronize(end)
    if fault == "host":
        compute(0.1)
    if fault == "input":
        read_batch()
