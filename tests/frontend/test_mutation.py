"""Writes to inputs, and inputs that share memory."""

import pytest
import torch

from nautilus.ir.algebra import Definition, Update
from tests.frontend.lifting import Evaluated, assert_lifts


def by_index(cache, new, at):
    cache[:, at] = new


def by_index_copy(cache, new, at):
    cache.index_copy_(1, at, new)


def by_slice(cache, new, at):
    cache[:, 3:5] = new


def by_scatter(cache, new, at):
    cache.scatter_(1, at[None, :, None].expand(new.shape), new)


def through_views(cache, new, at):
    cache[1, :, 1:][at] = new[0, :, 1:]


def twice(cache, new, at):
    cache[:, at] = new
    cache[0, 10:12] += new[1]


@pytest.mark.parametrize("write", [by_index, by_index_copy, by_slice, by_scatter, through_views, twice])
def test_a_cache_update_touches_only_what_it_writes(write):
    def step(cache, new, at):
        write(cache, new, at)
        return cache.sum(1), cache[:, :7]

    (program,) = assert_lifts(step, torch.randn(2, 50, 4), torch.randn(2, 2, 4), torch.tensor([6, 1])).programs
    assert all(50 not in step.tensor.shape for step in program.steps if isinstance(step, Definition))
    updates = [step for step in program.steps if isinstance(step, Update)]
    assert updates and all(axis.size != 50 for step in updates for axis in step.axes)


def old_value_read_later(x, y):
    changed = x.index_put((torch.tensor([1]),), y[0])
    total = x.sum(0)
    x.copy_(changed)
    return total, changed


def swap(x, y):
    kept = x.clone()
    x.copy_(y)
    y.copy_(kept)


def shift(x, y):
    x[1:] = x[:-1].clone()
    return x * y


def not_in_place(x, y):
    return x.slice_scatter(y[:1], 0, 2, 3), x.sum()


def optimiser_step(x, y):
    y.mul_(0.5).add_(1)
    x.sub_(y)
    return y.square().sum(-1)


@pytest.mark.parametrize("function", [old_value_read_later, swap, shift, not_in_place, optimiser_step])
def test_reads_see_the_values_that_eager_sees(function):
    assert_lifts(function, torch.randn(4, 3), torch.randn(4, 3))


def test_a_result_aliases_an_input_only_if_it_does_in_eager():
    def function(x, y):
        changed = x.index_put((torch.tensor([1]),), y[0])
        x.copy_(changed)
        y[0] = 1
        return changed, y[1:]

    x, y = torch.randn(4, 3), torch.randn(4, 3)
    changed, tail = Evaluated(function)(x, y)
    assert changed.data_ptr() != x.data_ptr() and tail.data_ptr() == y[1:].data_ptr()


def test_batch_norm_updates_its_statistics_once():
    def normalise(x, gain, mean, variance):
        return torch.nn.functional.batch_norm(x, mean, variance, gain, training=True)

    x, gain = torch.randn(4, 3, 5, requires_grad=True), torch.randn(3, requires_grad=True)
    assert_lifts(normalise, x, gain, torch.zeros(3), torch.ones(3))


def test_a_graph_is_not_reused_when_its_inputs_overlap_differently():
    def bump(a, b):
        a.add_(1)
        return a * b

    compiled = Evaluated(bump)
    for first, second in [(0, 4), (4, 8), (1, 0), (2, 3), (2, 2), (8, 0)]:
        ours = torch.randn(12, 3)
        theirs = ours.clone()
        results = [f(x[first : first + 4], x[second : second + 4]) for f, x in ((compiled, ours), (bump, theirs))]
        torch.testing.assert_close((results[0], ours), (results[1], theirs))
    assert len(compiled.programs) == 4  # the three calls with no overlap share one
    assert not compiled.calls
