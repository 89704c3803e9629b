"""Running functions through the front end alone, with the algebra's evaluator in place of the other stages."""

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map

from nautilus.frontend.backend import Backend
from nautilus.frontend.entry import through_dynamo
from nautilus.frontend.sources import Callee
from nautilus.ir.algebra import Call, check
from nautilus.ir.evaluate import evaluate
from nautilus.options import Options


class Evaluated:
    """`function`, lifted and evaluated. `programs` has each program that was built."""

    def __init__(self, function, dynamic=None, strict=True):
        self.programs = []
        backend = Backend(Options(interpret=True, strict=strict), self._build, Callee.of(function))
        self._call = through_dynamo(function, backend, dynamic, strict)

    def __call__(self, *args, **kwargs):
        return self._call(*args, **kwargs)

    def _build(self, program, options, args):
        check(program)
        self.programs.append(program)
        # AOTAutograd would watch each of the evaluator's operators in the first call, which is slow.
        return _disable_current_modes()(self.runnable(program))

    def runnable(self, program):
        return lambda *args: evaluate(program, args, wide=False)

    @property
    def calls(self):
        return [step for program in self.programs for step in program.steps if isinstance(step, Call)]

    @property
    def fallbacks(self):
        return [call.origin.operator for call in self.calls if call.reason]


def copied(args):
    return tree_map(
        lambda x: x.detach().clone().requires_grad_(x.requires_grad) if isinstance(x, torch.Tensor) else x, args
    )


def assert_lifts(function, *args, dynamic=None, fallbacks=(), runner=Evaluated, **tolerance):
    """Results, layouts, changed arguments and gradients are eager's, and only `fallbacks` are left to PyTorch."""
    lifted = runner(function, dynamic)
    ours, theirs = (observed(f, copied(args)) for f in (lifted, function))
    torch.testing.assert_close(ours, theirs, equal_nan=True, **tolerance)
    assert lifted.programs
    assert lifted.fallbacks == list(fallbacks)
    return lifted


def observed(function, args):
    torch.manual_seed(0)
    result = function(*args)
    outputs = [x for x in torch.utils._pytree.tree_leaves(result) if isinstance(x, torch.Tensor) and x.requires_grad]
    inputs = [x for x in args if isinstance(x, torch.Tensor) and x.requires_grad]
    weights = [torch.arange(x.numel()).cos().view(x.shape).to(x) for x in outputs]
    tensors = [x for x in args if isinstance(x, torch.Tensor)]
    return (
        result,
        tensors,
        torch.autograd.grad(outputs, inputs, weights, materialize_grads=True) if outputs and inputs else (),
    )
