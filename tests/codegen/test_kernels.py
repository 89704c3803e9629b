"""Loops, dots, addresses and the copy engine, against the evaluator."""

from dataclasses import replace
from pathlib import Path

import pytest
import sympy
import torch

from nautilus import codegen
from nautilus.ir.build import apply, cast, const, fetch, where
from nautilus.ir.expr import Axis, Tensor
from nautilus.ir.sizes import Bucket
from nautilus.ir.tile import BLOCK, Assign, Check, Collapse, Enter, Inside, Launch, Loop, Store, TileProgram, When
from nautilus.schedules.targets import DEFAULT
from tests.codegen.programs import (
    BF16,
    F32,
    TRUE,
    ZERO,
    agree,
    attention,
    elementwise,
    loaded,
    matmul,
    one_kernel,
    row_norm,
    var,
)

N = sympy.Symbol("n", positive=True, integer=True)


def source(program):
    return codegen.kernel_source(program.kernels[0], program.bucket)


def built(program):
    return codegen.build(program.kernels[0], program.bucket, DEFAULT, listings=True).listings


def normal(*shape, dtype=BF16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@pytest.mark.parametrize(("tma", "order"), [(0, "ijde"), (1, "ijde"), (0, "edji"), (1, "edji")])
def test_rolling_loop_at_each_length_of_a_bucket(tma, order, device):
    program = attention(2, N, 16, 32, 16, order, tma=tma, bucket=Bucket({N: 70}))
    assert ("tl.load" in source(program)) != tma
    for length in (70, 1, 64):
        q, k, v = normal(3, 2, length, 16)
        (got,) = agree(program, q, k, v, device=device, rtol=1e-2, atol=1e-2)
        eager = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        torch.testing.assert_close(got.cpu(), eager, rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("dtype", [BF16, torch.float16, F32], ids=str)
@pytest.mark.parametrize("tma", [0, 1])
@pytest.mark.parametrize("order", ["ijr", "rji"])
def test_ragged_product_of_transposed_operands(dtype, tma, order, device):
    program = matmul(40, 24, 56, (32, 16, 16), order, dtype, left_strides=(1, 40), right_strides=(1, 56), tma=tma)
    agree(program, normal(56, 40, dtype=dtype).T, normal(24, 56, dtype=dtype).T, device=device, rtol=1e-5, atol=1e-4)


def test_accesses_that_break_the_copy_engines_rules_use_pointers(device):
    program = matmul(40, 22, 56, (32, 16, 16), tma=1)  # rows of 22 elements are not 16 bytes apart
    assert "a_tiles.load" in source(program) and "tl.load(b" in source(program) and "tl.store" in source(program)
    agree(program, normal(40, 56), normal(56, 22), device=device, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(("start", "described"), [(8, True), (3, False)])
def test_a_scalar_that_is_not_affine_is_a_dimension_of_the_descriptor(start, described, device):
    page, i, j = Axis("page", 3), Axis("i", 8), Axis("j", 32)
    x, out = Tensor.dense("x", [3, 8, 32], BF16), Tensor.dense("out", [3, 8, 16], BF16)
    copy = Store(out, page * 128 + i * 16 + j - start, fetch(x, (page * 2 + 1) % 3 * 256 + i * 32 + j), TRUE)
    body = [Enter(page, BLOCK), Enter(i, ZERO), Enter(j, const(start)), copy]
    program = one_kernel("pages", [x], [out], {page: 1, i: 8, j: 16}, 3, body, tma=1)
    assert ("x_tiles.load" in source(program)) == described
    agree(program, normal(3, 8, 32), device=device)


@pytest.mark.parametrize("tma", [0, 1])
def test_misaligned_tensors_after_aligned_ones(tma, device):
    program = matmul(32, 32, 32, (32, 32, 16), tma=tma)
    in_place = replace(program, inputs=(*program.inputs, *program.outputs), steps=program.steps[1:])
    function = loaded(in_place, device)
    for skip in (0, 0, 1, 0, 1):
        a, b, out = (normal(1030, dtype=t).to(device)[skip : skip + 1024].view(32, 32) for t in (BF16, BF16, F32))
        function(a, b, out)
        torch.testing.assert_close(out.cpu(), a.cpu().float() @ b.cpu().float(), rtol=1e-5, atol=1e-4)


def strided_rows(stride):
    i, j = Axis("i", 4), Axis("j", 16)
    x, out = Tensor("x", (4, 16), torch.uint8, (stride, 1)), Tensor.dense("out", [4, 16], torch.uint8)
    body = [Enter(i, ZERO), Enter(j, ZERO), Store(out, i * 16 + j, fetch(x, i * stride + j), TRUE)]
    return one_kernel("rows", [x], [out], {i: 4, j: 16}, 1, body, Bucket({N: 2**30}))


def test_offsets_past_two_to_the_31(device):
    assert "int64" not in source(strided_rows(2**29))
    x = torch.empty_strided((4, 16), (2**30, 1), dtype=torch.uint8, device=device)  # only four pages are touched
    x.copy_(torch.arange(64).view(4, 16))
    for stride in (2**30, N):
        assert torch.equal(loaded(strided_rows(stride), device)(x)[0], x)


def test_padding_lanes_count_towards_the_width():
    def scaled(tile):
        return source(elementwise(60, [], lambda i: [cast(i * 2**25, F32)], tile))

    assert "int64" not in scaled(64) and "int64" in scaled(128)


def test_loop_limits_and_branches_from_data(device):
    i, j = Axis("i", 4), Axis("j", 100)
    lengths, x = Tensor.dense("lengths", [4], torch.int64), Tensor.dense("x", [4, 100], F32)
    sums, counts = Tensor.dense("sums", [4], F32), Tensor.dense("counts", [4], torch.int64)
    length, total, count = var("length", torch.int64), var("total", F32, j), var("count", torch.int64)
    live = (j < length) & Inside(j)
    step = (
        Assign(total, total + fetch(x, i * 100 + j, live)),
        When(apply("ne", i, 1), (Assign(count, count + 2**30),)),
    )
    body = [
        Enter(i, BLOCK),
        Assign(length, fetch(lengths, i)),
        Assign(total, const(0, F32)),
        Assign(count, ZERO),
        Loop(j, ZERO, apply("min", length, 100), step),
        Store(sums, i, Collapse("sum", j, total), TRUE),
        Store(counts, i, count, TRUE),
    ]
    program = one_kernel("prefix_sums", [lengths, x], [sums, counts], {i: 1, j: 16}, 4, body)
    built(program)
    agree(program, torch.tensor([2**40, 37, 50 - 2**40, 0]), normal(4, 100, dtype=F32), device=device)


def checked_gather():
    i = Axis("i", 5)
    table, rows, out = (
        Tensor.dense("table", [7], F32),
        Tensor.dense("rows", [5], torch.int64),
        Tensor.dense("out", [5], F32),
    )
    row = var("row", torch.int64, i)
    valid = (row >= 0) & (row < 7)
    body = [
        Enter(i, ZERO),
        Assign(row, fetch(rows, i, Inside(i))),
        Check(valid, 'a "row"\nis out of range'),
        Store(out, i, fetch(table, row, valid), Inside(i)),
    ]
    return one_kernel("gather", [table, rows], [out], {i: 8}, 1, body)


def test_a_check_is_an_active_assertion(device):
    program = checked_gather()
    agree(program, torch.arange(7.0), torch.tensor([6, 0, 3, 3, 1]), device=device)
    assert built(program)["ttgir"].count("tt.assert") == 1 and "__assertfail" in built(program)["ptx"]
    with pytest.raises(IndexError, match='a "row"\nis out of range'):
        loaded(program)(torch.arange(7.0), torch.tensor([6, 0, 7, 3, 1]))


def test_an_update_in_place_reads_everything_first(device):
    i, x = Axis("i", 512), Tensor.dense("x", [512], F32)
    body = [Enter(i, ZERO), Store(x, i, fetch(x, 511 - i), TRUE, scatter=True)]
    program = one_kernel("reverse", [x], [], {i: 512}, 1, body)
    assert (
        source(program).index("tl.load") < source(program).index("tl.debug_barrier") < source(program).index("tl.store")
    )
    values = torch.arange(512.0, device=device)
    loaded(program, device)(values)
    assert values.tolist() == list(range(511, -1, -1))


def test_numbers_from_the_host_keep_their_precision(device):
    numbers = [torch.tensor(0.1, dtype=torch.float64), torch.tensor(-0.0), torch.tensor(0.3, dtype=BF16)]
    numbers += [torch.tensor(2**40 + 1), torch.tensor(1), torch.tensor(200, dtype=torch.uint8), torch.tensor(True)]
    inputs = [Tensor(f"x{n}", (), number.dtype, (), on_host=True) for n, number in enumerate(numbers)]
    outputs = [Tensor.dense(f"y{n}", [], number.dtype) for n, number in enumerate(numbers)]
    stores = [Store(y, ZERO, fetch(x, ZERO), TRUE) for x, y in zip(inputs, outputs, strict=True)]
    program = one_kernel("numbers", inputs, outputs, {}, 1, stores)
    built(program)
    got = agree(program, *numbers, device=device, rtol=0, atol=0)
    assert got[1].signbit() and got[1].device.type == device


def test_four_dimensions_and_names_that_clash(device):
    axes = [Axis(name, 2) for name in ("tl", "range", "lambda", "block")]
    x, out = Tensor.dense("_maximum", [2] * 4, F32), Tensor.dense("größe", [2] * 4, F32)
    tile = var("float", F32, *axes)
    forwards, backwards = (sum(axis * 2**n for n, axis in enumerate(order)) for order in (axes, axes[::-1]))
    value = where(axes[0] < axes[3], tile - Collapse("max", axes[1], tile), -torch.inf)
    body = [*(Enter(axis, ZERO) for axis in axes), Assign(tile, fetch(x, forwards)), Store(out, backwards, value, TRUE)]
    program = one_kernel("torch", [x], [out], dict.fromkeys(axes, 2), 1, body)
    built(program)
    agree(program, normal(2, 2, 2, 2, dtype=F32), device=device)


def test_a_long_chain_is_printed_in_short_lines():
    def chain(i, x):
        for _ in range(1500):
            x = x * x * 0.25 + 0.5
        return [x]

    program = elementwise(8, [F32], chain)
    assert max(map(len, source(program).splitlines())) < 200
    agree(program, torch.linspace(0, 1, 8))


def test_only_what_is_read_once_is_streamed():
    text = source(row_norm(4, 100, 128, stream=1))
    assert [("evict_first" in line, "load(x" in line) for line in text.splitlines() if "tl.load" in line] == [
        (True, True),
        (False, False),
    ]
    (kernel,) = row_norm(4, 100, 128, stream=1).kernels
    twice = replace(kernel, body=(*kernel.body, kernel.body[2]))
    assert "evict_first" not in source(TileProgram("twice", (), (Launch(twice, twice.tensors),), ()))


@pytest.mark.parametrize("name", ["row_norm", "attention"])
def test_golden_source(name):
    programs = {
        "row_norm": row_norm(N, 3000, 4096, bucket=Bucket({N: 8192}), warps=8, stream=1),
        "attention": attention(32, 4096, 128, 128, 128, warps=8, stages=3, tma=1),
    }
    golden = Path(__file__).parent.parent / "golden" / f"{name}.py"
    assert codegen.module_source(programs[name]) == golden.read_text(encoding="utf-8")
