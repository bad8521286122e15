"""A second thread makes CUDA graphs in PyTorch, CuPy or JAX, among dense regions. Any broken one raises."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import hpcenergy


def in_torch():
    import torch

    ones, stream = torch.ones(8, device="cuda"), torch.cuda.Stream()

    def capture(_):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            graph.capture_begin()
            ones.add_(1)
            graph.capture_end()

    ones.add_(1)
    return capture, 2000


def in_cupy():
    import cupy

    ones, stream = cupy.ones(8), cupy.cuda.Stream(non_blocking=True)

    def capture(_):
        with stream:
            stream.begin_capture()
            cupy.add(ones, 1, out=ones)
            stream.end_capture()

    cupy.add(ones, 1, out=ones)
    return capture, 2000


def in_jax():
    import jax

    @jax.jit
    def products(matrix):
        for _ in range(8):
            matrix = jax.numpy.tanh(matrix @ matrix)
        return matrix

    def capture(number):
        products(jax.numpy.ones((64 + number, 64 + number))).block_until_ready()

    capture(-1)
    return capture, 4


capture, count = globals()[f"in_{sys.argv[1]}"]()
sys.setswitchinterval(1e-5)
with ThreadPoolExecutor(1) as pool:
    done = pool.submit(lambda: list(map(capture, range(count))))
    while not done.done():
        with hpcenergy.region("step"):
            time.sleep(1e-5)
    print(len(done.result()))
