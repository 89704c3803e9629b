"""Identities of the real numbers that floats do not keep, or keep only under a condition."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F

import nautilus
from tests.hazards.harness import in_both_types, positions


@pytest.mark.parametrize("length", [131, 33_001])
def test_moments_around_a_large_mean(check, draw, length):
    def fn(x):
        centred = x - x.mean(-1, keepdim=True)
        return x.std(-1), centred.square().mean(-1)

    check(fn, draw.normal(3, length, mean=3000))


def test_a_variance_whose_first_element_is_an_outlier(check, draw):
    x = draw.normal(33_001, 2, mean=500)
    x[0] = -3000
    check(lambda x: x.var(0), x)


@in_both_types
def test_a_layer_norm_with_a_large_mean_before_a_product(check, draw, dtype):
    x = draw.normal(67, 1096, mean=1000 if dtype == torch.float32 else 40)
    check(lambda x, w: F.layer_norm(x, x.shape[-1:]) @ w.T, x, draw.normal(16, 1096))


def test_distances_between_points_far_from_the_origin(check, draw):
    points = draw.normal(37, 16, mean=5000), draw.normal(70, 16, mean=5000)
    check(lambda x, y: (x[:, None] - y).square().sum(-1), *points)


@pytest.mark.parametrize("dtype", [torch.float16])
def test_no_factor_moves_so_that_float16_overflows(check, draw):
    large = draw.normal(20, 136, mean=300), draw.normal(136, 24, mean=300)
    check(lambda x, w: (x / 4096) @ w, *large)
    check(lambda x, gain, w: (F.rms_norm(x, (136,)) * gain) @ w, large[0], large[1][:, 0], large[1] / 3000)
    check(lambda x, a, b: (x @ a) @ b, draw.normal(300, 24, scale=1e-4), large[1].T, large[1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_long_sums_accumulate_in_float32(check, draw):
    x = draw.normal(20_011, 3, mean=1, scale=0.1)
    check(lambda x: (x.sum(0), x.mean(), x.T @ x), x)


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16, torch.float8_e5m2, torch.int32], ids=str)
def test_casts_that_the_user_wrote_keep_their_rounding(check, draw, narrow):
    def fn(x):
        return (lost := x - x.to(narrow).float()), lost.abs().sum(-1)

    check(fn, draw.normal(3, 131, scale=200))


def test_the_low_half_of_a_split_product_is_kept(check, draw):
    check(lambda x, w: (x - x.bfloat16().float()) @ w, draw.normal(20, 70), draw.normal(70, 20))


def test_nothing_cancels_that_could_be_nan(check, draw):
    def fn(x):
        return 0 * x, x + -x, x * x.reciprocal(), x.sqrt().square(), x.log().exp(), x >= x, ~(x < 1), 1 / (x * -0.0)

    check(fn, draw.listed([2.5, 0.0, -0.0, -4.0, inf, -inf, nan]))


@in_both_types
def test_a_decay_is_not_split_into_factors_that_overflow(check, draw):
    def fn(decay, q, k, v):
        i, j = positions(scores := q @ k.T)
        return (scores * torch.where(j <= i, (decay[:, None] - decay).exp(), 0).to(v.dtype)) @ v

    check(fn, -3 * torch.arange(136.0, device=draw.device), *draw.attention(136, 136))


@in_both_types
def test_a_scale_of_either_sign_stays_inside_an_extreme(check, draw):
    scale = draw.listed([[3.0], [-3.0], [0.0], [-0.25]])
    check(lambda x, s: ((x * s).amin(-1), (x * -2).amax(-1), (x * s).argmax(-1)), draw.normal(4, 1031), scale)
    check(lambda q, k, v, s: (q @ k.T * s).softmax(-1) @ v, *draw.attention(4, 264), scale)
    check(lambda q, k, v: (q @ k.T * -4).softmax(-1) @ v, *draw.attention(70, 264))


def test_a_factor_of_zero_stays_inside_a_sum_that_would_overflow(check, draw):
    x = draw.normal(3, 131, mean=3e30, scale=1e29)
    check(lambda x: (x / x.abs().amax(-1, keepdim=True)).square().sum(-1), x)


@in_both_types
@pytest.mark.parametrize("scale", [7.7e4, 3.3e12])
def test_huge_logits_of_attention(check, draw, dtype, scale):
    """The scores are exact and each row's best stands out, so only a fused multiply-add could spoil it."""
    q, k = draw.integers(1, 3, 70, 16).to(dtype), draw.integers(0, 3, 264, 16).to(dtype)
    k[211] = 3
    check(lambda q, k, v: (q @ k.T * scale).softmax(-1) @ v, q, k, draw.normal(264, 32))


