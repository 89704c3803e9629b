from dataclasses import replace

import pytest

from benchmarks.workload import Draw
from nautilus import codegen, runtime
from nautilus.ir.tile import Check, Launch, statements
from nautilus.ir.tile_check import check_tile_program
from tests.cuda.cases import CASES, FAST, assert_matches, assert_right, scheduled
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


def test_indices_are_checked_apart_from_the_products():
    def shifted(x, weight, table, rows):
        return x @ weight.T + table[rows]

    draw = Draw("cpu", 0)
    args = draw.normal(130, 1040), draw.weight(136, 1040), draw.normal(9, 136), draw.integers(9, 130)
    schedule = scheduled(shifted, args, 128, 96, FAST | {"run": 1})
    check_tile_program(schedule)
    checking = [any(isinstance(s, Check) for s in statements(kernel.body)) for kernel in schedule.kernels]
    assert checking == [True, False]
    assert_matches(shifted, lambda _: args, "cpu", lambda _: schedule, emulated)
    args[3][77] = 9
    with pytest.raises(Exception, match="index out of range"):
        assert_matches(shifted, lambda _: args, "cpu", lambda _: schedule, emulated)
