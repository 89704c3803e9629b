"""Products and scans that are read in ways which would make them slow if they were written out."""

import pytest
import torch
import torch.nn.functional as F

from nautilus.frontend import trace
from nautilus.ir.algebra import Definition
from nautilus.ir.expr import Series, walk
from nautilus.schedules import rereading, storage
from tests.schedules.running import assert_every_family_matches, meta, regions


def scans_in(region):
    return [
        n for step in region.steps if isinstance(step, Definition) for n in walk(step.body) if isinstance(n, Series)
    ]


def gathered(a, b, index):
    return (a @ b).gather(1, index)


def skewed(a, b, index):
    return F.pad(a @ b, (1, 0)).view(-1, len(a))[1:].softmax(-1)


def regrouped(a, b, index):
    return (a @ b).view(-1, 3 * len(a) // 5).softmax(-1)


def windowed(a, b, index):
    return F.avg_pool2d((a @ b)[None], 3, 1, 1)


SCRAMBLING = [gathered, skewed, regrouped, windowed]


@pytest.mark.parametrize("fn", SCRAMBLING)
def test_a_product_that_no_tile_could_make_is_stored(fn):
    first, _ = regions(fn, meta(2400, 256), meta(256, 2400), meta(2400, 600, dtype=torch.long))
    assert [tensor.shape for tensor in first.outputs] == [(2400, 2400)]


@pytest.mark.parametrize("fn", SCRAMBLING)
def test_it_is_then_right(fn, monkeypatch):
    monkeypatch.setattr(rereading, "LAUNCH", 0)
    args = torch.randn(45, 33), torch.randn(33, 45), torch.randint(45, (45, 40))
    assert len(regions(fn, *args)) == 2
    assert_every_family_matches(fn, *args, most=3)


@pytest.mark.parametrize(
    "fn",
    [
        lambda a, b, index: (a @ b).gather(1, index[:, :4]),
        lambda a, b, index: (a @ b).diagonal() * 2,
        lambda a, b, index: (a @ b).flatten().relu(),
        lambda a, b, index: (a @ b).view(-1, 8, 300).square().sum((0, 2)),
        lambda a, b, index: (a @ b)[index[:, 0]].relu(),
    ],
    ids=["few", "diagonal", "flattened", "digits", "rows"],
)
def test_a_product_is_not_stored_for_a_few_elements_or_for_whole_tiles(fn):
    assert len(regions(fn, meta(2400, 256), meta(256, 2400), meta(2400, 600, dtype=torch.long))) == 1


@pytest.mark.parametrize(("groups", "stored"), [(256, True), (32, False)])
def test_a_deep_product_is_stored_if_narrow_groups_of_it_are_normalised(groups, stored):
    found = regions(lambda x, w: F.group_norm(x @ w, groups).relu(), meta(1024, 4096), meta(4096, 4096))
    assert len(found) == 1 + stored


def with_shared_weights(q, k, v):
    return (q[:, :2] @ k[:, :2].mT).softmax(-1).repeat_interleave(4, 1) @ v


def with_scaled_blocks(q, k, v):
    blocks = (q @ k.mT).sigmoid().unflatten(-1, (-1, 16))
    return (blocks / blocks.amax(-1, keepdim=True)).flatten(-2) @ v


@pytest.mark.parametrize("fn", [with_shared_weights, with_scaled_blocks])
def test_scores_are_not_stored_for_being_repeated_or_grouped(fn):
    flow = storage.planned_storage(*trace(fn, [meta(1, 8, 4096, 128) for _ in range(3)]).programs, set())
    assert max(tensor.numel for tensor in flow.stored) == 8 * 4096 * 128


def test_training_saves_a_product_that_is_read_skewed():
    def attention(q, k, v, e):
        relative = F.pad(q @ e.T, (1, 0)).view(8, -1, len(e))[:, 1:]
        return (q @ k.mT + relative).softmax(-1) @ v

    args = [meta(*shape).requires_grad_() for shape in (*[(8, 1024, 64)] * 3, (1024, 64))]
    (backward,) = trace(attention, args).backward
    assert any(tensor.numel == 8 * 1024 * 1024 for tensor in backward.inputs)


def biased_by_count(q, k, v, present):
    return (q @ k.mT + present.cumsum(-1) / 16).softmax(-1) @ v


def test_a_scan_that_far_more_work_reads_is_stored():
    counting, attending = regions(biased_by_count, *[meta(8, 512, 64)] * 3, meta(512))
    assert scans_in(counting) and not scans_in(attending)


def test_the_stored_scan_is_right(monkeypatch):
    monkeypatch.setattr(storage, "SMALL", 0)
    args = *torch.randn(3, 8, 40, 16), torch.rand(40)
    assert len(regions(biased_by_count, *args)) == 2
    assert_every_family_matches(biased_by_count, *args, most=3)


def document_numbers(x):
    at = torch.arange(x.shape[-1], device=x.device)
    return x + (at.diff(prepend=at[:1] - 1) != 1).cumsum(0)


@pytest.mark.parametrize(
    ("fn", "is_worked_out"),
    [
        (document_numbers, True),
        (lambda x: x + torch.ones_like(x).cumsum(-1), True),
        (lambda x: x + torch.full_like(x, 0.3).cumsum(0).flip(0), True),
        (lambda x: x + F.pad(torch.full_like(x, 2)[:, 1:], (1, 0), value=-7).cumsum(-1), True),
        (lambda x: x + F.pad(torch.full_like(x, torch.inf)[:, 1:], (1, 0)).cumsum(-1), False),
        (lambda x: x + F.pad(torch.ones_like(x)[:, 2:], (2, 0)).cumsum(-1), False),
        (lambda x: x + torch.full_like(x, 1.1).cumprod(-1), False),
    ],
    ids=["documents", "ones", "mirrored", "first", "infinite", "second", "product"],
)
def test_a_sum_that_rises_evenly_needs_no_scan(fn, is_worked_out):
    x = torch.randn(5, 37)
    assert any(map(scans_in, regions(fn, x))) != is_worked_out
    assert_every_family_matches(fn, x, most=2)
