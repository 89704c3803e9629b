"""A choice between products by position."""

import pytest
import torch

from benchmarks.suite import qkv
from benchmarks.workload import Draw
from nautilus.ir.expr import walk
from nautilus.ir.tile import Assign, Dot, Loop
from tests.cuda.cases import FAST, PLAIN, assert_matches, scheduled
from tests.cuda.emulation import emulated
from tests.hazards.harness import positions
from tests.schedules.running import assert_every_family_matches, best_schedule

NEAR = {"the diagonal": lambda i, j: i - j < 70, "the first keys": lambda i, j: j < 40}


def mixed(near):
    def attention(q, k, v, rough_q, rough_k):
        i, j = positions(scores := q @ k.mT)
        scores = torch.where(near(i, j), scores, rough_q @ rough_k.mT).float() / 8
        return scores.masked_fill(j > i, -torch.inf).softmax(-1).to(v.dtype) @ v

    return attention


def inputs(d, heads=1, length=330):
    drawn = qkv(1, heads, heads, length, length, 64)
    return *drawn(d), *drawn(d)[:2]


@pytest.mark.parametrize("name", NEAR)
def test_only_the_edges_make_both_products(name):
    (kernel,) = best_schedule(mixed(NEAR[name]), *inputs(Draw("meta", 0), 16, 4096)).kernels
    bodies = ([s.value for s in loop.body if isinstance(s, Assign)] for loop in kernel.body if isinstance(loop, Loop))
    assert {sum(isinstance(node, Dot) for node in walk(*values)) for values in bodies} == {2, 3}
    assert_every_family_matches(mixed(NEAR[name]), *inputs(Draw("cpu", 0)), most=4)


@pytest.mark.parametrize(("name", "knobs"), [("the diagonal", FAST | {"run": 2}), ("the first keys", PLAIN)])
def test_warpgroups_load_a_side_only_where_it_is_used(name, knobs):
    fn = mixed(NEAR[name])
    assert_matches(fn, inputs, "cpu", lambda args: scheduled(fn, args, 128, 64, knobs | {"peel": 1}), emulated)
