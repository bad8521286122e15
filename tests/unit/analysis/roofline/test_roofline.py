"""The results of a roofline, from made-up recordings whose truth is known."""

import json

import numpy as np
import pytest

from hpcenergy.cli import main
from hpcenergy.errors import Error
from hpcenergy.model.recording import DECLARED
from hpcenergy.render.text.grids import as_json
from hpcenergy.roofline import fit as roofline_fit
from hpcenergy.roofline import read as api
from hpcenergy.roofline.page import surface
from hpcenergy.roofline.table import text
from support import synthetic
from support.shapes import RESULTS, assert_is
from support.synthetic import Recording

approx = pytest.approx

GPU, CPU = "gpu fp64 device random alone", "cpu fp64 system random alone"
GRID = [(i, 1) for i in (0, 0.25, 1, 4, 8, 16, 64, 256)] + [(i, x) for i in (1, 8, 64) for x in (0.33, 0.67)]
#: GB/s, FP64 GFLOP/s, watts, pJ a flop and pJ a byte.
TRUTH = {"gpu": (3000, 33000, 130, 10, 100), "cpu": (200, 2000, 90, 50, 300)}
H100 = "NVIDIA H100 80GB HBM3"


def roofline(*paths, **options):
    return assert_is(api.roofline(*paths, **options), RESULTS["roofline"])


class Sweep:
    """One rank's calls, two seconds each, and what its devices drew."""

    def __init__(self, speed=1.0):
        self.speed, self.now = speed, 3.0
        self.calls, self.counts = [("roofline/reference/idle", 0.5, 2.5)], {}
        self.watts = {"gpu": [], "cpu": []}

    def call(self, path, gflops, gbytes, lane=0):
        self.calls.append((path, self.now + 0.5, self.now + 2.5, lane))
        self.counts[path] = (2e9 * gflops, 2e9 * gbytes)

    def reference(self, name, gbytes):
        self.call(f"roofline/reference/{name}", 0, gbytes)
        self.now += 3
        return self

    def run(self, *names, grid=GRID, loss=0.0, error=lambda intensity, load: 0):
        """Several series run at once, and then lose this much of their bandwidth."""
        for intensity, load in grid:
            for lane, name in enumerate(names):
                bandwidth, peak, constant, per_flop, per_byte = TRUTH[name[:3]]
                if "fp32" in name:
                    peak, per_flop = 2 * peak, per_flop / 2
                gbytes = self.speed * load * min(bandwidth * (1 - loss), peak / max(intensity, 1e-9))
                watts = constant + gbytes * (per_byte + intensity * per_flop) / 1e3
                self.watts[name[:3]].append((self.now, min(watts * (1 + error(intensity, load)), 700)))
                self.call(
                    f"roofline/{name}/intensity {intensity} load {load}", gbytes * intensity, gbytes, lane
                )
            self.now += 3
        return self

    def power(self, device):
        times = np.arange(-1, self.now + 1, 0.02)
        watts = np.full(len(times), {"gpu": 110.0, "cpu": 60.0}[device])
        for begin, drawn in self.watts[device]:
            watts[(times >= begin) & (times < begin + 3)] = drawn
        return times, watts

    def gpu(self, name="GPU-a", users=(0,), **fields):
        record = synthetic.gpu(name, users, power=self.power("gpu"), limit_watts=700, **fields)
        record.sensor.name = H100
        return record

    def cpu(self):
        return synthetic.cpu(power=self.power("cpu"))

    def rank(self, recording, number=0, **notes):
        notes = {"roofline_peak_gpu_fp64": [34e12]} | notes
        rank = recording.rank(number, 0, self.now, self.calls, notes=notes)
        rank.declared = np.array(
            [(recording.region(p), *pair, 0) for p, pair in self.counts.items()], DECLARED
        )
        return rank


def write(path, sweeps, sensors, **notes):
    recording = Recording()
    ranks = [sweep.rank(recording, number, **notes) for number, sweep in enumerate(sweeps)]
    return recording.node(ranks, sensors).write(path)


