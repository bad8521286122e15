"""The readings of a calibration on a simulated GPU, worked out on a fine grid of time."""

import numpy as np

from hpcenergy.experiments.calibration.gpu import STAGES

STEP = 1e-4


def _schedule(rng):
    now, spans, stages = 0.5, [(0.0, 0.2)], {}
    for stage in STAGES:
        begin = now
        while stage.lengths and now < begin + stage.seconds:
            on, off = rng.uniform(*stage.lengths, 2)
            spans.append((now, now + on))
            now += on + off
        now = max(now, begin + stage.seconds)
        stages[stage.name] = (begin, now)
    return np.round(np.array(spans) / STEP) * STEP, stages, now


def _filtered(watts, weights):
    size = 1 << (len(watts) + len(weights)).bit_length()
    spectrum = np.fft.rfft(watts - watts[-1], size) * np.fft.rfft(weights / weights.sum(), size)
    return np.fft.irfft(spectrum)[: len(watts)] + watts[-1]


def simulated_readings(seed=0, delay=0.004, tau=0.014, window=None, later_delay=0.0, busy_watts=500.0):
    """``window`` makes the sensor a plain mean. ``later_delay`` is added halfway through the bursts."""
    rng = np.random.default_rng(seed)
    spans, stages, end = _schedule(rng)
    grid = np.arange(-2, end + 1, STEP) + STEP / 2
    watts = np.where(np.searchsorted(spans.ravel(), grid) % 2, busy_watts + grid / 2, 110.0)
    weights = np.ones(round(window / STEP)) if window else np.exp(-np.arange(0, 12 * tau, STEP) / tau)
    sensed = _filtered(watts, weights)

    def read(signal, times):
        late = delay + STEP / 2 + later_delay * (times > np.mean(stages["bursts"]))
        return np.interp(times - late, grid, signal) * rng.normal(1, 0.01, len(times))

    def rows(times, values):
        return list(zip(np.round(times * 1e9).astype(int).tolist(), values.tolist(), strict=True))

    samples, updates, polls = (np.arange(rng.uniform(-0.2, -0.1), end, step) for step in (0.02, 0.1, 0.0023))
    polls = polls[(polls > 0) & ((polls < stages["bursts"][0]) | (polls > stages["bursts"][1]))]
    latest = np.searchsorted(updates, polls) - 1
    ends = np.array([0.5, end - 0.1])
    return {
        "gpu": {"model": "NVIDIA H100 80GB HBM3", "uuid": "GPU-simulated", "driver": "580.0.test"},
        "date": "2026-01-01T00:00:00Z",
        "processes": 1,
        "throttle_reasons": 0,
        "stages": {name: [round(edge * 1e9) for edge in edges] for name, edges in stages.items()},
        "spans": np.round(spans * 1e9).astype(int).tolist(),
        "series": {
            "power": rows(samples + rng.normal(0, 2e-4, len(samples)), read(sensed, samples)),
            "power_instant": rows(polls, read(sensed, updates)[latest]),
            "power_average": rows(polls, read(_filtered(sensed, np.ones(round(1 / STEP))), updates)[latest]),
            "energy": rows(ends, np.interp(ends, grid, np.cumsum(watts) * STEP)),
        },
    }
