"""A spool as the samplers of a wide job would have written it, second by second."""

import numpy as np

from hpcenergy.model.recording import Edge, Fencing
from hpcenergy.model.sensor import UNITS, Sensor
from hpcenergy.spool.folder import SpoolFolder
from hpcenergy.spool.format import MAGIC, SUFFIX, VERSION, Frame
from hpcenergy.spool.writer import frame_bytes, record_bytes
from hpcenergy.store.spool_parser import DTYPES

QUANTITIES = list(UNITS)
TELEMETRY = ["utilization", "clock", "temperature", "throttle_reasons", "pcie_tx", "pcie_rx", "processes"]
KERNELS = 8
START_NS = 10**12


def _rows(frame, **columns):
    rows = np.zeros(max(np.size(column) for column in columns.values()), DTYPES[frame])
    for name, column in columns.items():
        rows[name] = column
    return rows


def _events(rng, rank, count, seconds):
    """One long region, in which eight short ones come in random order and length."""
    calls = count // 2 - 1
    times = np.sort(rng.integers(START_NS, START_NS + seconds * 10**9, 2 * calls + 2))
    paths = np.concatenate([[1], np.repeat(rng.integers(2, 2 + KERNELS, calls), 2), [1]])
    edges = np.concatenate([[Edge.BEGIN], np.tile([Edge.BEGIN, Edge.END], calls), [Edge.END]])
    return _rows(Frame.EVENTS, time_ns=times, path=paths, edge=edges, fencing=Fencing.FENCED, rank=rank)


def _sensors(rng, ranks, seconds):
    """Each sensor with its readings: a GPU a rank, and two sockets with RAPL and estimates."""

    def series(period, make):
        times = np.linspace(-0.01, seconds + 0.01, round(seconds / period) + 1)
        return (START_NS + times * 1e9).astype(np.int64), make(times)

    for number in range(ranks):
        name = f"GPU-NODE#-{number}"
        readings = {
            "power": series(0.02, lambda times: rng.normal(300, 5, len(times))),
            "energy": series(30, lambda times: 1e5 + 300 * times),
            **{quantity: series(1, np.ones_like) for quantity in TELEMETRY},
        }
        periods = {"power": 0.02, "energy": 30.0}
        yield (
            Sensor(name, "gpu", "nvml", [f"gpu:{name}"], "NVIDIA H100 80GB HBM3", periods, limit_watts=700),
            readings,
        )
    model = {"load": [0, 1], "value": [60, 250], "low": [15, 110], "high": [140, 290], "method": "load"}
    for socket in range(2):
        for domain in ("cpu", "ram"):
            name, covers = f"NODE#:{domain}{socket}", [f"{domain}:{socket}"]
            rapl = Sensor(name, domain, "rapl", covers, period_seconds={"energy": 0.1}, wrap_joules=65536.0)
            yield rapl, {"energy": series(0.1, lambda times: (100 + 150 * times) % 65536)}
            estimate = Sensor(name, domain, "estimate", covers, period_seconds={"load": 1.0}, model=model)
            yield estimate, {"load": series(1, np.ones_like)}


def _node_frames(rng, ranks, events, seconds):
    """The records apart, since they name the node; the rest is the same for every node."""
    records = [
        {
            "type": "node",
            "start_ns": 0,
            "clock_offset_ns": 18 * 10**17,
            "machine": {},
            "quantities": QUANTITIES,
        }
    ]
    readings = []
    for number, (sensor, series) in enumerate(_sensors(rng, ranks, seconds)):
        first = number * len(QUANTITIES)
        records.append({"type": "sensor", "first_series": first, "sensor": vars(sensor)})
        for quantity, (times, values) in series.items():
            readings.append(
                _rows(Frame.READINGS, time_ns=times, value=values, series=first + QUANTITIES.index(quantity))
            )
    paths = [[1, 0, 0, "solve"], *([2 + n, 1, 0, f"kernel {n}"] for n in range(KERNELS))]
    for rank in range(ranks):
        name = f"rank-{rank}-{START_NS}"
        records.append({"type": "rank", "rank": rank, "name": name, "facts": {"rank": f"RANK#{rank}"}})
        records.append({"type": "paths", "rank": rank, "paths": paths})
        records.append({"type": "gpu_process", "sensor": f"GPU-NODE#-{rank}", "rank": name})

    ticks = START_NS + np.arange(1, seconds) * 10**9
    merged = np.concatenate(readings)
    merged = merged[np.argsort(merged["time_ns"], kind="stable")]
    streams = [
        (Frame.READINGS, merged),
        *((Frame.EVENTS, _events(rng, r, events, seconds)) for r in range(ranks)),
    ]
    pieces = [(frame, np.split(rows, np.searchsorted(rows["time_ns"], ticks))) for frame, rows in streams]
    frames = []
    for tick in range(seconds):
        now_ns, last = START_NS + (tick + 1) * 10**9, tick == seconds - 1
        frames += [frame_bytes(frame, rows[tick].tobytes()) for frame, rows in pieces]
        status = _rows(
            Frame.STATUS, rank=np.arange(ranks), begin_ns=START_NS, end_ns=now_ns * last, exited=last
        )
        frames.append(frame_bytes(Frame.STATUS, status.tobytes()))
        frames.append(frame_bytes(Frame.CLOCK, _rows(Frame.CLOCK, time_ns=now_ns).tobytes()))
    return records, b"".join([*frames, frame_bytes(Frame.END)])


def _named(value, node, ranks):
    if isinstance(value, dict):
        return {key: _named(item, node, ranks) for key, item in value.items()}
    if isinstance(value, list):
        return [_named(item, node, ranks) for item in value]
    if isinstance(value, str) and value.startswith("RANK#"):
        return str(node * ranks + int(value[5:]))
    return value.replace("NODE#", f"node{node}") if isinstance(value, str) else value


def write(path, nodes, ranks_per_node, events_per_rank, seconds=600):
    """Returns the spool's size in bytes."""
    SpoolFolder(path).create({"command": ["synthetic"], "launcher": "srun", "exit_code": 0})
    records, frames = _node_frames(np.random.default_rng(1), ranks_per_node, events_per_rank, seconds)
    size = 0
    for node in range(nodes):
        head = b"".join(record_bytes(record) for record in _named(records, node, ranks_per_node))
        with open(f"{path}/node{node}.1.1{SUFFIX}", "wb") as file:
            size += file.write(MAGIC + bytes([VERSION]) + head + frames)
    return size


if __name__ == "__main__":
    import sys

    print(write(sys.argv[1], *map(int, sys.argv[2:])))
