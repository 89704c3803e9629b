"""Scales and masks: the inner loop of a softmax comes out minimal, however it is spelt."""

import pytest
import torch

from nautilus.ir.build import apply, cast, const, reduce, substitute, where
from nautilus.ir.expr import Axis, Const, walk
from nautilus.ir.ops import LOG2_E
from tests.rewrites.terms import (
    INF,
    assert_same_values,
    attend,
    best,
    d,
    data,
    dot,
    e,
    exp,
    hidden,
    i,
    j,
    operators,
    reductions,
    rewritten,
    softmax,
    total,
)

q, k = data("q", i, d), data("k", j, d)
ZERO, ONE = const(0, torch.float32), const(1, torch.float32)
LOWEST = torch.finfo(torch.float32).min


def weights(x, scale):
    return apply("exp2", (x - reduce("max", j, x)) * (scale * LOG2_E))


def minimal(x, scale):
    return attend(weights(x, scale)) / total(j, weights(x, scale))


SCALED = {
    "after": dot() * 0.25,
    "before": 0.25 * dot(),
    "divided": dot() / 4,
    "on the query": total(d, (q * 0.25) * k),
    "on the key": total(d, q * (k / 4)),
    "on both": total(d, (0.5 * q) * (k * 0.5)),
    "twice": dot() * 2 / 8,
}
MASKS = {
    "where": lambda s: hidden(j <= i, s),
    "masked_fill": lambda s: where(i - j < 0, -INF, s),
    "strict": lambda s: hidden(j < i + 1, s),
    "bias": lambda s: s + hidden(j <= i, ZERO),
    "bias first": lambda s: where(j > i, -INF, ZERO) + s,
}


@pytest.mark.parametrize("scaled", SCALED)
def test_the_scale_merges_with_the_base(scaled):
    term = attend(softmax(hidden(j <= i, SCALED[scaled])))
    assert best(term) is minimal(hidden(j <= i, dot()), 0.25)
    assert_same_values(term, q=lambda x: x * 30)


@pytest.mark.parametrize("mask", MASKS)
def test_all_spellings_of_a_mask_give_one_term(mask):
    expected = minimal(hidden(j <= i, dot()), 0.25)
    assert best(attend(softmax(MASKS[mask](dot() * 0.25)))) is expected
    assert best(attend(softmax(MASKS[mask](dot()) * 0.25))) is expected


def test_nested_masks():
    expected = minimal(hidden(i <= j + 9, hidden(j <= i, dot())), 0.25)
    assert best(attend(softmax(where(i - j >= 10, -INF, hidden(j <= i, dot() * 0.25))))) is expected
    biased = attend(softmax(dot() * 0.25 + hidden(j <= i, ZERO) + hidden(i - j < 10, ZERO)))
    assert "add" not in operators(best(biased)) and len(reductions(best(biased))) == 4
    assert_same_values(biased)


@pytest.mark.parametrize("weight", [cast(j <= i, torch.float32), where(j <= i, ONE, 0), where(j > i, ZERO, 1)])
def test_a_zero_weight_becomes_a_mask(weight):
    assert best(attend(dot() * weight)) is attend(where(j <= i, dot(), 0))


def test_a_weight_from_data_or_outside_a_sum_stays():
    for term in (
        attend(dot() * cast(data("keep", i, j, dtype=torch.bool), torch.float32)),
        dot() * where(j <= i, ONE, 0),
    ):
        assert best(term) is term


def test_a_mask_floats_past_finite_terms():
    bias = data("bias", i, j)
    assert best(hidden(j <= i, dot()) - 8 + bias) is hidden(j <= i, dot() - 8 + bias)


def test_a_fully_hidden_row_stays_nan():
    s = hidden(j < i, dot() * 0.25)
    stored_peak = exp(s - data("peak", i))
    assert_same_values(softmax(s), attend(softmax(s)), stored_peak, peak=lambda x: x.fill_(-INF))


