from unittest import mock

import pytest
import torch

import nautilus
from nautilus import pipeline
from nautilus.options import Options
from nautilus.tuning.gate import Gate
from nautilus.tuning.machine import Gpu
from nautilus.tuning.records import all_records
from nautilus.tuning.tuner import Control
from tests.tuning.machines import Searched, row_sums, without_last_block

pytestmark = pytest.mark.gpu


def test_a_first_call_tunes_and_leaves_the_callers_state_alone():
    x = torch.randn(512, 3000, device="cuda")
    before, state = x.clone(), torch.cuda.get_rng_state()
    torch.testing.assert_close(nautilus.compile(row_sums, strict=True)(x), row_sums(x))
    assert torch.equal(x, before)
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert [record.effort for record in all_records() if record.us] == ["quick"]
    torch.compiler.reset()
    with mock.patch.object(pipeline, "search", None):
        torch.testing.assert_close(nautilus.compile(row_sums, strict=True)(x), row_sums(x))


def test_the_gate_catches_a_missing_block():
    searched, gpu = Searched(row_sums, torch.randn(512, 3000, device="cuda")), Gpu(torch.device("cuda"))
    stage = searched.spaces[0].plans[0].stages[0]
    whole = next(choice for choice in stage.choices if "split" not in choice.knobs)
    gate, program = Gate(stage.program, searched.args, "ieee", gpu.device), stage.lower(whole)
    assert gate.complaint(gpu.load(program)) is None
    assert "never written" in gate.complaint(gpu.load(without_last_block(program)))


def test_tuning_with_no_memory_to_spare_still_gives_a_kernel():
    x = torch.randn(16384, 4096, device="cuda")
    searched, gpu, expected = Searched(row_sums, x), Gpu(x.device), row_sums(x)
    setting = pipeline.setting_for(Options(), pipeline.find_target(None))
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + x.nbytes // 2
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.get_device_properties(x.device).total_memory)
    try:
        compiled, complete = pipeline.tuned(searched.program, setting, [x], gpu, "quick", Control())
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert not complete
    torch.testing.assert_close(gpu.load(compiled.linked)(x)[0], expected)
