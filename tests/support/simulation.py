"""GPUs with known truth: a schedule of kernels, seen through a sensor that is not quite as declared."""

import numpy as np

from support.synthetic import Recording, gpu

IDLE_WATTS = 110.0


def readings(rng, edges, watts, delay, tau, noise, period=0.02):
    """``watts[n]`` holds from ``edges[n]`` on. The filter is followed exactly, step by step."""
    times = np.arange(-0.5 + rng.uniform(0, period), edges[-1] + 0.5, period)
    times += rng.normal(0, period / 100, len(times))
    knots = np.union1d(edges, times - delay)
    power = np.append(watts[0], watts)[np.searchsorted(edges, knots, "right")]
    shown, level = [], power[0]
    for target, kept in zip(
        power.tolist(), np.exp(-np.diff(knots, append=knots[-1]) / tau).tolist(), strict=True
    ):
        shown.append(level)
        level = target + (level - target) * kept
    return times, np.interp(times - delay, knots, shown) * rng.normal(1, noise, len(times))


def kernel_calls(rng, style, kernels, seconds, lengths_ms=(1, 8), begin=1.0):
    """(kernel, begin, end). A "random" order, a fixed "cycle", or a cycle "spaced" by pauses."""
    usual = rng.uniform(*lengths_ms, kernels) / 1e3
    calls, now = [], begin
    while now < begin + seconds:
        kernel = int(rng.integers(kernels)) if style == "random" else len(calls) % kernels
        length = rng.uniform(*lengths_ms) / 1e3 if style == "random" else usual[kernel] * rng.normal(1, 0.005)
        calls.append((kernel, now, now + length))
        now += length + (rng.uniform(0.01, 0.03) if style == "spaced" else 2e-6)
    return calls


def _steps(calls, watts_of):
    """When one rank's power changes, and the kernel and the watts from then on. Kernel -1 is none."""
    kernels, begins, ends = (np.array(column) for column in zip(*calls, strict=True))
    slices = [np.atleast_1d(watts_of(kernel, begin)) for kernel, begin, _ in calls]
    counts = np.array([len(watts) for watts in slices])
    # Each call has a step for each of its slices, and one for its end.
    call = np.repeat(np.arange(len(calls)), counts + 1)
    nth = np.arange(len(call)) - np.searchsorted(call, call)
    is_end = nth == counts[call]
    seconds = np.where(is_end, ends[call], begins[call] + (ends - begins)[call] * nth / counts[call])
    watts = np.full(len(call), IDLE_WATTS)
    watts[~is_end] = np.concatenate(slices)
    return (
        np.append(0.0, seconds),
        np.append(-1, np.where(is_end, -1, kernels[call])),
        np.append(IDLE_WATTS, watts),
    )


def simulate(rng, ranks, watts_of, delay_ms=3.8, tau_ms=13.5, noise=0.01, drift=0.0, wrong=True):
    """``ranks`` has each rank's calls, and ``watts_of(kernel, begin)`` is the GPU's power if it ran alone:
    one number, or one for each equal slice of the call.
    Returns the summary, and each kernel's true joules by the rule of equal shares."""
    end = max(calls[-1][2] for calls in ranks) + 1
    steps = [_steps(calls, watts_of) for calls in ranks]
    edges = np.unique(np.concatenate([[end], *(seconds for seconds, _, _ in steps)]))
    power, running = np.zeros(len(edges)), []
    for seconds, kernels, watts in steps:
        step = np.searchsorted(seconds, edges, "right") - 1
        running.append(kernels[step])
        power += watts[step] / len(ranks)
    power *= 1 + drift * edges / end
    joules = power[:-1] * np.diff(edges) / len(ranks)
    truth = {
        f"k{kernel}": sum(joules[r[:-1] == kernel].sum() for r in running)
        for kernel in set(np.unique(np.concatenate(running))) - {-1}
    }

    # A declared response is good to 0.4 ms and 1 ms, at 95%.
    delay, tau = (np.array([delay_ms, tau_ms]) + wrong * rng.normal(0, [0.2, 0.5])) / 1e3
    details = {"response": {"power": {"delay_ms": delay_ms, "tau_ms": tau_ms}}}
    sensor = gpu(
        users=range(len(ranks)),
        power=readings(rng, edges, power, delay, tau, noise),
        details=details,
        limit_watts=700,
    )
    recording = Recording()
    recorded = [
        recording.rank(
            number, 0, end, [("loop", 0.5, end - 0.5), *((f"loop/k{k}", *span) for k, *span in calls)]
        )
        for number, calls in enumerate(ranks)
    ]
    return recording.node(recorded, [sensor]).summary(), truth


