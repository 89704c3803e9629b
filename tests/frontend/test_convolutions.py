"""Convolutions as library calls with kernels between them, and short ones as sums."""

import pytest
import torch
import torch.nn.functional as F

import nautilus
from nautilus.ir.algebra import Call, Program
from nautilus.schedules.regions import partition
from tests.frontend.lifting import assert_lifts
from tests.schedules.running import assert_right, meta, regions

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
    return torch.randn(2, 32, 5, 6), torch.randn(32, 32, 3, 3) / 16, torch.randn(32)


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
        lambda x, w, bias: F.conv_transpose2d(F.conv2d(x, w[:, :1], bias, groups=32), w, bias, stride=2),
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


SHORT = {
    "depthwise": (lambda x, w, b: F.conv2d(x, w, b, padding=1, groups=6).relu(), (2, 6, 9, 13), (6, 1, 3, 3)),
    "two_for_each": (lambda x, w, b: F.conv2d(x, w, b, (2, 1), (0, 2), (1, 3), 3), (2, 6, 9, 13), (6, 2, 2, 3)),
    "causal": (lambda x, w, b: F.silu(F.conv1d(x, w, b, padding=3, groups=5)[..., :70]), (2, 5, 70), (5, 1, 4)),
    "few_channels": (lambda x, w, b: F.conv2d(x, w, b, stride=2, padding=1).tanh(), (2, 3, 11, 37), (20, 3, 3, 3)),
    "grouped_products": (lambda x, w, b: F.conv1d(x, w, b, padding="same", groups=2), (2, 8, 33), (16, 4, 5)),
    "volume_then_pooled": (lambda x, w, b: F.max_pool3d(F.conv3d(x, w, b), 2), (1, 3, 5, 6, 9), (8, 3, 3, 3, 3)),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", SHORT)
def test_a_short_convolution_is_a_kernel_of_ours(name, dtype, device):
    function, *shapes = SHORT[name]
    torch.manual_seed(0)
    args = [torch.randn(shape).to(device, dtype) for shape in (*shapes, shapes[1][:1])]
    assert not nautilus.explain(function, *args).library_calls
    compiled = nautilus.compile(function, interpret=device == "cpu", effort="none", strict=True)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # or eager's own error would be the bound
        assert_right(compiled, function, args)


def test_short_convolutions_serve_sizes_that_change():
    layer = torch.nn.Conv2d(6, 6, 3, padding=1, groups=6)
    assert not assert_lifts(lambda x: layer(x).relu(), torch.randn(2, 6, 9, 13), dynamic=True).calls


def test_depthwise_work_with_channels_last_stays_with_cudnn():
    function, *shapes = SHORT["depthwise"]
    x, weight = map(torch.randn, shapes)
    assert assert_lifts(function, x.contiguous(memory_format=torch.channels_last), weight, torch.randn(6)).calls


@pytest.mark.parametrize("weight", [(64, 1, 3, 3), (64, 8, 3, 3)])
@pytest.mark.parametrize("after", [lambda y: F.group_norm(y, 8), lambda y: F.max_pool2d(y, 3, 2)], ids=["norm", "pool"])
def test_a_short_convolution_is_made_once(weight, after):
    def function(x, w):
        return after(F.conv2d(x, w, groups=64 if weight[1] == 1 else 1))

    first, *rest = regions(function, meta(64, 64 if weight[1] == 1 else 8, 130, 130), meta(*weight))
    assert [tensor.shape for tensor in first.outputs] == [(64, 64, 128, 128)]
    assert "w" not in {value.name for region in rest for value in region.inputs}
