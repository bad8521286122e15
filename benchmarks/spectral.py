"""spectral.py STEPS: a spectral solver in JAX, which takes three quarters of the GPU's memory."""

import hashlib
import sys

import jax
import numpy as np
from jax import numpy as jnp


def turn(_, field):
    damped = jnp.fft.irfft2(0.9999 * jnp.fft.rfft2(field))
    return damped + 0.01 * damped * (jnp.roll(damped, 1, 0) - jnp.roll(damped, -1, 1))


step = jax.jit(lambda field: jax.lax.fori_loop(0, 20, turn, field))
field = 0.002 * jax.random.normal(jax.random.key(0), (4096, 4096))
for _ in range(int(sys.argv[1])):
    field = step(field).block_until_ready()
assert np.isfinite(field).all()
print("answer", hashlib.sha256(np.asarray(field).tobytes()).hexdigest())
