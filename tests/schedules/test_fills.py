"""A finite fill skips tiles as −∞ does, but only where that changes nothing."""

from dataclasses import replace
from math import inf, nan

import pytest
import torch

import nautilus
from nautilus.ir import tile_evaluate
from nautilus.ir.link import link
from nautilus.ir.space import Plan, Setting
from nautilus.schedules import fills, tables
from nautilus.schedules.stage import StageSearch
from nautilus.schedules.targets import DEFAULT
from tests.cuda.emulation import emulated
from tests.hazards.harness import positions
from tests.schedules.picking import interpreted, looping, on_gpu
from tests.schedules.running import meta, searched, spaces_of

LENGTH, LOWEST = 300, torch.finfo(torch.float32).min


def filled(s, keep, fill):
    return s.masked_fill(~keep, fill)


def added(s, keep, fill):
    return s + torch.where(keep, 0.0, fill)


def multiplied(s, keep, fill):
    return s * keep - (1 - keep.float()) * -fill


def floored(s, keep, fill):
    return added(s, keep, fill).clamp(min=LOWEST)


def attention(spelling, fill, padded=False):
    def fn(q, k, v, real):
        i, j = positions(s := q.float() @ k.float().T)
        return spelling(s / 4, (j <= i) & real if padded else j <= i, fill).softmax(-1).to(v.dtype) @ v

    return fn


def drawn(dtype=torch.float32):
    torch.manual_seed(0)
    return {name: torch.randn(LENGTH, 32).to(dtype) for name in "qkv"} | {"real": torch.arange(LENGTH) < 280}


def hidden(fn, args, backend="triton", **knobs):
    program, pieces = searched(fn, list(args.values()), backend)
    (space,) = spaces_of(pieces)
    (whole,) = next(plan for plan in space.plans if len(plan.stages) == 1).stages
    parts = fills.with_fills_hidden(whole.program)
    stages = (StageSearch(part, Setting(DEFAULT, backend), inf).stage for part in parts)
    decision = looping(Plan("hidden", tuple(stages), ()))
    *measuring, last = decision.choices
    choices = (*measuring, replace(last, knobs={**last.knobs, **knobs}))
    return link(program, pieces, {space: replace(decision, choices=choices)})


def result(schedule, args, load=None):
    ordered = [args[value.name] for value in schedule.inputs]
    return (load(schedule)(*ordered) if load else tile_evaluate.run(schedule, ordered))[0]


@pytest.fixture(autouse=True)
def small_masks_too(monkeypatch):
    monkeypatch.setattr(fills, "LEAST_POWERS", 1)


@pytest.mark.parametrize("fill", [-1e4, -1e9, LOWEST])
@pytest.mark.parametrize("spelling", [filled, added, multiplied, floored])
def test_hidden_tiles_are_skipped_unless_a_hidden_element_may_count(spelling, fill):
    fn, args = attention(spelling, fill), drawn()
    schedule = hidden(fn, args)
    expected = fn(**args)
    args["v"][-1] = nan
    torch.testing.assert_close(result(schedule, args)[:128], expected[:128], rtol=1e-4, atol=1e-4)

    args = drawn()
    args["q"][:, 0], args["k"][:, 0] = 8, 0
    args["k"][0, 0] = -inf if fill == LOWEST else fill  # the first row's only score then lies below the fill
    assert fn(**args)[0].isfinite().all()
    torch.testing.assert_close(result(schedule, args), fn(**args), rtol=1e-2, atol=1e-2)


def test_a_hidden_score_that_outweighs_its_bias_counts():
    fn, args = attention(added, -1e4), drawn()
    args["q"][:, 0], args["k"][-1, 0] = 8, 1e4
    torch.testing.assert_close(fn(**args)[0], args["v"][-1])
    torch.testing.assert_close(result(hidden(fn, args), args), fn(**args))


@pytest.mark.parametrize("fill", [-inf, LOWEST, -65504])
def test_a_stored_bias_hides_where_it_is_very_low(fill, monkeypatch):
    monkeypatch.setattr(fills, "POWERS_FOR_EACH_BIAS", 1)
    monkeypatch.setattr(tables, "SHORTEST_LOOP", 1)

    def fn(q, k, v, bias):
        return (q @ k.T / 4 + bias).softmax(-1) @ v

    args = drawn()
    del args["real"]
    args["bias"] = torch.randn(LENGTH, LENGTH).masked_fill(torch.lt(*positions(torch.empty(LENGTH, LENGTH))), fill)
    schedule, expected = hidden(fn, args, skip=1, i0=128), fn(**args)
    poisoned = args | {"v": args["v"].index_fill(0, torch.tensor(LENGTH - 1), nan)}
    torch.testing.assert_close(result(schedule, poisoned)[:128], expected[:128], rtol=1e-4, atol=1e-4)
    for place, value in (((5, -1), nan), (7, fill)):
        own = args | {"bias": args["bias"].clone()}
        own["bias"][place] = value
        torch.testing.assert_close(result(schedule, own), fn(**own), rtol=1e-2, atol=1e-2, equal_nan=True)


@pytest.mark.parametrize(
    ("backend", "load"),
    [
        ("triton", interpreted),
        ("cuda", emulated),
        pytest.param("triton", on_gpu, marks=pytest.mark.gpu),
        pytest.param("cuda", on_gpu, marks=pytest.mark.gpu),
    ],
)
def test_a_row_that_shows_nothing_averages_every_value(backend, load):
    fn, args = attention(filled, -1e9, padded=True), drawn(torch.bfloat16)
    schedule = hidden(fn, args, backend)
    assert schedule.kernels[-1].backend == backend
    for real in (args["real"], args["real"].flip(0)):
        own = args | {"real": real}
        torch.testing.assert_close(result(schedule, own, load), fn(**own), rtol=2e-2, atol=2e-2)


def test_bounded_scores_need_no_first_pass():
    fn = attention(lambda s, keep, fill: filled(30 * s.tanh(), keep, fill), -1e9)
    assert len(hidden(fn, drawn()).kernels) == 1


@pytest.mark.parametrize("spelling", [filled, added])
def test_both_passes_of_training_skip_at_full_size(spelling):
    def fn(q, k, v):
        return spelling(s := q @ k.mT / 8, torch.ge(*positions(s)), -1e9).softmax(-1).to(v.dtype) @ v

    report = str(nautilus.explain(fn, *(meta(4, 16, 4096, 64).requires_grad_() for _ in "qkv"), target="sm_90a"))
    assert report.count("with its fills hidden") >= 2
