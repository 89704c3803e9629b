"""Convolutions with few terms for each result. Memory bounds them, so they do best in their neighbours' kernels."""

from nautilus.frontend.rules.pooling import Sliding
from nautilus.frontend.rules.reductions import narrow_type
from nautilus.frontend.values import Index, Value
from nautilus.ir.algebra import Call, Definition
from nautilus.ir.build import const, fresh_axis, joined, reduce, unflatten, where
from nautilus.ir.expr import Expr
from nautilus.ir.ops import arithmetic_type
from nautilus.ir.sizes import product

MOST_TERMS, MOST_TERMS_IN_GROUPS = 27, 16
MOST_TERMS_FUSED = 81  # on the tensor cores, and where a pass over the result is saved
FEWEST_SHARERS = 8  # the results that read the same window, from which on they make a matrix product


def as_sum(call: Call, fuses: bool) -> Definition | None:
    """A convolution with no bias as a definition, if it is short. It `fuses` if a kernel reads its result anyway."""
    (x, weight, _, stride, padding, dilation, transposed, _, groups), (result,) = call.args, call.writes
    if transposed or not all(isinstance(size, int) for size in (*weight.shape, groups)):
        return None
    (channels, *kernel), terms, sharers = weight.shape[1:], int(product(weight.shape[1:])), weight.shape[0] // groups
    is_product = sharers >= FEWEST_SHARERS
    if is_product and terms == channels:
        return None  # a plain product, which cuDNN does well, and which would be made again under each window after it
    most = MOST_TERMS_FUSED if is_product and fuses else MOST_TERMS if groups == 1 else MOST_TERMS_IN_GROUPS
    if not (0 < terms <= most and sharers):
        return None
    stride, padding, dilation = (list(each) * (len(kernel) // len(each)) for each in (stride, padding, dilation))
    window = Sliding(x.shape[2:], result.shape[2:], kernel, stride, padding, dilation)

    def term(i: Index, number: Expr) -> Expr:
        channel, *tap = unflatten(number, (channels, *kernel))
        at = window.under((i[0], i[1] // sharers * channels + channel, *i[2:]), tap)
        return where(window.holds(i, at), Value.of(x).at(at), 0) * Value.of(weight).at((i[1], channel, *tap))

    def body(i: Index) -> Expr:
        if is_product:
            return reduce("sum", axis := fresh_axis(terms), term(i, axis), narrow_type(x.dtype))
        # Written out, each term has constant offsets, and no lane is padding.
        return joined("add", (term(i, const(n)) for n in range(terms)), const(0, arithmetic_type(x.dtype)))

    return Definition(result, Value.over(result.shape, result.dtype, body).body, call.origin)
