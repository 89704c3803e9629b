"""Factors that leave sums, sums that split, and contractions that change."""

import pytest
import sympy
import torch

from nautilus.ir.build import apply, cast, const, reduce, where
from nautilus.ir.expr import Axis
from nautilus.ir.sizes import Bucket
from nautilus.rewrites import variants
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
    narrow,
    operators,
    reductions,
    rewritten,
    softmax,
    total,
)

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
x, g, w = data("x", i, j), data("g", j), data("w", j, e)


def rms(x):
    return apply("rsqrt", total(j, x * x) * 0.125 + 1e-6)


def waiting(term):
    """The sums whose bodies need another sum that does not vary with their axis."""
    return [r for r in reductions(term) if any(r.axis not in s.free for s in outermost(r.body) if s.op == "sum")]


def outermost(term):
    inner = reductions(term)
    return [r for r in inner if not any(r in reductions(other.body) for other in inner)]


@pytest.mark.parametrize("dtype", [F32, BF16, F16])
def test_a_softmax_normaliser_leaves_as_a_clear_gain(dtype):
    found = rewritten(attend(softmax(dot(dtype=dtype) * 0.25), dtype))
    assert list(found) == ["fused"]
    (term,) = found["fused"].terms
    assert term.op == "div" and term.args[0].operands == narrow(dtype) and not waiting(term)


def test_a_norm_leaves_and_the_other_form_is_kept():
    term = total(j, x * rms(x) * g * w)
    found = rewritten(term)
    assert [v.terms for v in found.values()] == [(total(j, x * g * w) * rms(x),), (term,)]
    assert found["fused"].rules == ("float_factor", "pull_normaliser")
    assert_same_values(term, x=lambda x: x * 1e15)


def test_scales_leave_from_any_depth():
    row, column = data("row", i), data("column", e)
    term = total(j, (g * (row * x)) * ((w - 8) / column))
    assert reductions(best(term)) == [total(j, g * x * (w - 8))]
    assert_same_values(term)


def test_a_normaliser_leaves_a_mask_and_hidden_rows_stay_zero():
    keep = data("keep", i, j, dtype=torch.bool)
    term = attend(where(keep, softmax(hidden(keep, dot())), 0))
    assert waiting(term) and not waiting(best(term))
    assert_same_values(term, keep=lambda keep: keep.index_fill(0, torch.tensor([3]), -1))


def test_a_loaded_scale_stays_under_a_mask_that_may_hide_it():
    term = attend(where(j < i, x * data("scale", i), 0))
    assert_same_values(term, scale=lambda scale: scale.index_fill(0, torch.tensor([0]), INF))
    assert best(attend(where(j < i, x * 0.5, 0))) is attend(where(j < i, x, 0)) * 0.5


def test_a_select_on_the_row_leaves():
    s = hidden(j < i, dot())
    blind = apply("eq", reduce("max", j, s), -INF)
    term = attend(where(blind, 0, softmax(s)))
    assert best(term) is where(blind, 0, best(attend(softmax(s))))
    assert_same_values(term)


def test_a_rounding_under_a_select_does_not_hold_the_normaliser_back():
    weights = cast(cast(where(data("blind", i, dtype=torch.bool), 0, softmax(dot())), BF16), F32)
    assert not waiting(best(attend(weights, BF16)))


def test_factors_that_prevent_overflow_stay():
    y = data("y", i, j)
    unit, other = (t / reduce("max", j, apply("abs", t)) for t in (x, y))
    scaled, tiny = x / data("scale", i), x * 1e-30
    for term in (total(j, unit * unit), total(j, unit * other), total(j, scaled * scaled), total(j, tiny * y)):
        assert best(term) is term
    bare = exp(x) / total(j, exp(x))
    assert_same_values(attend(bare), x=lambda x: 83 + x / 4, v=lambda v: v * 1e4)


