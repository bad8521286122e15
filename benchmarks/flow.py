"""A third-party Kokkos workload, from the peclet-flow package: flow.py CELLS STEPS.

It has no regions, and launches about 600 kernels a step.
"""

import hashlib
import sys
import time

import numpy as np
from peclet import flow

cells, steps = map(int, sys.argv[1:])
solver = flow.Solver(cells, cells, cells)
solver.set_rho(1.0)
solver.set_mu(0.1)
solver.set_dt(1.0)
solver.set_body_force((1e-3, 0, 0))
from_centre = np.linalg.norm(np.indices((cells,) * 3) + 0.5 - cells / 2, axis=0)
solver.set_solid(np.asfortranarray(from_centre - cells / 4), cutcell_pressure=True)
solver.step()

begin = time.perf_counter()
for _ in range(steps):
    solver.step()
pressure = solver.get_p()
seconds = time.perf_counter() - begin
print("answer", hashlib.sha256(np.ascontiguousarray(pressure)).hexdigest())
print(f"{flow.execution_space}: {cells**3 * steps} cell iterations in {seconds:.4f} s")
