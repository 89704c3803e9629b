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
    "a loop whose body could share an axis with its own result": Program(
        {
            "x0": Input(shape=(257, 67), dtype=torch.float64, values="wide", layout="gapped", seed=603),
            "x1": Input(shape=(67,), dtype=torch.float32, values="normal", layout="misaligned", seed=604),
            "x2": Input(shape=(1, 1), dtype=torch.float32, values="nan", layout="dense", seed=605),
            "x3": Input(shape=(5, 1), dtype=torch.float64, values="normal", layout="dense", seed=606),
            "x4": Input(shape=(5, 32), dtype=torch.float64, values="normal", layout="dense", seed=607),
            "x5": Input(shape=(1, 1), dtype=torch.bool, values=(0, 2), layout="dense", seed=608),
        },
        (
            Step("t0", "torch.arange(67, device=device) <= torch.arange(257, device=device)[:, None] + 1", False),
            Step("t1", "torch.where(t0, x0, -8192.0)", False),
            Step("t2", "t1.softmax(-2)", True),
            Step("t3", "t2 * x1", True),
            Step("t4", "t3.sum(-1)", True),
            Step("t5", "t4.gather(-1, t4.argmax(-1, keepdim=True))", False),
            Step("t6", "t5.reshape(1, 1)", False),
            Step("t7", "F.rms_norm(t6, t6.shape[-1:], eps=0.01)", True),
            Step("t8", "t7 * x2", True),
            Step("t9", "t8.sum(-1)", True),
            Step("t10", "t9 * t5", True),
            Step("t11", "t10.reshape(1, 1)", False),
            Step("t12", "t11 @ x3.mT", True),
            Step("t13", "t12 * 0.2", True),
            Step("t14", "t13 + torch.zeros_like(t13).masked_fill(~x5, -inf)  # mask", False),
            Step("t15", "t14.softmax(-1)", True),
            Step("t16", "t15 @ x4", True),
        ),
        ("t10", "t16"),
        dynamic=False,
        seed=603,
    ),
    "the same overlapping update, twice": Program(
        {
            "x0": Input(shape=(72, 131), dtype=torch.float32, values="offset", layout="dense", seed=114),
            "x1": Input(shape=(), dtype=torch.int64, values=(-1, 74), layout="dense", seed=115),
        },
        (
            Step(
                "t0",
                "~((torch.arange(131, device=device) > torch.arange(72, device=device)[:, None] + 70)"
                " | (torch.arange(131, device=device) < 2))",
                False,
            ),
            Step("t1", "x0.masked_fill(~t0, -inf)", False),
            Step("t2", "t1.amax(-1)", False),
            Step("t3", "t2.narrow(-1, 0, 37)", False),
            Step("t4", "t2.slice_scatter(t3, -1, 35)", False),
            Step("t5", "t4.narrow(-1, 0, 37)", False),
            Step("t6", "t4.slice_scatter(t5, -1, 35)", False),
            Step("t7", "t6.reshape(1, 72)", False),
            Step("t8", "torch.arange(72, device=device) < x1", False),
            Step("t9", "t7.masked_fill(~t8, -inf)", False),
        ),
        ("t9",),
        dynamic=False,
        seed=114,
    ),
    "a misaligned operand that is widened to float64": Program(
        {
            "x0": Input(shape=(16, 67), dtype=torch.bfloat16, values="sunken", layout="misaligned", seed=0),
            "x1": Input(shape=(521, 67), dtype=torch.float64, values="normal", layout="gapped", seed=1),
            "x2": Input(shape=(521, 16), dtype=torch.float64, values="nan", layout="misaligned", seed=2),
        },
        (
            Step("t0", "x0.to(f64)", True),
            Step("t1", "t0 @ x1.mT", True),
            Step("t2", "t1 * 0.2", True),
            Step("t3", "torch.arange(521, device=device) <= torch.arange(16, device=device)[:, None]", False),
            Step("t4", "torch.where(t3, t2, -inf)", False),
            Step("t5", "t4.sigmoid()", True),
            Step("t6", "t5 @ x2", True),
        ),
        ("t6",),
        dynamic=False,
        seed=0,
    ),
    "a masked sum beside an infinite extreme": Program(
        {
            "x0": Input(shape=(64, 257), dtype=torch.float32, values="normal", layout="dense", seed=1374),
            "x1": Input(shape=(), dtype=torch.int64, values=(-1, 259), layout="dense", seed=1375),
        },
        (
            Step("t0", "x0.masked_fill(torch.arange(257, device=device) >= x1, -inf)", False),
            Step("t1", "t0.amin(-1, keepdim=True) - t0", True),
            Step("t2", "t1.exp().tril().triu(-32)", True),
            Step("t3", "t2.sum(-1, keepdim=True)", True),
        ),
        ("t3",),
        dynamic=False,
        seed=1374,
    ),
    "a sum across the seam of a delayed scan": Program(
        {"x0": Input(shape=(3, 64), dtype=torch.float32, values="ties", layout="dense", seed=333)},
        (
            Step("t0", "x0.cummax(-1).values", False),
            Step("t1", "torch.cat([x0.narrow(-1, 0, 1), t0.narrow(-1, 0, 63)], -1)", False),
            Step("t2", "t1.softmax(-2)", True),
            Step("t3", "t2.sum(-1)", True),
        ),
        ("t3",),
        dynamic=False,
        seed=333,
    ),
    "a quotient by infinite squares around a maximum": Program(
        {
            "x0": Input(shape=(64, 257), dtype=torch.float32, values="hidden", layout="dense", seed=67),
            "x1": Input(shape=(16,), dtype=torch.int64, values=(-64, 64), layout="transposed", seed=68),
        },
        (
            Step("t0", "x0.amax(-1, keepdim=True)", False),
            Step("t1", "x0 - t0", True),
            Step("t2", "t1.square()", True),
            Step("t3", "t2.sum(-1, keepdim=True)", True),
            Step("t4", "t2 / (t3.abs() + 0.125)", True),
            Step("t5", "t4[x1]", False),
            Step("t6", "t5.narrow(-2, 0, 9)", False),
            Step("t7", "15 - torch.arange(9, device=device)", False),
            Step("t8", "t5.clone().index_copy_(-2, t7, t6)", False),
            Step("t9", "t8.gather(-2, t8.argmax(-2, keepdim=True))", False),
        ),
        ("t9",),
        dynamic=False,
        seed=67,
    ),
}


@pytest.mark.parametrize("name", KEPT)
def test_every_form_agrees_with_eager(name):
    check_off_gpu(KEPT[name])