def varied(seed):
    """Kernels of one power each, in any style, through any response."""
    rng = np.random.default_rng(seed)
    kernels = int(rng.integers(3, 9))
    longest_ms = rng.choice([2, 8, 8, 30])
    calls = kernel_calls(
        rng,
        ["random", "cycle", "spaced"][seed % 3],
        kernels,
        rng.uniform(4, 12),
        (longest_ms / 8, longest_ms),
    )
    watts = rng.uniform(IDLE_WATTS, 650, kernels)
    response = {"delay_ms": rng.uniform(1, 10), "tau_ms": rng.uniform(8, 30)}
    return simulate(
        rng,
        [calls],
        lambda kernel, _: watts[kernel],
        noise=rng.uniform(0.003, 0.03),
        drift=rng.uniform(-0.05, 0.05),
        **response,
    )


#: How a program's regions follow each other, and what goes on inside their calls.
ORDERS = ["cycle", "beat", "random"]
INSIDES = ["flat", "ramps", "steps", "warm-up", "waits", "all"]
_SLICES = 24


def _pattern(rng, inside):
    """The watts of one region through a call."""
    mean = rng.uniform(200, 600)
    if inside == "all":
        inside = rng.choice(["flat", "ramps", "steps"])
    if inside == "ramps":
        watts = mean + rng.uniform(-150, 150) * np.linspace(-1, 1, _SLICES)
    elif inside == "steps":
        changes = np.sort(rng.integers(1, _SLICES, rng.integers(1, 12)))
        levels = mean + rng.uniform(-150, 150, len(changes) + 1)
        watts = levels[np.searchsorted(changes, np.arange(_SLICES), "right")]
    else:
        watts = np.array([mean])
    return watts.clip(IDLE_WATTS, 700)


def _with_wait(pattern, busy, wait_first):
    """The watts through a call in which the pattern fills only this part, and the GPU idles for the rest."""
    done = np.append(0, np.cumsum(pattern - IDLE_WATTS)) * busy / len(pattern)
    times = np.linspace(0, busy, len(done)) + wait_first * (1 - busy)
    return IDLE_WATTS + np.diff(np.interp(np.linspace(0, 1, _SLICES + 1), times, done)) * _SLICES


def program(seed, order, inside):
    """A time-step loop of a few regions, of which one is often much the longest, on an H100.

    The order is a fixed "cycle" of 5 to 80 ms; a cycle that is close enough to a multiple or a fraction
    of the sensor's period to "beat" with it; or "random". Inside its calls a region's power is "flat",
    or follows the same "ramps" or "steps" every time. With "warm-up" the GPU stands idle for a while in
    each region's first call, as when kernels are compiled. With "waits" it does so in many of the calls
    of one region, as when that waits for a message. With "all" these come together, and the calls'
    lengths may scatter by up to a quarter."""
    rng = np.random.default_rng([seed, ORDERS.index(order), INSIDES.index(inside)])
    regions = int(rng.integers(3, 7))
    cycle = 0.005 * 16 ** rng.random()
    if order == "beat":
        detuning = rng.choice([-1, 1]) * 10 ** rng.uniform(-3.5, -1.3)
        cycle = 0.02 * rng.choice([1 / 3, 1 / 2, 2 / 3, 1, 1, 3 / 2, 2, 3]) * (1 + detuning)
    usual = rng.lognormal(0, 1, regions)
    usual *= cycle / usual.sum()
    patterns = [_pattern(rng, inside) for _ in range(regions)]
    wait_often, wait_seconds, wait_first = rng.choice([0.02, 0.2, 1]), 10 ** rng.uniform(-3.5, -2), seed % 2

    scatter = rng.choice([0.005, 0.05, 0.25]) if inside == "all" else 0.005

    calls, watts, now, end = [], {}, 1.0, rng.uniform(4, 9)
    while now < end:
        region = int(rng.integers(regions)) if order == "random" else len(calls) % regions
        length, wait = usual[region] * rng.lognormal(0, scatter), 0.0
        if inside in ("warm-up", "all") and len(calls) < regions:
            wait = 10 ** rng.uniform(-2.5, -0.7)
        elif inside in ("waits", "all") and region == 0 and rng.random() < wait_often:
            wait = rng.exponential(wait_seconds)
        watts[now] = patterns[region]
        if wait:
            watts[now] = _with_wait(patterns[region], length / (length + wait), wait_first)
        calls.append((region, now, now + length + wait))
        now += length + wait + 2e-6
    noise, drift = rng.uniform(0.003, 0.02), rng.uniform(-0.05, 0.05)
    return simulate(rng, [calls], lambda _, begin: watts[begin], noise=noise, drift=drift)
