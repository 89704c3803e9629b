"""Sequences of calls: what changes between them, what they change, and what they must leave alone."""

import pytest
import torch
import torch.nn.functional as F

from tests.hazards.harness import in_both_types


def assert_same(ours, theirs):
    narrow = any(x.element_size() == 2 for x in torch.utils._pytree.tree_leaves(theirs))
    tolerance = 2e-2 if narrow else 1e-4
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)


def test_scalars_that_compare_equal_are_told_apart(machine, draw):
    def fn(n, step):
        return n + step, 1 / (n * step)

    compiled, n = machine.compile(fn), draw.integers(1, 9, 37).int()
    for step in (True, 1, 1.0, -0.0, 0.0, 0):
        assert_same(compiled(n, step), fn(n, step))


def test_a_temperature_that_changes_sign(machine, draw):
    def fn(x, temperature):
        return (x / temperature).softmax(-1)

    compiled, x = machine.compile(fn), draw.normal(3, 131, scale=40)
    for temperature in (0.5, 2.0, -0.5, 1e-3, -7.0):
        assert_same(compiled(x, temperature), fn(x, temperature))


def test_closures_and_attributes_that_change(machine, draw):
    norm, settings = torch.nn.LayerNorm(37, device=draw.device).requires_grad_(False), {"axis": 0}

    def fn(x):
        return norm(x).sum(settings["axis"])

    compiled, x = machine.compile(fn), draw.normal(37, 37)
    for change in (lambda: None, lambda: settings.update(axis=1), lambda: norm.weight.normal_()):
        change()
        assert_same(compiled(x), fn(x))
    norm.eps = 3.0
    assert_same(compiled(x), fn(x))


@in_both_types
def test_layouts_that_change_under_one_shape(machine, draw):
    def fn(x, w):
        return (x @ w).tanh()

    compiled, store, w = machine.compile(fn), draw.normal(64 * 128 + 1), draw.normal(64, 64, scale=0.1)
    square = store[:4096].view(64, 64)
    for x in (square, store[1:4097].view(64, 64), square.T, store[1:].view(64, 128)[:, ::2], square):
        assert_same(compiled(x, w), fn(x, w))


def test_sizes_that_change_through_one_and_zero(machine, draw):
    def fn(x):
        return x.softmax(-1), x.mean(-1)

    compiled = machine.compile(fn)
    for shape in ((4, 64), (4, 61), (4, 64), (4, 1), (4, 65), (4, 0)):
        x = draw.normal(*shape)
        assert_same(compiled(x), fn(x))


@pytest.mark.parametrize(
    "step",
    [
        lambda x, y: x.copy_(x.flip(0) + y).sum(),
        lambda x, y: x.sub_(x.mean(0)).mul_(y).amax(),
        lambda x, y: x[1:].copy_(x[:-1] * 2).sum(),
        lambda x, y: x.copy_(x @ y / 8).sum(),
        lambda x, y: (x + 0, x.copy_(y), y.add_(x.T))[0],
    ],
    ids=["flipped", "centred", "shifted", "product", "swapped"],
)
def test_an_update_reads_the_old_values_and_happens_once(machine, draw, step):
    theirs = draw.normal(67, 67), draw.normal(67, 67)
    ours, compiled = [x.clone() for x in theirs], machine.compile(step)
    for _ in range(2):
        torch.testing.assert_close(compiled(*ours), step(*theirs), rtol=1e-3, atol=1e-3)
        assert_same(ours, list(theirs))


def test_arguments_that_begin_to_overlap(machine, draw):
    def fn(a, b):
        a.mul_(2)
        return (a + b).sum(-1)

    compiled, start = machine.compile(fn), draw.normal(12, 37)
    for first, second in ((0, 6), (0, 2), (3, 1), (4, 4), (6, 0)):
        ours, theirs = start.clone(), start.clone()
        assert_same(*(f(x[first : first + 6], x[second : second + 6]) for f, x in ((compiled, ours), (fn, theirs))))
        assert_same(ours, theirs)


def test_results_alias_as_in_eager_and_outlive_the_next_call(machine, draw):
    compiled, x = machine.compile(lambda x: (x.T, x * 1, x + 1, x + 1)), draw.normal(5, 37)
    view, copy, first, second = compiled(x)
    compiled(x * 2)
    assert view.data_ptr() == x.data_ptr()
    assert len({tensor.data_ptr() for tensor in (x, copy, first, second)}) == 4
    assert_same((copy, first, second), (x, x + 1, x + 1))


def test_compiling_draws_no_random_numbers_and_results_repeat(machine, draw):
    def states():
        return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if draw.device == "cuda" else [])]

    args, before = draw.attention(4, 2056), states()
    compiled = machine.compile(lambda q, k, v: (q @ k.T).softmax(-1) @ v)
    assert torch.equal(compiled(*args), compiled(*args))
    assert all(map(torch.equal, before, states()))


def test_gradients_for_cotangents_of_any_layout(machine, draw):
    def fn(x, gain):
        return F.rms_norm(x, (70,), gain).log_softmax(-1)

    args = draw.normal(9, 70).requires_grad_(), draw.normal(70).requires_grad_()
    ours, theirs = machine.compile(fn)(*args), fn(*args)
    for cotangent in (draw.normal(9, 70), draw.normal(70, 9).T, draw.normal(1, 1).expand(9, 70)):
        assert_same(*(torch.autograd.grad(y, args, cotangent, retain_graph=True) for y in (ours, theirs)))
    assert_same(ours, theirs)
