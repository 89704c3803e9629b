"""Terms to rewrite, and their values."""

import math

import torch

from nautilus.ir.build import apply, load, reduce, where, widen
from nautilus.ir.evaluate import Evaluator, Memory
from nautilus.ir.expr import Axis, Map, Reduce, Tensor, in_order, tensors_read, walk
from nautilus.ir.sizes import Bucket
from nautilus.rewrites import are_equal, variants

INF = math.inf
i, j, d, e = Axis("i0", 48), Axis("j", 64), Axis("d", 8), Axis("i1", 6)


def data(name, *axes, dtype=torch.float32):
    return widen(load(Tensor.dense(name, [axis.size for axis in axes], dtype), axes))


def total(axis, body, operands=None):
    return reduce("sum", axis, body, operands)


def exp(x):
    return apply("exp", x)


def hidden(keep, x):
    return where(keep, x, -INF)


def dot(name="", dtype=torch.float32):
    return total(d, data(f"q{name}", i, d, dtype=dtype) * data(f"k{name}", j, d, dtype=dtype), narrow(dtype))


def narrow(dtype):
    return dtype if dtype.itemsize == 2 else None


def softmax(s):
    weights = exp(s - reduce("max", j, s))
    return weights / total(j, weights)


def attend(weights, dtype=torch.float32):
    return total(j, weights * data("v", j, e, dtype=dtype), narrow(dtype))


def rewritten(*terms):
    """The variants by name, the best first."""
    found, _ = variants(terms, Bucket())
    assert len({variant.terms for variant in found}) == len({variant.name for variant in found}) == len(found) <= 4
    return {variant.name: variant for variant in found}


def best(term):
    return next(iter(rewritten(term).values())).terms[0]


def reductions(*terms, op=None):
    return [node for node in walk(*terms) if isinstance(node, Reduce) and op in (None, node.op)]


def operators(term):
    return [node.op for node in walk(term) if isinstance(node, Map) and node.dtype.is_floating_point]


def draw(terms, seed=0, **changes):
    """Normal values for each tensor, passed through the function of its name."""
    generator = torch.Generator().manual_seed(seed)
    values = {}
    for tensor in sorted(tensors_read(*terms), key=lambda tensor: tensor.name):
        normal = torch.randn(tensor.shape, generator=generator)
        changed = changes.get(tensor.name, lambda x: x)(normal)
        values[tensor] = changed > 0 if tensor.dtype == torch.bool else changed.to(tensor.dtype)
    return values


def value(term, inputs, wide, axes=None):
    evaluator = Evaluator(Memory(list(inputs), list(inputs.values())), wide)
    return evaluator.over(term, evaluator.whole(in_order(axes or term.free))).double()


def assert_same_values(*terms, **changes):
    """Every variant is equal in float64, within the numerics contract in float32, and in the original's e-class."""
    inputs = draw(terms, **changes)
    for variant in rewritten(*terms).values():
        assert are_equal(terms, variant.terms, Bucket())
        for term, new in zip(terms, variant.terms, strict=True):
            assert new.free <= term.free and new.dtype == term.dtype
            exact, eager = value(term, inputs, True), value(term, inputs, False)
            finite = exact.isfinite() & eager.isfinite()
            size = exact[finite].norm()
            wide, ours = (value(new, inputs, wide, term.free) for wide in (True, False))
            assert torch.equal(wide.isfinite(), exact.isfinite()) and ours[finite].isfinite().all()
            assert (wide - exact)[finite].norm() <= 1e-9 * size
            assert (ours - exact)[finite].norm() <= max(2 * (eager - exact)[finite].norm(), 1e-5 * size)
