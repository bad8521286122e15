"""Takes a GPU of the test NVML library, and works on it: holds_gpu.py GPU SECONDS [REGION]."""

import os
import sys
import time

import hpcenergy


def take(gpu):
    """Each GPU lists the pids in a file of the working folder."""
    with open(f"gpu{gpu}.pids", "a") as file:
        print(os.getpid(), file=file)


def work(gpu, seconds, path="solve"):
    if gpu != "none":
        take(gpu)
    if not path:
        return time.sleep(float(seconds))
    name, _, inner = path.partition("/")
    with hpcenergy.region(name):
        work("none", seconds, inner)
    return hpcenergy.add_work(0 if inner else 100)


if __name__ == "__main__":
    work(*sys.argv[1:])
