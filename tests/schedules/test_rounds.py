"""Python loops of a fixed count."""

import pytest

import nautilus
from benchmarks import suite
from benchmarks.workload import Draw
from examples.entmax_attention import entmax_attention
from examples.sinkhorn import sinkhorn
from nautilus.ir.tile import Allocate
from tests.schedules.running import assert_right, best_schedule, searched, spaces_of

META = Draw("meta", 0)


def between_points(x, y, iterations=12):
    return sinkhorn((x[:, None] - y).square().sum(-1), iterations, 0.01)


def repeated_softmax(x, iterations=10):
    for _ in range(iterations):
        x = (x * 9).softmax(-1)
    return x


def largest_made(fn, *args):
    return max(step.tensor.numel for step in best_schedule(fn, *args).steps if isinstance(step, Allocate))


@pytest.mark.parametrize(
    ("fn", "inputs"),
    [
        (lambda cost: sinkhorn(cost, 6), lambda d: [d.uniform(41, 70)]),
        (lambda x, y: between_points(x, y, 5), lambda d: [d.uniform(41, 3), d.uniform(70, 3)]),
        (entmax_attention, suite.qkv(1, 1, 1, 70, 70, 16)),
        (repeated_softmax, lambda d: [d.uniform(5, 131)]),
    ],
    ids=["sinkhorn", "points", "entmax", "softmax"],
)
def test_iterations_are_right(fn, inputs):
    args = inputs(Draw("cpu", 0))
    assert_right(nautilus.compile(fn, strict=True, interpret=True), fn, args)


@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (sinkhorn, [META.uniform(8192, 8192)]),
        (entmax_attention, suite.qkv(2, 16, 16, 4096, 4096, 64)(META)),
        (repeated_softmax, [META.normal(512, 131072)]),
    ],
    ids=["sinkhorn", "entmax", "softmax"],
)
def test_more_iterations_need_no_more_searches(fn, args):
    few, many = (len(spaces_of(searched(lambda *args, n=n: fn(*args, n), args)[1])) for n in (10, 20))
    assert few == many <= 5


def test_an_iteration_reads_a_square_matrix_once_and_along_its_rows():
    kernels = best_schedule(lambda cost: sinkhorn(cost, 10), META.uniform(8192, 8192)).kernels
    reading = [kernel for kernel in kernels if any(tensor.numel == 8192**2 for tensor in kernel.tensors)]
    assert len(reading) == 10
    assert not any("cost[r1, r0]" in line for kernel in reading for line in kernel.notes)


def test_an_operand_is_stored_only_if_that_is_cheaper_than_making_it_again():
    assert largest_made(between_points, META.uniform(8192, 3), META.uniform(8192, 3)) < 8192**2 / 16
    assert largest_made(between_points, META.uniform(8192, 64), META.uniform(8192, 64)) == 8192**2
    assert largest_made(entmax_attention, *suite.qkv(2, 16, 16, 4096, 4096, 64)(META)) == 2 * 16 * 4096 * 64
