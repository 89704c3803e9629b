"""The examples on low-bit numbers and exact integers, and the peers that the benchmarks hold the examples against."""

from dataclasses import replace

import pytest
import torch

import nautilus
from benchmarks import capabilities
from benchmarks.workload import Draw
from examples.fp8_linear import fp8_linear
from nautilus import codegen
from nautilus.ir.link import link
from nautilus.ir.space import Decision
from nautilus.ir.tile import Allocate, Loop
from nautilus.ir.tile_verify import verify_kernel
from nautilus.schedules.targets import DEFAULT
from nautilus.tuning.gate import Gate
from tests.schedules.picking import interpreted
from tests.schedules.running import best_schedule, searched, spaces_of, verdict
from tests.tuning.machines import Searched

SMALL = capabilities.workloads(141, 264)


def judged(workload, fn):
    return verdict(fn, workload.fn, workload.inputs(Draw("cpu", 0)))


def at_full_size(name):
    workload = capabilities.WORKLOADS[name]
    return best_schedule(workload.fn, *workload.inputs(Draw("meta", 0)), backend="auto")


@pytest.mark.parametrize("name", ["fp8_linear", "mx_attention", "int4_cache", "modular_matmul"])
def test_it_is_right_at_a_ragged_size(name):
    found = judged(SMALL[name], nautilus.compile(SMALL[name].fn, strict=True, interpret=True))
    assert found["right"], found


def test_one_wrong_integer_is_wrong():
    def off_by_one(*args):
        result = SMALL["modular_matmul"].fn(*args)
        result[3, 4] += 1
        return result

    assert not judged(SMALL["modular_matmul"], off_by_one)["right"]


@pytest.mark.parametrize("name", ["fp8_linear", "int4_cache", "modular_matmul"])
def test_it_is_one_kernel_with_no_scratch(name):
    schedule = at_full_size(name)
    assert len(schedule.kernels) == 1
    assert {step.tensor for step in schedule.steps if isinstance(step, Allocate)} == set(schedule.outputs)


def test_fp8_operands_reach_the_tensor_cores_as_they_are():
    schedule = at_full_size("fp8_linear")
    built = codegen.build(schedule.kernels[0], schedule.bucket, DEFAULT, listings=True)
    assert "QGMMA" in built.listings["sass"] and built.spill_bytes == 0


@pytest.mark.parametrize("wide", [torch.float32, torch.float16], ids=str)
def test_an_fp8_sum_is_not_used_where_eager_is_more_exact(wide):
    def fn(x, weight):
        return (x.to(wide) @ weight.to(wide).T).bfloat16()

    schedule = best_schedule(fn, *SMALL["fp8_linear"].inputs(Draw("meta", 0))[:2])
    assert not any("imprecise" in codegen.kernel_source(kernel, schedule.bucket) for kernel in schedule.kernels)


def test_the_gate_redraws_fp8_inputs():
    found = Searched(fp8_linear, *capabilities.workloads(9, 264)["fp8_linear"].inputs(Draw("cpu", 0)))
    stage = found.spaces[0].plans[0].stages[0]
    by_name = {value.name: arg for value, arg in zip(found.program.inputs, found.args, strict=True)}
    gate = Gate(stage.program, [by_name[value.name] for value in stage.program.inputs], "ieee", torch.device("cpu"))
    assert gate.complaint(interpreted(stage.lower(stage.choices[0]))) is None


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("selective_scan", capabilities.batch_by_batch),
        ("selective_scan", capabilities.log_step_scan),
        ("experts_16_skewed", capabilities.expert_by_expert),
        ("experts_16_skewed", capabilities.by_grouped_mm),
    ],
)
def test_a_peer_or_reference_computes_the_same(name, other):
    found = judged(capabilities.workloads(37, 64)[name], other)
    assert found["right"], found


def test_a_block_keeps_an_operand_while_it_walks_tiles_of_rows():
    def rotated(keys, rotation):
        return (keys @ rotation).relu()

    args = Draw("cpu", 0).normal(1100, 48), Draw("cpu", 1).weight(48, 40)
    program, pieces = searched(rotated, args)
    (space,) = spaces_of(pieces)
    plan = space.plans[0]
    choice = next(choice for choice in plan.stages[0].choices if "walk" in choice.knobs)
    walking = replace(choice, knobs={**choice.knobs, "i0": 64, "walk": 4})
    schedule = link(program, pieces, {space: Decision(plan, (walking,))})
    assert any(isinstance(statement, Loop) for statement in schedule.kernels[0].body)
    assert not verify_kernel(schedule.kernels[0], seconds=20)
    found = verdict(interpreted(schedule), rotated, args)
    assert found["right"], found
