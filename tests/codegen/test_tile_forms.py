"""The printer, the checker and the evaluator of tile programs."""

from dataclasses import replace

import pytest
import torch

from nautilus.errors import InternalError
from nautilus.ir.build import FALSE, const, fetch
from nautilus.ir.expr import Axis, Tensor
from nautilus.ir.tile import Assign, Check, Collapse, Dot, Enter, Kernel, Launch, Loop, Store
from nautilus.ir.tile_check import check_kernel, check_tile_program
from nautilus.ir.tile_evaluate import run
from nautilus.ir.tile_printer import show_tile_program
from tests.codegen.programs import BF16, F32, TRUE, ZERO, matmul, one_kernel, var

ROW, COLUMN = Axis("i", 6), Axis("j", 16)
X, OUT = Tensor.dense("x", [6], F32), Tensor.dense("out", [6], F32)
ENTERED = Enter(ROW, ZERO), Enter(COLUMN, ZERO)
SCALAR, TILE = var("s", F32), fetch(X, ROW + COLUMN)


def program(*body):
    return one_kernel("f", [X], [OUT], {ROW: 8}, 1, [Enter(ROW, ZERO), *body])


def test_the_evaluator_multiplies_matrices():
    a, b = torch.randn(20, 40).to(BF16), torch.randn(40, 24).to(BF16)
    torch.testing.assert_close(run(matmul(20, 24, 40, (16, 16, 16), "rji"), (a, b))[0], a.float() @ b.float())


def test_the_evaluator_shows_what_is_not_written():
    (out,) = run(program(Store(OUT, ROW, const(1, F32), ROW < 4)), [torch.ones(6)])
    assert out.isnan().tolist() == [False] * 4 + [True] * 2


def test_the_evaluator_raises_on_wild_accesses_and_failed_checks():
    with pytest.raises(InternalError, match="offset 6 is outside the 6 elements of x"):
        run(program(Store(OUT, ROW, fetch(X, ROW), ROW < 4)), [torch.ones(6)])
    with pytest.raises(InternalError, match="offset -1 is outside the 6 elements of out"):
        run(program(Store(OUT, ROW - 1, const(1, F32), ROW < 4)), [torch.ones(6)])
    with pytest.raises(IndexError, match="too far"):
        run(program(Check(FALSE, "too far")), [torch.ones(6)])


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ([Store(OUT, ROW, const(1, F32), TRUE)], "i is used where it is not set"),
        ([Loop(ROW, ZERO, const(6), (Assign(SCALAR, const(1, F32)),)), Store(OUT, ZERO, SCALAR, TRUE)], "s is used"),
        ([*ENTERED, Assign(SCALAR, TILE)], "does not span"),
        ([*ENTERED, Store(OUT, ROW, TILE, TRUE)], "does not span the value"),
        ([*ENTERED, Store(OUT, ROW, ROW, TRUE)], "is given torch.int64"),
        ([*ENTERED, Enter(ROW, COLUMN)], "not a scalar"),
        ([Loop(ROW, const(3), const(6), ())], "starts inside a tile"),
        ([*ENTERED, Assign(SCALAR, Collapse("sum", COLUMN, const(1, F32)))], "collapsed along j"),
        ([*ENTERED, Assign(var("t", F32, ROW), Dot(TILE, TILE, const(0, F32), COLUMN))], "row and a column"),
        ([Assign(var("i", F32), const(1, F32))], "share a name"),
        ([Assign(SCALAR, fetch(replace(X, name="y"), ZERO))], "not one of the kernel's tensors"),
    ],
)
def test_the_checker_names_the_broken_rule(body, complaint):
    with pytest.raises(InternalError, match=complaint):
        check_kernel(Kernel("f", (X, OUT), {ROW: 8, COLUMN: 16}, 1, tuple(body), {}))


def test_the_checker_follows_the_host():
    good = program()
    with pytest.raises(InternalError, match="out is used before it is made"):
        check_tile_program(replace(good, steps=good.steps[::-1]))
    with pytest.raises(InternalError, match="other types"):
        check_tile_program(replace(good, steps=(Launch(good.kernels[0], (X, replace(OUT, dtype=BF16))),)))


def test_the_printer():
    lines = [line.strip() for line in show_tile_program(matmul(16, 16, 40, (16, 16, 16))).splitlines()]
    assert lines[0] == "kernel matmul(a: bf16[16, 40], b: bf16[40, 16], out: f32[16, 16]):"
    assert "for r from 0 to 40:" in lines and "out[@i * 16 + j] = total" in lines
    assert lines[-2:] == ["launch matmul(a, b, out)", "return out"]
