import json
import shutil

import h5py
import numpy as np
import pytest

import hpcenergy
from support.jobs import assert_adds_up, calls
from support.synthetic import Recording, counter, cpu, gpu, joules, ns, one_rank, steady


@pytest.fixture
def recording():
    recording = Recording(work=1e6, run="r")
    for number, host in enumerate(["n1", "n2"]):
        rank = recording.rank(
            number, 0, 10, [("solve", 1, 9), ("solve/" + "é" * 500, 2, 3)], notes={"k": ["v"]}
        )
        sensors = [gpu(f"GPU-{host}", power=steady(300, 10)), cpu(host=host, energy=counter(100, 10))]
        recording.node([rank], sensors, host)
    return recording


def test_the_analysis_can_be_redone_from_the_raw_readings_alone(recording, tmp_path):
    path = recording.write(tmp_path / "job.h5")
    stored = hpcenergy.load(path).summary()
    with h5py.File(path, "r+") as file:
        file["summary"].attrs["analysis"] = np.bytes_("an older one")
        file["summary"][0] = b"{}"
    assert hpcenergy.load(path).summary() == stored
    assert joules(stored) == pytest.approx(8000)
    assert stored["efficiency"]["per_kilojoule"]["value"] == pytest.approx(1e6 / 8)
    assert stored["regions"][1]["path"] == ["solve", "é" * 500]


def test_plain_h5py_finds_a_sensors_samples_and_their_units(recording, tmp_path):
    with h5py.File(recording.write(tmp_path / "job.h5")) as file:
        power = file["samples/power"]
        sensor, first, count, _ = power["index"][1]
        assert file["sensors"][sensor]["id"] == b"GPU-n2"
        assert set(power["value"][first : first + count]) == {300}
        assert power["value"].attrs["units"] == b"W"
        assert json.loads(file["job"][0])["command"] == ["./solver"]


def test_load_gives_traces_and_calls(recording, tmp_path):
    job = hpcenergy.load(recording.write(tmp_path / "job.h5"))
    assert job.nodes == ["n1", "n2"]
    assert list(job.traces("n2")) == [("GPU-n2", "nvml", "power"), ("n2:cpu0", "rapl", "energy")]
    assert job.traces()["GPU-n1", "nvml", "power"].time_ns[0] == ns(-1)
    found = job.calls()
    assert list(found["rank"]) == [0, 0, 1, 1]
    assert (found["path"][0], found["begin_ns"][0], found["end_ns"][0]) == ("solve", ns(1), ns(9))


def step(path, begin, end, name):
    recording = Recording(work=100, run=name)
    times = np.arange(begin - 0.5, end + 0.5, 0.1)
    recording.node(
        [recording.rank(0, begin, end, [(name, begin, end)])], [cpu(energy=(times, 100 * times + 500))]
    )
    return recording.write(path / f"{name}.h5")


def test_steps_that_overlap_count_the_shared_time_once(tmp_path):
    summary = hpcenergy.load(step(tmp_path, 0, 10, "a"), step(tmp_path, 6, 12, "b")).summary()
    assert (joules(summary), summary["job"]["seconds"]) == pytest.approx((1200, 12))
    assert [region["energy"]["cpu"]["value"] for region in summary["regions"]] == pytest.approx([800, 400])
    assert summary["efficiency"]["work"] == 200
    assert_adds_up(summary)


def test_the_time_between_steps_does_not_count(tmp_path):
    summary = hpcenergy.load(step(tmp_path, 0, 10, "a"), step(tmp_path, 100, 105, "b")).summary()
    assert (joules(summary), summary["job"]["seconds"]) == pytest.approx((1500, 15))


def test_a_copy_of_a_file_adds_nothing(tmp_path):
    path = step(tmp_path, 0, 10, "a")
    summary = hpcenergy.load(path, shutil.copy(path, tmp_path / "copy.h5")).summary()
    assert (joules(summary), calls(summary), summary["efficiency"]["work"]) == (
        pytest.approx(1000),
        {"a": 1},
        100,
    )


def test_efficiency_of_a_region_uses_its_time_and_energy(tmp_path):
    nested = [("a", 0, 4), ("a/flux", 1, 2), ("flux", 5, 8)]
    job = hpcenergy.load(one_rank(10, cpu(energy=counter(100, 10)), calls=nested).write(tmp_path / "job.h5"))
    efficiency = job.summary(work="2^3*100", region="a/flux")["efficiency"]
    assert (efficiency["per_second"]["value"], efficiency["per_kilojoule"]["value"]) == pytest.approx(
        (800, 8000)
    )
    with pytest.raises(hpcenergy.Error, match=r"no region 'flix'; it has 'a', 'flux'"):
        job.summary(region="flix")
