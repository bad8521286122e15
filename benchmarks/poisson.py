"""A third-party sparse solver, CuPy's conjugate gradients, on Poisson's equation: poisson.py CELLS STEPS."""

import hashlib
import sys

import cupy
from cupyx.scipy import sparse
from cupyx.scipy.sparse.linalg import cg

cells, steps = map(int, sys.argv[1:])
unknowns, offsets = cells**3, [0, 1, -1, cells, -cells, cells**2, -(cells**2)]
diagonals = [cupy.full(unknowns - abs(offset), -1.0 if offset else 6.0) for offset in offsets]
matrix = sparse.diags(diagonals, offsets, format="csr")
cupy.random.seed(1)
for _ in range(steps):
    solution, _ = cg(matrix, cupy.random.rand(unknowns), maxiter=200)
print("answer", hashlib.sha256(solution.get()).hexdigest())
