"""What is saved and what the backward pass computes, with the algebra's evaluator in place of the kernels."""

import math

import pytest
import torch
import torch.nn.functional as F

from benchmarks import suite
from benchmarks.workload import Draw
from nautilus.frontend import trace
from nautilus.ir.algebra import Definition, Program
from nautilus.ir.expr import Load, Reduce, Tensor, is_map, reduces, walk
from nautilus.rewrites.proofs import refute
from nautilus.schedules.products import stored_value
from nautilus.schedules.regions import partition
from nautilus.training.laws import OWN_LAWS
from tests.frontend.lifting import Evaluated
from tests.training.gradients import evaluated, largest_tensor, with_gradients

LENGTH = 40


def qkv(kv_heads=2):
    return suite.qkv(2, 2, kv_heads, LENGTH, LENGTH, 4)(Draw("cpu", 0))


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


def scores(q, k):
    return suite.causal(q @ k.mT / 2)


def plain(q, k, v):
    return scores(q, k).softmax(-1) @ v


def by_hand(q, k, v):
    s = scores(q, k)
    e = (s - s.amax(-1, keepdim=True)).exp()
    return (e / e.sum(-1, keepdim=True)) @ v


def normalised_last(q, k, v):
    s = scores(q, k)
    e = (s - s.max(-1, keepdim=True).values).exp()
    return (e @ v) / e.sum(-1, keepdim=True)


def by_logsumexp(q, k, v):
    s = scores(q, k)
    return (s - s.logsumexp(-1, keepdim=True)).exp() @ v


def by_einsum(q, k, v):
    return torch.einsum("bhij,bhjd->bihd", suite.causal(torch.einsum("bhid,bhjd->bhij", q, k)).softmax(-1), v)


def added_mask(q, k, v):
    return (q @ k.mT / 2 + torch.full((LENGTH, LENGTH), -math.inf).triu(1)).softmax(-1) @ v


def with_sink(q, k, v):
    s = scores(q, k)
    peak = s.amax(-1, keepdim=True).clamp(min=0).detach()
    e = (s - peak).exp()
    return (e / (e.sum(-1, keepdim=True) + (-peak).exp())) @ v


def sdpa(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def sigmoid(q, k, v):
    return torch.sigmoid(scores(q, k) - 2) @ v


def squared_relu(q, k, v):
    return scores(q, k).relu().square() @ v


def passes_over_scores(program):
    return [step for step in program.steps if isinstance(step, Definition) and _nested(step.body)]


def _nested(body):
    return any(isinstance(node, Reduce) and reduces(node.body) for node in walk(body))


@pytest.mark.parametrize("law", OWN_LAWS, ids=lambda law: law.name)
def test_laws_are_proved(law):
    assert [refute(case) for case in law.cases] == [None] * len(law.cases)


@pytest.mark.parametrize(
    "function",
    [plain, by_hand, normalised_last, by_logsumexp, by_einsum, added_mask, with_sink, sdpa, sigmoid, squared_relu],
)
def test_attention_stores_no_scores_and_needs_no_pass_for_a_row_sum(function):
    forward, backward = evaluated(function, qkv(1 if function is sdpa else 2))
    assert largest_tensor(forward, backward) <= 2 * 2 * LENGTH * 4
    assert len(passes_over_scores(backward)) == 3  # one for each gradient


def test_memory_is_linear_for_every_length_of_a_dynamic_function():
    short = suite.qkv(2, 3, 3, 7, 7, 4)(Draw("cpu", 0))
    lifted = Evaluated(plain, dynamic=True)
    for args in (short, suite.qkv(2, 3, 3, 50, 50, 4)(Draw("cpu", 0))):
        wide = [a.double() for a in args]
        torch.testing.assert_close(with_gradients(lifted, wide), with_gradients(plain, wide))
    assert largest_tensor(*lifted.programs) == 2 * 3 * 50 * 4


@pytest.mark.parametrize("bias", [(2, 1, 1), (LENGTH,), (1, 2, LENGTH, LENGTH), (2, 2, LENGTH, LENGTH)])
def test_a_bias_of_any_shape_gets_its_gradient(bias):
    evaluated(lambda q, k, v, b: (scores(q, k).tanh() * b).softmax(-1) @ v, [*qkv(), torch.randn(bias)])


def test_keys_shared_by_all_heads_and_used_as_values_too():
    q, k, _ = qkv(1)
    evaluated(lambda q, k: plain(q, k, k), [q, k])


def test_a_maximum_that_matters_keeps_its_gradient():
    q, k, v = qkv()
    evaluated(lambda q, k: (q @ k.mT).amax(-1), [q, k])
    evaluated(lambda q, k, v: ((q @ k.mT) - (q @ k.mT).amax(-1, keepdim=True)).exp() @ v, [q, k, v])


def test_a_fully_hidden_row_of_sdpa_has_no_gradient():
    mask = torch.rand(LENGTH, LENGTH, generator=torch.Generator().manual_seed(0)) > 0.5
    mask[3] = False
    evaluated(lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask), [*qkv(), mask])


