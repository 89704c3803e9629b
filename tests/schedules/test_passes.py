"""However many passes follow a product or a large reduction, it is made once."""

import pytest
import torch
import torch.nn.functional as F

from nautilus.frontend import trace
from nautilus.ir.expr import Load, Reduce, walk
from nautilus.ir.space import Site
from nautilus.schedules import passes
from nautilus.schedules.storage import planned_storage
from tests.schedules.running import assert_every_family_matches, meta, regions, searched

TAILS = {
    "softmax_of_maxima": lambda y: y.amax(1).softmax(0),
    "logsumexp_of_columns": lambda y: y.relu().sum(0).logsumexp(0),
    "pooled_groups": lambda y: F.layer_norm(F.group_norm(F.max_pool1d(y, 4), 8), (y.shape[1] // 4,)),
    "least_of_groups": lambda y: F.group_norm(y, 4).amin(1),
    "pooled_softmax": lambda y: F.max_pool1d(y.softmax(1), 8),
    "gated_softmax": lambda y: F.glu(y.softmax(1)),
    "crossed": lambda y: y.softmax(0).logsumexp(1).softmax(0),
}


def stages_reading(name, fn, *args):
    sites = (piece for piece in searched(fn, args, "auto")[1] if isinstance(piece, Site))
    found = 0
    for site in sites:
        names = {own: outer.name for own, outer in zip(site.space.program.inputs, site.program.inputs, strict=True)}
        for stage in site.space.plans[0].stages:
            sums = (node for node in walk(*(step.body for step in stage.program.steps)) if isinstance(node, Reduce))
            found += any(isinstance(n, Load) and names.get(n.tensor) == name for n in walk(*sums))
    return found


@pytest.mark.parametrize("tail", TAILS)
def test_a_deep_product_is_made_once(tail):
    assert stages_reading("w", lambda x, w: TAILS[tail](x @ w), meta(512, 4096), meta(4096, 4096)) == 1


@pytest.mark.parametrize("tail", TAILS)
def test_and_is_right(tail):
    assert_every_family_matches(lambda x, w: TAILS[tail](x @ w), torch.randn(9, 150) / 9, torch.randn(150, 64), most=2)


def test_windows_do_not_repeat_the_product_under_their_terms():
    first, _ = regions(
        lambda x, w: F.avg_pool1d((x @ w).relu().amax(0)[None], 16, 1), meta(512, 4096), meta(4096, 4096)
    )
    assert [tensor.shape for tensor in first.outputs] == [(4096,)]


@pytest.mark.parametrize(
    "scores", [lambda x, y: x @ y.T, lambda x, y: (x[:, None] - y).square().sum(-1)], ids=["product", "distance"]
)
@pytest.mark.parametrize(
    "tail", [lambda p: p / p.sum(0), lambda p: p - p.mean(), lambda p: F.avg_pool2d(p[None], 5, 1)], ids=range(3)
)
def test_a_maximum_is_not_stored_apart_from_the_sums_that_meet_it(scores, tail):
    args = [meta(4096, 32, dtype=torch.float32) for _ in range(2)]
    (program,) = trace(lambda x, y: tail(scores(x, y).softmax(1)), args).programs
    stored = planned_storage(program, set()).stored - set(program.outputs)
    peaks = [step for step in program.steps if step.tensor in stored and getattr(step.body, "op", "") == "max"]
    assert not peaks or stored & set(peaks[0].reads)


def centred_pool(x):
    pooled = F.avg_pool2d(x, 4)
    return pooled - pooled.mean((2, 3), keepdim=True)


def test_a_large_input_is_read_once_for_a_pass_over_its_pooled_planes():
    assert stages_reading("x", centred_pool, meta(16, 32, 250, 250)) == 1


def test_the_stored_planes_are_right(monkeypatch):
    monkeypatch.setattr(passes, "SMALL", 0)
    x = torch.randn(2, 3, 13, 22)
    assert len(regions(centred_pool, x)) == 2
    assert_every_family_matches(centred_pool, x, most=2)
