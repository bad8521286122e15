"""duty_cycles.py: PyTorch's kernels in bursts of 1 ms, with rests of several lengths, as a replay paces them.

Record it with --all-kernels. Each region is one kernel at one duty cycle.
"""

import time

import torch

import hpcenergy


def product(rows, columns, depth):
    a, b = (torch.randn(size, depth, device="cuda", dtype=torch.bfloat16) for size in (rows, columns))
    out = a @ b.T
    return lambda: torch.mm(a, b.T, out=out)


def run_for(seconds, kernel, calls, rest):
    end = time.perf_counter() + seconds
    while (begin := time.perf_counter()) < end:
        for _ in range(calls):
            kernel()
        torch.cuda.synchronize()
        time.sleep(rest * (time.perf_counter() - begin))


x, y, z = torch.randn(3, 2**25, device="cuda")
#: With the number of calls in a burst.
KERNELS = {
    "sum": (lambda: torch.add(x, y, out=z), 8),
    "long product": (product(512, 1024, 2**15), 12),
    "thin product": (product(100_352, 512, 256), 16),
    "product": (product(4096, 4096, 4096), 6),
}
for name, (kernel, calls) in KERNELS.items():
    for rest in (9, 4, 1.5, 0.6, 0):
        run_for(0.2, kernel, calls, rest)
        with hpcenergy.region(f"{name}, rest {rest}"):
            run_for(0.7, kernel, calls * (1 if rest else 10), rest)
    time.sleep(0.15)
    with hpcenergy.region(f"{name}, idle"):
        time.sleep(0.35)
