"""Holding a function's results and gradients against eager's and a wider evaluation's."""

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.accuracy import judge, widened
from benchmarks.workload import Draw
from nautilus.ir.evaluate import evaluate
from nautilus.ir.expr import Tensor
from tests.frontend.lifting import Evaluated


def with_gradients(function, args):
    leaves = [a.detach().requires_grad_(a.is_floating_point()) for a in args]
    outputs = [out for out in tree_leaves(function(*leaves)) if out.requires_grad]
    upstream = [Draw(out.device.type, 99 + n).normal(*out.shape).to(out.dtype) for n, out in enumerate(outputs)]
    gradients = torch.autograd.grad(outputs, [a for a in leaves if a.requires_grad], upstream)
    return [*(out.detach() for out in outputs), *gradients]


def assert_meets_contract(compiled, function, args):
    """Each result and each gradient is judged by itself."""
    ours, eager = with_gradients(compiled, args), with_gradients(function, args)
    exact = with_gradients(function, [widened(a) for a in args])
    for place, results in enumerate(zip(ours, eager, exact, strict=True)):
        verdict = judge(*results)
        assert verdict["right"], f"result {place}: {verdict}, where eager has {judge(results[1], *results[1:])}"


def evaluated(function, args, dynamic=None):
    """The forward and the backward program, whose algebra has given eager's numbers in float64."""
    wide = [a.double() if a.is_floating_point() else a for a in args]
    lifted = Evaluated(function, dynamic)
    torch.testing.assert_close(with_gradients(lifted, wide), with_gradients(function, wide))
    return lifted.programs


def evaluating(program, options, args):
    """A stand-in for `pipeline.compile_program`, where interpreting a whole model's kernels would take minutes."""
    return lambda *args: evaluate(program, args, wide=False)


def largest_tensor(*programs):
    """The most elements in any tensor that the programs take or define."""
    return max(
        program.bucket.typical(tensor.numel)
        for program in programs
        for tensor in (*program.inputs, *(t for step in program.steps for t in step.writes))
        if isinstance(tensor, Tensor)
    )
