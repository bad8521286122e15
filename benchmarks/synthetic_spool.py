"""A spool as the samplers of a wide job would have written it, second by second."""

import numpy as np

from hpcenergy.model.recording import Edge, Fencing
from hpcenergy.model.sensor import UNITS, Sensor
from hpcenergy.store.spool.folder import SpoolFolder
from hpcenergy.store.spool.format import MAGIC, SUFFIX, VERSION, Frame
from hpcenergy.store.spool.parser import DTYPES
from hpcenergy.store.spool.writer import frame_bytes, record_bytes

QUANTITIES = list(UNITS)
TELEMETRY = ["utilization", "clock", "temperature", "throttle_reasons", "pcie_tx", "pcie_rx", "processes"]
KERNELS = 8
START_NS = 10**12


def rows(frame, **columns):
    made = np.zeros(max(np.size(column) for column in columns.values()), DTYPES[frame])
    for name, column in columns.items():
        made[name] = column
    return made


def _events(rng, rank, count, seconds):
    """One long region, in which eight short ones come in random order and length."""
    calls = count // 2 - 1
    times = np.sort(rng.integers(START_NS, START_NS + seconds * 10**9, 2 * calls + 2))
    paths = np.concatenate([[1], np.repeat(rng.integers(2, 2 + KERNELS, calls), 2), [1]])
    edges = np.concatenate([[Edge.BEGIN], np.tile([Edge.BEGIN, Edge.END], calls), [Edge.END]])
    return rows(Frame.EVENTS, time_ns=times, path=paths, edge=edges, fencing=Fencing.FENCED, rank=rank)


def sensors(rng, gpus, seconds, since=0):
    """Each sensor with its readings from ``since`` on: the GPUs, and two sockets with RAPL and estimates."""

    def series(period, make):
        times = np.linspace(since - 0.01, seconds + 0.01, round((seconds - since) / period) + 1)
        times = np.linspace(since, seconds, len(times))[1:] + 0.01 if since else times
        return (START_NS + times * 1e9).astype(np.int64), make(times)

    for number in range(gpus):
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


def node_records(ranks, gpus, kernels):
    """The records, which ``named`` makes those of one node."""
    records = [
        {
            "type": "node",
            "start_ns": 0,
            "clock_offset_ns": 18 * 10**17,
            "machine": {},
            "quantities": QUANTITIES,
        }
    ]
    for number, (sensor, _) in enumerate(sensors(np.random.default_rng(), gpus, 1)):
        records.append({"type": "sensor", "first_series": number * len(QUANTITIES), "sensor": vars(sensor)})
    paths = [[1, 0, 0, "solve"], *([2 + n, 1, 0, f"kernel {n}"] for n in range(kernels))]
    for rank in range(ranks):
        name = f"rank-{rank}-{START_NS}"
        records.append({"type": "rank", "rank": rank, "name": name, "facts": {"rank": f"RANK#{rank}"}})
        records.append({"type": "paths", "rank": rank, "paths": paths})
        records.append({"type": "gpu_process", "sensor": f"GPU-NODE#-{rank % gpus}", "rank": name})
    return records


def _node_frames(rng, ranks, events, seconds):
    """All but the records, which is the same for every node. Each rank has a GPU."""
    readings = [
        rows(Frame.READINGS, time_ns=times, value=values, series=n * len(QUANTITIES) + QUANTITIES.index(name))
        for n, (_, series) in enumerate(sensors(rng, ranks, seconds))
        for name, (times, values) in series.items()
    ]
    ticks = START_NS + np.arange(1, seconds) * 10**9
    merged = np.concatenate(readings)
    merged = merged[np.argsort(merged["time_ns"], kind="stable")]
    streams = [
        (Frame.READINGS, merged),
        *((Frame.EVENTS, _events(rng, r, events, seconds)) for r in range(ranks)),
    ]
    pieces = [(frame, np.split(own, np.searchsorted(own["time_ns"], ticks))) for frame, own in streams]
    frames = []
    for tick in range(seconds):
        now_ns, last = START_NS + (tick + 1) * 10**9, tick == seconds - 1
        frames += [frame_bytes(frame, own[tick].tobytes()) for frame, own in pieces]
        status = rows(
            Frame.STATUS, rank=np.arange(ranks), begin_ns=START_NS, end_ns=now_ns * last, exited=last
        )
        frames.append(frame_bytes(Frame.STATUS, status.tobytes()))
        frames.append(frame_bytes(Frame.CLOCK, rows(Frame.CLOCK, time_ns=now_ns).tobytes()))
    return b"".join([*frames, frame_bytes(Frame.END)])


