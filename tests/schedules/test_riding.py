"""Kernels that store rows while they reduce columns, and floors under masks."""

from dataclasses import replace

import pytest
import torch

from benchmarks import suite
from nautilus import codegen, runtime
from nautilus.ir.link import link
from nautilus.ir.space import Decision
from nautilus.ir.tile_verify import verify_kernel
from nautilus.schedules import crossing
from tests.schedules.picking import unpruned
from tests.schedules.running import best_schedule, run, searched, spaces_of


def centred_and_summed(x, weight):
    return (x - x.mean(-1, keepdim=True)) * weight, (x * x).sum(0)


def _stage(fn, *shapes):
    (space,) = spaces_of(searched(fn, [torch.empty(shape, device="meta") for shape in shapes])[1])
    return space.plans[0].stages[0]


@pytest.mark.parametrize("fn", [suite.sinkhorn_step, centred_and_summed])
@pytest.mark.parametrize(("tile", "parts"), [(4, 3), (1, 4), (32, 4)])
def test_dealt_tiles_cover_each_row_once(fn, tile, parts, monkeypatch):
    monkeypatch.setattr(crossing, "LEAST_BYTES", 0)
    monkeypatch.setattr(crossing, "LEAST_ROWS", 0)
    args = [torch.rand(70, 90), torch.rand(90)]
    program, pieces = searched(fn, args)
    (space,) = spaces_of(pieces)
    plan, choice = next((p, c) for p in map(unpruned, space.plans) for c in p.stages[0].choices if c.knobs.get("dealt"))
    choice = replace(choice, knobs={**choice.knobs, "i0": tile, "split": parts})
    schedule = link(program, pieces, {space: Decision(plan, (choice,))})
    assert not verify_kernel(schedule.kernels[0], seconds=20)
    function = runtime.load(codegen.module_source(schedule, interpret=True), schedule.name, interpret=True)
    named = dict(zip(fn.__code__.co_varnames, args, strict=False))
    for found in (run(schedule, fn, args), function(*(named[value.name] for value in schedule.inputs))):
        torch.testing.assert_close(tuple(found), fn(*args), rtol=1e-4, atol=1e-4)


def test_the_first_of_tied_rows_wins_in_any_order_that_is_offered(monkeypatch):
    def scaled_and_placed(x):
        return x / x.sum(-1, keepdim=True), x.argmax(0)

    monkeypatch.setattr(crossing, "LEAST_BYTES", 0)
    monkeypatch.setattr(crossing, "LEAST_ROWS", 0)
    args = [torch.randint(1, 4, (70, 90)).float()]
    program, pieces = searched(scaled_and_placed, args)
    (space,) = spaces_of(pieces)
    plan = unpruned(space.plans[0])
    orders = {choice.knobs["dealt"]: choice for choice in plan.stages[0].choices if "dealt" in choice.knobs}
    assert orders
    for choice in orders.values():
        decision = Decision(plan, (replace(choice, knobs={**choice.knobs, "i0": 4, "split": 3}),))
        found = run(link(program, pieces, {space: decision}), scaled_and_placed, args)
        torch.testing.assert_close(tuple(found), scaled_and_placed(*args))


def test_the_columns_of_a_joined_result_are_summed_in_the_same_pass(monkeypatch):
    def three_results(x, weight):
        centred, squares = centred_and_summed(x, weight)
        return centred, squares, centred @ centred.T, centred.sum(0)

    monkeypatch.setattr(crossing, "LEAST_BYTES", 0)
    monkeypatch.setattr(crossing, "LEAST_ROWS", 0)
    args = [torch.rand(70, 90), torch.rand(90)]
    schedule = best_schedule(three_results, *args)
    assert len(spaces_of(searched(three_results, args)[1])) == 2
    torch.testing.assert_close(tuple(run(schedule, three_results, args)), three_results(*args), rtol=1e-4, atol=1e-4)


def test_long_blocks_that_could_crowd_do_not_start_early():
    choices = [c.knobs for c in _stage(centred_and_summed, (1 << 20, 24), (24,)).choices if "dealt" in c.knobs]
    assert {
        k["early"] for k in choices if k["split"] <= 264 and k["i0"] <= 128 and k["stages"] <= 4 and k["warps"] <= 8
    } == {0}


def test_the_floor_counts_only_what_a_mask_shows():
    def last_columns(x):
        return torch.where(torch.arange(8192, device=x.device) >= 6144, x, 0).sum(-1)

    whole, masked = (_stage(fn, (8192, 8192)) for fn in (lambda x: x.sum(-1), last_columns))
    assert masked.floor_us <= masked.choices[0].estimate_us < whole.floor_us / 2