def test_weights_that_are_returned_get_their_own_gradient():
    evaluated(lambda q, k, v: (plain(q, k, v), scores(q, k).softmax(-1)), qkv())


@pytest.mark.parametrize(("reduction", "biased"), [("none", True), ("mean", False)])
def test_a_wide_loss_goes_chunk_by_chunk(reduction, biased, monkeypatch):
    monkeypatch.setattr("nautilus.training.chunks.WIDEST_RESULT", 4)
    d = Draw("cpu", 0)
    target = d.integers(700, 50)
    target[:6] = torch.tensor([-100, 699, 255, 256, 187, 188])

    def loss(target, x, w, bias=None):
        return F.cross_entropy(F.linear(x, w, bias), target, reduction=reduction, label_smoothing=0.1)

    programs = evaluated(loss, [target, d.normal(50, 8), d.weight(700, 8), *[d.normal(700)] * biased])
    assert largest_tensor(*programs) == 50 * 256


@pytest.mark.parametrize("batch", [1, 2])
def test_causal_attention_saves_two_numbers_a_row_and_runs_three_kernels_back(batch):
    traced = trace(suite.causal_attention, [meta(batch, 32 // batch, 4096, 128) for _ in range(3)])
    (forward,), (backward,) = traced.programs, traced.backward
    assert sorted(t.numel // (32 * 4096) for t in backward.inputs) == [1, 1, 128, 128, 128, 128, 128]
    assert len([part for part in partition(forward) if isinstance(part, Program)]) == 1
    rows, keys, queries = (part.steps for part in partition(backward) if isinstance(part, Program))
    assert [len(rows), len(keys), len(queries)] == [1, 2, 1]
    for region in (keys, queries):
        nodes = list(walk(*(step.body for step in region)))
        assert [node.op for node in nodes if is_map(node, "exp", "exp2", "div", "log")] == ["exp2"]
        assert all(step.body.operands == torch.bfloat16 for step in region)
        assert all(isinstance(stored_value(step.body.body.args[1]), Load) for step in region)


def test_linear_cross_entropy_at_full_size_holds_an_eighth_of_the_logits_at_most():
    traced = trace(suite.linear_cross_entropy, [meta(8192, 768), meta(50257, 768), meta(8192, dtype=torch.int64)])
    assert largest_tensor(*traced.programs, *traced.backward) <= 8192 * 50257 / 8


def test_an_ordinary_layer_is_saved_and_not_multiplied_again():
    def mlp(x, up, down):
        return F.gelu(x @ up.T) @ down.T

    (backward,) = trace(mlp, [meta(8192, 768), meta(3072, 768), meta(768, 3072)]).backward
    assert [t.shape for t in backward.inputs if isinstance(t, Tensor)].count((8192, 3072)) == 2
    assert sum(isinstance(step, Definition) and reduces(step.body) for step in backward.steps) == 4


@pytest.mark.parametrize(("width", "dtype"), [(512, torch.bfloat16), (256, torch.float32)])
def test_a_contrastive_loss_makes_its_logits_once_in_the_backward_pass(width, dtype):
    def loss(a, b):
        return F.softplus(a @ b.T).sum()

    args = [torch.empty(4096, width, device="meta", dtype=dtype, requires_grad=True) for _ in "ab"]
    (backward,) = trace(loss, args).backward
    steps = [step for part in partition(backward) if isinstance(part, Program) for step in part.steps]
    made = [
        step.tensor.numel for step in steps if any(is_map(node, "exp", "exp2", "sigmoid") for node in walk(step.body))
    ]
    assert sum(made) == 4096 * 4096
    assert max(made) <= 2 * 4096 * width
