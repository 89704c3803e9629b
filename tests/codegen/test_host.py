"""The host code, and loading it."""

import ast
import math
import stat
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import sympy
import torch
import triton.language as tl

from nautilus import codegen, runtime
from nautilus.codegen.text import size_source
from nautilus.errors import Unsupported
from nautilus.ir.algebra import Call, Opaque, View
from nautilus.ir.build import apply
from nautilus.ir.expr import Tensor
from nautilus.ir.sizes import Bucket
from nautilus.ir.tile import Allocate, Launch, TileProgram
from nautilus.source import execute
from tests.codegen.programs import BF16, F32, agree, elementwise, loaded, row_norm

N, M = sympy.Symbol("n", positive=True, integer=True), sympy.Symbol("m", integer=True)


def chain():
    """Three launches of one kernel and one of its namesake, the first temporary kept alive by a view."""
    (double,), (square,) = (elementwise(64, [F32], f).kernels for f in (lambda i, x: [x + x], lambda i, x: [x * x]))
    x, a, b, c, seen, out = (Tensor.dense(name, [64], F32) for name in ("x", "a", "b", "c", "seen", "out"))
    steps = [Allocate(a), Launch(double, (x, a)), View(seen, a), Allocate(b), Launch(double, (a, b))]
    steps += [Allocate(c), Launch(square, (b, c)), Allocate(out), Launch(double, (seen, out))]
    return TileProgram("chain", (x,), tuple(steps), (out,))


def test_shared_kernels_are_printed_once_and_temporaries_are_freed(device):
    source = codegen.module_source(chain())
    assert source.count("def elementwise_") == 2
    assert [line.strip() for line in source.splitlines() if "del " in line] == ["del x", "del a", "del b, c"]
    assert codegen.scratch_bytes(chain()) == 2 * 64 * 4  # c is written over b
    assert codegen.scratch_bytes(replace(chain(), outputs=(chain().steps[2].tensor, *chain().outputs))) == 64 * 4
    agree(chain(), torch.randn(64), device=device)


def test_calls_views_and_sizes():
    x, flipped = Tensor("x", (2 * N + 1, 4), F32, (4, 1)), Tensor.dense("flipped", [4, 2 * N + 1], F32)
    tail, where, filled = (
        Tensor.dense("tail", [4], F32),
        Tensor.dense("where", [4], torch.int64),
        Tensor.dense("filled", [N], BF16),
    )
    options = {"dtype": BF16, "layout": torch.strided, "device": torch.device("meta"), "pin_memory": None}
    steps = (
        Call("torch.ops.aten.t.default", (x,), {}, (flipped,), "why"),
        View(tail, flipped, 2 * N),
        Call("torch.ops.aten.max.dim", (flipped, 1), {"keepdim": False}, (None, where), "why"),
        Call("torch.ops.aten.full.default", ([N], -math.inf), options, (filled,), "why"),
        Call("operator.getitem", (x, (Ellipsis, slice(None, M, 2))), {}, (Opaque("part"),), "why"),
        Call(Opaque("function"), ('"\n', 1j, {"a": torch.channels_last}), {"lambda": -0.0}, (Opaque("said"),), "why"),
    )
    outputs = flipped, tail, where, filled, Opaque("part"), Opaque("said"), N * M, 1.5, None
    program = TileProgram("calls", (x, M, Opaque("function")), steps, outputs, Bucket({N: 3, M: 3}))
    values = torch.randn(9, 4)[2:]
    got = loaded(program)(values, 3, lambda *args, **kwargs: repr((args, kwargs)))
    expected = (
        values.T,
        values.T.flatten()[6:10],
        values.argmax(0),
        torch.full([3], -math.inf, dtype=BF16),
        values[:, :3:2],
    )
    torch.testing.assert_close(got[:5], expected)
    assert got[0].is_contiguous()
    assert got[5:] == (repr((('"\n', 1j, {"a": torch.channels_last}), {"lambda": -0.0})), 9, 1.5, None)


def test_a_call_cannot_smuggle_in_code():
    for step in (Call("print", (), {}, (), "why"), Call("torch.ones", (object(),), {}, (), "why")):
        with pytest.raises(Unsupported):
            codegen.module_source(TileProgram("f", (), (step,), ()))


def test_sizes_are_exact():
    sizes = [N * (N + 1) / 2, sympy.floor(N / 3 - M / 7), sympy.ceiling(N / 4), 5 - 2 * sympy.floor(-N / 3)]
    sizes += [-sympy.Mod(N, 3), N**2 - M * N, sympy.Max(N, 2 * M), 3 * sympy.Mod(M, N), sympy.floor(N / M) - 1]
    for size in sizes:
        for n, m in [(1, -5), (2**60 + 1, 3)]:
            assert eval(size_source(size), {"n": n, "m": m}) == size.subs({N: n, M: m}), size


