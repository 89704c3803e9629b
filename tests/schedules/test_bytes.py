"""Products of int8 tensors."""

import pytest
import torch

import nautilus
from benchmarks.workload import Draw
from nautilus import codegen
from nautilus.ir.algebra import Call
from nautilus.schedules.targets import DEFAULT
from tests.schedules.running import assert_every_family_matches, best_schedule, every_family, run, searched


def signed(*shape, device="cpu"):
    return Draw(device, len(shape) + shape[0]).integers(256, *shape, dtype=torch.uint8).view(torch.int8)


def linear(x, weight):
    return torch._int_mm(x, weight.T)


def quantised_linear(x, weight, scale):
    step = x.abs().amax(1, keepdim=True) / 127
    return linear((x / step).round().to(torch.int8), weight) * step * scale


def test_sums_past_the_digits_of_float32_are_exact():
    x, weight = (signed(rows, 2100) | 121 for rows in (19, 37))
    x, weight = x & 127, weight & 127
    assert linear(x, weight).min() > 2**24
    assert torch.equal(nautilus.compile(linear, strict=True, interpret=True)(x, weight), linear(x, weight))


def test_every_schedule_of_a_quantised_layer_is_right():
    draw = Draw("cpu", 0)
    x = draw.normal(35, 150, dtype=torch.float32)
    assert_every_family_matches(quantised_linear, x, signed(41, 150), draw.uniform(41), only="j0:loop")


def test_they_reach_the_tensor_cores():
    draw = Draw("meta", 0)
    schedule = best_schedule(
        quantised_linear, draw.uniform(4096, 4096), signed(4096, 4096, device="meta"), draw.uniform(1)
    )
    built = codegen.build(schedule.kernels[-1], schedule.bucket, DEFAULT, listings=True)
    assert "IGMMA" in built.listings["sass"] and built.spill_bytes == 0


def test_a_sum_that_could_wrap_stays_off_them():
    schedule = best_schedule(linear, *(signed(64, 2**17, device="meta") for _ in range(2)))
    assert not any("tl.dot" in codegen.kernel_source(kernel, schedule.bucket) for kernel in schedule.kernels)


@pytest.mark.parametrize(("rows", "depth", "offered"), [(32, 64, True), (16, 64, False), (32, 60, False)])
def test_cublas_is_offered_the_shapes_that_it_takes(rows, depth, offered):
    args = signed(rows, depth), signed(48, depth)
    schedules = [schedule for _, schedule in every_family(*searched(linear, args, "auto"))]
    calling = [schedule for schedule in schedules if any(isinstance(step, Call) for step in schedule.steps)]
    assert bool(calling) == offered
    assert all(torch.equal(run(schedule, linear, args)[0], linear(*args)) for schedule in calling)
