"""Every operator and type on hard values, against the evaluator. Each kernel must also build."""

import math

import pytest
import torch

from nautilus import codegen
from nautilus.ir import tile_evaluate
from nautilus.ir.build import apply, cast, const, fetch, where
from nautilus.ir.expr import Axis, Tensor
from nautilus.ir.ops import BITWISE, OPERATORS
from nautilus.ir.tile import BLOCK, Collapse, Enter, Store
from nautilus.schedules.targets import DEFAULT
from tests.codegen.programs import BF16, F32, TRUE, ZERO, agree, elementwise, loaded, one_kernel

F64, FP8 = torch.float64, (torch.float8_e4m3fn, torch.float8_e5m2)
INTEGERS = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8
MAGNITUDES = [0.0, 1e-41, 1e-30, 1e-4, 0.1, 0.5, 0.59, 0.61, 1, 1.5, 2.5, 3, 6, 20, 80, 200, 1e9, 3e38, math.inf]
INTEGER_ONLY = {*BITWISE, "shl", "shr"}
PLAIN = [op for op, rule in OPERATORS.items() if rule.result in ("same", "bool") and op != "checked"]


def hard(dtype):
    if dtype.is_floating_point:
        return torch.tensor([math.nan, *MAGNITUDES, *(-float(x) for x in MAGNITUDES)], dtype=F64).to(dtype)
    if dtype == torch.bool:
        return torch.tensor([False, True])
    limits = torch.iinfo(dtype)
    return torch.tensor([0, 1, 2, 3, 7, 8, 31, 32, 64, 100, -2, -3, -7, -100, limits.min, limits.max]).to(dtype)


def pairs(dtype):
    return [side.flatten().clone() for side in torch.meshgrid(hard(dtype), hard(dtype), indexing="ij")]


def results(program, args, device):
    codegen.build(program.kernels[0], program.bucket, DEFAULT)
    got = loaded(program, device)(*(arg.to(device) for arg in args))
    return zip((tensor.cpu() for tensor in got), tile_evaluate.run(program, args), strict=True)


def applied(ops):
    return lambda i, x, y: [apply(op, *(x, y, x)[: OPERATORS[op].arity]) for op in ops]


def assert_same_bits(got, expected, label):
    if expected.is_floating_point():
        got, expected = got.double(), expected.double()
        assert torch.equal(got.signbit() | got.isnan(), expected.signbit() | expected.isnan()), label
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{label}: {text}")


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_real_operators(dtype, device):
    ops, (x, y) = [op for op in PLAIN if op not in INTEGER_ONLY], pairs(dtype)
    program = elementwise(len(x), [dtype] * 2, applied(ops), tile=128)
    for op, (got, expected) in zip(ops, results(program, (x, y), device), strict=True):
        if op in ("mod", "fmod", "floordiv"):  # torch's vector code for the CPU overflows where the quotient does
            got, expected = (t[~(x / y).isinf() | x.isinf() | (y == 0)] for t in (got, expected))
        if op in ("add", "sub", "mul", "neg", "abs", "floor", "ceil", "trunc", "round") or got.dtype == torch.bool:
            assert_same_bits(got, expected, op)
            continue
        # The sigmoid rounds its argument times log2(e) once, which shows far out in its lower tail.
        ulps = 64 if op == "sigmoid" else 4
        rtol, atol = ulps * torch.finfo(dtype).eps, torch.finfo(dtype).tiny
        torch.testing.assert_close(
            got, expected, rtol=rtol, atol=atol, equal_nan=True, msg=lambda t, op=op: f"{op}: {t}"
        )


def test_tanh_and_sigmoid_are_within_a_few_ulp(device):
    x = torch.linspace(-4, 10, 1 << 16)
    program = elementwise(len(x), [F32], lambda i, x: [apply("tanh", x), apply("sigmoid", x)], tile=4096)
    for got, exact in zip(
        loaded(program, device)(x.to(device)), (x.double().tanh(), x.double().sigmoid()), strict=True
    ):
        torch.testing.assert_close(got.cpu().double(), exact, rtol=4 * 2**-23, atol=0)


@pytest.mark.parametrize("dtype", [*INTEGERS, torch.bool], ids=str)
def test_integer_operators(dtype, device):
    ops = [op for op in PLAIN if not OPERATORS[op].floats_only]
    if dtype == torch.bool:
        ops = [*sorted(BITWISE), "eq", "ne", "lt", "le", "add", "mul", "max", "min"]
    args = pairs(dtype)
    program = elementwise(len(args[0]), [dtype] * 2, applied(ops))
    for op, (got, expected) in zip(ops, results(program, args, device), strict=True):
        assert_same_bits(got, expected, op)


def test_index_arithmetic_floors_and_widens(device):
    def formulas(i, x):
        signed, wide = i - 37, i * 100_000_007
        divided = [apply(op, a, b) for op in ("floordiv", "mod") for a in (i, signed, wide, x) for b in (8, 3, -4)]
        shifted = [apply("shl", i, 40), apply("shr", signed, i), apply("xor", i, 5), apply("abs", signed)]
        chosen = [where(i < 9, 1, 2**40), where(i < 9, 1, 2) * x, apply("max", x, 2**31), cast(wide, F64)]
        return [*divided, *shifted, *chosen, wide + x, i * i * i * i * i * i, cast(wide, torch.int32)]

    program = elementwise(70, [torch.int64], formulas)
    for n, (got, expected) in enumerate(results(program, [torch.arange(70) * 3 - 99], device)):
        assert_same_bits(got, expected, n)