def test_a_variance_is_not_expanded():
    centred = x - total(j, x) / j.size
    term = total(j, centred * centred) / (j.size - 1)
    assert len(reductions(best(term))) == 2
    assert_same_values(term, total(j, centred * rms(centred) * w), x=lambda x: x + 2000)


def test_float16_operands_change_only_where_they_cannot_overflow():
    x, g, w = data("x", i, j, dtype=F16), data("g", j, dtype=F16), data("w", j, e, dtype=F16)
    assert best(total(j, x * 0.125 * w, F16)) is total(j, x * w, F16) * 0.125
    for term in (total(j, x * rms(x) * g * w, F16), total(j, data("wide", i, j) * 0.125 * w, F16)):
        assert best(term) is term


@pytest.mark.parametrize("weight", [const(0.5, F32), data("weight")])
def test_a_mixture_splits(weight):
    term = attend(softmax(dot("1")) - weight * softmax(dot("2")), BF16)
    found = rewritten(term)
    assert list(found) == ["fused", "direct"] and "split_sum" in found["fused"].rules
    first, second = (best(attend(softmax(dot(name)), BF16)) for name in "12")
    assert found["fused"].terms == (first - second * weight,)
    assert_same_values(term)


def test_a_bias_splits_from_a_norm():
    term = total(j, (x * rms(x) * g + data("bias", j)) * w)
    assert not waiting(best(term))
    assert_same_values(term)


def test_sums_that_cancel_or_free_nothing_stay_whole():
    mean = total(j, x) * 0.125
    for body in (softmax(dot("1")) - softmax(dot("2")), x * rms(x) + (-mean) * rms(x) * g, x + data("y", i, j)):
        assert all("split_sum" not in variant.rules for variant in rewritten(attend(body)).values())


@pytest.mark.parametrize("dtype", [F32, BF16, F16])
def test_linear_attention_becomes_linear(dtype):
    s = dot(dtype=dtype)
    term = attend(s / total(j, s), dtype)
    found = rewritten(term)
    assert next(iter(found)) == "reordered" and len(found) > 1
    q, k, v = (data(name, *axes, dtype=dtype) for name, axes in (("q", (i, d)), ("k", (j, d)), ("v", (j, e))))
    rounded = BF16 if dtype == BF16 else None  # the new intermediates could overflow float16
    assert found["reordered"].terms == (
        total(d, q * total(j, k * v, rounded), rounded) / total(d, q * total(j, k), rounded),
    )
    assert_same_values(term, q=torch.abs, k=torch.abs)


def test_a_weight_on_the_keys_does_not_block_reordering():
    term = attend(dot() * g)
    assert all(len(r.body.free & {i, e}) < 2 or r.axis.size == d.size for r in reductions(best(term)))
    assert_same_values(term)


@pytest.mark.parametrize(("length", "name"), [(4096, "reordered"), (4, "written")])
def test_reordering_goes_by_the_typical_size(length, name):
    n = sympy.Symbol("n", integer=True, positive=True)
    rows, keys = Axis("i0", n), Axis("j", n)
    term = total(keys, total(d, data("q", rows, d) * data("k", keys, d)) * data("v", keys, e))
    assert variants([term], Bucket({n: length}))[0][0].name == name


def test_siblings_join():
    other = data("other", j, e)
    assert best(total(j, x * w) - total(j, other * x)) is total(j, x * (w - other))
    assert_same_values(total(j, x * w) + total(j, x * other))
    halves = [total(j, cast(cast(x, F16), F32) * data(name, j, e, dtype=F16), F16) for name in "ab"]
    assert operators(best(halves[0] + halves[1]))[-1] == "add"


def test_elu_plus_one_needs_no_series():
    term = total(j, (where(x > 0, x, apply("expm1", x)) + 1) * w)
    assert "exp2" in operators(best(term)) and "expm1" not in operators(best(term))
    assert_same_values(term)
