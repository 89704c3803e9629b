"""A few of PyTorch's own samples for operators of each family."""

import pytest
import torch

pytest.importorskip("expecttest")

from tests.frontend.samples import calls, compare

FLOATS = [
    "addmm", "baddbmm", "argmax", "var_mean", "logsumexp", "linalg.vector_norm", "native_layer_norm",
    "diagonal_scatter", "constant_pad_nd", "roll", "index_copy", "scatter", "pow", "clamp",
    "nn.functional.cross_entropy", "nn.functional.max_pool2d", "nn.functional.avg_pool2d",
    "nn.functional.group_norm", "nn.functional.gelu", "atan2", "acos",
]  # fmt: skip
CASES = [
    *((name, torch.float32) for name in FLOATS),
    *((name, torch.int8) for name in ("div.floor_rounding", "remainder", "prod", "__getitem__")),
    *((name, torch.bool) for name in ("any", "max.reduction_with_dim", "lt")),
]


@pytest.mark.parametrize(("name", "dtype"), CASES, ids=str)
def test_operator(name, dtype):
    fallbacks = [compare(function, tensors) for function, tensors in calls(name, dtype, 2)]
    assert fallbacks and not any(fallbacks)
