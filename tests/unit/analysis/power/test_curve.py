import numpy as np
import pytest

from support.synthetic import gpu, one_rank

TIMES = np.arange(-1, 4, 0.02)
WATTS = np.where((TIMES > 1) & (TIMES < 2), 500, 100)
PRIOR = {"power": {"delay_ms": 10, "tau_ms": 20, "delay_error_ms": 10, "tau_error_ms": 15}}


def test_the_same_signal_has_the_same_range_on_one_gpu_and_on_two():
    def relative_range(count):
        sensors = [gpu(f"GPU-{n}", power=(TIMES, WATTS), details={"response": PRIOR}) for n in range(count)]
        figure = one_rank(3, *sensors, calls=[("solve", 1, 2)]).summary()["regions"][0]["energy"]["gpu"]
        return (figure["high"] - figure["low"]) / figure["value"]

    assert relative_range(2) == pytest.approx(relative_range(1))
    assert relative_range(1) > 0.05