def named(value, node, ranks):
    if isinstance(value, dict):
        return {key: named(item, node, ranks) for key, item in value.items()}
    if isinstance(value, list):
        return [named(item, node, ranks) for item in value]
    if isinstance(value, str) and value.startswith("RANK#"):
        return str(node * ranks + int(value[5:]))
    return value.replace("NODE#", f"node{node}") if isinstance(value, str) else value


def write(path, nodes, ranks_per_node, events_per_rank, seconds=600):
    """Returns the spool's size in bytes."""
    SpoolFolder(path).create({"command": ["synthetic"], "launcher": "srun", "exit_code": 0})
    records = node_records(ranks_per_node, ranks_per_node, KERNELS)
    frames = _node_frames(np.random.default_rng(1), ranks_per_node, events_per_rank, seconds)
    size = 0
    for node in range(nodes):
        head = b"".join(record_bytes(record) for record in named(records, node, ranks_per_node))
        with open(f"{path}/node{node}.1.1{SUFFIX}", "wb") as file:
            size += file.write(MAGIC + bytes([VERSION]) + head + frames)
    return size


def write_script(path, steps):
    """A script on one node that launches one rank each second. That holds a GPU, and has a region."""
    SpoolFolder(path).create({"command": ["script"], "launcher": "none", "exit_code": 0})

    def write_file(number, begin, end, ranks, more):
        records = named(node_records(0, 1, 0), 0, 1)
        records[0]["start_ns"] = number
        for rank, (at, facts) in enumerate(ranks):
            name = f"rank-{number}{rank}-{START_NS + at * 10**9}"
            records.append({"type": "rank", "rank": rank, "name": name, "facts": facts})
        frames = [record_bytes(record) for record in records + more]
        for n, (_, series) in enumerate(
            sensors(np.random.default_rng(number), 1, end, begin) if not number else ()
        ):
            for name, (times, values) in series.items():
                readings = rows(
                    Frame.READINGS,
                    time_ns=times,
                    value=values,
                    series=n * len(QUANTITIES) + QUANTITIES.index(name),
                )
                frames.append(frame_bytes(Frame.READINGS, readings.tobytes()))
        begins = START_NS + np.array([at for at, _ in ranks]) * 10**9
        ends = np.where(np.arange(len(ranks)) + number, begins + 9 * 10**8, START_NS + end * 10**9)
        status = rows(Frame.STATUS, rank=np.arange(len(ranks)), begin_ns=begins, end_ns=ends, exited=1)
        events = rows(
            Frame.EVENTS,
            time_ns=begins[0] + np.array([10**8, 8 * 10**8]),
            path=1,
            edge=[Edge.BEGIN, Edge.END],
        )
        frames += [frame_bytes(Frame.EVENTS, events.tobytes())] * bool(number)
        frames += [frame_bytes(Frame.STATUS, status.tobytes()), frame_bytes(Frame.END)]
        with open(f"{path}/node0.{number}.1{SUFFIX}", "wb") as file:
            file.write(MAGIC + bytes([VERSION]) + b"".join(frames))

    launcher = {"role": "launcher", "launcher": "mpirun", "command": "mpirun a"}
    launchers = [(step, launcher | {"starts": f"s{step}"}) for step in range(1, steps + 1)]
    write_file(0, 0, steps + 1, [(0, {"rank": "0", "has_steps": "1"}), *launchers], [])
    for step in range(1, steps + 1):
        holds = {
            "type": "gpu_process",
            "sensor": "GPU-node0-0",
            "rank": f"rank-{step}0-{START_NS + step * 10**9}",
        }
        region = {"type": "paths", "rank": 0, "paths": [[1, 0, 0, "solve"]]}
        write_file(step, step, step + 1, [(step, {"rank": "0", "step": f"s{step}"})], [holds, region])


if __name__ == "__main__":
    import sys

    print(write(sys.argv[1], *map(int, sys.argv[2:])))
