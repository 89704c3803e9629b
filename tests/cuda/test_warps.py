"""Functions and knobs that between them take every path of the one-warp kernels."""

from dataclasses import replace

import pytest
import torch

from benchmarks import further, suite
from benchmarks.suite import qkv
from nautilus import codegen, runtime
from nautilus.ir import tile_evaluate
from nautilus.ir.link import link
from nautilus.ir.space import Decision
from nautilus.ir.tile_check import check_tile_program
from nautilus.ir.tile_verify import verify_kernel
from tests.cuda.cases import assert_matches
from tests.cuda.emulation import emulated
from tests.schedules.picking import unpruned
from tests.schedules.running import searched, spaces_of
from tests.workloads import SMALL_INPUTS


def signed_bytes(x, w, scale):
    return x @ (w.to(x.dtype) * scale).T


def fraction_of_ties(x):
    return (x == x.amax(-1, keepdim=True)).sum(-1, dtype=torch.int32) / x.shape[-1], x.argmax(-1).float()


def gaussian_sum(x, y, weight):
    return ((-(x[:, None] - y).square().sum(-1)).exp() * weight).sum(-1)


def inverse_functions(x):
    angle = x.asin() + x.acos() / 2 + x.atan() + x.atan2(x - 0.5) + x.asinh() + (x + 1).acosh()
    return (angle + x.erfc() + x.erfinv() + x.hypot(angle)).softmax(-1)


def _bytes(d):
    return (
        d.normal(3, 320).half(),
        d.integers(256, 40, 320, dtype=torch.uint8).view(torch.int8),
        d.normal(40, 1).half() / 999,
    )


TEAM = {"warps": 2, "cluster": 2}
# name: (function, inputs, what the family's name holds, knobs)
CASES = {
    "decode": (
        suite.decode_qk_norm,
        SMALL_INPUTS["decode_qk_norm"],
        ("i1:tiled", "j0:loop", "team"),
        TEAM | {"j0": 32, "warm": 2},
    ),
    "nibbles": (
        suite.decode_int4_kv,
        SMALL_INPUTS["decode_int4_kv"],
        ("i1:tiled", "j0:loop", "team"),
        TEAM | {"j0": 16},
    ),
    "causal": (suite.causal_attention, qkv(1, 1, 1, 70, 70, 32), ("i0:tiled", "j0:loop"), {"i0": 16, "j0": 32}),
    "low_rank": (
        suite.lora,
        SMALL_INPUTS["lora"],
        ("i0:tiled", "i1:tiled", "j0:loop", "team"),
        TEAM | {"j0": 32, "warm": 1},
    ),
    "signed_bytes": (
        signed_bytes,
        _bytes,
        ("i0:tiled", "i1:tiled", "j0:loop", "team"),
        {"warps": 4, "cluster": 1, "j0": 64},
    ),
    "table": (suite.nf4_linear, SMALL_INPUTS["nf4_linear"], ("i0:tiled", "j0:loop"), {"i0": 8, "j0": 64}),
    "held_row": (
        suite.softmax,
        lambda d: (d.normal(3, 1400),),
        ("i1:whole", "team"),
        {"warps": 3, "cluster": 2, "warm": 1},
    ),
    "swept_row": (suite.softmax, lambda d: (d.normal(2, 1001),), ("i1:sweep", "team"), TEAM | {"i1": 64, "j0": 64}),
    "inverse_functions": (inverse_functions, lambda d: (d.uniform(3, 200) * 0.9,), ("i1:whole", "team"), TEAM),
    "odd_columns": (suite.softmax, lambda d: (d.normal(9, 301),), ("i0:tiled", "i1:whole"), {"i0": 2, "warm": 1}),
    "ties": (fraction_of_ties, lambda d: (d.integers(9, 5, 600).float(),), ("k0:whole", "team"), TEAM),
    "pairs": (suite.sinkhorn_points, SMALL_INPUTS["sinkhorn_points"], ("i0:tiled", "j0:loop"), {"i0": 64, "j0": 8}),
    "paced_pairs": (
        suite.sinkhorn_points,
        lambda d: (d.uniform(150, 3), d.uniform(203, 3), d.uniform(203)),
        *(("i0:tiled", "j0:loop", "team"), TEAM | {"i0": 128, "j0": 8, "overlap": 1}),
    ),
    "paced_wide_pairs": (
        suite.sinkhorn_points,
        lambda d: (d.uniform(70, 8), d.uniform(90, 8), d.uniform(90)),
        *(("i0:tiled", "j0:loop", "k0:whole"), {"i0": 64, "j0": 16, "overlap": 1}),
    ),
    "paced_sum": (
        gaussian_sum,
        lambda d: (d.uniform(70, 2), d.uniform(90, 2), d.uniform(90)),
        *(("i0:tiled", "j0:loop"), {"i0": 64, "j0": 8, "overlap": 1}),
    ),
    "documents": (
        further.packed_documents,
        lambda d: (*qkv(1, 1, 1, 90, 90, 16)(d), d.integers(4, 90).sort().values),
        *(("i0:tiled", "j0:loop"), {"i0": 8, "j0": 16, "skip": 1}),
    ),
}


def scheduled(fn, args, parts, knobs):
    program, pieces = searched(fn, args, "cuda")

    def forced(space):
        plan = unpruned(next(plan for plan in space.plans if len(plan.stages) == 1), "cuda")
        fitting = (c for c in plan.stages[0].choices if c.family.startswith("cuda warps"))
        choice = next(
            c for c in fitting if set(parts) <= set(c.family.split()) and ("team" in parts) == ("team" in c.family)
        )
        return Decision(plan, (replace(choice, knobs={**choice.knobs, **knobs, "resident": 1}),))

    schedule = link(program, pieces, {space: forced(space) for space in spaces_of(pieces)})
    check_tile_program(schedule)
    return schedule


def _check(name, device, load):
    fn, inputs, *rest = CASES[name]
    assert_matches(fn, inputs, device, lambda args: scheduled(fn, args, *rest), load)


@pytest.mark.parametrize("name", CASES)
def test_on_emulated_hardware(name):
    _check(name, "cpu", emulated)


@pytest.mark.parametrize("name", ["low_rank", "held_row", "swept_row"])
def test_teams_in_the_tile_form(name):
    def evaluated(schedule):
        assert not any(verify_kernel(kernel, seconds=20) for kernel in schedule.kernels)
        return lambda *args: tile_evaluate.run(schedule, args)

    _check(name, "cpu", evaluated)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_on_the_gpu(name):
    _check(name, "cuda", lambda schedule: runtime.load(codegen.module_source(schedule), schedule.name))
