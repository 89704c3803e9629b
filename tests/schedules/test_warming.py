"""Kernels that pull their inputs into the cache while they wait for the kernel before."""

from dataclasses import replace

import pytest
import torch

import nautilus
from benchmarks import suite
from benchmarks.accuracy import judge
from benchmarks.workload import Draw
from nautilus import codegen, runtime
from nautilus.codegen.survey import Survey
from nautilus.codegen.warming import LINE, MOST_BYTES, pulls
from nautilus.ir.link import link
from nautilus.ir.space import Decision
from nautilus.schedules.targets import DEFAULT
from tests.schedules.running import searched, spaces_of


def first_stage(fn, args, backend="auto"):
    return spaces_of(searched(fn, args, backend)[1])[0].plans[0].stages[0]


def of_workload(name):
    return first_stage(suite.WORKLOADS[name].fn, suite.WORKLOADS[name].inputs(Draw("meta", 0)))


def test_a_short_kernel_warms_first_and_is_raced_against_one_that_does_not():
    first, *rest = of_workload("rmsnorm_linear").choices
    assert first.knobs["warm"] == 1
    assert {knob: value for knob, value in first.knobs.items() if knob != "warm"} in [c.knobs for c in rest]


def test_a_long_kernel_does_not():
    assert not any("warm" in choice.knobs for choice in of_workload("add_rmsnorm").choices)


def test_only_so_much_is_pulled_and_nothing_of_a_table_that_is_picked_from():
    def looked_up(x, table, rows):
        return x + table[rows]

    draw = Draw("meta", 0)
    stage = first_stage(looked_up, (draw.normal(4096, 2048), draw.normal(50000, 2048), draw.integers(50000, 4096)))
    (kernel,) = stage.lower(stage.choices[0]).kernels
    found = {pull.tensor.name: pull.first * 128 * LINE for pull in pulls(Survey(kernel), stage.program.bucket, 128)}
    assert found.keys() == {"x", "rows"}
    assert found["x"] == pytest.approx(MOST_BYTES, rel=0.01)
    assert found["rows"] == 4096 * 8


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_split_in_triton_builds_and_is_right(device):
    args = suite.qkv(1, 4, 1, 1, 3001, 64)(Draw(device, 0))
    program, pieces = searched(suite.decode_gqa, args, "triton")
    (space,) = spaces_of(pieces)
    plan = next(plan for plan in space.plans if len(plan.stages) == 1)
    choice = next(choice for choice in plan.stages[0].choices if "split" in choice.knobs)
    schedule = link(program, pieces, {space: Decision(plan, (replace(choice, knobs={**choice.knobs, "warm": 1}),))})
    assert "prefetch.L2" in codegen.build(schedule.kernels[0], schedule.bucket, DEFAULT, listings=True).listings["ptx"]
    run = runtime.load(codegen.module_source(schedule, device == "cpu"), schedule.name, device == "cpu")
    assert judge(run(*args), suite.decode_gqa(*args), suite.decode_gqa(*(arg.float() for arg in args)))["right"]


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_what_the_kernel_before_is_writing_is_read_fresh_at_any_length(backend):
    negate = nautilus.compile(lambda v: v.neg_(), effort="none", backend=backend, dynamic=True, strict=True)
    decode = nautilus.compile(suite.decode_gqa, effort="none", backend=backend, dynamic=True, strict=True)
    for length in (2000, 1777, 1025):
        q, k, v = suite.qkv(1, 32, 8, 1, length, 128)(Draw("cuda", length))
        eager, exact = suite.decode_gqa(q, k, v), suite.decode_gqa(q.float(), k.float(), v.float())
        decode(q, k, negate(v))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):  # in which the kernels follow each other closely
            results = [decode(q, k, negate(v)) for _ in range(6)]
        graph.replay()
        assert all(judge(got * (-1) ** n, eager, exact)["right"] for n, got in enumerate(results))
