"""Random programs that are kept, since each takes a path that few others do."""

import pytest
import torch

from tests.fuzz.checks import check_off_gpu
from tests.fuzz.programs import Input, Program, Step

KEPT = {
    "a sum beside its own maximum, under another sum": Program(
        {
            "x0": Input(shape=(8, 32), dtype=torch.float32, values="sunken", layout="gapped", seed=204),
            "x1": Input(shape=(32, 2), dtype=torch.float32, values="offset", layout="dense", seed=205),
            "x2": Input(shape=(), dtype=torch.int64, values=(-1, 4), layout="dense", seed=206),
        },
        (
            Step("t0", "x0 @ x1", True),
            Step("t1", "torch.arange(2, device=device) < x2", False),
            Step("t2", "t0.masked_fill(~t1, 0.0)", False),
            Step("t3", "t2.softmax(-2)", True),
            Step("t4", "t3 * t0", True),
            Step("t5", "t4.sum(-1)", True),
        ),
        ("t5",),
        dynamic=False,
        seed=204,
    ),
    "a sum beside its own unrolled maximum": Program(
        {
            "x0": Input(shape=(2, 2, 521), dtype=torch.bfloat16, values="normal", layout="dense", seed=14733),
            "x1": Input(shape=(1, 521), dtype=torch.bfloat16, values="wide", layout="dense", seed=14734),
        },
        (
            Step("t0", "x0.softmax(-3)", True),
            Step("t1", "t0 * x1", True),
            Step("t2", "t1.sum(-2)", True),
            Step("t3", "t2.sum(-1)", True),
            Step("t4", "t3.reshape(1, 2)", False),
            Step("t5", "t4.log_softmax(-1)", True),
        ),
        ("t5",),
        dynamic=False,
        seed=14733,
    ),
}


@pytest.mark.parametrize("name", KEPT)
def test_every_form_agrees_with_eager(name):
    check_off_gpu(KEPT[name])