def test_an_output_and_its_sums_use_the_same_term():
    out = Axis("i1", j.size)
    x = hidden(j <= i, dot())
    expected = weights(x, 0.25) / total(j, weights(x, 0.25))
    assert best(substitute(softmax(hidden(j <= i, dot() * 0.25)), {j: out})) is substitute(expected, {j: out})


def test_a_test_of_the_maximum_shares_it():
    s = hidden(j < i, dot() * 0.25)
    term = where(apply("eq", reduce("max", j, s), -INF), 0, attend(softmax(s)))
    assert len(reductions(best(term), op="max")) == 1
    assert_same_values(term)


def test_a_soft_cap_has_two_multipliers():
    term = attend(softmax(50 * apply("tanh", dot() * 0.25 / 50)))
    assert best(term) is minimal(apply("tanh", dot() * (0.25 * (1 / 50))), 50)
    assert_same_values(term, q=lambda x: x * 4000)


def test_a_linear_bias_takes_the_scale():
    slope, distance = data("slope", e), cast(i - j, torch.float32)
    term = attend(softmax(hidden(j <= i, dot() * 0.25 - slope * distance)))
    assert best(term) is minimal(hidden(j <= i, dot() - slope * 4 * distance), 0.25)
    assert_same_values(term)


@pytest.mark.parametrize("op", ["max", "min"])
def test_a_position_keeps_the_body_of_its_extreme(op):
    (variant,) = rewritten(reduce(op, j, dot() / 3), reduce(f"arg{op}", j, dot() / 3)).values()
    assert variant.terms == (reduce(op, j, dot()) * (1 / 3), reduce(f"arg{op}", j, dot()))


@pytest.mark.parametrize("scale", [data("scale", i), const(-2, torch.float32), const(0, torch.float32)])
def test_a_scale_that_may_not_be_positive_stays_under_the_maximum(scale):
    term = reduce("max", j, data("x", i, j) * scale)
    assert best(term) is term


def test_a_huge_scale_is_not_distributed():
    x = data("x", i, j)
    term = softmax(x * 3.3e7)
    assert best(term) is weights(x, 3.3e7) / total(j, weights(x, 3.3e7))
    assert_same_values(term, x=lambda x: 5000 + 1000 * x)


@pytest.mark.parametrize("fill", [LOWEST, -1e9])
def test_a_finite_fill_is_never_scaled_out_of_range(fill):
    term = attend(softmax(where(j < i, dot() * 0.25, fill)))
    numbers = [node.value for node in walk(best(term)) if isinstance(node, Const)]
    assert min(numbers) == (LOWEST if fill == LOWEST else -4e9)
    assert_same_values(term)


@pytest.mark.parametrize(
    "body", [lambda x: x * 1e30 * 1e30, lambda x: x * 1e-30 * 1e-30, lambda x: x / 1e-39, lambda x: x / 0]
)
def test_constants_do_not_merge_out_of_range(body):
    term = body(dot())
    assert best(term) is term


def test_an_exponential_of_a_difference_is_not_split():
    decay = where(j <= i, exp(data("g", i) - data("h", j)), 0)
    assert operators(best(attend(decay))) == ["sub", "mul", "exp2", "where", "mul"]


def test_float64_keeps_its_exponential_and_its_type():
    term = attend(softmax(dot(dtype=torch.float64) / 4), torch.float64)
    assert "exp2" not in operators(best(term)) and "div" not in operators(best(term).args[0])
    assert_same_values(term, softmax(dot("32") / 4))


def test_what_takes_a_decision_is_left_alone():
    for term in (apply("floor", dot() / 49), cast(dot() / 49, torch.int32), dot() / 49 < 1):
        assert best(term) is term


def test_roundings_and_nan_are_kept():
    x = dot() / 4
    rounded = cast(cast(x, torch.bfloat16), torch.float32)
    assert operators(best(x - rounded)).count("cast") == 2
    for term in (x * 0.0, x - x, x / x, apply("div", 1, dot() * -0.0 + dot("2") * 0.0)):
        assert_same_values(term, q=lambda q: q.index_fill(0, torch.tensor([3]), INF))
