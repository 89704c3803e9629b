"""Masks give loop bounds, however they are spelled."""

from dataclasses import replace
from math import inf, nan
from unittest import mock

import pytest
import torch

from nautilus.ir.build import TRUE, const
from nautilus.ir.expr import Axis
from nautilus.ir.link import link
from nautilus.ir.space import Decision
from nautilus.schedules import family, gaps
from nautilus.schedules.extremes import extremes
from nautilus.schedules.masks import Interval, interval, refute
from tests.hazards.harness import positions
from tests.schedules.picking import unpruned
from tests.schedules.running import assert_every_family_matches, run, searched, spaces_of

TILE, QUERIES, KEYS = 32, 96, 288


def causal(scores):
    i, j = positions(scores)
    return j <= i


def normalised(weights):
    return weights / weights.sum(-1, keepdim=True)


SPELLINGS = {
    "masked_fill": lambda s: s.masked_fill(~causal(s), -inf).softmax(-1),
    "where": lambda s: torch.where(causal(s), s, -inf).softmax(-1),
    "tril": lambda s: s.masked_fill(torch.ones_like(s).tril() == 0, -inf).softmax(-1),
    "triu": lambda s: s.masked_fill(torch.ones_like(s, dtype=torch.bool).triu(1), -inf).softmax(-1),
    "bias": lambda s: (s + torch.full_like(s, -inf).triu(1)).softmax(-1),
    "weight": lambda s: normalised(s.exp() * causal(s)),
}
RULES = {
    "bottom_right": lambda i, j: j <= i + (KEYS - QUERIES),
    "upper": lambda i, j: j >= i,
    "window": lambda i, j: (j <= i + 100) & (i + 100 - j < 40),
    "band": lambda i, j: (i - j).abs() <= 20,
    "prefix": lambda i, j: (j <= i) | (j < 50),
    "blocks": lambda i, j: i // 40 == j // 64,
    "causal_blocks": lambda i, j: j // 48 <= i // 16,
}


