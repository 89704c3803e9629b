"""NaN, infinity, ties and indices."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F

from tests.hazards.harness import Machine, in_both_types


@in_both_types
def test_extremes_of_long_rows_keep_nan(check, draw):
    x = draw.normal(5, 33_001)
    x[0, 0] = x[1, 16_384] = x[2, -1] = x[2, 77] = nan
    x[3, 9] = inf
    check(lambda x: (x.amax(-1), x.amin(-1), x.argmax(-1), x.min(-1).indices), x)


def test_elementwise_extremes_keep_nan(check, draw):
    def fn(x, y):
        return torch.maximum(x, y), torch.minimum(x, y), x.relu(), x.clamp(-1, 1), F.hardtanh(x), torch.fmax(x, y)

    values = draw.listed([nan, -inf, -2, 0, 3, inf])
    check(fn, values[:, None].repeat(1, 6), values.repeat(6, 1))


def test_pooling_keeps_nan(check, draw):
    x = draw.normal(1, 2, 9, 9, mean=-5)
    x[0, 0, 4, 4] = x[0, 1, 0, 8] = nan
    check(lambda x: F.max_pool2d(x, 3, 2, 1), x)


@in_both_types
def test_an_extreme_of_a_product_keeps_nan(check, draw):
    x, w = draw.normal(70, 32), draw.normal(200, 32)
    x[3, 5] = nan
    check(lambda x, w: (x @ w.T).amax(-1), x, w)
    w[199, 0] = nan
    check(lambda x, w: (x @ w.T).amin(-1), x, w)


@in_both_types
def test_nan_and_infinity_reach_just_the_outputs_of_attention_that_depend_on_them(check, draw):
    q, k, v = draw.attention(70, 264)
    q[9, 1] = v[263, 4] = nan
    q[20, 0] = v[0, 7] = inf
    check(lambda q, k, v: (q @ k.T * 0.2).softmax(-1) @ v, q, k, v, sums=True)


@in_both_types
def test_an_infinite_logit(check, draw):
    x = draw.normal(4, 33_001)
    x[0, 5] = x[1, -1] = inf
    x[2, 20_000] = nan
    check(lambda x: x.logsumexp(-1), x, sums=True)
    check(lambda x: x.softmax(-1), x, sums=True)


@in_both_types
def test_ties_give_the_first_index(check, draw, dtype):
    x = draw.integers(0, 900, 4, 33_001).clamp(100, 200).to(dtype)
    x[1], x[2], x[3, :30_000] = -inf, inf, 150
    check(lambda x: (x.argmax(-1), x.argmin(-1), x.argmax()), x)


@in_both_types
def test_ties_among_exact_products_give_the_first_index(check, draw, dtype):
    x, w = (draw.integers(-1, 2, rows, 16).to(dtype) for rows in (70, 333))
    check(lambda x, w: (x @ w.T).argmax(-1), x, w)


def test_ties_among_integers_at_the_ends_of_their_range(check, draw):
    x = draw.integers(-3, 3, 3, 131)
    x[0], x[1] = torch.iinfo(torch.int64).min, torch.iinfo(torch.int64).max
    check(lambda x: (x.argmax(-1), x.argmin(-1), x.amax(-1), x.amin(-1)), x)


def test_negative_indices_wrap(check, draw):
    def fn(table, rows, columns):
        return table[rows, columns], table[:, columns].sum(0), table[rows.int()].softmax(-1)

    check(fn, draw.normal(37, 70), draw.integers(-37, 37, 45), draw.integers(-70, 70, 45))


@in_both_types
def test_gathered_rows_in_a_product(check, draw):
    table, w = draw.normal(90, 64), draw.normal(72, 64)
    check(lambda table, rows, w: table[rows] @ w.T, table, draw.integers(-90, 90, 70), w)


@in_both_types
def test_ignored_labels_and_logits_of_minus_infinity(check, draw):
    logits, labels = draw.normal(6, 1031), draw.integers(600, 1031, 6)
    logits[:, :600], labels[2] = -inf, -100
    check(lambda logits, labels: F.cross_entropy(logits, labels, reduction="none"), logits, labels)


@pytest.mark.parametrize("wild", [37, -38, 2**32 + 1])
def test_an_index_out_of_range_fails_in_the_interpreter(wild):
    compiled, rows = Machine("interpreter").compile(lambda table, rows: table[rows].sum(-1)), torch.arange(37)
    rows[30] = wild
    with pytest.raises(IndexError, match="out of range"):
        compiled(torch.ones(37, 5), rows)


def test_an_index_that_comes_from_sums_over_the_same_axis(check, draw):
    def fn(x, w):
        return (scores := x @ w).gather(-1, scores.argmax(-1, keepdim=True))

    check(fn, draw.normal(3, 1100), draw.normal(1100, 16))


def test_an_infinity_that_a_chain_of_products_passes_to_tanh(check, draw):
    a, b, y = draw.normal(150, 8), draw.normal(8, 140), draw.normal(140, 16)
    y[3, 5] = inf
    check(lambda a, b, y: (a @ b @ y / 64).tanh(), a, b, y)
