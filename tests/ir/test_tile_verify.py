import re
from dataclasses import replace

import pytest
import sympy
import torch

from nautilus.frontend import trace
from nautilus.ir.build import TRUE, apply, cast, const, fetch
from nautilus.ir.expr import Axis, Tensor
from nautilus.ir.sizes import ceil_div
from nautilus.ir.space import Setting, Site
from nautilus.ir.tile import BLOCK, Assign, Enter, Inside, Kernel, Loop, Store, Var, When
from nautilus.ir.tile_verify import verify_kernel
from nautilus.pipeline import search
from nautilus.schedules.targets import DEFAULT
from tests.workloads import small

F32 = torch.float32
ONE = const(1, F32)
ROWS, COLUMNS = Axis("i", 100), Axis("j", 70)
X, OUT = (Tensor.dense(name, (100, 70), F32) for name in ("x", "out"))
AT, INSIDE = ROWS * 70 + COLUMNS, Inside(ROWS) & Inside(COLUMNS)


def copy(*, blocks=7, start=BLOCK * 16, stop=70, read=INSIDE, written=INSIDE, at=AT, out=OUT, scatter=False, before=()):
    """A copy in 16 x 32 tiles, right unless told otherwise."""
    first = Var("first", torch.int64)
    store = Store(out, at, fetch(X, AT, read), written, scatter)
    body = (Assign(first, start), Enter(ROWS, first), *before, Loop(COLUMNS, const(0), const(stop), (store,)))
    return Kernel("copy", (X, out), {ROWS: 16, COLUMNS: 32}, blocks, body, {})


def only(findings, verdict, pattern):
    (finding,) = findings
    assert finding.verdict == verdict
    return [int(number) for number in re.search(pattern, finding.message).groups()]


def test_a_right_kernel_is_proved():
    assert verify_kernel(copy()) == []
    assert verify_kernel(copy(start=(6 - BLOCK) * 16)) == []


def test_a_read_past_the_end_names_its_block():
    found = verify_kernel(copy(read=Inside(COLUMNS)))
    block, offset = only(found, "refuted", r"block (\d+) reads offset (\d+), outside the 7000 elements of x")
    assert block == 6 and offset >= 7000


def test_a_missing_column_mask_writes_the_next_row():
    found = verify_kernel(copy(written=Inside(ROWS)))[-1:]
    (offset,) = only(found, "refuted", r"both write offset (\d+) of out")
    assert offset % 70 < 96 - 70


def test_overlapping_blocks_are_named():
    first, second, offset = only(
        verify_kernel(copy(start=BLOCK * 15)), "refuted", r"block (\d+) and block (\d+) .* (\d+) of"
    )
    assert abs(first - second) == 1 and offset // 70 == 15 * max(first, second)


def test_an_unwritten_element_is_named():
    row, _ = only(verify_kernel(copy(blocks=6)), "refuted", r"no block writes out\[(\d+), (\d+)\]")
    _, column = only(verify_kernel(copy(stop=64)), "refuted", r"no block writes out\[(\d+), (\d+)\]")
    assert row >= 96 and column >= 64


def test_an_unwritten_element_of_a_huge_output_is_named():
    axis, out = Axis("i", 2**30), Tensor.dense("out", (2**30,), F32)
    kernel = Kernel(
        "fill", (out,), {axis: 1024}, 2**20 - 1, (Enter(axis, BLOCK * 1024), Store(out, axis, ONE, TRUE)), {}
    )
    assert only(verify_kernel(kernel), "refuted", r"no block writes out\[(\d+)\]") >= [2**30 - 1024]


