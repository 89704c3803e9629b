"""The best of a row by one warp, against a stable sort."""

from dataclasses import replace

import pytest
import torch

from benchmarks.workload import Draw
from nautilus import codegen, runtime
from nautilus.ir.link import link
from nautilus.ir.space import Decision
from tests.cuda.emulation import emulated
from tests.schedules.picking import unpruned
from tests.schedules.running import searched, spaces_of

# name: (the row's length, the ranks, the type, whether the largest come first, the loop's tile or None for no loop)
CASES = {
    "many": (700, 200, torch.float32, True, 256),
    "few_of_many": (1500, 5, torch.float32, False, 128),
    "selected": (1900, 300, torch.float32, True, None),
    "narrow": (300, 40, torch.bfloat16, True, 128),
    "whole": (60, 2, torch.float16, True, None),
    "everything": (100, 100, torch.int32, False, None),
}


def _check(name, device, load):
    length, ranks, dtype, largest, tile = CASES[name]
    x = (Draw(device, 0).normal(3, length, dtype=torch.float32) * 9).to(dtype)
    if dtype.is_floating_point:
        x[0, 3:8] = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0, -0.0])
        x[1] = x[1].round()
    program, pieces = searched(lambda x: tuple(x.topk(ranks, largest=largest)), [x], "cuda")

    def forced(space):
        plan = unpruned(space.plans[0], "cuda")
        choice = next(c for c in plan.stages[0].choices if c.family[0] == "c" and ("j0" in c.knobs) == bool(tile))
        return Decision(plan, (replace(choice, knobs={**choice.knobs, **({"j0": tile} if tile else {})}),))

    values, places = load(link(program, pieces, {space: forced(space) for space in spaces_of(pieces)}))(x)
    wanted = x.cpu().sort(descending=largest, stable=True)
    torch.testing.assert_close(values.cpu(), wanted.values[:, :ranks], rtol=0, atol=0, equal_nan=True)
    assert torch.equal(places.cpu(), wanted.indices[:, :ranks])


@pytest.mark.parametrize("name", CASES)
def test_on_emulated_hardware(name):
    _check(name, "cpu", emulated)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_on_the_gpu(name):
    _check(name, "cuda", lambda schedule: runtime.load(codegen.module_source(schedule), schedule.name))
