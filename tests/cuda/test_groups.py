from dataclasses import replace

import pytest

from nautilus import codegen, runtime
from nautilus.ir.tile import Launch
from tests.cuda.cases import CASES, assert_right
from tests.cuda.emulation import emulated


@pytest.mark.parametrize("name", CASES)
def test_on_emulated_hardware(name):
    assert_right(name, "cpu", emulated)


def _with_bounded_waits(schedule):
    def checking(step):
        return replace(step, kernel=replace(step.kernel, knobs={**step.kernel.knobs, "checking": 1}))

    steps = tuple(checking(step) if isinstance(step, Launch) else step for step in schedule.steps)
    return runtime.load(codegen.module_source(replace(schedule, steps=steps)), schedule.name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_on_the_gpu(name):
    assert_right(name, "cuda", _with_bounded_waits)
