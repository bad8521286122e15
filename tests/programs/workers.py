"""Programs that start their own workers, threads and servers: workers.py KIND."""

import multiprocessing
import os
import subprocess
import sys
import threading
import time

from holds_gpu import take, work

import hpcenergy

SECONDS = 2
STAGES = ["train/embed", "train/head"]


def like_torchrun():
    command = [sys.executable, __file__, "worker"]
    workers = [subprocess.Popen(command, env=os.environ | {"LOCAL_RANK": n, "RANK": n}) for n in "01"]
    for worker in workers:
        worker.wait()


def worker():
    number = int(os.environ["LOCAL_RANK"])
    work(number, SECONDS, STAGES[number])


def _in_processes(method, tasks):
    processes = [multiprocessing.get_context(method).Process(target=work, args=task) for task in tasks]
    for process in processes:
        process.start()
    return processes


def pool(method):
    for process in _in_processes(method, [(n, SECONDS, STAGES[n]) for n in (0, 1)]):
        process.join()


def loaders():
    started = _in_processes("fork", [("none", SECONDS, "load_batch")] * 4)
    work(1, SECONDS, "train")
    for process in started:
        process.join()


def spawn(how):
    from mpi4py import MPI

    lines = [[__file__, "spawned", str(n)] for n in (0, 1)]
    if how == "several":
        MPI.COMM_SELF.Spawn_multiple([sys.executable] * 2, lines, [1, 1]).Disconnect()
    else:
        MPI.COMM_SELF.Spawn(sys.executable, lines[0][:2], 2).Disconnect()


def spawned(*_):
    from mpi4py import MPI

    number = MPI.COMM_WORLD.Get_rank()
    work(number, SECONDS, STAGES[number])
    MPI.Comm.Get_parent().Disconnect()


def threads():
    def in_thread(*task):
        thread = threading.Thread(target=work, args=("none", *task))
        thread.start()
        return thread

    take(1)
    with hpcenergy.region("backward"):
        in_thread(1.5, "MmBackward/gemm").join()
    with hpcenergy.region("setup"):
        background = in_thread(0.6, "monitor")
        time.sleep(0.1)
    with hpcenergy.region("backward"):
        in_thread(0.1, "backward").join()
    background.join()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
