"""Sizes and numbers that change from call to call."""

import threading
from unittest.mock import Mock

import pytest
import sympy
import torch
import torch.nn.functional as F

import nautilus
from nautilus import pipeline
from nautilus.ir.expr import Tensor
from nautilus.ir.space import Setting
from nautilus.schedules.targets import DEFAULT
from tests.frontend.lifting import Evaluated, assert_lifts
from tests.frontend.scheduling import Scheduled


def causal(q, k):
    scores = q @ k.mT * q.shape[-1] ** -0.5
    return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf).softmax(-1) @ k


SHAPED = {
    "attention": lambda x: causal(x, x),
    "sdpa": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "halves": lambda x: torch.cat([x[:, x.shape[1] // 2 :], x[:, : x.shape[1] // 2]], 1),
    "flat": lambda x: x.mT.reshape(-1)[1::3].mean() + x.flatten(1).var(-1),
    "tail": lambda x: F.pad(x[:, -3:], (0, x.shape[1] % 4)) / (x.shape[1] - 1) ** 0.5,
    "norm and pool": lambda x: F.max_pool2d(F.layer_norm(x, x.shape[-1:]), 3, 2, 1),
}


@pytest.mark.parametrize("name", SHAPED)
def test_one_program_serves_other_sizes(name):
    function = SHAPED[name]
    lifted = assert_lifts(function, torch.randn(3, 13, 6, requires_grad=name == "attention"), dynamic=True)
    built = len(lifted.programs)
    x = torch.randn(4, 15, 8, requires_grad=name == "attention")
    torch.testing.assert_close(lifted(x), function(x))
    assert len(lifted.programs) == built
    tensors = [tensor for step in lifted.programs[0].steps for tensor in step.writes]
    parts = {type(part) for t in tensors for size in t.shape for part in sympy.preorder_traversal(sympy.sympify(size))}
    assert all(part.__module__.startswith("sympy") for part in parts)


def test_each_bucket_is_built_once():
    lifted = Evaluated(lambda x: x.sum(), dynamic=True)
    for length in (5, 8, 7, 9, 16, 6, 20):
        assert lifted(torch.ones(length)) == length
    assert [list(program.bucket.hints.values()) for program in lifted.programs] == [[5], [9], [20]]
    assert all(symbol.is_positive and symbol.is_integer for symbol in lifted.programs[0].bucket.hints)


def test_lengths_that_grow_together_by_one_are_built_for_every_other_bucket():
    lifted = Evaluated(lambda cache, mask: cache.sum() + mask.sum(), dynamic=True)
    for length in range(10, 300):
        assert lifted(torch.ones(length), torch.ones(length + 1)) == 2 * length + 1
    assert [set(map(p.bucket.limit, p.bucket.hints)) for p in lifted.programs] == [{16}, {64}, {256}, {1024}]


def test_two_hundred_lengths_cause_at_most_three_searches(monkeypatch):
    def schedules(program, options, args):
        (site,) = pipeline.search(program, Setting(DEFAULT, "triton"))
        built.append([stage.program for stage in site.space.plans[0].stages])
        return lambda *args: [args[-1]]

    built, explore = [], Mock(wraps=pipeline.explore)
    monkeypatch.setattr(pipeline, "explore", explore)
    monkeypatch.setattr(pipeline, "compile_program", schedules)
    attend = nautilus.compile(lambda x: SHAPED["sdpa"](x), interpret=True, strict=True)
    for length in range(100, 4100, 20):
        attend(torch.empty(1, 8, length, 64, dtype=torch.bfloat16))
    assert explore.call_count == 2 and len(built) == 7
    assert all(len(stages) == 1 for stages in built)


def test_kernels_from_a_search_at_another_length_are_right():
    scheduled = Scheduled(lambda x: causal(x, x))
    for length in (20, 30, 150):
        x = torch.randn(1, length, 16)
        torch.testing.assert_close(scheduled(x), causal(x, x), rtol=1e-4, atol=1e-4)


def test_an_integer_argument_may_be_negative():
    lifted = Evaluated(lambda x, shift: (x + shift) // 3, dynamic=True)
    x = torch.arange(5)
    for shift in (7, -7, 0, 100):
        assert torch.equal(lifted(x, shift), (x + shift) // 3)


def test_a_changing_float_is_an_argument():
    Evaluated(lambda x, limit: x.clamp(max=limit), dynamic=True)(torch.ones(3), 0.5)  # here it has to be a constant
    lifted = Evaluated(lambda x, factor: x * factor / 2)
    for factor in (0.5, 1.5, 2.5, 3.5):
        assert lifted(torch.ones(3), factor).tolist() == [factor / 2] * 3
    assert len(lifted.programs) == 2 and not lifted.calls
    assert [x.name for x in lifted.programs[1].inputs if isinstance(x, Tensor) and x.on_host] == ["factor"]


def test_a_float_that_dynamo_takes_as_a_constant_is_searched_for_once(monkeypatch):
    def function(x, limit):
        return F.leaky_relu(x.clamp(max=limit), 0.25)

    explore = Mock(wraps=pipeline.explore)
    monkeypatch.setattr(pipeline, "explore", explore)
    compiled, x = nautilus.compile(function, interpret=True, strict=True), torch.linspace(-2, 2, 9)
    for limit in (0.5, 1.5, 0.25, -0.75, 0.5, 1.5):
        assert torch.equal(compiled(x, limit), function(x, limit))
    assert explore.call_count == 2  # with the first value as a constant, and for all others


@pytest.mark.parametrize("numbers", [(2, 2.0, 0.0, -0.0), (0.0, -0.0, 0.0), (-0.0, 0.0)])
def test_numbers_that_compare_equal_are_told_apart(numbers):
    def scaled(n, factor):
        return n * factor, 1 / (n * factor)

    lifted, n = Evaluated(scaled), torch.arange(1, 4)
    for number in numbers:
        torch.testing.assert_close(lifted(n, number), scaled(n, number))


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_float_that_must_be_a_constant_keeps_the_sign_of_zero(dynamic):
    lifted = Evaluated(lambda x, fill: 1 / x.masked_fill(x > 0, fill), dynamic)
    assert [lifted(torch.ones(1), fill).item() for fill in (2.0, -0.0, 0.0)] == [0.5, -torch.inf, torch.inf]
    assert not torch._dynamo.config.specialize_float


def test_the_backward_pass_is_built_again_for_another_matmul_precision():
    lifted, x = Evaluated(lambda x: (x @ x).sum()), torch.randn(3, 3, requires_grad=True)
    loss = lifted(x)
    loss.backward(retain_graph=True)
    torch.set_float32_matmul_precision("high")
    try:
        loss.backward()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert [program.name for program in lifted.programs] == ["function", "function_backward", "function_backward"]


def test_threads_build_a_bucket_once():
    # PyTorch 2.11 keeps `dynamic` and `fullgraph` in global state during a call, which threads would leave set.
    lifted, first = Evaluated(lambda x: x.sum(), strict=False), torch.ones(5)
    torch._dynamo.mark_dynamic(first, 0)
    lifted(first)
    start, results = threading.Barrier(4), []

    def work():
        start.wait()
        results.append(int(lifted(torch.ones(100))))

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [100] * 4 and len(lifted.programs) == 2
