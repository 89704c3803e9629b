"""Common ways of writing a function that must not cost a stored matrix or a second pass."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import nautilus
from benchmarks import further, suite
from benchmarks.suite import attend, causal, qkv, scores
from benchmarks.workload import Draw
from nautilus.ir.evaluate import evaluate
from nautilus.ir.space import Variant
from nautilus.schedules.cuts import Cuts
from tests.schedules.running import assert_right, first_decision, searched, spaces_of


def divergence(student, teacher):
    return F.kl_div(student.float().log_softmax(-1), teacher.float().softmax(-1), reduction="batchmean")


def mean_kernel(x, y):
    return ((x @ y.T).float() / 16).exp().mean()


def joined_sink(q, k, v):
    s = causal(scores(q, k))
    return torch.cat([s, s.new_ones(*s.shape[:-1], 1)], -1).softmax(-1)[..., :-1].to(v.dtype) @ v


def plus_one(q, k, v):
    s = causal(scores(q, k))
    top = s.amax(-1, keepdim=True).clamp(min=0)
    weights = (s - top).exp()
    return (weights / (weights.sum(-1, keepdim=True) + (-top).exp())).to(v.dtype) @ v


def rotary(q, k, v, turn):
    return attend(causal(scores(*(x * turn + x.roll(x.shape[-1] // 2, -1) for x in (q, k)))), v)


def summed_layer(x, w, bias):
    return (F.linear(x, w, bias) / 2).sum(1)


def grouped_norm(x, w):
    return F.group_norm(x @ w.T, 4)


def attention_inputs(d, n):
    return qkv(1, n // 128 + 1, n // 128 + 1, n, n, 64)(d)


INPUTS = {
    divergence: lambda d, n: (d.normal(n // 8, 8 * n), d.normal(n // 8, 8 * n)),
    mean_kernel: lambda d, n: (d.normal(n, 64), d.normal(n + 8, 64)),
    joined_sink: attention_inputs,
    plus_one: attention_inputs,
    rotary: lambda d, n: (*attention_inputs(d, n), d.normal(n, 64)),
    summed_layer: lambda d, n: (d.uniform(n, n), d.weight(2 * n, n).float(), d.uniform(2 * n)),
    grouped_norm: lambda d, n: (d.normal(n // 4, n), d.weight(n, n)),
}


@pytest.mark.parametrize("fn", INPUTS)
def test_it_is_right(fn):
    args = INPUTS[fn](Draw("cpu", 0), 72)
    assert_right(nautilus.compile(fn, strict=True, interpret=True), fn, args)


def stages_of(fn):
    _, pieces = searched(fn, INPUTS[fn](Draw("meta", 0), 4096), "auto")
    return [stage for space in spaces_of(pieces) for stage in first_decision(space).plan.stages]


@pytest.mark.parametrize("fn", [divergence, mean_kernel, summed_layer])
def test_a_total_stores_no_matrix(fn):
    assert all(tensor.numel <= 2 * 4096 for stage in stages_of(fn) for tensor in stage.program.outputs)


@pytest.mark.parametrize("fn", [joined_sink, plus_one])
def test_a_sink_keeps_the_one_loop_of_attention(fn):
    (stage,) = stages_of(fn)
    assert stage.choices[0].family.count(":loop") == 1


def test_a_stored_operand_keeps_its_layout():
    rotation, _ = stages_of(rotary)
    assert {tensor.shape for tensor in rotation.program.outputs} == {(33, 4096, 64)}


def test_a_sum_over_a_layer_sums_its_weights_first():
    assert [tensor.numel for tensor in stages_of(summed_layer)[0].program.outputs] == [4096]


def test_a_product_under_a_long_norm_is_computed_once():
    product, norm = stages_of(grouped_norm)
    assert "cublas" in {choice.family for choice in product.choices}
    assert len(norm.program.inputs) == 1


def test_the_rows_of_a_total_are_spread_over_blocks():
    rows, total = stages_of(mean_kernel)
    assert rows.choices[0].family.startswith("cuda groups")
    assert [tensor.shape for tensor in total.program.inputs] == [(4096,)]


def test_keys_in_pages_stay_one_axis():
    workload = further.WORKLOADS["paged_decode"]
    (space,) = spaces_of(searched(workload.fn, workload.inputs(Draw("meta", 0)))[1])
    (stage,) = space.plans[0].stages
    assert stage.choices[0].family.count(":loop") == 1


def test_operands_with_odd_lines_are_copied_into_aligned_ones():
    d = Draw("meta", 0)
    _, pieces = searched(suite.swiglu, (d.normal(2049, 1001), d.weight(3003, 1001), d.weight(3003, 1001)), "auto")
    *copies, last = spaces_of(pieces)[0].plans[0].stages
    assert [tensor.strides for stage in copies for tensor in stage.program.outputs].count((1008, 1)) == 3
    assert last.choices[0].family.startswith("cuda groups")


def test_aligned_copies_hold_the_same_numbers():
    d = Draw("cpu", 0)
    args = d.normal(70, 131), d.weight(67, 131), d.weight(67, 131)
    (space,) = spaces_of(searched(suite.swiglu, args)[1])
    cuts = Cuts(space.program, Variant("written", tuple(step.body for step in space.program.steps)))
    stages = cuts.stages(cuts.aligning)
    assert len(cuts.aligning) == 3
    steps = tuple(step for stage in stages for step in stage.steps)
    by_name = dict(zip(("x", "gate", "up"), args, strict=True))
    given = [by_name[value.name] for value in space.program.inputs]
    torch.testing.assert_close(evaluate(replace(space.program, steps=steps), given), evaluate(space.program, given))
