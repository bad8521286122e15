"""Power between a roofline's points, for drawing."""

from __future__ import annotations

import numpy as np

from hpcenergy.model.recording import Floats

#: Near a roof, many points have almost the same loads, and the surface need not pass through each.
_SMOOTHING = 0.02


def surface(loads: Floats, watts: Floats, steps: int) -> Floats:
    """Interpolate power between points, owing nothing to the fit, so that it shows where that fails.

    ``loads`` has a row of two fractions for each point. The result has a row of two fractions and watts for
    the middle of each cell among the points.
    """
    middles = (np.arange(steps) + 0.5) / steps
    cells = np.stack(np.meshgrid(middles, middles), axis=-1).reshape(-1, 2)
    angles = np.linspace(0, 2 * np.pi, 180, endpoint=False)
    directions = np.array([np.cos(angles), np.sin(angles)])
    cells = cells[(cells @ directions <= (loads @ directions).max(axis=0) + 0.5 / steps).all(axis=1)]

    def basis(at: Floats) -> Floats:
        return np.column_stack([np.linalg.norm(at[:, None] - loads, axis=-1), np.ones(len(at)), at])

    count = len(loads)
    system = np.zeros((count + 3, count + 3))
    system[:count] = basis(loads) - _SMOOTHING * np.eye(count, count + 3)
    system[count:, :count] = system[:count, count:].T
    weights = np.linalg.lstsq(system, np.append(watts, np.zeros(3)), rcond=None)[0]
    return np.column_stack([cells, np.clip(basis(cells) @ weights, watts.min(), watts.max())])
