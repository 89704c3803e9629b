"""Tile programs written out in full, and the means to run one both ways."""

import math

import torch

from nautilus import codegen, runtime
from nautilus.ir import tile_evaluate
from nautilus.ir.build import TRUE, apply, cast, const, fetch, where
from nautilus.ir.expr import Axis, Tensor
from nautilus.ir.sizes import Bucket, ceil_div, exact_quotient
from nautilus.ir.tile import (
    BLOCK,
    Allocate,
    Assign,
    Collapse,
    Dot,
    Enter,
    Inside,
    Kernel,
    Launch,
    Loop,
    Store,
    TileProgram,
    Var,
)
from nautilus.ir.tile_check import check_tile_program

F32, BF16 = torch.float32, torch.bfloat16
ZERO = const(0)


def one_kernel(name, inputs, outputs, tiles, blocks, body, bucket=None, **knobs):
    tensors = (*inputs, *outputs)
    kernel = Kernel(name, tensors, tiles, blocks, tuple(body), {"warps": 4} | knobs)
    steps = (*map(Allocate, outputs), Launch(kernel, tensors))
    program = TileProgram(name, tuple(inputs), steps, tuple(outputs), bucket or Bucket())
    check_tile_program(program)
    return program


def loaded(program, device="cpu", **options):
    interpret = device == "cpu"
    return runtime.load(codegen.module_source(program, interpret, **options), program.name, interpret)


def agree(program, *args, device="cpu", **tolerances):
    """Assert that the generated code gives what the evaluator does, and return that."""
    expected = tile_evaluate.run(program, args)
    on_host = [getattr(formal, "on_host", True) for formal in program.inputs]
    got = loaded(program, device)(*(arg if stays else arg.to(device) for arg, stays in zip(args, on_host, strict=True)))
    torch.testing.assert_close(got, expected, equal_nan=True, check_device=False, **tolerances)
    return got


def var(name, dtype, *axes):
    return Var(name, dtype, frozenset(axes))


def inside(axis, tile):
    return Inside(axis) if exact_quotient(axis.size, tile) is None else TRUE


def elementwise(length, inputs, formulas, tile=64, **knobs):
    """One output for each expression that `formulas` makes of the index and of the inputs' elements."""
    i = Axis("i", length)
    mask = inside(i, tile)
    tensors = [Tensor.dense(f"x{n}", [length], dtype) for n, dtype in enumerate(inputs)]
    values = formulas(i, *(fetch(tensor, i, mask) for tensor in tensors))
    outputs = [Tensor.dense(f"y{n}", [length], value.dtype) for n, value in enumerate(values)]
    stores = [Store(output, i, value, mask) for output, value in zip(outputs, values, strict=True)]
    body = [Enter(i, BLOCK * tile), *stores]
    return one_kernel("elementwise", tensors, outputs, {i: tile}, ceil_div(length, tile), body, **knobs)


def row_norm(rows, width, tile, **knobs):
    """Each row over its root mean square, times a weight."""
    i, j = Axis("i", rows), Axis("j", width)
    x, out = (Tensor.dense(name, [rows, width], BF16) for name in ("x", "out"))
    weight, mask = Tensor.dense("weight", [width], BF16), inside(j, tile)
    row, scale = var("row", F32, j), var("scale", F32)
    body = [
        Enter(i, BLOCK),
        Enter(j, ZERO),
        Assign(row, cast(fetch(x, i * width + j, mask), F32)),
        Assign(scale, apply("rsqrt", Collapse("sum", j, row * row) / const(width, F32) + 1e-6)),
        Store(out, i * width + j, cast(row * scale * cast(fetch(weight, j, mask), F32), BF16), mask),
    ]
    return one_kernel("row_norm", [x, weight], [out], {i: 1, j: tile}, rows, body, **knobs)


def matmul(m, n, k, tiles, order="ijr", dtype=BF16, left_strides=None, right_strides=None, **knobs):
    axes = {"i": Axis("i", m), "j": Axis("j", n), "r": Axis("r", k)}
    (i, j, r), sizes = axes.values(), dict(zip(axes.values(), tiles, strict=True))
    a, b = Tensor("a", (m, k), dtype, left_strides or (k, 1)), Tensor("b", (k, n), dtype, right_strides or (n, 1))
    out, total, across = Tensor.dense("out", [m, n], F32), var("total", F32, i, j), ceil_div(n, tiles[1])

    def at(tensor, row, column):
        return row * tensor.strides[0] + column * tensor.strides[1], inside(row, sizes[row]) & inside(
            column, sizes[column]
        )

    offset, mask = at(out, i, j)
    body = [
        Enter(i, BLOCK // across * tiles[0]),
        Enter(j, BLOCK % across * tiles[1]),
        Assign(total, const(0, F32)),
        Loop(r, ZERO, const(k), (Assign(total, Dot(fetch(a, *at(a, i, r)), fetch(b, *at(b, r, j)), total, r)),)),
        Store(out, offset, total, mask),
    ]
    ordered = {axes[name]: sizes[axes[name]] for name in order}
    return one_kernel("matmul", [a, b], [out], ordered, ceil_div(m, tiles[0]) * across, body, **knobs)


def attention(heads, length, width, rows, columns, order="ijde", **knobs):
    """Causal attention with a rolling softmax, whose diagonal tiles have a loop of their own."""
    h, i, j, d, e = (Axis(*pair) for pair in zip("hijde", (heads, length, length, width, width), strict=True))
    q, k, v, out = (Tensor.dense(name, [heads, length, width], BF16) for name in ("q", "k", "v", "out"))
    peak, new_peak, total, repair = (var(name, F32, i) for name in ("peak", "new_peak", "total", "repair"))
    scores, weights = var("scores", F32, i, j), var("weights", F32, i, j)
    queries, mixed, first = var("queries", BF16, i, d), var("mixed", F32, i, e), var("first", torch.int64)
    across = ceil_div(length, rows)

    def at(row, column):
        return (h * length + row) * width + column

    def step(visible, mask):
        logits = Dot(queries, fetch(k, at(j, d), mask), const(0, F32), d) * (math.log2(math.e) / math.sqrt(width))
        return (
            Assign(scores, where(visible, logits, -math.inf)),
            Assign(new_peak, apply("max", peak, Collapse("max", j, scores))),
            Assign(weights, apply("exp2", scores - new_peak)),
            Assign(repair, apply("exp2", peak - new_peak)),
            Assign(total, apply("fma", total, repair, Collapse("sum", j, weights))),
            Assign(mixed, Dot(cast(weights, BF16), fetch(v, at(j, e), mask), mixed * repair, j)),
            Assign(peak, new_peak),
        )

    body = [
        Enter(h, BLOCK // across),
        Assign(first, BLOCK % across * rows),
        Enter(i, first),
        Enter(d, ZERO),
        Enter(e, ZERO),
        Assign(queries, fetch(q, at(i, d), inside(i, rows))),
        Assign(peak, const(-math.inf, F32)),
        Assign(total, const(0, F32)),
        Assign(mixed, const(0, F32)),
        Loop(j, ZERO, first, step(TRUE, TRUE)),
        Loop(j, first, first + rows, step(j <= i, inside(j, rows))),
        Store(out, at(i, e), cast(mixed / total, BF16), inside(i, rows)),
    ]
    sizes = {"i": (i, rows), "j": (j, columns), "d": (d, width), "e": (e, width)}
    tiles = {h: 1} | dict(sizes[name] for name in order)
    return one_kernel("attention", [q, k, v], [out], tiles, heads * across, body, **knobs)
