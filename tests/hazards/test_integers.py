"""Integer arithmetic and promotion."""

import pytest
import torch

from tests.hazards.harness import positions


@pytest.mark.parametrize("kind", [torch.int8, torch.int32, torch.int64], ids=str)
def test_division_rounds_as_in_eager(check, draw, kind):
    def fn(a, b):
        return a // b, a % b, a.fmod(b), torch.div(a, b, rounding_mode="trunc"), a // 4, a % -8, a >> 1

    divisors = torch.tensor([5, -5, 1, -3, 127], device=draw.device)
    check(fn, draw.integers(-127, 128, 37, 5).to(kind), divisors.to(kind))


def test_floats_divide_as_in_eager(check, draw):
    check(lambda a, b: (a // b, a % b, a.fmod(b)), draw.integers(-40, 40, 9, 4) / 4, draw.listed([0.5, -0.75, 3, -2]))


def test_negative_offsets_round_down(check, draw):
    def fn(x):
        i, j = positions(x)
        return (j - 3 * i) // 8, (i - j) % 5, (j - i) // -3, x[:, (j - 20) % 37], (-j // 2) // 3, (j - 9) % 12 % 4

    check(fn, draw.normal(7, 37))


def test_narrow_integers_wrap_before_they_widen(check, draw):
    def fn(a, b):
        return (a * a).long(), (a - 200).float(), -a, (b * 3).sum(-1), b.abs() > 0, a + b, (a + a) // 2, a < 300 - 45

    check(fn, draw.integers(0, 256, 3, 1031).to(torch.uint8), draw.integers(-128, 128, 3, 1031).to(torch.int8))


def test_promotion_follows_eager(check, draw):
    def fn(n, flag, half, scalar):
        return n * 0.5, n / 3, flag + flag, flag * 3, flag.sum(0), torch.where(flag, n, 0.5), n + scalar, half * n

    n, scalar = draw.integers(-9, 9, 131).int(), torch.tensor(7, device=draw.device)
    check(fn, n, draw.mask(0.5, 131), draw.normal(131).half(), scalar)


def test_values_past_32_bits_in_small_tensors(check, draw):
    def fn(x):
        i, j = positions(x)
        return (j * j * j * j * j * j + i).sum(-1), (j << 40) // 3, j * 2**31 > i * 2**33, x.sum(-1), x.long() * x

    check(fn, draw.integers(2**30, 2**31, 3, 131).int())


def test_int64_wraps_and_is_not_rounded_through_floats(check, draw):
    def fn(x):
        return (x * 6364136223846793005 + 1) % 1000, (x * 4) // 4, x.amax(-1), x == x + 1, x.sum(-1)

    check(fn, draw.integers(2**62, 2**62 + 500, 3, 70))
