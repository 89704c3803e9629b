"""Layers of `torch.nn` that need more than one simple rule, with their gradients."""

import math

import pytest
import torch
import torch.nn.functional as F

from nautilus.frontend import trace
from nautilus.ir.expr import Reduce, walk
from tests.frontend.lifting import Evaluated, assert_lifts, observed


def drawn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).requires_grad_()


@pytest.mark.parametrize(
    ("pool", "before", "after"),
    [
        (F.adaptive_avg_pool2d, (10, 3), (4, 7)),
        (F.adaptive_avg_pool3d, (6, 5, 4), (3, 3, 1)),
        (F.adaptive_max_pool1d, (11,), (4,)),
        (F.adaptive_max_pool3d, (6, 5, 2), (4, None, 3)),
    ],
)
def test_adaptive_pooling(pool, before, after):
    assert_lifts(lambda x: pool(x, after), drawn(2, 2, *before))


def test_adaptive_pooling_of_a_length_that_changes():
    def pooled(x):
        return F.adaptive_avg_pool1d(x, 4)

    lifted = Evaluated(pooled, dynamic=True)
    for x in (drawn(2, 3, length) for length in (9, 12, 15)):
        torch.testing.assert_close(observed(lifted, [x]), observed(pooled, [x]))
    assert lifted.fallbacks == []


def test_a_window_larger_than_its_input_looks_only_at_the_input():
    lifted = assert_lifts(lambda x: F.avg_pool2d(x, 100, ceil_mode=True), drawn(2, 3, 4, 5))
    sums = [node for node in walk(lifted.programs[0].steps[0].body) if isinstance(node, Reduce)]
    assert [node.axis.size for node in sums] == [20]


@pytest.mark.parametrize(
    ("settings", "fallbacks"),
    [
        ({"scale_factor": (2, 3)}, []),
        ({"size": (5, 16), "mode": "nearest-exact"}, []),
        ({"scale_factor": 2.5}, ["aten.upsample_nearest2d_backward"]),
        ({"scale_factor": 1.7, "mode": "bilinear"}, ["aten.upsample_bilinear2d_backward"]),
        ({"size": 7, "mode": "bicubic", "align_corners": True}, ["aten.upsample_bicubic2d_backward"]),
    ],
    ids=str,
)
def test_the_gradient_of_interpolate_is_no_scatter(settings, fallbacks):
    assert_lifts(lambda x: F.interpolate(x, **settings), drawn(1, 2, 5, 4), fallbacks=fallbacks)


@pytest.mark.parametrize("cell", [torch.nn.LSTMCell, torch.nn.GRUCell])
def test_recurrent_cells_are_written_out(cell):
    """On a GPU, PyTorch would make each a fused operator of its own."""
    layer = cell(3, 4)
    lifted = assert_lifts(lambda x: layer(x[1], layer(x[0])), drawn(2, 5, 3))
    assert any(step.origin.operator.endswith("_cell") for step in lifted.programs[0].steps)


def test_bilinear():
    assert_lifts(F.bilinear, drawn(2, 5, 3), drawn(2, 5, 4), drawn(6, 3, 4), drawn(6))


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_weight_norm(dim):
    gain = drawn(*{0: (4, 1, 1), 1: (1, 3, 1), -1: ()}[dim])
    assert_lifts(lambda v, g: torch._weight_norm(v, g, dim), drawn(4, 3, 2), gain)


def test_a_recurrent_layer_is_left_to_pytorch_and_reported():
    layer, x = torch.nn.LSTM(3, 4), drawn(5, 2, 3)
    torch.testing.assert_close(observed(Evaluated(layer, strict=False), [x]), observed(layer, [x]))
    assert ["LSTM" in cause.reason for cause in trace(layer, [x]).breaks] == [True]


@pytest.mark.parametrize("widths", [(3, 1), (2, 0, -1, 3), (1, 1, 2, 2, 0, 1)], ids=str)
def test_the_gradient_of_a_reflecting_pad(widths):
    assert_lifts(lambda x: F.pad(x, widths, "reflect"), drawn(2, *[4] * (len(widths) // 2)))


def test_distances_summed_products_and_buckets():
    def function(x, y, edges):
        apart = [torch.cdist(x, y, order) for order in (0, 1, 2, math.inf)]
        holed = edges.repeat(2).where(torch.arange(6) != 4, math.nan)
        buckets = [torch.bucketize(values, edges, right=right) for values in (x, holed) for right in (False, True)]
        return apart, torch.addbmm(y[0, :, 0], x, y.mT, alpha=2, beta=0.5), buckets, x.take(buckets[0] - 2)

    assert_lifts(function, torch.randn(2, 3, 4), torch.randn(2, 5, 4), torch.tensor([-1.0, 0.0, 0.5]))


def test_a_dilated_maximum_saves_narrow_positions_and_its_gradient_tries_each_tap_once():
    lifted = assert_lifts(lambda x: F.max_pool2d(x, 3, (2, 1), 1, 3), drawn(2, 3, 9, 8))
    forward, backward = lifted.programs
    assert [saved.dtype for saved in forward.outputs[1:]] == [torch.int16]
    assert [node.axis.size for node in walk(backward.steps[-1].body) if isinstance(node, Reduce)] == [9]


@pytest.mark.parametrize("optimiser", [torch.optim.AdamW, torch.optim.RMSprop])
def test_an_optimiser_steps_with_no_fallback(optimiser):
    def trained(compiler):
        parameters = [drawn(3, 5), drawn(7)]
        stepper = optimiser(parameters, lr=0.1, foreach=True)
        step = compiler(stepper.step)
        for _ in range(2):
            for parameter in parameters:
                parameter.grad = parameter.detach().cos()
            step()
        return parameters, step

    (expected, _), (got, lifted) = trained(lambda step: step), trained(lambda step: Evaluated(step, strict=False))
    torch.testing.assert_close(got, expected)
    assert lifted.programs and lifted.fallbacks == []