def solver(path, gpus=2, name=H100, counts=(2 * 1500e9, 2 * 1500e9), region="solve"):
    """Each GPU draws 400 W, and works for 2 s at half of the bandwidth."""
    recording, ranks, sensors = Recording(), [], []
    for number in range(gpus):
        ranks.append(recording.rank(number, 0, 4, [(region, 1, 3), ("output", 3, 3.5)]))
        ranks[-1].declared = np.array([(recording.region(region), *counts, 0)] if counts else [], DECLARED)
        sensors.append(synthetic.gpu(f"GPU-{number}", [number], power=synthetic.steady(400, 4)))
        sensors[-1].sensor.name = name
    return recording.node(ranks, sensors).write(path)


def named(result):
    return {series["name"]: series for series in result["series"]}


def terms(series):
    return [series["fit"][key] for key in ("constant_watts", "pj_per_flop", "pj_per_byte")]


def codes(result):
    return {warning["code"] for warning in result["warnings"]}


def table(result):
    """The text with its lines joined, once both forms are known to be well made."""
    assert json.loads(as_json(result)) == result
    assert max(map(len, text(result).splitlines())) <= 80
    return " ".join(text(result).split())


@pytest.fixture(scope="module")
def mapped(tmp_path_factory):
    sweep = Sweep().reference("gpu copy", 3125).reference("cpu triad", 250).run(GPU).run(CPU)
    sweep.run(GPU.replace("alone", "together"), CPU.replace("alone", "together"), loss=0.2)
    path = tmp_path_factory.mktemp("roofline") / "roofline.h5"
    return write(path, [sweep], [sweep.gpu(), sweep.cpu()], roofline_skipped=["managed memory: not offered"])


@pytest.fixture(scope="module")
def result(mapped):
    return roofline(mapped)


def test_the_time_roofline_is_held_against_the_copy_and_the_fma_peak(result):
    gpu, cpu = (named(result)[name]["time_roofline"] for name in (GPU, CPU))
    assert [gpu["gbytes_per_second"], gpu["gflops_per_second"], gpu["ridge"]] == approx([3000, 33000, 11])
    assert [gpu["fraction_of_reference"], gpu["fraction_of_fma_peak"]] == approx([0.96, 33 / 34])
    assert (cpu["fraction_of_reference"], cpu["fraction_of_fma_peak"]) == (approx(0.8), None)
    assert "3000 GB/s (96% of a copy), 33000 GFLOP/s (97% of the FMA peak)" in table(result)
    assert "Skipped: - managed memory: not offered" in table(result)


def test_the_fit_finds_each_devices_own_costs_alone_and_together(result):
    assert len(result["series"]) == 4
    for series in result["series"]:
        assert terms(series) == approx(TRUTH[series["device"]][2:], rel=1e-3)
        assert series["fit"]["unseen_error_worst"] < 1e-3
    assert named(result)[GPU]["idle_watts"]["value"] == approx(110)


def test_the_energy_roofline_runs_through_the_uncapped_points_at_full_load(result):
    series = named(result)[GPU]
    line = {point["intensity"]: point["gflops_per_joule"] for point in series["energy_roofline"]["line"]}
    assert line[1] == approx(3000 / 460, rel=1e-3)
    assert series["energy_roofline"]["best"]["value"] == approx(line[256], rel=1e-3)


def test_what_each_device_loses_to_the_other_is_given(result):
    assert len(result["together"]) == 2
    for entry in result["together"]:
        assert [entry["streaming_loss"], entry["compute_loss"]] == approx([0.2, 0], abs=1e-9)
    assert "gpu fp64 device random 20.0% 0.0% 20.0%" in table(result)


def test_points_at_the_limit_or_throttled_are_marked_and_left_out(tmp_path):
    sweep = Sweep().run(GPU, grid=[*GRID, (11, 1)], error=lambda i, load: -0.3 * (i == 4))
    times = np.arange(0.2, sweep.now)
    # An idle GPU has a reason too, which is no cap.
    reasons = np.where((times > 13) & (times < 14), 0x04, 0x01)
    found = roofline(write(tmp_path / "r.h5", [sweep], [sweep.gpu(throttle_reasons=(times, reasons))]))
    (series,) = found["series"]
    assert [point["intensity"] for point in series["points"] if point["capped"]] == [4, 11]
    assert terms(series) == approx([130, 10, 100], rel=1e-3)
    assert "(2 capped left out)" in table(found)


