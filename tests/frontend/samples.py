"""PyTorch's own samples for its operators, lifted and held against eager.

`python -m tests.frontend.samples [DTYPE [SAMPLES [NAME...]]]` goes through all operators, which takes many minutes.
"""

import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_unflatten

from tests.frontend.lifting import Evaluated, copied, observed

OPERATORS = {op.full_name: op for op in op_db}
# Their results are uninitialised, or depend on memory that a copy of the sample does not have.
INCOMPARABLE = ("empty", "as_strided.partial_views", "resize", "jiterator", "sparse")


def calls(name, dtype, count, gradients=True):
    """At most `count` samples, evenly spread, each as a function of tensors alone and those tensors."""
    op = OPERATORS[name]
    differentiable = gradients and op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    samples = list(op.sample_inputs("cpu", dtype, requires_grad=differentiable and dtype == torch.float32))
    for sample in samples[:: -max(-(-len(samples) // count), 1)]:
        leaves, layout = tree_flatten(((sample.input, *sample.args), sample.kwargs))
        yield _of_tensors(op.op, leaves, layout), [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _of_tensors(operator, leaves, layout):
    @torch._dynamo.allow_in_graph
    def call(*tensors):
        given = iter(tensors)
        args, kwargs = tree_unflatten([next(given) if isinstance(x, torch.Tensor) else x for x in leaves], layout)
        result = operator(*args, **kwargs)
        return tuple(result) if isinstance(result, tuple) else result

    return call


def compare(function, tensors):
    """Raise unless the lifted function agrees with eager. Returns the operators that were left to PyTorch."""
    narrow = any(x.dtype in (torch.bfloat16, torch.float16) for x in tensors)
    tolerance = {"rtol": 2e-2, "atol": 2e-2} if narrow else {"rtol": 1e-4, "atol": 1e-4}
    lifted = Evaluated(function)
    expected = observed(function, copied(tensors))
    torch.testing.assert_close(observed(lifted, copied(tensors)), expected, equal_nan=True, **tolerance)
    return lifted.fallbacks


def main(dtype="float32", count="4", *names):
    warnings.simplefilter("ignore")
    dtype = getattr(torch, dtype)
    for name in names or OPERATORS:
        if dtype not in OPERATORS[name].supported_dtypes("cpu") or any(word in name for word in INCOMPARABLE):
            continue
        fallbacks, failure = set(), ""
        for function, tensors in calls(name, dtype, int(count)):
            try:
                fallbacks.update(compare(function, tensors))
            except Exception as error:
                failure = f"{type(error).__name__} at {[tuple(x.shape) for x in tensors]}: {str(error)[:300]!r}"
        torch._dynamo.reset()
        print(
            "FAILED" if failure else "called" if fallbacks else "lifted", name, *sorted(fallbacks), failure, flush=True
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
