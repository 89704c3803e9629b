"""What the scheduler makes of the benchmark functions, generated and run."""

from dataclasses import replace
from itertools import islice

import pytest
import torch
from torch.utils._pytree import tree_leaves

from benchmarks.accuracy import judge, widened
from benchmarks.suite import WORKLOADS
from nautilus import codegen
from nautilus.ir.link import link
from nautilus.schedules.targets import DEFAULT
from tests.codegen.programs import loaded
from tests.schedules.picking import looping, unpruned
from tests.schedules.running import every_family, searched, spaces_of
from tests.workloads import small

NAMES = "attn_causal_gqa", "decode_int4_kv", "nf4_linear", "linear_cross_entropy", "nearest_centroid", "add_rmsnorm"


@pytest.mark.parametrize("name", NAMES)
def test_generated_code_meets_the_contract(name, device):
    fn, args = small(name)
    wide = [widened(arg) for arg in args]
    eager, exact = tree_leaves(fn(*args)), tree_leaves(fn(*wide))
    ranked = WORKLOADS[name].ranked and WORKLOADS[name].ranked(*wide)
    by_name = dict(zip(fn.__code__.co_varnames, args, strict=False))
    for label, schedule in islice(every_family(*searched(fn, args)), 2):
        got = loaded(schedule, device)(*(by_name[value.name].to(device) for value in schedule.inputs))
        assert judge([tensor.cpu() for tensor in got], eager, exact, ranked)["right"], label


def test_a_loop_with_no_product_asks_for_its_loads_to_be_pipelined(device):
    x = torch.randn(3, 1100)
    program, pieces = searched(lambda x: x.logsumexp(-1), [x])
    (space,) = spaces_of(pieces)
    decision = looping(unpruned(space.plans[0]))
    choices = tuple(replace(choice, knobs={**choice.knobs, "stages": 3}) for choice in decision.choices)
    schedule = link(program, pieces, {space: replace(decision, choices=choices)})
    assert "async_copy" in codegen.build(schedule.kernels[0], schedule.bucket, DEFAULT, listings=True).listings["ttgir"]
    torch.testing.assert_close(loaded(schedule, device)(x.to(device))[0].cpu(), x.logsumexp(-1))


def test_a_blocks_scale_is_loaded_once_beside_a_product(device):
    def scaled(x, codes, scales):
        return x @ (codes.unflatten(-1, (-1, 16)) * scales[..., None]).flatten(-2).T

    args = {"x": torch.randn(70, 256).half(), "codes": torch.randn(60, 256).half(), "scales": torch.rand(60, 16).half()}
    schedules = (schedule for _, schedule in every_family(*searched(scaled, list(args.values()))))
    repeating = [schedule for schedule in schedules if ":, None], (" in codegen.module_source(schedule)]
    assert repeating
    for schedule in repeating[:3]:
        (got,) = loaded(schedule, device)(*(args[value.name].to(device) for value in schedule.inputs))
        torch.testing.assert_close(got.cpu(), scaled(**args), atol=3e-2, rtol=1e-2)
