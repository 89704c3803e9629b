"""Masks under an online softmax: hidden rows, hidden leading tiles, finite fills, and loop bounds."""

import sys
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F

from tests.hazards.harness import in_both_types, positions

pytestmark = in_both_types


def attend(scores, keep, v, fill=-inf):
    return (scores * 0.2).masked_fill(~keep, fill).softmax(-1) @ v


def test_rows_hidden_by_data_are_nan(check, draw):
    keep = draw.mask(0.5, 70, 328)
    keep[[0, 41, 69]] = False
    keep[5, :300] = False
    check(lambda q, k, v, keep: attend(q @ k.T, keep, v), *draw.attention(70, 328), keep)


def test_rows_hidden_by_position_are_nan_though_their_loops_are_empty(check, draw):
    def fn(q, k, v):
        i, j = positions(scores := q @ k.T)
        return attend(scores, j <= i - 131, v)

    check(fn, *draw.attention(200, 136))


def test_a_hidden_row_of_sdpa_is_zero(check, draw):
    def fn(q, k, v, keep):
        return F.scaled_dot_product_attention(q[None], k[None], v[None], keep)

    keep = draw.mask(0.5, 20, 200)
    keep[7] = False
    check(fn, *draw.attention(20, 200), keep)


@pytest.mark.parametrize("fill", ["lowest", -1e9])
def test_a_row_of_a_finite_fill_averages_the_values(check, draw, dtype, fill):
    fill = torch.finfo(dtype).min if fill == "lowest" else fill

    def fn(q, k, v):
        i, j = positions(scores := q @ k.T)
        return attend(scores, j <= i - 40, v, fill)

    check(fn, *draw.attention(70, 264))


def test_a_bias_of_the_lowest_number_hides_keys(check, draw, dtype):
    bias = torch.where(draw.mask(0.5, 264), 0, torch.finfo(dtype).min).to(dtype)
    bias[:200] = torch.finfo(dtype).min
    check(lambda q, k, v, bias: (q @ k.T * 0.2 + bias).softmax(-1) @ v, *draw.attention(9, 264), bias)


def test_leading_keys_hidden_by_a_bias_in_a_split_loop(check, draw):
    bias = draw.normal(2056)
    bias[:1500] = -inf
    check(lambda q, k, v, bias: (q @ k.T * 0.2 + bias).softmax(-1) @ v, *draw.attention(4, 2056), bias)


def test_long_rows_that_begin_end_or_consist_of_minus_infinity(check, draw):
    x = draw.normal(4, 33_001)
    x[0, :32_900] = x[1, 5:] = x[2] = -inf
    check(lambda x: (x.softmax(-1), x.logsumexp(-1)), x)


@pytest.mark.parametrize(
    "rule",
    [
        lambda i, j: j <= i + 197,
        lambda i, j: (j - i - 90).abs() < 45,
        lambda i, j: (j < 3) | (j >= 4 * i + 50),
        lambda i, j: j // 50 == i // 20,
        lambda i, j: (j - i < sys.maxsize) & (j >= i),
    ],
    ids=["bottom_right", "band", "sinks", "blocks", "endless_window"],
)
def test_loop_bounds_drop_no_key(check, draw, rule):
    check(lambda q, k, v: attend(s := q @ k.T, rule(*positions(s)), v), *draw.attention(67, 264))


def test_unwritten_slots_of_a_cache_do_not_leak(check, draw):
    def fn(q, k, v, length):
        live = torch.arange(len(k), device=k.device) < length
        return attend(q @ k.T, live, torch.where(live[:, None], v, 0))

    q, k, v = draw.attention(3, 520)
    k[301:], v[301:400], v[400:] = nan, inf, nan
    check(fn, q, k, v, torch.tensor(301, device=q.device))


def test_a_softmax_along_the_other_axis_of_a_square(check, draw):
    check(lambda q, k, v: (q @ k.T * 0.2).softmax(0) @ v, *draw.attention(72, 72, 72))


def test_a_mask_after_the_softmax_leaves_the_normaliser_whole(check, draw):
    check(lambda q, k, v: (q @ k.T * 0.2).softmax(-1).tril() @ v, *draw.attention(70, 200))
