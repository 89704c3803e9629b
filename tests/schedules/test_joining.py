"""Results that are written straight into the tensor that joins them, and epilogues behind a reshape."""

import torch
import torch.nn.functional as F

import nautilus
from benchmarks import suite
from benchmarks.workload import Draw
from tests.training.gradients import assert_meets_contract


def packed_attention(qkv):
    q, k, v = (part.unflatten(-1, (2, -1)).transpose(1, 2) for part in qkv.chunk(3, -1))
    return suite.causal_attention(q, k, v)


def test_the_gradients_of_packed_heads_need_no_copy():
    qkv = torch.empty(2, 2048, 3 * 128, device="meta", dtype=torch.bfloat16, requires_grad=True)
    kernels = nautilus.explain(packed_attention, qkv, target="sm_90a").kernels
    assert not any(kernel.name.startswith("cat") for kernel in kernels)


def test_the_gradients_of_packed_heads_are_right():
    compiled = nautilus.compile(packed_attention, interpret=True, strict=True)
    assert_meets_contract(compiled, packed_attention, [Draw("cpu", 0).normal(1, 270, 3 * 128)])


def activated(x, w):
    hidden = x.flatten(0, 1) @ w.T
    return hidden, F.gelu(hidden.view(*x.shape[:2], -1))


def test_an_activation_behind_a_reshape_is_an_epilogue():
    d = Draw("cpu", 0)
    args = d.normal(3, 20, 200), d.weight(70, 200)
    assert len(nautilus.explain(activated, *args, target="sm_90a", backend="triton").kernels) == 1
    got = nautilus.compile(activated, interpret=True, strict=True)(*args)
    torch.testing.assert_close(got, activated(*args), rtol=2e-2, atol=2e-2)