@pytest.mark.parametrize("source", [F64, F32, BF16, torch.float16, *FP8, *INTEGERS, torch.bool], ids=str)
def test_casts(source, device):
    x, targets = hard(source), [F64, F32, BF16, torch.float16, *FP8, *INTEGERS, torch.bool]
    if source.is_floating_point:
        ties = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1.0625, 448, 464, 465, 61439, 61440, 65520])
        x = torch.cat([x.double(), ties.double()]).to(source)
    program = elementwise(len(x), [source], lambda i, x: [cast(x, target) for target in targets])
    for target, (got, expected) in zip(targets, results(program, [x], device), strict=True):
        if source.is_floating_point and target in INTEGERS:  # out of range, the result is undefined
            got, expected = (t[x.double().abs() < 100] for t in (got, expected))
        assert_same_bits(got, expected, target)


def test_bitcasts(device):
    def formulas(i, x):
        bits = apply("bitcast", x, dtype=torch.int32)
        return [
            bits,
            apply("bitcast", bits + 1, dtype=F32),
            apply("bitcast", i + 2**62, dtype=F64),
            apply("bitcast", i, dtype=F64),
        ]

    x = hard(F32)
    for n, (got, expected) in enumerate(results(elementwise(len(x), [F32], formulas), [x], device)):
        assert_same_bits(got, expected, n)


@pytest.mark.parametrize("dtype", [F64, F32, BF16, torch.float16, FP8[1]], ids=str)
def test_constants_keep_their_value(dtype, device):
    numbers = [0.0, -0.0, 0.1, 1e-7, 1e-41, 1e-300, 1e39, -math.inf, math.nan]

    def formulas(i, x):
        chosen = [where(i < 3, x, const(number, dtype)) for number in numbers]
        if dtype.itemsize < 4:
            return chosen
        return [*chosen, *(apply(op, x, number) for op in ("mul", "lt") for number in numbers), apply("max", x, 0.1)]

    x = hard(dtype)
    for n, (got, expected) in enumerate(results(elementwise(len(x), [dtype], formulas), [x], device)):
        assert_same_bits(got, expected, n)


def test_a_whole_quotient_is_whole(device):
    n = torch.arange(1.0, 513)
    program = elementwise(len(n), [F32] * 2, lambda i, x, y: [apply("floor", x / y), cast(x / y, torch.int32)])
    assert "_divide(" in codegen.kernel_source(program.kernels[0], program.bucket)
    agree(program, 7 * n, n, device=device, rtol=0, atol=0)


def test_a_quotient_by_a_shared_divisor_is_correctly_rounded(device):
    random = torch.Generator().manual_seed(0)
    plain = (torch.rand(2, 256 - len(hard(F32)), generator=random) * 40 - 20).exp2()
    plain[:, :30] = torch.arange(1.0, 31) * torch.tensor([[49], [7]])
    x, y = (torch.cat([hard(F32), side]) for side in plain)
    i, j = Axis("i", 256), Axis("j", 256)
    inputs, outputs = (
        [Tensor.dense(name, [256] * rank, F32) for name in names] for names, rank in (("xy", 1), ("qw", 2))
    )
    quotient = fetch(inputs[0], j) / fetch(inputs[1], i)
    stores = (
        Store(out, i * 256 + j, value, TRUE)
        for out, value in zip(outputs, (quotient, apply("floor", quotient)), strict=True)
    )
    program = one_kernel("shared", inputs, outputs, {i: 8, j: 256}, 32, [Enter(i, BLOCK * 8), Enter(j, ZERO), *stores])
    assert "_divide_by_shared(" in codegen.kernel_source(program.kernels[0], program.bucket)
    (got, expected), (whole, expected_whole) = results(program, (x, y), device)
    tiny = (expected != 0) & (expected.abs() < 2**-38)  # whose last place decides nothing
    assert_same_bits(got[~tiny], expected[~tiny], "quotient")
    torch.testing.assert_close(got[tiny], expected[tiny], rtol=2**-22, atol=2**-149)
    assert_same_bits(whole, expected_whole, "floor")


def test_fma_rounds_once(device):
    x = torch.tensor([1 + 2**-12])
    program = elementwise(1, [F32], lambda i, x: [apply("fma", x, x, -(x * x)), x * x - x * x])
    assert [result.item() for result in agree(program, x, device=device, rtol=0, atol=0)] == [2**-24, 0]


@pytest.mark.parametrize("dtype", [F32, F64, torch.int64, torch.uint8, torch.bool], ids=str)
def test_collapses(dtype, device):
    i, j, k = Axis("i", 2), Axis("j", 4), Axis("k", 8)
    source = Tensor.dense("x", [2, 4, 8], dtype)
    tile = fetch(source, i * 32 + j * 8 + k)
    outputs, stores = [], []
    for op in ("sum", "prod", "max", "min"):
        middle = Collapse(op, j, tile)
        for value, offset, length in ((middle, i * 8 + k, 16), (Collapse(op, i, Collapse(op, k, middle)), ZERO, 1)):
            outputs.append(Tensor.dense(f"y{len(outputs)}", [length], dtype))
            stores.append(Store(outputs[-1], offset, value, TRUE))
    program = one_kernel(
        "collapse", [source], outputs, {i: 2, j: 4, k: 8}, 1, [*(Enter(a, ZERO) for a in (i, j, k)), *stores]
    )
    x = (torch.arange(64) * 37 % 5 * 50 - 50).to(dtype).view(2, 4, 8)
    if dtype.is_floating_point:
        x[0, 1, 3] = math.nan
    for n, (got, expected) in enumerate(results(program, [x], device)):
        assert_same_bits(got + 0, expected + 0, n)
