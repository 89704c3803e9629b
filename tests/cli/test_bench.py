import json
import re

import pytest

from nautilus.cli.bench import Results, Row, time_rows
from nautilus.cli.spec import Case
from tests.cli.specs import MODEL, NORMALISE, refusal
from tests.tuning.machines import Simulated

RIGHT = """
def _right(rows, gain):
    return torch.nn.functional.rms_norm(rows, gain.shape, gain, 1e-6)

seen = {}
def normalise(rows, gain):
"""
FAULTS = {
    "caches its output": ("return seen.setdefault(rows.data_ptr(), _right(rows, gain))", "relative error.*fresh"),
    "skips a tile": ("out = torch.empty_like(rows); out[:8] = _right(rows[:8], gain); return out", "never written"),
    "zeroes a tile": ("out = _right(rows, gain); out[8:, 32:] = 0; return out", "relative error"),
    "changes its input": ("return rows.copy_(_right(rows, gain))", "changes input 0"),
    "rounds too much": ("return _right(rows, gain).half().float()", "relative error"),
    "overflows": ("return _right(rows, gain) + 0 * rows.exp()", "NaN or infinite.*offset"),
    "has another type": ("return _right(rows, gain).double()", "float64"),
    "raises": ("return rows.missing", "raises AttributeError"),
}


def verdict(result):
    return result.exit_code, json.loads(result.stdout)["rows"][-1]["complaint"]


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr("nautilus.pipeline._own_target", lambda: None)


def test_a_right_kernel_passes(nautilus, spec, no_gpu):
    result = nautilus("bench", spec(NORMALISE), "--kernel", spec(RIGHT + "    return _right(rows, gain)", "kernel.py"))
    assert result.exit_code == 0
    assert "nothing was timed" in result.stdout


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_kernel_is_caught(nautilus, spec, no_gpu, fault):
    body, complaint = FAULTS[fault]
    status, found = verdict(
        nautilus("bench", spec(NORMALISE), "--kernel", spec(f"{RIGHT}    {body}", "k.py"), "--json")
    )
    assert status == 1
    assert re.search(complaint, found)


def test_a_model_is_judged_with_the_specs_weights(nautilus, spec, no_gpu):
    other = MODEL.replace("Model(", "ModelNew(").replace("super().__init__()", "super().__init__(); torch.rand(9)")
    assert verdict(nautilus("bench", spec(MODEL), "--kernel", spec(other, "new.py"), "--json")) == (0, None)


def test_with_no_gpu_there_is_nothing_to_time(nautilus, spec, no_gpu):
    assert "needs a CUDA GPU" in refusal(nautilus("bench", spec(NORMALISE)))


def test_a_time_below_the_floor_is_flagged():
    machine, rows = Simulated(), [Row("eager"), Row("kernel")]
    machine.timers = lambda functions, *_: [lambda _: functions[0]()]
    time_rows(machine, Case(None, []), [(rows[0], lambda: 30.0), (rows[1], lambda: 3.0)], floor_us=10.0)
    assert [(row.us, row.below_floor) for row in rows] == [(30, False), (3, True)]
    assert "BELOW THE FLOOR" in str(list(Results("GPU", 10.0, rows).table().columns[-1].cells)[-1])


@pytest.mark.gpu
def test_all_contenders_are_timed_on_a_gpu(nautilus, spec):
    kernel = spec(RIGHT + "    return _right(rows, gain)", "kernel.py")
    inputs = ["-i", "bf16[4096,1024]", "-i", "bf16[1024]"]
    result = nautilus("bench", spec(NORMALISE), *inputs, "--kernel", kernel, "--effort", "none", "--json")
    rows = json.loads(result.stdout)["rows"]
    assert [(row["name"], row["complaint"]) for row in rows[2:]] == [("nautilus", None), ("kernel", None)]
    assert all(row["us"] > 0 for row in rows)
