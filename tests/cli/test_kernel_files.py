"""Kernel files as their users call them, with the kernels in Triton's interpreter."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from nautilus import pipeline, runtime
from nautilus.cli.emit import Wrapper, kernel_file
from nautilus.cli.inputs import parse_inputs
from nautilus.cli.spec import Spec, import_file
from nautilus.ir.link import link
from nautilus.ir.space import Decision, Site
from tests.cli.specs import EXAMPLES, MODEL, NORMALISE
from tests.tuning.machines import SETTING


def linked(program):
    pieces = pipeline.search(program, SETTING)
    plans = {piece.space: piece.space.plans[0] for piece in pieces if isinstance(piece, Site)}
    return link(program, pieces, {s: Decision(p, tuple(t.choices[0] for t in p.stages)) for s, p in plans.items()})


def emitted(path, inputs=(), sizes=(), backward=False):
    """The file's function, and the spec's at the largest sizes."""
    built, loaded = {}, Spec.load(str(path), parse_inputs(inputs, sizes)[0], backward)
    for spec in (replace(loaded, inputs=each) for each in parse_inputs(inputs, sizes)):
        case = spec.case("cpu")
        traced = spec.trace(case)
        built[Wrapper(spec, case, traced)] = list(map(linked, (*traced.programs, *traced.backward)))
    return runtime.load(kernel_file(built, "", interpret=True), spec.name, interpret=True), case


def in_one_graph(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True, **options)


def test_it_checks_its_preconditions(spec):
    ours, case = emitted(spec(NORMALISE))
    rows, gain = case.args
    assert_close(ours(gain=gain, rows=rows.T.contiguous().T), case.function(rows, gain))
    with pytest.raises(ValueError, match=r"rows must have shape \(12, 40\)"):
        ours(rows[1:], gain)
    with pytest.raises(TypeError, match="gain must be of type"):
        ours(rows, gain.half())
    with pytest.raises(RuntimeError, match="requires a gradient"):
        ours(rows, gain.requires_grad_())


def test_containers_constants_and_changes_in_place(spec):
    text = """
    def sum(cache, pair, scale=2.0):
        cache.add_(pair["a"] * scale)
        total = (cache * pair["b"]).sum(-1)
        return {"cache": cache, "totals": [total, total], "size": cache.shape[0], "flat": (cache + 1).flatten()}

    def get_inputs():
        return [torch.randn(3, 8), {"a": torch.randn(8), "b": torch.randn(8)}]
    """
    ours, case = emitted(spec(text))
    cache, pair = case.args
    for function in (ours, in_one_graph(ours)):
        mine, theirs = cache.clone(), cache.clone()
        result = function(mine, pair)
        assert_close((result, mine), (case.function(theirs, pair), theirs))
        assert result["cache"] is mine
    with pytest.raises(ValueError, match=r"made for scale=2\.0"):
        ours(cache, pair, 3.0)


def test_named_sizes_serve_a_range_with_the_nearest_kernels(spec):
    ours, case = emitted(spec(NORMALISE), ["f32[N,40]", "f32[40]"], ["N=4,20"])
    gain, compiled = case.args[1], in_one_graph(ours, dynamic=True)
    for rows in (torch.randn(count, 40) for count in (2, 4, 5, 32)):
        assert_close([ours(rows, gain), compiled(rows, gain)], [case.function(rows, gain)] * 2)
    for count in (1, 33):
        with pytest.raises(ValueError, match="were made for"):
            ours(torch.randn(count, 40), gain)
    ours.__globals__["launch_normalise_2"] = None
    ours(torch.randn(4, 40), gain)


def gradients(function, tensors):
    result = function()
    return result, torch.autograd.grad(result.square().sum() + result.sum(), tensors)


def test_the_backward_pass_of_attention_at_a_named_length():
    ours, case = emitted(EXAMPLES / "attention.py", ["f32[1,2,S,16]"] * 3, ["S=30"], backward=True)
    args = [torch.randn(1, 2, 19, 16, requires_grad=True) for _ in range(3)]
    expected = gradients(lambda: case.function(*args), args)
    for function in (ours, in_one_graph(ours)):
        assert_close(gradients(partial(function, *args), args), expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(ours(*args).sum(), args, create_graph=True)


def test_a_module_learns_through_its_state(spec):
    ours, case = emitted(spec(MODEL), backward=True)
    (x,), learners = case.args, case.learners(case.args)
    expected = gradients(lambda: case.function(x), learners)
    assert len(learners) == 3
    assert_close(gradients(lambda: ours(x, state=case.state), learners), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "cuda"])
def test_a_file_runs_on_the_gpu_and_inside_inductor(nautilus, backend):
    inputs = ["-i", "bf16[2,4,S,64]"] * 3 + ["--size", "S=512"]
    words = ["--backend", backend, "--effort", "quick", "--budget", "2", "--backward"]
    assert "Measured" in nautilus("search", EXAMPLES / "attention.py", *inputs, *words).stdout
    ours, eager = (import_file(folder / "attention.py").attention for folder in (Path("kernels"), EXAMPLES))
    args = [torch.randn(2, 4, 300, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
    exact = tree_leaves(gradients(lambda: eager(*(arg.float() for arg in args)), args))
    for function in (ours, torch.compile(ours, fullgraph=True)):
        for got, truth in zip(tree_leaves(gradients(partial(function, *args), args)), exact, strict=True):
            assert (got.float() - truth).norm() < 0.02 * truth.float().norm()