@in_both_types
def test_logits_that_are_all_far_below_zero_or_keep_rising(check, draw):
    q, k, v = draw.attention(70, 520)
    ramp = torch.linspace(-900, 900, 520, device=q.device)
    for bias in (ramp, ramp.flip(0), ramp / 100 - 3000):
        check(lambda q, k, v, bias: ((q @ k.T).float() * 0.2 + bias).softmax(-1).to(v.dtype) @ v, q, k, v, bias)


def test_huge_scaled_logits_of_a_long_row(check, draw):
    x = draw.normal(3, 33_001, mean=5000, scale=900)
    check(lambda x: ((x * 1.7e7).softmax(-1), (x * 1.7e7 + 0.3).logsumexp(-1)), x)


def test_activations_saturate(check, draw):
    x = draw.listed([-3e38, -1e9, -200, -89, -20, -1e-4, 1e-20, 1e-4, 20, 89, 200, 1e9, 1e30])[:, None]

    def fn(x):
        return x.tanh(), x.sigmoid(), F.silu(x), F.gelu(x, approximate="tanh"), F.softplus(x), F.logsigmoid(x), F.elu(x)

    check(fn, x)


def test_functions_near_zero_keep_their_relative_accuracy(check, draw):
    check(lambda x: (x.tanh(), x.expm1(), x.log1p(), x.sinh(), x.erf(), x.atanh()), draw.normal(70, scale=1e-6))


@in_both_types
def test_soft_capped_attention_on_huge_scores(check, draw):
    q, k, v = draw.attention(70, 200)
    check(lambda q, k, v: (5 * (q @ k.T / 5).tanh()).softmax(-1) @ v, q * 100, k * 100, v)


@pytest.mark.parametrize("depth", [48, 1100])
def test_float32_products_keep_the_bits_that_tf32_drops(check, draw, depth):
    signs = draw.listed([1.0, -1.0]).repeat(depth // 2)[:, None] * draw.integers(1, 3, 40)
    x = 4096 + draw.integers(0, 4, 40, depth).float()
    check(lambda x, w: (x @ w, (x[:, :, None] * w).sum(1)), x, signs)


@pytest.mark.parametrize("dtype", [torch.float64])
def test_float64_stays_float64(machine, draw):
    def fn(x, w):
        return (x * 0.1).softmax(-1) @ w, F.gelu(x / 3).var(-1), x.sigmoid().logsumexp(0)

    args = draw.normal(5, 131) / 7, draw.normal(131, 20) / 7
    torch.testing.assert_close(machine.compile(fn)(*args), fn(*args), rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(2, 48, 300), (2, 300, 150), (20, 300, 300)])
def test_a_sum_attains_its_own_maximum(check, draw, rows, depth, columns):
    def fn(x, w):
        return ((scores := x @ w.T) == scores.amax(-1, keepdim=True)).float()

    check(fn, draw.normal(rows, depth), draw.normal(columns, depth))


def test_a_huge_sum_does_not_pass_its_own_maximum(check, draw):
    x, y, v = draw.normal(2, 48), draw.normal(264, 48), draw.normal(72, 16)
    check(lambda x, y: ((x[:, None] - y).square().sum(-1) * -1e7).softmax(-1), x, y)
    check(lambda x, y, v: (x @ y.T * 1e7).softmax(-1) @ v, x[:1], y[:72], v)


PICKED = {
    "column": lambda s, label: s.softmax(-1)[:, 3] * 2,
    "label": lambda s, label: s.log_softmax(-1).gather(1, label[:, None]).exp(),
    "loss": lambda s, label: F.cross_entropy(s, label, reduction="none") + 1,
    "diagonal": lambda s, label: s.logsumexp(-1) - s.diagonal() + 1,
    "several": lambda s, label: s.softmax(-1).gather(
        1, label[:, None].expand(-1, 2) + torch.arange(2, device=s.device)
    ),
}


@pytest.mark.parametrize("name", PICKED)
def test_a_huge_sum_that_is_picked_out_is_still_its_own_maximum(check, draw, name):
    y = draw.normal(70, 300, scale=1000)
    label = torch.arange(20, device=y.device)
    check(lambda x, y, label: PICKED[name](x @ y.T, label), y[:20].clone(), y, label)


