"""Recordings made up in memory, with times in seconds, for testing the analysis and the store."""

import functools

import numpy as np

from hpcenergy.analysis.summary.build import Summarizer
from hpcenergy.model.recording import EVENT, ROOT, Edge, Fencing, Node, Rank, RegionTree, SensorRecord, Trace
from hpcenergy.model.sensor import Gpu, Sensor
from support.shapes import RESULTS, assert_is

EPOCH_NS = 1_800_000_000 * 10**9
JOB = {"command": ["./solver"], "launcher": "srun", "exit_code": 0}


def ns(seconds):
    if isinstance(seconds, float | int):  # The same, and many times as fast.
        return np.int64(EPOCH_NS + round(seconds * 1e9))
    return EPOCH_NS + np.round(np.asarray(seconds) * 1e9).astype(np.int64)


def sensor(name, /, domain, covers, source="test", users=(), **fields):
    """Each quantity is given as ``power=(seconds, values)``. Other keywords go to the Sensor."""
    series = {key: fields.pop(key) for key in list(fields) if isinstance(fields[key], tuple)}
    traces = {
        key: Trace(ns(times), np.broadcast_to(values, len(times)).astype(float))
        for key, (times, values) in series.items()
    }
    periods = {key: float(np.median(np.diff(times))) for key, (times, _) in series.items() if len(times) > 1}
    fields["period_seconds"] = periods | fields.get("period_seconds", {})
    return SensorRecord(Sensor(name, domain, source, list(covers), **fields), traces, list(users))


def steady(watts, seconds, period=0.02):
    return np.arange(-1, seconds + 1, period), watts


def gpu(uuid="GPU-a", users=(0,), **fields):
    return sensor(uuid, "gpu", [f"gpu:{uuid}"], "nvml", users, **fields)


def cpu(socket=0, host="n1", source="rapl", **fields):
    return sensor(f"{host}:cpu{socket}", "cpu", [f"cpu:{socket}"], source, **fields)


def counter(watts, seconds, period=0.1):
    times = np.arange(-1, seconds + 1, period)
    return times, 1000 + watts * times


def estimate(low, value, high, seconds, socket=0):
    model = {"load": [0, 1], "value": [value] * 2, "low": [low] * 2, "high": [high] * 2, "method": "test"}
    return cpu(socket, source="estimate", load=steady(0.5, seconds, 1.0), model=model)


def visible(*names, runtime="cuda"):
    return [Gpu(name, runtime, []) for name in names]


class Recording:
    def __init__(self, **job):
        self.job = JOB | job
        self.regions = RegionTree()
        self.nodes = []

    def region(self, path):
        number = ROOT
        for name in path.split("/"):
            number = self.regions.add(number, name, "region")
        return number

    def rank(self, number, begin, end, calls=(), fencing=Fencing.FENCED, **fields):
        """A call is (path, begin, end) or (path, begin, end, lane). An end of None leaves it open."""
        rows, number_of = [], functools.cache(self.region)
        for path, start, stop, *lane in calls:
            region, depth, lane = number_of(path), path.count("/"), lane[0] if lane else 0
            rows.append((ns(start), 1, depth, region, lane, Edge.BEGIN))
            if stop is not None:
                rows.append((ns(stop), 0, -depth, region, lane, Edge.END))
        events = np.array([(time_ns, *rest, fencing) for time_ns, _, _, *rest in sorted(rows)], EVENT)
        return Rank(number, int(ns(begin)), int(ns(end)), events=events, **fields)

    def node(self, ranks, sensors, host="n1", **fields):
        self.nodes.append(Node(host, list(sensors), list(ranks), **fields))
        return self

    def summary(self, scope="job", gpus=None):
        summarizer = Summarizer([self.job], self.regions, scope, gpus)
        for node in self.nodes:
            summarizer.add(node)
        return assert_is(summarizer.result(), RESULTS["summarize"])

    def write(self, path):
        from hpcenergy.api.merge import write_job

        write_job(str(path), self.job, self.regions, self.nodes)
        return path


def one_rank(seconds, *sensors, calls=(), **fields):
    recording = Recording()
    return recording.node([recording.rank(0, 0, seconds, calls, **fields)], sensors)


def joules(summary, part="total"):
    return summary["energy"][part]["value"]


def covers(figure, truth):
    return figure["low"] - 1e-6 <= truth <= figure["high"] + 1e-6
