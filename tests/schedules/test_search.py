"""What the search finds at full size, and that its bounds lose nothing."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks import further, held_out, suite
from benchmarks.workload import Draw
from nautilus.ir.algebra import Call, Definition
from nautilus.ir.link import link
from nautilus.ir.space import Decision, Setting
from nautilus.ir.tile import Allocate
from nautilus.rewrites import variants
from nautilus.schedules import crossing
from nautilus.schedules.search import explore
from nautilus.schedules.targets import DEFAULT, TARGETS
from tests.schedules.picking import unpruned
from tests.schedules.running import (
    assert_every_family_matches,
    best_schedule,
    every_family,
    meta,
    regions,
    run,
    searched,
    spaces_of,
)

FORWARD = {name: w for name, w in (suite.WORKLOADS | further.WORKLOADS | held_out.WORKLOADS).items() if not w.backward}
MORE_LAUNCHES = {"jensen_shannon": 4}  # it has no repair, and each of its two passes is split


@pytest.mark.parametrize("name", FORWARD)
def test_few_launches_and_no_stored_matrix(name):
    args = FORWARD[name].inputs(Draw("meta", 0))
    schedule = best_schedule(FORWARD[name].fn, *args, backend="auto")
    assert not any(isinstance(step, Call) for step in schedule.steps)
    assert 0 < len(schedule.kernels) <= MORE_LAUNCHES.get(name, 2)
    made = [step.tensor for step in schedule.steps if isinstance(step, Allocate)]
    results = sum(tensor.numel for tensor in schedule.outputs)
    assert sum(tensor.numel for tensor in made) - results <= max(sum(arg.numel() for arg in args) // 16, 64 * results)


@pytest.mark.parametrize("name", further.WORKLOADS | held_out.WORKLOADS)
def test_further_functions_are_right(name):
    workload = (further.workloads(48, 150, 16) | held_out.workloads(49, 150, 16))[name]
    args = workload.inputs(Draw("cpu", 0))
    assert_every_family_matches(workload.fn, *args, most=2, rtol=3e-2, atol=3e-2)


@pytest.mark.parametrize("name", ["decode_gqa_b1", "rmsnorm_linear", "lora", "add_rmsnorm", "nearest_centroid"])
def test_pruned_and_exhaustive_search_agree(name):
    workload = suite.WORKLOADS[name]
    (space,) = spaces_of(searched(workload.fn, workload.inputs(Draw("meta", 0)))[1])
    found, _ = variants([step.body for step in space.program.steps], space.program.bucket)
    whole = explore(space.program, found, Setting(DEFAULT, "triton"), exhaustive=True)
    assert any("at least" in line for line in space.pruned)
    assert not any("at least" in line for line in whole.pruned)
    assert min(plan.estimate_us for plan in space.plans) == pytest.approx(min(p.estimate_us for p in whole.plans))


def test_chained_copies_are_searched_once():
    def chained(q, k, v):
        for _ in range(10):
            q = suite.causal_attention(q, k, v)
        return q

    _, pieces = searched(chained, suite.qkv(1, 8, 8, 2048, 2048, 64)(Draw("meta", 0)))
    assert len(pieces) == 10
    assert len(spaces_of(pieces)) == 1


@pytest.mark.parametrize("target", TARGETS)
def test_every_target_has_a_schedule_of_its_own_size(target):
    workload = suite.WORKLOADS["attn_causal_gqa"]
    (space,) = spaces_of(searched(workload.fn, workload.inputs(Draw("meta", 0)))[1])
    found, _ = variants([step.body for step in space.program.steps], space.program.bucket)
    (stage,) = explore(space.program, found, Setting(TARGETS[target])).plans[0].stages
    assert stage.choices[0].family.startswith("cuda" if target == "sm_90a" else "triton")
    assert stage.floor_us <= stage.choices[0].estimate_us


def test_the_floor_of_a_split_pass_leaves_room_to_tune():
    def pooled(x):
        return torch.max_pool2d(torch.nn.functional.batch_norm(x, None, None, training=True), 3, 2, 1)

    (space,) = spaces_of(searched(pooled, (torch.empty(64, 128, 128, 128, device="meta"),))[1])
    split = [stage for plan in space.plans for stage in plan.stages if stage.choices[0].family.endswith("split")]
    assert split and all(stage.floor_us < stage.choices[0].estimate_us for stage in split)


def _centred_and_summed(x, weight):
    scaled = (x - x.mean(-1, keepdim=True)) * weight
    return scaled, (x * x).sum((0, 1))


@pytest.mark.parametrize(
    ("fn", "shapes"), [(suite.sinkhorn_step, [(70, 90), (90,)]), (_centred_and_summed, [(3, 30, 90), (90,)])]
)
def test_rows_and_columns_share_one_pass(fn, shapes, monkeypatch):
    monkeypatch.setattr(crossing, "LEAST_BYTES", 0)
    monkeypatch.setattr(crossing, "LEAST_ROWS", 0)
    args = [torch.rand(shape) for shape in shapes]
    program, pieces = searched(fn, args)
    (space,) = spaces_of(pieces)
    assert len([step for step in space.program.steps if isinstance(step, Definition)]) == 2
    riding = [label for label, _ in every_family(program, pieces) if "i0:loop" in label]
    assert riding
    assert_every_family_matches(fn, *args, only="i0:loop")


@pytest.mark.parametrize("length", [70, 330])
def test_a_wide_weighted_mean_rounds_its_weights_alike_in_every_layout(length):
    def attention(q, k, v):
        return ((q @ k.mT).softmax(-1) @ v).float()

    q, k, v = suite.qkv(1, 1, 1, 20, length, 16)(Draw("cpu", 0))
    args = q, k, torch.full_like(v, 50)
    program, pieces = searched(attention, args)
    (space,) = spaces_of(pieces)
    plan = unpruned(space.plans[0])
    families = {choice.family: choice for choice in reversed(plan.stages[0].choices)}
    assert any("i1" not in family for family in families)
    for choice in families.values():
        (mean,) = run(link(program, pieces, {space: Decision(plan, (choice,))}), attention, args)
        assert float((mean - 50).abs().max()) < 1e-4, choice.family


def normed(x, weight):
    return F.linear(F.layer_norm(x, x.shape[-1:]).bfloat16(), weight.bfloat16())


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (lambda x, w: F.gelu(normed(x, w)), [(8192, 768), (2304, 768)]),
        (lambda x, w, v: F.silu(normed(x, w)) * normed(x, v), [(4096, 4096)] * 3),
    ],
    ids=["one_product", "gated"],
)
def test_under_autocast_a_product_reads_stored_operands(fn, shapes):
    """Storing only one of them gains little, so the plan lies several cuts from the fused one."""
    _, pieces = searched(fn, [meta(*shape, dtype=torch.float32) for shape in shapes], "auto")
    (space,) = spaces_of(pieces)
    assert {value.dtype for value in space.plans[0].stages[-1].program.inputs} == {torch.bfloat16}


def test_large_results_of_unlike_shapes_do_not_share_a_kernel_for_a_small_tensor():
    def fn(x, y, scale):
        return x * scale, (y * scale).sum(0, keepdim=True)

    assert len(regions(fn, meta(65536, 128), meta(131072, 128), meta(128))) == 2
