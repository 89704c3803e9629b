"""Repairs are derived from the formula and proved, and they let dependent reductions share one pass."""

from dataclasses import replace

import pytest
import sympy
import torch
import torch.nn.functional as F

from nautilus.ir.expr import tensors_read
from nautilus.ir.link import link
from nautilus.ir.tile import Loop, expressions, statements
from nautilus.schedules.repair import derive, refute
from tests.schedules.picking import looping, unpruned
from tests.schedules.running import run, searched, spaces_of

# A centred value, its shift, other data, a constant, and two values that are known only after the loop.
y, d, x, c, a, p = sympy.symbols("y0 d0 x0 c0 a0 p0")


def derived(summand):
    return derive(summand, ((y, d),), frozenset({x, y}), frozenset({a, p}))


def test_the_repair_of_online_softmax_is_derived():
    repair, weighted = derived(2 ** (c * y + a) * x / p), 2 ** (c * y) * x
    assert repair.moved == ((weighted, ((2 ** (c * d), weighted),)),)
    assert repair.finish == ((2**a / p, weighted),)


def test_a_square_needs_the_lower_moments():
    moved = {basis: {b: k for k, b in parts} for basis, parts in derived((y + a) ** 2).moved}
    assert moved == {y**2: {y**2: 1, y: 2 * d, 1: d**2}, y: {y: 1, 1: d}, 1: {1: 1}}


@pytest.mark.parametrize("factor", [1, 2**-d, 2 ** (2 * d), 1 + d])
def test_z3_refutes_a_wrong_factor(factor):
    right = derived(2 ** (y + a))
    assert refute(right) is None
    assert "counterexample" in refute(replace(right, moved=((2**y, ((sympy.sympify(factor), 2**y),)),)))


def test_z3_refutes_a_missing_cross_term_and_a_wrong_finish():
    right = derived((y + a) ** 2)
    without_cross_term = tuple(
        (basis, tuple(part for part in parts if part[0] != 2 * d)) for basis, parts in right.moved
    )
    assert "counterexample" in refute(replace(right, moved=without_cross_term))
    assert "counterexample" in refute(replace(right, finish=right.finish[1:]))


@pytest.mark.parametrize("summand", [1 / (y + a), 2 ** ((y + a) ** 2), (y + a) ** 12], ids=str)
def test_some_summands_have_no_repair(summand):
    assert derived(summand) is None


def centred(x):
    return x - x.mean(-1, keepdim=True)


def entropy(x):
    return -(x.softmax(-1) * x.log_softmax(-1)).sum(-1)


def divergence(x, other):
    return (x.softmax(-1) * (x.log_softmax(-1) - other.log_softmax(-1))).sum(-1)


# name: (function, the shapes of its other arguments, passes over x)
CASES = {
    "logsumexp": (lambda x: x.logsumexp(-1), [], 1),
    "softmin": (lambda x, v: (x * -0.5).softmax(-1) @ v, [(1100, 16)], 1),
    "variance": (lambda x: centred(x).square().mean(-1), [], 1),
    "entropy": (entropy, [], 1),
    "divergence": (divergence, [(16, 1100)], 1),
    "layer_norm_before_product": (lambda x, w: F.layer_norm(x, (1100,)) @ w, [(1100, 16)], 1),
    "absolute_deviation": (lambda x: centred(x).abs().sum(-1), [], 2),
    "count_above_mean": (lambda x: (centred(x) > 0).sum(-1), [], 2),
    "scaled_by_maximum": (lambda x: (x / x.amax(-1, keepdim=True)).square().sum(-1), [], 2),
}


@pytest.mark.parametrize("name", CASES)
def test_passes_over_the_data(name):
    fn, shapes, passes = CASES[name]
    torch.manual_seed(0)
    # Rising values move the reference at every step.
    args = [torch.randn(16, 1100) + torch.linspace(0, 20, 1100), *map(torch.randn, shapes)]
    program, pieces = searched(fn, args)
    schedule = link(program, pieces, {space: looping(unpruned(space.plans[0])) for space in spaces_of(pieces)})

    def reads_x(loop):
        read = tensors_read(*(expr for statement in statements(loop.body) for expr in expressions(statement)))
        return any(tensor.name == "x" for tensor in read)

    # The last, ragged tile may have a loop of its own, which does not begin at 0.
    loops = [s for kernel in schedule.kernels for s in statements(kernel.body) if isinstance(s, Loop) and reads_x(s)]
    assert sum(loop.start.value == 0 for loop in loops) == passes
    torch.testing.assert_close(run(schedule, fn, args)[0], fn(*args), rtol=1e-4, atol=1e-4)
