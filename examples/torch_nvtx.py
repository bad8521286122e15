"""A PyTorch script that knows nothing of hpcenergy: its NVTX ranges become regions.

hpcenergy run -- python examples/torch_nvtx.py
"""

import torch
from torch.cuda import nvtx

matrix = torch.randn(8192, 8192, device="cuda")
vector = torch.randn(2**28, device="cuda")

for _ in range(8):
    with nvtx.range("step"):
        with nvtx.range("matmul"):
            for _ in range(16):
                matrix @ matrix
        with nvtx.range("scale"):
            for _ in range(500):
                vector.mul_(-1)
torch.cuda.synchronize()