def test_a_label_of_a_16_bit_product_has_no_probability_above_one(machine, draw):
    y = draw.normal(70, 300, scale=1000).bfloat16()
    likelihood = machine.compile(lambda x, y, label: PICKED["label"]((x @ y.T).float(), label))
    assert likelihood(y[:20].clone(), y, torch.arange(20, device=y.device)).max() <= 1


def test_a_quotient_that_decides_is_rounded_as_in_eager(machine, draw):
    """A GPU's quick division is off in the last place, which moves a tie or a whole quotient."""

    def fn(x, step):
        return (x / step).clamp(-90, 90).round(), (x / step + 3).floor(), x / x.amax(-1, keepdim=True) >= 1

    step = draw.integers(1, 1000, 131, 1).float()
    x = step * draw.integers(-200, 200, 131, 37) / 2
    assert all(map(torch.equal, machine.compile(fn)(x, step), fn(x, step)))


@in_both_types
@pytest.mark.parametrize("length", [77, 1000])
def test_a_constant_row_has_no_variance(machine, check, draw, length):
    x = draw.normal(5, 1, mean=9000, scale=900).expand(5, length).contiguous()
    assert machine.compile(lambda x: x.std(-1))(x).max() < 1e-5  # the mean's last place is 1e-3
    check(lambda x: F.layer_norm(x, x.shape[-1:]) + 1, x)


@pytest.mark.parametrize("dtype", [torch.bfloat16])
def test_a_value_equals_a_stored_copy_of_itself(machine, draw):
    def fn(x):
        unit = F.normalize(x, dim=-1)
        copy = unit.slice_scatter(unit[:2], 0, 1)
        return copy, (copy - unit).abs().sum(-1)

    _, distance = machine.compile(fn)(draw.normal(1, 6, 40).repeat(3, 1, 1))
    assert not distance.any()


THRESHOLDS = {
    "topk": lambda y: y < y.topk(5).values[:, -1:],
    "sort": lambda y: y.float() >= y.sort().values[:, 20:21].float(),
    "magnitude": lambda y: y.abs() >= y.abs().topk(5).values[:, -1:],
    "cummax": lambda y: y == y.cummax(-1).values[:, -1:],
    "of_maxima": lambda y: y == y.amax(-1, keepdim=True).sort(0).values.amax(),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", THRESHOLDS)
def test_a_threshold_that_is_picked_from_values_parts_them_as_in_eager(machine, draw, name):
    def parted(x, scale):
        return THRESHOLDS[name](x * scale)

    args = draw.normal(30, 50), draw.normal(50)
    assert torch.equal(machine.compile(parted)(*args), parted(*args))


@pytest.mark.parametrize("dtype", [torch.bfloat16])
@pytest.mark.parametrize("median", [torch.median, torch.nanmedian])  # the second is left to PyTorch
def test_the_gradient_reaches_just_what_a_threshold_keeps(machine, draw, median):
    def kept(x, scale):
        y = x * scale
        return y * (y >= median(y, -1, keepdim=True).values)

    x, scale = draw.normal(30, 50).requires_grad_(), draw.normal(50)
    compiled = nautilus.compile(kept, **machine.options)
    ours, eager = (torch.autograd.grad(fn(x, scale).sum(), x)[0] for fn in (compiled, kept))
    assert torch.equal(ours, eager)


RANKINGS = {
    "label": lambda s, label: (s >= s.gather(1, label[:, None])).sum(1) - (s > s.gather(1, label[:, None])).sum(1),
    "margin": lambda s, label: (s - s.gather(1, label[:, None]) == 0).sum(1),
    "largest": lambda s, label: s == s.amax(),
    "mutual": lambda s, label: ((s == s.amax(0)) & (s == s.amax(1, keepdim=True))).sum(),
    "diagonal": lambda s, label: (s == s.diagonal()[:, None]).sum(1),
    "column": lambda s, label: (s.abs() == s[:, 7:8].abs()).sum(1),
    "topk": lambda s, label: (s >= s.topk(5).values[:, -1:]).sum(1),
    "sort": lambda s, label: (s >= s.sort().values[:, 100:101]).sum(1),
}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", RANKINGS)
def test_a_sum_equals_the_copy_of_it_that_is_picked_out(machine, draw, name, training):
    def ranked(x, y, label):
        s = x @ y.T
        return RANKINGS[name](s, label), s.logsumexp(1) if training else None

    args = draw.normal(200, 24).requires_grad_(training), draw.normal(260, 24), draw.integers(0, 260, 200)
    assert torch.equal(machine.compile(ranked)(*args)[0], ranked(*args)[0])
