"""Convolutions as library calls, and the kernels between them."""

import pytest
import torch
import torch.nn.functional as F

import nautilus
from nautilus.ir.algebra import Call, Program
from nautilus.schedules.regions import partition
from tests.frontend.lifting import assert_lifts

pytestmark = pytest.mark.usefixtures("inference")


@pytest.fixture
def inference():
    with torch.no_grad():
        yield


def block(x, w, bias):
    hidden = F.conv2d(x, w, bias, padding=1).relu()
    hidden = (F.conv2d(F.conv2d(hidden, w, padding=1), w, bias, padding=1) + hidden).relu()
    return F.conv2d(hidden, w, stride=2)


def block_inputs():
    return torch.randn(2, 8, 5, 6), torch.randn(8, 8, 3, 3) / 8, torch.randn(8)


@pytest.mark.parametrize("dynamic", [False, True])
def test_channels_go_last_between_convolutions_and_biases_fuse(dynamic):
    (program,) = assert_lifts(block, *block_inputs(), dynamic=dynamic).programs
    parts = partition(program)
    assert [type(part) for part in parts] == [Program, Call, Program, Call, Call, Program, Call, Program]
    calls = [part for part in parts if isinstance(part, Call)]
    assert all(call.args[0].strides[1] == call.writes[0].strides[1] == 1 and call.args[2] is None for call in calls)


def test_kernels_write_over_the_results_of_convolutions():
    args = block_inputs()
    result, expected = nautilus.compile(block, interpret=True, strict=True)(*args), block(*args)
    torch.testing.assert_close(result, expected, check_stride=True)
    report = nautilus.explain(lambda x, w, bias: F.conv2d(x, w, bias, padding=1).relu(), *args)
    assert (len(report.kernels), len(report.library_calls), report.scratch_bytes) == (1, 1, 0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, bias: ((y := F.conv2d(x, w, bias)), F.conv2d(y, w), y[:, 1:].mode().values),
        lambda x, w, bias: F.conv2d(F.conv2d(x.add_(1), w).mT[:, :, 1:], w, bias).flatten(1),
        lambda x, w, bias: F.conv_transpose2d(F.conv2d(x, w[:, :1], bias, groups=8), w, bias, stride=2),
        lambda x, w, bias: F.conv1d(F.conv1d(x[..., 0], w[..., 0], bias), w[..., 1], bias),
    ],
    ids=["results and other calls", "views and writes", "grouped and transposed", "one dimension"],
)
def test_what_others_see_keeps_its_layout(function):
    fallbacks = ["aten.mode"] * ("mode" in function.__code__.co_names)
    assert_lifts(function, *block_inputs(), fallbacks=fallbacks, check_stride=True)


def test_patches_of_few_channels_are_a_matrix_product():
    args = (torch.randn(shape).bfloat16() for shape in [(2, 3, 9, 13), (5, 3, 2, 4), (5,)])
    lifted = assert_lifts(lambda x, w, bias: F.conv2d(x, w, bias, stride=(2, 4)), *args, rtol=2e-2, atol=4e-2)
    assert [call.function for call in lifted.calls] == ["torch.ops.aten.mm.default"]
