"""Tiles that overhang, layouts that are not dense, and dimensions of size 0 and 1."""

import pytest
import torch.nn.functional as F

from tests.hazards.harness import in_both_types


@in_both_types
@pytest.mark.parametrize("length", [37, 33_013])
def test_padding_enters_no_reduction_of_a_row(check, draw, length):
    def fn(x):
        return x.amax(-1), (-x).amin(-1), x.sigmoid().sum(-1), x.var(-1), x.logsumexp(-1), (x < 0).all(-1)

    check(fn, draw.normal(3, length, mean=-9))


@in_both_types
def test_padding_columns_of_a_product_enter_no_reduction(check, draw):
    def fn(x, w):
        return (x @ w.T).amax(-1), (x @ w.T).logsumexp(-1)

    check(fn, draw.normal(67, 40, mean=1, scale=0.1), draw.normal(203, 40, mean=-1, scale=0.1))


@in_both_types
def test_padding_of_a_computed_operand_enters_no_product(check, draw):
    check(lambda x, w: x.reciprocal() @ w, draw.normal(35, 1096, mean=8), draw.normal(1096, 24))
    check(lambda q, k, v: (q @ k.T).sigmoid() @ v.exp(), *draw.attention(35, 139, 24))


def test_padding_enters_no_product_of_a_row(check, draw):
    check(lambda x: x.prod(0), draw.normal(131, 3, mean=1, scale=0.01))


@in_both_types
@pytest.mark.parametrize(
    "view",
    [lambda x: x[:72, :72].T, lambda x: x[:72, ::2], lambda x: x[1:73, 3:75], lambda x: x[:1, :72].expand(72, 72)],
    ids=["transposed", "gapped", "misaligned", "expanded"],
)
def test_layouts_of_the_operands_of_a_product(check, draw, view):
    check(lambda a, b: (a @ b).relu(), view(draw.normal(80, 144)), view(draw.normal(80, 144)))


def test_overlapping_windows_and_a_reshaped_transpose(check, draw):
    check(lambda x: (x.softmax(-1), (x.T * 2).reshape(5, -1).sum(-1)), draw.normal(204).unfold(0, 70, 7))


def test_empty_reductions_write_their_identity(check, draw):
    def fn(x, w, bias):
        return F.linear(x, w, bias), x.prod(-1), (x > 0).all(-1), (x > 0).any(-1), x.norm(dim=-1), x.mean(), x.T * 2

    check(fn, draw.normal(3, 0), draw.normal(70, 0), draw.normal(70))


@in_both_types
@pytest.mark.parametrize(("queries", "keys"), [(0, 8), (8, 0), (1, 1)])
def test_attention_with_no_rows_or_one(check, draw, queries, keys):
    check(lambda q, k, v: (q @ k.T).softmax(-1) @ v, *draw.attention(queries, keys))


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_statistics_of_one_element(check, draw):
    x = draw.normal(5, 1)
    x[2] = float("inf")
    check(lambda x: (x.var(-1), x.softmax(-1), x.argmax(-1), x.logsumexp(-1), F.layer_norm(x, (1,))), x)
    check(lambda x: (x.norm(dim=-1), x.norm(1, -1) * x[:, 0]), x)


@in_both_types
def test_padding_that_overflows_is_not_left_to_a_factor_of_zero(check, draw):
    check(lambda x, v: (x.softmax(-1) * v).sum(-1), draw.normal(3, 131, mean=-200), draw.normal(3, 131))


def test_an_infinite_factor_that_saturates_does_not_turn_padding_into_nan(check, draw):
    scale = draw.listed([[float("inf")], [2.0]])
    check(lambda x, scale, v: ((x * scale).tanh() * v).sum(-1), draw.normal(2, 131), scale, draw.normal(2, 131))