def test_an_empty_grid_launches_nothing(device):
    program = elementwise(0, [F32], lambda i, x: [x])
    assert agree(program, torch.empty(0), device=device)[0].shape == (0,)
    (kernel,) = elementwise(N - 1, [F32], lambda i, x: [x], bucket=Bucket({N: 8})).kernels
    shorter = TileProgram("shorter", kernel.tensors, (Launch(kernel, kernel.tensors),), (N,), Bucket({N: 8}))
    assert loaded(shorter, device)(*torch.empty(2, 0, device=device)) == (1,)


def test_guards():
    program = row_norm(N, 24, 32, bucket=Bucket({N: 6}))
    function, x, weight = loaded(program, guarded=True), torch.randn(8, 24).to(BF16), torch.randn(24).to(BF16)
    torch.testing.assert_close(function(x.T.contiguous().T, weight), agree(program, x, weight))
    for args, error, message in [
        ((x, 1.0), TypeError, "weight must be a tensor, not float"),
        ((x.float(), weight), TypeError, "x must be of type torch.bfloat16, not torch.float32"),
        ((x[0], weight), ValueError, r"x must have 2 dimensions, not shape \(24,\)"),
        ((x, weight[:5]), ValueError, r"weight must have shape \(24,\), not \(5,\)"),
        ((x.repeat(2, 1), weight), ValueError, "n is 16, and these kernels were made for 1 to 8"),
        ((x, weight.to("meta")), ValueError, "weight must be on cpu, not on meta"),
    ]:
        with pytest.raises(error, match=message):
            function(*args)
    writes = replace(program, inputs=(*program.inputs, *program.outputs), steps=program.steps[1:])
    with pytest.raises(ValueError, match=r"out must have strides \(24, 1\), not \(1, 8\)"):
        loaded(writes, guarded=True)(x, weight, x.T.contiguous().T)
    for guarded in (False, True):
        with pytest.raises(ValueError, match=r"(?i)cuda device"):
            runtime.load(codegen.module_source(program, guarded=guarded), program.name)(x, weight)


def test_users_text_stays_text():
    words = '# coding: utf-7\n"""\nraise SystemExit\r\\N{oops} \0 \ud800 \u2028def f(): é """"\\'
    program = elementwise(8, [F32], lambda i, x: [x])
    noted = replace(program.kernels[0], notes=(words,))
    program = replace(program, steps=(program.steps[0], Launch(noted, noted.tensors)))
    source = codegen.module_source(program, interpret=True, header=words)
    assert ast.get_docstring(ast.parse(source.encode()), clean=False).splitlines() == words.splitlines()
    assert runtime.load(source, program.name, interpret=True)(torch.ones(8))[0].sum() == 8


@pytest.mark.parametrize("name", ["range", "max", "<lambda>", "sigmoid"])
def test_any_name_can_be_loaded(name):
    program = replace(elementwise(8, [F32], lambda i, x: [apply("sigmoid", x)]), name=name)
    agree(program, torch.randn(8))
    assert callable(getattr(execute(codegen.module_source(program)), name))


def test_modules_need_only_torch_and_triton():
    nodes = list(ast.walk(ast.parse(codegen.module_source(row_norm(4, 24, 32), guarded=True))))
    modules = [
        node.module if isinstance(node, ast.ImportFrom) else node.names[0].name
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    assert {module.split(".")[0] for module in modules} == {"torch", "triton", "typing"}


def test_interpreting_is_quiet_safe_in_threads_and_leaves_triton_as_it_was():
    program, before = (
        elementwise(640, [F32], lambda i, x: [1 / x]),
        (dict(vars(tl)), dict(vars(tl.core)), dict(vars(tl.tensor))),
    )
    with warnings.catch_warnings(action="error", category=RuntimeWarning), ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: agree(program, torch.arange(640.0) - n), range(8)))
    assert (dict(vars(tl)), dict(vars(tl.core)), dict(vars(tl.tensor))) == before


def test_the_cache_folder_is_private_and_loading_does_not_need_it(tmp_path, monkeypatch):
    assert runtime.cache_dir() == tmp_path / "nautilus-cache"
    assert stat.S_IMODE(runtime.cache_dir().stat().st_mode) == 0o700
    (tmp_path / "file").touch()
    monkeypatch.setenv("NAUTILUS_CACHE_DIR", str(tmp_path / "file" / "below"))
    assert not runtime.cache_dir().is_dir()
    agree(elementwise(8, [F32], lambda i, x: [x]), torch.ones(8))
