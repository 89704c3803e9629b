"""Work that several places of a later step read."""

import pytest
import torch
import torch.nn.functional as F

from nautilus.schedules import stencils
from tests.schedules.running import assert_every_family_matches, meta, regions


def pooled_thrice(x):
    return F.max_pool2d(F.avg_pool2d(F.max_pool2d(x, 5, 1, 2), 5, 1, 2), 3, 1, 1)


def diffused(x):
    for rate in (0.1, 0.2, 0.3):
        x = x + rate * (x.roll(1, 1) + x.roll(-1, 1) + x.roll(1, 2) + x.roll(-1, 2) - 4 * x)
    return x


@pytest.mark.parametrize("fn", [pooled_thrice, diffused])
def test_each_round_of_a_stencil_is_stored(fn):
    assert len(regions(fn, meta(64, 256, 256, dtype=torch.float32))) == 3


@pytest.mark.parametrize("fn", [pooled_thrice, diffused])
def test_the_stored_rounds_are_right(fn, monkeypatch):
    monkeypatch.setattr(stencils, "LAUNCH", 0)
    x = torch.randn(2, 9, 11)
    assert len(regions(fn, x)) == 3
    assert_every_family_matches(fn, x, most=2)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.max_pool2d(F.avg_pool2d(F.gelu(x), 2), 2),
        lambda x: F.max_pool2d(x.relu(), 3, 2, 1),
        lambda x: (x * 2).diff(dim=1),
        lambda x: F.layer_norm(F.mish(x).sin().view(-1, 1024), (1024,)).softmax(-1),
        lambda x: torch.cat([F.mish(x).sin(), x, x, x], 1),
        lambda x: F.group_norm(F.mish(x).sin(), 8),
        lambda x: F.max_pool2d(x / 3, 5, 1, 2),
    ],
    ids=["apart", "cheap", "pair", "rows", "join", "groups", "quotient"],
)
def test_what_is_cheap_or_done_once_is_not_stored(fn):
    assert len(regions(fn, meta(64, 256, 256))) == 1
