"""Dropout, whose masks are our own and whose seeds are PyTorch's."""

import pytest
import torch
import torch.nn.functional as F

import nautilus
from tests.frontend.lifting import Evaluated


def twice(x):
    return F.dropout(x, 0.25), F.dropout(x, 0.25)


def test_masks_are_fair_and_independent():
    compiled, x = Evaluated(twice), torch.ones(512, 512)
    masks = torch.stack([*compiled(x), *compiled(x)])
    torch.testing.assert_close(masks.unique(), torch.tensor([0, 4 / 3]))
    masks = torch.cat([masks, masks[:1].roll(1, 1), masks[:1].roll(1, 2), masks[:1].mT]).flatten(1)
    assert (masks.mean(1) - 1).abs().max() < 0.007  # six standard deviations
    assert (masks.corrcoef() - torch.eye(7)).abs().max() < 0.017
    assert not compiled.fallbacks


def test_the_seed_decides_the_masks_at_any_size_and_in_kernels():
    x = torch.randn(7, 9)
    results = []
    for compiled in (Evaluated(twice), nautilus.compile(twice, interpret=True, strict=True, dynamic=True)):
        for _ in range(2):  # the first call compiles, which must draw nothing
            torch.manual_seed(3)
            results.append(compiled(x))
    torch.testing.assert_close(results[1:], results[:-1])


@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_gradient_sees_the_mask_of_its_own_call(checkpointed):
    def dropped(x):
        return F.dropout(x.exp(), 0.5)

    def function(x):
        return torch.utils.checkpoint.checkpoint(dropped, x, use_reentrant=False) if checkpointed else dropped(x)

    compiled, x = Evaluated(function), torch.randn(30, 30, requires_grad=True)
    results = [compiled(x) for _ in range(2)]
    assert not torch.equal(*results)
    torch.testing.assert_close([torch.autograd.grad(y.sum(), x)[0] for y in results], results)


def test_dropout_in_place_is_lifted():
    def function(x):
        F.dropout(y := x * 3, 0.5, inplace=True)
        return y

    compiled, x = Evaluated(function), torch.randn(30, 30, requires_grad=True)
    y = compiled(x)
    torch.testing.assert_close((y / x).round(decimals=3).unique(), torch.tensor([0.0, 6.0]))
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y / x)
    assert not compiled.fallbacks


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "cuda"])
def test_masks_on_a_gpu(backend):
    x, results = torch.ones(300, 500, device="cuda"), []
    for compiled in (Evaluated(twice), nautilus.compile(twice, strict=True, effort="none", backend=backend)):
        torch.manual_seed(3)
        results.append(compiled(x))
    torch.testing.assert_close(*results)
