"""Third-party molecular dynamics, from the openmm package: water.py MOLECULES_PER_SIDE STEPS."""

import sys

import numpy as np
import openmm

side, steps = map(int, sys.argv[1:])
SPACING_NM = 0.3107
#: TIP3P's atoms: mass, charge, sigma and epsilon, and their places in a molecule.
ATOMS = [(16.0, -0.834, 0.31507, 0.636), (1.008, 0.417, 1.0, 0.0), (1.008, 0.417, 1.0, 0.0)]
PLACES_NM = np.array([[0, 0, 0], [0.075695, 0.058588, 0], [-0.075695, 0.058588, 0]])

system, forces = openmm.System(), openmm.NonbondedForce()
system.setDefaultPeriodicBoxVectors(*(np.eye(3) * side * SPACING_NM).tolist())
forces.setNonbondedMethod(forces.PME)
for oxygen in range(0, 3 * side**3, 3):
    for mass, *parameters in ATOMS:
        system.addParticle(mass)
        forces.addParticle(*parameters)
    for first, second in ((0, 1), (0, 2), (1, 2)):
        length = np.linalg.norm(PLACES_NM[first] - PLACES_NM[second])
        system.addConstraint(oxygen + first, oxygen + second, float(length))
        forces.addException(oxygen + first, oxygen + second, 0, 1, 0)
system.addForce(forces)

# Each molecule is turned at random, or the lattice would be one large dipole.
turns = np.linalg.qr(np.random.default_rng(1).normal(size=(side**3, 3, 3)))[0]
positions = np.indices((side,) * 3).reshape(3, -1).T[:, None] * SPACING_NM + PLACES_NM @ turns
integrator = openmm.LangevinMiddleIntegrator(300, 20, 0.001)
context = openmm.Context(system, integrator, openmm.Platform.getPlatformByName("CUDA"))
context.setPositions(positions.reshape(-1, 3))
integrator.step(steps)
print("energy", context.getState(getEnergy=True).getPotentialEnergy())
