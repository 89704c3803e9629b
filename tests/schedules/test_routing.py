"""Weights that each row picks by an index."""

import pytest
import torch
import torch.nn.functional as F

import nautilus
from benchmarks.workload import Draw
from examples.mixture_of_experts import mixture_of_experts
from nautilus.ir.expr import Const
from nautilus.ir.tile import Loop, statements
from nautilus.schedules import routing
from tests.cuda.cases import FAST, assert_matches, scheduled
from tests.cuda.emulation import emulated
from tests.schedules.running import assert_right, best_schedule

EXPERTS = 5
ROUTES = {
    "even": lambda d, *shape: d.integers(EXPERTS, *shape),
    "all to one": lambda d, *shape: d.integers(1, *shape) + 3,
    "negative": lambda d, *shape: d.integers(2 * EXPERTS, *shape) - EXPERTS,
}


@pytest.fixture
def eagerly(monkeypatch):
    monkeypatch.setattr(routing, "LEAST_SAVED", 1)


def layer_inputs(d, tokens, route="even", experts=EXPERTS, width=40, hidden=24):
    weights = d.weight(experts, hidden, width), d.weight(experts, hidden, width), d.weight(experts, width, hidden)
    return d.normal(tokens, width), ROUTES[route](d, tokens, 2), d.normal(tokens, 2), *weights


def by_einsum(x, experts, shares, gate, up, down):
    hidden = F.gelu(torch.einsum("td,tkhd->tkh", x, up[experts]))
    return torch.einsum("tkh,tkdh->td", hidden * shares[..., None], down[experts])


def by_bmm(x, experts, shares, gate, up, down):
    return torch.bmm(x[:, None], down[experts[:, 0]]).relu()


@pytest.mark.parametrize("fn", [mixture_of_experts, by_einsum, by_bmm])
def test_any_routing_is_right(eagerly, fn):
    compiled = nautilus.compile(fn, strict=True, interpret=True)
    assert any("grouped" in kernel.name for kernel in best_schedule(fn, *layer_inputs(Draw("cpu", 0), 37)).kernels)
    for route in ROUTES:
        assert_right(compiled, fn, layer_inputs(Draw("cpu", 0), 37, route))


def test_the_number_of_tokens_may_change(eagerly):
    compiled = nautilus.compile(by_bmm, strict=True, interpret=True)
    for tokens in (37, 50, 33, 64):
        assert_right(compiled, by_bmm, layer_inputs(Draw("cpu", 0), tokens))


def test_an_expert_that_does_not_exist_fails_the_call(eagerly):
    x, experts, *rest = layer_inputs(Draw("cpu", 0), 37)
    with pytest.raises(IndexError):
        nautilus.compile(by_bmm, strict=True, interpret=True)(x, experts.fill_(EXPERTS), *rest)


def test_routes_are_not_reused_once_the_indices_change(eagerly):
    def twice(x, experts, down):
        first = torch.bmm(x[:, None], down[experts])
        experts[::2] = 1
        return first + torch.bmm(x[:, None], down[experts])

    x, experts, *_, down = layer_inputs(Draw("cpu", 0), 37)
    x, experts, down = x.float(), experts[:, 0], down.float()
    got = nautilus.compile(twice, strict=True, interpret=True)(x, experts.clone(), down)
    torch.testing.assert_close(got, twice(x, experts.clone(), down))


@pytest.mark.parametrize("tokens", [16, 256, 4096])
def test_a_layer_sorts_once_runs_on_the_tensor_cores_and_skips_empty_tiles(tokens):
    args = layer_inputs(Draw("meta", 0), tokens, experts=32, width=2048, hidden=1024)
    kernels = best_schedule(mixture_of_experts, *args).kernels
    assert sum("counts" in kernel.name for kernel in kernels) == 1
    products = [kernel for kernel in kernels if "tma" in kernel.knobs]
    assert len(products) == 2
    loops = [s for kernel in products for s in statements(kernel.body) if isinstance(s, Loop)]
    assert loops and not any(isinstance(loop.stop, Const) for loop in loops)


def test_warpgroups_follow_the_routes(eagerly):
    def fn(x, experts, up, down):
        return (down[experts] @ (up[experts] @ x[..., None]).relu()).squeeze(-1)

    def inputs(d):  # the second expert gets nothing, and the last tiles stay empty
        return d.normal(200, 16), d.integers(3, 200) // 2 * 2, d.weight(3, 1096, 16), d.weight(3, 600, 1096)

    assert_matches(fn, inputs, "cpu", lambda args: scheduled(fn, args, 128, 128, FAST | {"run": 2}), emulated)
