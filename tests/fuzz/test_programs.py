"""A short, seeded run. `python -m tests.fuzz` is the long one."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings

from nautilus.codegen.triton import operators
from nautilus.schedules import blocks
from tests.fuzz.checks import BACKENDS, check_compiled, check_off_gpu
from tests.fuzz.programs import Input, Program, Step
from tests.fuzz.strategies import programs

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")
SEEDED = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))


@settings(SEEDED, max_examples=50)
@given(programs())
def test_every_form_agrees_with_eager(program):
    check_off_gpu(program)


@pytest.mark.parametrize("backend", ["interpreter", *(pytest.param(name, marks=pytest.mark.gpu) for name in BACKENDS)])
@settings(SEEDED, max_examples=6)
@given(program=programs())
def test_the_compiled_function_agrees_with_eager(backend, program):
    check_compiled(program, *(("triton", "cpu") if backend == "interpreter" else (backend, "cuda")))


def _one_step(code):
    return Program({"x0": Input((3, 37), torch.float32)}, (Step("t0", code, rounds=True),), ("t0",))


def test_a_scheduler_that_forgets_padding_is_caught(monkeypatch):
    monkeypatch.setattr(blocks._Builder, "_padded", lambda self, tile, axis, neutral: tile)
    with pytest.raises(AssertionError, match="the tile evaluator"):
        check_off_gpu(_one_step("x0.sigmoid().sum(-1)"))


def test_a_generator_that_is_slightly_off_is_caught(monkeypatch):
    monkeypatch.setitem(operators._FUNCTIONS, "erf", "1.0001 * libdevice.erf")
    with pytest.raises(AssertionError, match="generated code"):
        check_off_gpu(_one_step("x0.erf()"))