def test_a_scatter_need_only_stay_in_bounds():
    assert verify_kernel(copy(at=AT // 4, scatter=True)) == []
    only(verify_kernel(copy(at=AT - 1, scatter=True)), "refuted", r"block 0 writes offset -1")


def test_holes_in_an_output_are_not_elements():
    padded = replace(OUT, strides=(80, 1))
    assert verify_kernel(copy(out=padded, at=ROWS * 80 + COLUMNS)) == []
    only(verify_kernel(copy(out=padded)), "refuted", "between the elements of out")


@pytest.mark.parametrize(("cut", "verdicts"), [(3, []), (2, ["refuted"]), (4, ["refuted"])])
def test_two_stores_share_an_output(cut, verdicts):
    *head, loop = copy().body
    kernel = replace(copy(), body=(*head, When(BLOCK < 3, (loop,)), When(cut <= BLOCK, (loop,))))
    assert [finding.verdict for finding in verify_kernel(kernel)] == verdicts


def gather(index, dtype=torch.int64):
    table, picks, out = (
        Tensor.dense("table", (16,), F32),
        Tensor.dense("picks", (100,), dtype),
        Tensor.dense("out", (100,), F32),
    )
    pick = Var("pick", dtype, frozenset({ROWS}))
    value = fetch(table, cast(index(pick), torch.int64), TRUE)
    body = (
        Enter(ROWS, const(0)),
        Assign(pick, fetch(picks, ROWS, Inside(ROWS))),
        Store(out, ROWS, value, Inside(ROWS)),
    )
    return verify_kernel(Kernel("gather", (table, picks, out), {ROWS: 128}, 1, body, {}))


def test_a_loaded_index_may_be_anything_until_it_is_confined():
    only(gather(lambda pick: pick), "refuted", "outside the 16 elements of table")
    assert gather(lambda pick: apply("max", apply("min", pick, 15), 0)) == []
    assert gather(lambda pick: apply("shr", pick, 4), torch.uint8) == []


def test_a_value_that_is_not_followed_leaves_it_unproved():
    shift = Var("shift", torch.int64)
    counted = (Assign(shift, const(0)), Loop(COLUMNS, const(0), const(70), (Assign(shift, shift * 2),)))
    found = verify_kernel(copy(before=counted, at=AT + shift))
    assert found and {finding.verdict for finding in found} == {"unproved"}


def test_without_time_nothing_is_refuted_or_proved():
    assert {finding.verdict for finding in verify_kernel(copy(read=TRUE), seconds=0)} == {"unproved"}


def test_symbolic_sizes():
    n = sympy.Symbol("n", integer=True, positive=True)
    axis, out = Axis("i", n), Tensor.dense("out", (n,), F32)

    def fill(blocks, mask):
        return Kernel("fill", (out,), {axis: 64}, blocks, (Enter(axis, BLOCK * 64), Store(out, axis, ONE, mask)), {})

    right = fill(ceil_div(n, 64), Inside(axis))
    assert verify_kernel(right, {n: 1000}) == []
    assert all(f.verdict == "unproved" and "all of out" in f.message for f in verify_kernel(right, seconds=0.3))
    unmasked = fill(ceil_div(n, 64), TRUE)
    assert verify_kernel(unmasked, {n: 128}) == []
    offset, size = only(verify_kernel(unmasked, seconds=0.3)[:1], "refuted", r"writes offset (\d+), .* when n = (\d+)")
    assert offset >= size


@pytest.mark.parametrize(
    "name", ["attn_causal_gqa", "decode_gqa_b1", "linear_cross_entropy", "nf4_linear", "add_rmsnorm"]
)
def test_scheduled_kernels_are_proved(name):
    (program,) = trace(*small(name)).programs
    sites = [piece for piece in search(program, Setting(DEFAULT, "triton")) if isinstance(piece, Site)]
    stages = [stage for site in sites for stage in site.space.plans[0].stages]
    kernels = [k for s in stages for choice in s.choices[:: len(s.choices) // 4 + 1] for k in s.lower(choice).kernels]
    assert kernels
    for kernel in kernels:
        assert verify_kernel(kernel, seconds=20) == []
        if kernel.blocks > 1:
            assert verify_kernel(replace(kernel, blocks=kernel.blocks - 1), seconds=20)[0].message.count(
                "no block writes"
            )