GAPS = {
    "sink_and_window": lambda i, j: (j <= i + 190) & ((j < 4) | (i + 190 - j < 50)),
    "global_tokens": lambda i, j: ((i + 150 - j).abs() <= 20) | (j == 3) | (i < 2),
    "every_third_block": lambda i, j: (j // 32 % 3 == 0) | (j - i == 40),
    "stripes": lambda i, j: (j - i) % 140 < 9,
}


def tiles_visited(fn, *more, skip=0):
    """For each tile of queries, whether each tile of keys is read, as shown by a NaN in one column of its values."""
    torch.manual_seed(0)
    args = [torch.randn(QUERIES, 16) / 4, torch.randn(KEYS, 16), torch.randn(KEYS, 16), *more]
    program, pieces = searched(fn, args)
    (space,) = spaces_of(pieces)
    plan = unpruned(space.plans[0])
    (stage,) = plan.stages
    rolling = {"triton", "i0:tiled", "i1:whole", "j0:loop"}
    choice = next(c for c in stage.choices if set(c.family.split()) - {"k0:whole"} == rolling)
    knobs = {**choice.knobs, "i0": TILE, "j0": TILE, "peel": 1, "skip": skip}
    schedule = link(program, pieces, {space: Decision(plan, (replace(choice, knobs=knobs),))})
    torch.testing.assert_close(run(schedule, fn, args)[0], fn(*args), rtol=1e-4, atol=1e-4)
    args[2][::TILE].fill_diagonal_(nan)
    return run(schedule, fn, args)[0][::TILE, : KEYS // TILE].isnan()


def tiles_needed(keep):
    return keep.view(QUERIES // TILE, TILE, KEYS // TILE, TILE).any(3).any(1)


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_of_a_causal_mask_give_the_same_bounds(name):
    visited = tiles_visited(lambda q, k, v: SPELLINGS[name](q @ k.T) @ v)
    assert torch.equal(visited, tiles_needed(causal(torch.empty(QUERIES, KEYS))))


@pytest.mark.parametrize("name", RULES)
def test_only_tiles_with_a_visible_key_are_visited(name):
    visited = tiles_visited(lambda q, k, v: torch.where(RULES[name](*positions(s := q @ k.T)), s, -inf).softmax(-1) @ v)
    assert torch.equal(visited, tiles_needed(RULES[name](*positions(torch.empty(QUERIES, KEYS)))))


@pytest.mark.parametrize("name", GAPS)
def test_hidden_tiles_between_visible_ones_are_passed_over(name, monkeypatch):
    monkeypatch.setattr(family, "SMALLEST_SKIPPED", TILE)

    def fn(q, k, v):
        return torch.where(GAPS[name](*positions(s := q @ k.T)), s, -inf).softmax(-1) @ v

    assert torch.equal(tiles_visited(fn, skip=1), tiles_needed(GAPS[name](*positions(torch.empty(QUERIES, KEYS)))))


def test_z3_refutes_a_wrong_test_of_a_tile(monkeypatch):
    i, j = Axis("i", 100), Axis("j", 300)
    union = (j < 4) | (i - j < -200), ((i, 32), (j, 32)), frozenset()
    assert gaps.TileTest(*union).wanted is not TRUE
    monkeypatch.setattr(gaps, "extremes", lambda *args: extremes(*args)[::-1])
    assert gaps.TileTest(*union).wanted is TRUE


def packed(q, k, v, document):
    return torch.where(causal(s := q @ k.mT) & (document[:, None] == document), s, -inf).softmax(-1) @ v


def test_a_table_of_blocks_is_raced_against_the_plain_plan_only_where_it_can_pay():
    def plans(heads, length):
        tensors = [torch.empty(heads, length, 64, dtype=torch.bfloat16, device="meta") for _ in range(3)]
        args = *tensors, torch.empty(length, dtype=torch.int32, device="meta")
        (space,) = spaces_of(searched(packed, args, "auto")[1])
        return ["tables" in plan.name for plan in space.plans]

    assert plans(16, 4000)[:2] == [True, False]
    assert not any(plans(1, 1024))


def test_a_finite_fill_hides_no_tile():
    assert tiles_visited(lambda q, k, v: torch.where(causal(s := q @ k.T), s, -1e4).softmax(-1) @ v).all()


def test_a_maximum_over_hidden_keys_hides_no_tile():
    def fn(q, k, v):
        scores = q @ k.T
        return ((scores - scores.amax(-1, keepdim=True)).exp() * causal(scores)) @ v

    assert tiles_visited(fn).all()


def test_a_mask_of_data_skips_tiles_at_run_time():
    def fn(q, k, v, keep):
        return torch.where(keep, q @ k.T, -inf).softmax(-1) @ v

    keep = torch.zeros(QUERIES, KEYS, dtype=torch.bool)
    keep[:, 100] = keep[40, 287] = keep[70:, :40] = True
    assert torch.equal(tiles_visited(fn, keep, skip=1), tiles_needed(keep))
    assert tiles_visited(fn, keep, skip=0).all()


def test_lengths_in_memory_bound_the_loop():
    def fn(q, k, v, lengths):
        return torch.where(torch.arange(KEYS) < lengths, q @ k.T, -inf).softmax(-1) @ v

    lengths = torch.arange(QUERIES, 0, -1)[:, None] * 2
    assert torch.equal(tiles_visited(fn, lengths), tiles_needed(torch.arange(KEYS) < lengths))


@pytest.mark.parametrize("masked", [torch.tril, lambda s: s.masked_fill(~causal(s), 0)], ids=["kept", "filled"])
def test_a_block_of_hidden_results_makes_no_product(masked):
    def fn(a, b):
        return masked(a @ b)

    args = torch.randn(70, 1100), torch.randn(1100, 90)
    (space,) = spaces_of(searched(fn, args)[1])
    (stage,) = unpruned(space.plans[0]).stages
    choice = next(c for c in stage.choices if c.family == "triton i0:tiled i1:tiled j0:loop")
    schedule = stage.lower(replace(choice, knobs={**choice.knobs, "i0": TILE, "i1": TILE, "j0": 512}))
    with mock.patch.object(torch, "einsum", wraps=torch.einsum) as products:
        torch.testing.assert_close(run(schedule, fn, args)[0], fn(*args), rtol=1e-4, atol=1e-4)
    assert products.call_count == 6 * 3  # of 9 blocks


def test_z3_refutes_wrong_bounds():
    i, j = Axis("i", 100), Axis("j", 300)
    window = (j <= i) & (i - j < 40)
    assert interval(window, j) == Interval(i - 39, i, exact=True)
    assert refute(window, j, Interval(const(0), i + 5)) is None
    for wrong in (Interval(last=i - 1), Interval(first=i - 38), Interval(i - 40, i, exact=True)):
        assert "counterexample" in refute(window, j, wrong)


def test_a_position_is_found_in_hidden_rows_too_if_it_is_used_as_an_index():
    def first_rows_best(x):
        shown = torch.arange(len(x))[:, None] < 2
        return torch.where(shown, x.gather(-1, x.argmax(-1, keepdim=True)), 0.0)

    assert_every_family_matches(first_rows_best, torch.randn(9, 257))