def test_the_error_on_unseen_points_shows_what_the_residual_hides(tmp_path):
    sweep = Sweep().run(GPU, error=lambda intensity, load: 0.25 * (intensity == 0))
    fit = roofline(write(tmp_path / "r.h5", [sweep], [sweep.gpu()]))["series"][0]["fit"]
    assert fit["unseen_error_worst"] == approx(0.2, abs=1e-3)
    assert max(fit["unseen_error_typical"], fit["residual"]) < 0.06


def test_no_cost_is_negative():
    gflops, gbytes = np.array([[0, 1, 2, 0, 1, 2], [1, 1, 1, 2, 2, 2]]) * 1e3
    found = roofline_fit.fit_power(gflops, gbytes, 200 - gflops / 100 + gbytes / 10)
    assert (found["pj_per_flop"], found["pj_per_byte"]) == (0, approx(100, rel=0.01))


@pytest.mark.parametrize("grid", [GRID[:4], [(4, load / 8) for load in range(1, 8)]])
def test_too_few_points_or_one_intensity_give_no_fit(tmp_path, grid):
    sweep = Sweep().run(GPU, grid=grid)
    found = roofline(write(tmp_path / "r.h5", [sweep], [sweep.gpu()]))
    assert found["series"][0]["fit"] is None
    assert "Fit: none, since" in table(found)


def test_estimated_power_is_marked_and_nothing_is_fitted_to_it(tmp_path):
    sweep = Sweep().run(CPU)
    found = roofline(write(tmp_path / "r.h5", [sweep], [synthetic.estimate(50, 100, 200, sweep.now)]))
    (series,) = found["series"]
    assert (series["fit"], series["energy_roofline"]["basis"]) == (None, "estimated")
    assert "~100 ~20.0" in table(found)
    assert "its power is estimated" in table(found)


def test_without_a_sensor_there_is_still_a_time_roofline(tmp_path):
    found = roofline(write(tmp_path / "r.h5", [Sweep().run(CPU)], []))
    (series,) = found["series"]
    assert (series["points"][0]["watts"], series["energy_roofline"]) == (None, None)
    assert "200 GB/s, 2000 GFLOP/s" in table(found)


def test_a_superchips_one_sensor_is_not_split(tmp_path):
    together = GPU.replace("alone", "together")
    sweep = Sweep().run(GPU).run(together, CPU.replace("alone", "together"))
    (times, gpu), (_, cpu) = sweep.power("gpu"), sweep.power("cpu")
    chip = synthetic.sensor("chip", "combined", ["gpu:GPU-a", "cpu:0"], users=[0], power=(times, gpu + cpu))
    found = roofline(write(tmp_path / "r.h5", [sweep], [chip]))
    assert terms(named(found)[GPU]) == approx([130 + 60, 10, 100], rel=1e-3)
    for series in found["series"][1:]:
        assert (series["fit"], series["points"][0]["gflops_per_joule"]) == (None, None)
        assert series["points"][0]["watts"]["value"] == approx(430 + 150)
    assert "one sensor across CPU and GPU, not split" in table(found)


def test_ranks_with_their_own_gpus_show_their_spread(tmp_path):
    sweeps = [Sweep().run(GPU), Sweep(0.9).run(GPU)]
    sensors = [sweep.gpu(f"GPU-{n}", [n]) for n, sweep in enumerate(sweeps)]
    found = roofline(write(tmp_path / "r.h5", sweeps, sensors))
    assert found["series"][0]["time_roofline"]["gbytes_per_second"] == approx(2850)
    assert terms(found["series"][0]) == approx([130, 10, 100], rel=1e-3)
    assert "2700 to 3000 GB/s" in table(found)
    assert "Slowest: rank 1." in table(found)


