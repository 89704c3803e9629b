"""Causal attention through each way in, at a length whose scores would not fit on the GPU."""

import subprocess
import sys

import pytest
import torch

import nautilus
from benchmarks.accuracy import judge
from examples.attention import attention
from nautilus.cli.spec import import_file
from tests.cli.specs import EXAMPLES

HEADS, WIDTH = 4, 128


def from_a_file(length, folder):
    inputs = ["--input", f"bf16[1,{HEADS},{length},{WIDTH}]"] * 3
    command = [sys.executable, "-m", "nautilus", "search", EXAMPLES / "attention.py", *inputs, "--out", folder]
    subprocess.run(command, check=True)
    return import_file(folder / "attention.py").attention


WAYS = {
    "decorator": lambda length, folder: nautilus.compile(attention, strict=True),
    "backend": lambda length, folder: torch.compile(attention, backend="nautilus", options={"strict": True}),
    "file": from_a_file,
}


def some_rows(rows, q, k, v):
    scores = q[..., rows, :] @ k.mT * WIDTH**-0.5
    hidden = torch.arange(k.shape[-2], device=k.device) > rows[:, None]
    return scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v


@pytest.mark.gpu
@pytest.mark.parametrize("length", [4096, 65536])
@pytest.mark.parametrize("way", WAYS)
def test_it_is_right_and_needs_little_memory(way, length, tmp_path):
    torch.compiler.reset()
    args = [torch.randn(1, HEADS, length, WIDTH, device="cuda", dtype=torch.bfloat16) for _ in range(3)]
    ours = WAYS[way](length, tmp_path)
    ours(*args)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    got = ours(*args)
    scratch = torch.cuda.max_memory_allocated() - before - got.nbytes
    print(f"{way} at {length}: {scratch} bytes of scratch")
    assert scratch <= 4 * sum(arg.nbytes for arg in args)
    rows = torch.linspace(0, length - 1, 300, device="cuda").long()
    verdict = judge(got[..., rows, :], some_rows(rows, *args), some_rows(rows, *(arg.double() for arg in args)))
    assert verdict["right"], verdict


def test_scratch_is_linear_in_the_length():
    def scratch(length):
        args = [torch.empty(1, HEADS, length, WIDTH, device="meta", dtype=torch.bfloat16) for _ in range(3)]
        return nautilus.explain(attention, *args, target="sm_90a").scratch_bytes

    assert scratch(65536) <= 16 * scratch(4096)
