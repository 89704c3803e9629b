"""Large float32 products in parts."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import nautilus
from benchmarks.accuracy import errors
from benchmarks.workload import Draw
from nautilus import codegen, runtime
from nautilus.ir import tile_evaluate
from nautilus.ir.link import link
from nautilus.ir.space import Decision, Plan, Setting
from nautilus.schedules import precision
from nautilus.schedules.stage import StageSearch
from nautilus.schedules.targets import DEFAULT, TARGETS
from tests.codegen.machine_code import clobbered_operands
from tests.cuda.emulation import emulated
from tests.schedules.picking import interpreted, on_gpu, tile_sum
from tests.schedules.running import best_schedule, searched, spaces_of

FUNCTIONS = {
    "linear": (lambda x, w: F.gelu(x @ w.T), [(70, 300), (40, 300)]),
    "ragged_and_transposed": (lambda x, w: x.tanh() @ w, [(33, 131), (131, 20)]),
    "batched_then_reduced": (lambda x, w: (x @ w.mT).tanh().sum(-1), [(2, 20, 136), (2, 70, 136)]),
}
RUNNERS = {
    "tiles": ("cuda", lambda schedule: lambda *args: tile_evaluate.run(schedule, args)),
    "triton": ("triton", interpreted),
    "emulated": ("cuda", emulated),
}


def in_parts(fn, args, backend, one_loop=False, **knobs):
    program, pieces = searched(fn, args, backend)
    (space,) = spaces_of(pieces)
    programs = precision.in_parts(space.program, DEFAULT, one_loop)
    stages = tuple(StageSearch(part, Setting(DEFAULT, backend), float("inf")).stage for part in programs)

    def chosen(stage):
        choice = next((c for c in stage.choices if c.family.startswith("cuda groups")), None)
        choice = choice or max(stage.choices[:50], key=lambda c: tile_sum(c, "i"))  # few blocks run soonest
        if knobs and stage is stages[-1]:
            groups = (c for c in stage.choices if c.family.startswith("cuda groups") and "j0" in c.knobs)
            choice = next(c for c in groups if ("split" in c.knobs) == ("split" in knobs))
            return replace(choice, knobs={**choice.knobs, "cluster": 1, **knobs})
        return replace(choice, knobs={**choice.knobs, "split": 2}) if "split" in choice.knobs else choice

    return link(program, pieces, {space: Decision(Plan("in parts", stages, ()), tuple(map(chosen, stages)))})


def drawn(shapes, device="cpu"):
    d = Draw(device, 0)
    return [d.normal(*shape, dtype=torch.float32) * scale for shape, scale in zip(shapes, (1, 1 / 16), strict=True)]


def ordered(schedule, args):
    return [args["xw".index(value.name)] for value in schedule.inputs]


@pytest.fixture(params=[(100, 3e-6), (1024, 4e-7)], ids=["two_types", "tf32"])
def error(request, monkeypatch):
    """The bound for each form, which small products then take too."""
    shortest, bound = request.param
    monkeypatch.setattr(precision, "NARROWEST", 16)
    monkeypatch.setattr(precision, "SHORTEST_MIXED", shortest)
    return bound


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_is_near_float32(name, runner, error):
    (fn, shapes), (backend, load) = FUNCTIONS[name], RUNNERS[runner]
    args = drawn(shapes)
    schedule = in_parts(fn, args, backend)
    assert backend == "triton" or any(
        "tf32.tf32" in codegen.kernel_source(k, schedule.bucket) for k in schedule.kernels
    )
    assert errors(load(schedule)(*ordered(schedule, args)), [fn(*(arg.double() for arg in args))])[0] < error


@pytest.mark.gpu
@pytest.mark.usefixtures("error")
@pytest.mark.parametrize("backend", ["triton", "cuda"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_is_near_float32_on_the_gpu(name, backend):
    fn, shapes = FUNCTIONS[name]
    args = drawn(shapes, "cuda")
    schedule = in_parts(fn, args, backend)
    got = runtime.load(codegen.module_source(schedule), schedule.name)(*ordered(schedule, args))
    assert errors(got, [fn(*(arg.double() for arg in args))])[0] < 3e-6


@pytest.mark.usefixtures("error")
def test_infinities_and_extreme_scales_survive():
    x, w = drawn([(20, 256), (24, 256)])
    scales = torch.logspace(-25, 25, 256)
    x, w = x * scales, w / scales
    x[3, 5], w[7, 200] = torch.inf, -torch.inf
    schedule = in_parts(lambda x, w: x @ w.T, [x, w], "cuda")
    (got,) = tile_evaluate.run(schedule, ordered(schedule, [x, w]))
    torch.testing.assert_close(got, (x.double() @ w.double().T).float(), rtol=1e-5, atol=1e-5, equal_nan=True)


def test_a_large_layer_is_done_in_parts_unless_tf32_is_allowed():
    args = [torch.empty(rows, 8192, device="meta") for rows in (1024, 8192)]
    assert len(nautilus.explain(FUNCTIONS["linear"][0], *args, target="sm_90a").kernels) == 4
    torch.set_float32_matmul_precision("high")
    try:
        assert len(nautilus.explain(FUNCTIONS["linear"][0], *args, target="sm_90a").kernels) == 1
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("fn", "rows", "depth"),
    [
        (lambda x, w: F.layer_norm(x, x.shape[-1:]) @ w.T, 8192, 768),
        (lambda x, w: F.normalize(x) @ F.normalize(w).T, 4096, 4096),
        (lambda x, w: (x @ w.T).logsumexp(-1), 32768, 512),
    ],
    ids=["short_sum", "reduced_operands", "large_result"],
)
def test_other_large_products_are_done_in_parts_too(fn, rows, depth):
    _, pieces = searched(fn, [torch.empty(rows, depth, device="meta") for _ in "xw"], "auto")
    assert any("in parts" in space.plans[0].name for space in spaces_of(pieces))


@pytest.mark.usefixtures("error")
def test_a_shared_operand_is_parted_once():
    x, w = drawn([(40, 128), (64, 128)])
    _, pieces = searched(lambda x, w: F.silu(x @ w[:32].T) * (x @ w[32:].T), [x, w], "cuda")
    (space,) = spaces_of(pieces)
    readers = [{value.name for value in part.inputs} for part in precision.in_parts(space.program, DEFAULT)[:-1]]
    assert readers.count({"x"}) == 1
    assert readers.count({"w"}) == 2


def test_parts_take_no_more_than_a_share_of_the_card():
    _, pieces = searched(lambda x, w: x @ w.T, [torch.empty(16384, 16384, device="meta") for _ in "xw"], "auto")
    (space,) = spaces_of(pieces)
    assert precision.in_parts(space.program, TARGETS["sm_90a"])
    assert not precision.in_parts(space.program, TARGETS["sm_89"])


@pytest.mark.usefixtures("error")
def test_all_parts_of_a_computed_operand_come_from_one_copy():
    _, pieces = searched(lambda x, w: x.tanh() @ w.T, drawn([(40, 128), (32, 128)]), "cuda")
    copying, *later = precision.in_parts(spaces_of(pieces)[0].program, DEFAULT)
    assert [tensor.numel for tensor in copying.outputs] == [40 * 128]
    assert "x" not in {value.name for stage in later for value in stage.inputs}


ONE_LOOP = {
    "pairs_of_blocks": {"i0": 48, "i1": 128, "j0": 32, "warps": 8, "turns": 1, "cluster": 2, "run": 1, "stages": 3},
    "two_spans_and_two_blocks_of_rows": {"i0": 48, "i1": 128, "j0": 64, "warps": 4, "turns": 0, "run": 0, "stages": 2},
    "narrow_spans_split": {"i0": 32, "i1": 192, "j0": 16, "warps": 12, "turns": 1, "split": 2, "stages": 4},
}


@pytest.mark.parametrize("load", [emulated, pytest.param(on_gpu, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ONE_LOOP)
def test_one_loop_parts_the_larger_operand_in_registers(name, load, monkeypatch):
    monkeypatch.setattr(precision, "SHORTEST_MIXED", 100)
    x, w = drawn([(40, 300), (250, 300)])
    x[3, 5], w[7, 200] = torch.inf, -torch.inf
    schedule = in_parts(lambda x, w: x @ w.T, [x, w], "cuda", one_loop=True, **ONE_LOOP[name])
    assert [tensor.name for tensor in schedule.kernels[0].tensors].count("w") == 0
    (got,), exact = load(schedule)(*ordered(schedule, [x, w])), x.double() @ w.double().T
    finite = exact.isfinite()
    torch.testing.assert_close(got[~finite].double(), exact[~finite], equal_nan=True)
    assert errors([got[finite]], [exact[finite]])[0] < 3e-6


@pytest.mark.parametrize("load", [interpreted, pytest.param(on_gpu, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["linear", "batched_then_reduced"])
def test_one_loop_in_triton(name, load, monkeypatch):
    monkeypatch.setattr(precision, "SHORTEST_MIXED", 100)
    monkeypatch.setattr(precision, "NARROWEST_IN_ONE_LOOP", 16)
    fn, shapes = FUNCTIONS[name]
    args = drawn(shapes)
    schedule = in_parts(fn, args, "triton", one_loop=True)
    assert errors(load(schedule)(*ordered(schedule, args)), [fn(*(arg.double() for arg in args))])[0] < 3e-6


def test_a_small_batch_reads_its_weight_once_and_keeps_the_tensor_cores_running():
    args = [torch.empty(rows, 16384, device="meta") for rows in (128, 16384)]
    schedule = best_schedule(FUNCTIONS["linear"][0], *args, backend="auto")
    (kernel,) = (kernel for kernel in schedule.kernels if "w" in [tensor.name for tensor in kernel.tensors])
    built = codegen.build(kernel, schedule.bucket, DEFAULT, listings=True)
    assert built.spill_bytes == 0
    assert "serialized" not in built.listings["log"]
    assert all(kind in built.listings["sass"] for kind in ("F32.TF32", "F32.BF16", "LDS.64"))
    assert clobbered_operands(built.listings["sass"]) == []


def test_the_parts_of_a_weight_are_no_reason_for_batches():
    args = [torch.empty(rows, 768, device="meta") for rows in (8192, 50304)]
    schedule = best_schedule(lambda x, w: (x @ w.T).logsumexp(-1), *args, backend="auto")
    assert len(schedule.kernels) <= 4