def test_ranks_that_share_a_gpu_or_a_node_add_up(tmp_path):
    whole, half = (Sweep(speed).run(GPU).run(CPU) for speed in (1, 0.5))
    found = roofline(write(tmp_path / "r.h5", [half, half], [whole.gpu(users=[0, 1]), whole.cpu()]))
    for series in found["series"]:
        assert terms(series) == approx(TRUTH[series["device"]][2:], rel=1e-3)
        assert series["spread"] is None
    assert named(found)[GPU]["time_roofline"]["fraction_of_fma_peak"] == approx(33 / 34)


def test_a_failed_point_is_left_out_with_a_warning(tmp_path):
    sweep = Sweep().run(GPU)
    del sweep.counts[f"roofline/{GPU}/intensity 4 load 1"]
    found = roofline(write(tmp_path / "r.h5", [sweep], [sweep.gpu()]))
    assert len(found["series"][0]["points"]) == len(GRID) - 1
    assert "failed_points" in codes(found)


def test_a_jobs_regions_are_placed_for_one_device(mapped, tmp_path):
    found = roofline(mapped, solver(tmp_path / "job.h5"))
    (region,) = found["placed"]["regions"]
    (roof,) = region["roofs"]
    assert [region["intensity"], region["gflops_per_second"]] == approx([1, 1500])
    assert (roof["series"], roof["bound"], roof["fraction_of_time_roof"]) == (GPU, "memory", approx(0.5))
    assert roof["fraction_of_energy_roof"]["value"] == approx((1500 / 400) / (3000 / 460), rel=1e-3)
    assert "solve FP64 1.00 1500 50.0% 3.75" in table(found)
    assert not found["warnings"]


@pytest.mark.parametrize(
    ("job", "code"),
    [
        ({"name": "A100"}, "other_hardware"),
        ({"counts": None}, "nothing_placed"),
        ({"counts": (1e15, 1e12)}, "above_roof"),
    ],
)
def test_a_job_that_does_not_belong_on_the_rooflines_gets_a_warning(mapped, tmp_path, job, code):
    assert codes(roofline(mapped, solver(tmp_path / "job.h5", **job))) == {code}


def test_a_placed_regions_estimated_energy_stays_marked(mapped, tmp_path):
    job = synthetic.one_rank(4, synthetic.estimate(50, 100, 200, 4), calls=[("solve", 1, 3)])
    job.nodes[0].ranks[0].declared = np.array([(job.region("solve"), 2e11, 2e11, 0)], DECLARED)
    found = roofline(mapped, job.write(tmp_path / "job.h5"))
    assert found["placed"]["regions"][0]["roofs"][0]["fraction_of_energy_roof"]["basis"] == "mixed"
    assert "50.0% ~1.00" in table(found)


def test_a_file_that_is_no_roofline_is_refused(tmp_path):
    with pytest.raises(Error, match="holds no roofline"):
        roofline(solver(tmp_path / "job.h5", region="roofline"))


def test_the_heatmap_follows_the_points_and_stays_among_them():
    loads = np.array([(0, 0), (1, 0), (0, 1), (0.3, 0.3), (0.3, 0.3)])
    x, y, watts = surface(loads, 100 + loads @ [300, 200], 20).T
    assert watts == approx(100 + 300 * x + 200 * y)
    assert 1 <= (x + y).max() < 1.1


@pytest.fixture
def one_series(tmp_path):
    pytest.importorskip("vl_convert")
    sweep = Sweep().run(GPU)
    return str(write(tmp_path / "r.h5", [sweep], [sweep.gpu()]))


def test_a_report_knows_a_roofline_and_draws_its_three_plots(one_series, tmp_path):
    assert main.run(["report", one_series, "-o", str(tmp_path / "all.svg")]) == 0
    drawn = (tmp_path / "all.svg").read_text()
    assert all(f">{title}<" in drawn for title in ("Power by load", "Time roofline", "Energy roofline"))


def test_a_report_places_a_job_on_a_roofline_only(one_series, tmp_path, capsys):
    job, output = str(solver(tmp_path / "job.h5", region="flux <x>")), tmp_path / "energy.svg"
    assert main.run(["report", one_series, "-o", str(output), "--plot", "energy", "--place", job]) == 0
    assert ">flux &lt;x&gt;<" in output.read_text()
    assert main.run(["report", job, "-o", str(output), "--place", one_series]) == 2
    assert "holds no roofline" in capsys.readouterr().err
