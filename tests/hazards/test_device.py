"""What goes wrong only on a GPU: huge offsets and grids, alignment, streams, graphs, global flags and wild indices."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests.hazards.conftest import ON_THE_GPU
from tests.hazards.harness import Draw, Machine, assert_meets_contract, in_both_types

pytestmark = pytest.mark.gpu
in_bfloat16 = pytest.mark.parametrize("dtype", [torch.bfloat16], ids=["bfloat16"])


@pytest.fixture(params=ON_THE_GPU)
def machine(request):
    yield Machine(request.param)
    torch.cuda.empty_cache()  # other processes share the GPU


def attention(q, k, v):
    return (q @ k.mT * 0.2).softmax(-1) @ v


def assert_right(got, fn, *args):
    assert_meets_contract(got, fn(*args), fn(*(x.double() for x in args)), sums=False)


@pytest.mark.parametrize("dynamic", [None, True])
def test_offsets_past_32_bits_after_a_small_call(machine, dynamic):
    compiled = machine.compile(lambda x: (x + 1, x.amax(-1)), dynamic=dynamic)
    for rows in (5, 2**19 + 3):
        x = torch.zeros(rows, 4096, dtype=torch.int8, device="cuda")
        x[-1, -1], x[-2, 0], x[1, 7] = 9, 8, 7
        plus_one, highest = compiled(x)
        assert torch.equal(highest, x.amax(-1))
        assert torch.equal(plus_one.sub_(1), x)


def test_a_position_past_32_bits(machine):
    x = torch.zeros(2**31 + 77, dtype=torch.int8, device="cuda")
    x[-5] = 1
    assert machine.compile(lambda x: x.argmax())(x) == 2**31 + 72


@in_bfloat16
def test_offsets_past_32_bits_through_a_large_stride(machine, draw):
    def fn(x, w, rows):
        return (x @ w).relu(), x.amax(0), x[rows]

    compiled, small, w = machine.compile(fn), draw.normal(130, 64), draw.normal(64, 64)
    rows = torch.tensor([129, -2, 0], device="cuda")
    spread = torch.empty_strided(small.shape, (2**24, 1), dtype=small.dtype, device="cuda").copy_(small)
    for x in (small, spread):
        assert_meets_contract(compiled(x, w, rows), fn(small, w, rows), fn(small.double(), w.double(), rows), False)


@in_bfloat16
def test_more_batches_than_a_grid_has_rows(check, draw):
    check(attention, *(draw.normal(66_001, length, 16) for length in (3, 8, 8)))


@in_both_types
def test_misaligned_views_after_aligned_ones(machine, draw):
    compiled, stores = machine.compile(attention), [draw.normal(136 * 64 + 8) for _ in range(3)]
    for offset in (0, 1, 2, 0):
        args = [store[offset : offset + 136 * 64].view(136, 64) for store in stores]
        assert_right(compiled(*args), attention, *args)


@in_bfloat16
def test_kernels_run_on_the_current_stream(machine, draw):
    compiled, (q, k, v) = machine.compile(attention), draw.attention(70, 2056, 64)
    late, stream = torch.zeros_like(v), torch.cuda.Stream()
    compiled(q, k, late)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would read the zeros
        got = compiled(q, k, late.copy_(v))
    torch.cuda.synchronize()
    assert_right(got, attention, q, k, v)


@in_bfloat16
@pytest.mark.parametrize("effort", ["none", "quick"])
def test_a_first_call_inside_a_graph_capture(machine, draw, effort):
    machine.options["effort"] = effort
    compiled, args, graph = machine.compile(attention), draw.attention(70, 264, 64), torch.cuda.CUDAGraph()
    attention(*args)  # cuBLAS cannot start up inside a capture, in eager either
    with torch.cuda.graph(graph):
        got = compiled(*args)
    for _ in range(2):
        for arg in args:
            arg.copy_(draw.normal(*arg.shape))
        graph.replay()
        assert_right(got, attention, *args)


def test_the_matmul_precision_flips_between_calls(machine, draw):
    x = 4096 + draw.integers(0, 4, 256, 256).float()
    signs = draw.listed([1.0, -1.0]).repeat(128)[:, None].repeat(1, 256)
    compiled, exact = machine.compile(lambda x, w: (x @ w).abs()), (x.double() @ signs.double()).abs().float()
    try:
        for precision in ("high", "highest", "high", "highest"):
            torch.set_float32_matmul_precision(precision)
            torch.testing.assert_close(compiled(x, signs), exact, rtol=0, atol=256 * 4 if precision == "high" else 0.01)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_autocast_flips_between_calls(machine, draw):
    def fn(x, w):
        return F.linear(x, w), F.linear(x, w).softmax(-1)

    compiled, args = machine.compile(fn), (draw.normal(70, 64), draw.normal(72, 64, scale=0.1))
    exact = fn(*(x.double() for x in args))
    for narrow in (None, torch.bfloat16, torch.float16, None):
        with torch.autocast("cuda", narrow, enabled=narrow is not None):
            got, eager = compiled(*args), fn(*args)
        assert_meets_contract(got, eager, exact, sums=False)


WILD = {
    "gather": lambda table, rows: table[rows].sum(-1),
    "product": lambda table, rows: F.embedding(rows, table) @ table.T,
    "label": lambda table, rows: F.cross_entropy(table, rows),
    "scatter": lambda table, rows: table.index_copy_(0, rows, table * 2),
}


def call_with_a_wild_index(name, backend):
    table, rows = Draw("cuda", torch.bfloat16).normal(64, 64), torch.arange(64, device="cuda")
    compiled = Machine(backend).compile(WILD[name])
    compiled(table, rows)
    torch.cuda.synchronize()
    print("right indices pass", flush=True)
    rows[37] = 2**40 if name != "gather" else 64
    compiled(table, rows)
    torch.cuda.synchronize()


@pytest.mark.parametrize(("name", "backend"), [*((name, "auto") for name in WILD), ("product", "cuda")])
def test_an_index_out_of_range_fails_as_in_eager(name, backend):
    """The failure ends the process's use of the GPU, so it gets a process of its own."""
    code = f"import {__name__} as tests; tests.call_with_a_wild_index({name!r}, {backend!r})"
    root = Path(__file__).parents[2]
    ended = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True, timeout=300)
    assert "right indices pass" in ended.stdout, ended.stderr
    assert ended.returncode != 0
    assert "device-side assert" in ended.stderr, ended.stderr[-2000:]
