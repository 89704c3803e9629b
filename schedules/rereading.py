"""Products that are stored because of how they are read: too often, or in an order that suits no tile."""

from collections import Counter
from collections.abc import Iterable

from nautilus.ir.affine import linear
from nautilus.ir.algebra import Definition
from nautilus.ir.build import substitute
from nautilus.ir.expr import Axis, Const, Expr, Load, Reduce, Tensor, is_map, outside_reductions, tensors_read, walk
from nautilus.ir.sizes import Size, exact_quotient
from nautilus.schedules.dataflow import Dataflow
from nautilus.schedules.products import sides

MOST_REPEATS = 3  # of a product that waits for memory
WIDEST_TILE = 256
# In multiplications whose operands are both fetched one by one, which is all that a scrambled product leaves:
LAUNCH, STORED_ELEMENT, READ_ELEMENT, ON_TENSOR_CORES = 1 << 23, 8, 3, 1 / 64


def cut_repeated_products(flow: Dataflow) -> None:
    """A product is stored if its elements are read too often, as rotating, appending or normalising it does."""
    held: dict[Tensor, set[Load]] = {}
    passed: dict[Tensor, set[Tensor]] = {}  # the products over which it makes a pass that no tile can hold
    for tensor, step in flow.defined.items():
        passed[tensor] = set()
        if tensor in flow.products:
            held[tensor] = set() if flow.is_expansive(tensor) else {Load(tensor, step.axes)}
            continue
        is_long = any(isinstance(n, Reduce) and flow.size(n.axis.size) > WIDEST_TILE for n in walk(step.body))
        for source in filter(flow.is_inlined, step.reads):
            passed[tensor] |= passed[source].union(tensors_read(*held[source]) if is_long else ())
        held[tensor] = _elements(flow, held, outside_reductions(step.body))
        elements = flow.size(tensor.numel)
        for product, reads in Counter(node.tensor for node in held[tensor]).items():
            reads += tensor in flow.stored and product in passed[tensor] and elements >= flow.size(product.numel)
            if flow.volume(flow.products[product].body) > elements and _is_too_often(flow, product, reads * elements):
                flow.stored.add(flow.end_of_epilogue(product))


def cut_scrambled_products(flow: Dataflow) -> None:
    """A product is stored if it is read through overlapping windows, or with its rows and columns mixed up."""
    held: dict[Tensor, set[Load]] = {}
    for tensor, step in flow.defined.items():
        for element in _elements(flow, held, walk(step.body)):
            product, end = element.tensor, flow.end_of_epilogue(element.tensor)
            windowed = not element.free <= set(step.axes) and _is_too_often(flow, product, flow.volume(element))
            if windowed or (_is_scrambled(flow, element) and _is_cheaper_whole(flow, element)):
                flow.stored.add(end if flow.places[end] < flow.places[tensor] else product)
        outside = _elements(flow, held, outside_reductions(step.body))
        held[tensor] = {Load(tensor, step.axes)} if tensor in flow.products else outside


def _elements(flow: Dataflow, held: dict[Tensor, set[Load]], nodes: Iterable[Expr]) -> set[Load]:
    """The elements of unstored products that `nodes` read. `held` has those that make one element of a definition."""
    found = (
        substitute(element, dict(zip(flow.defined[node.tensor].axes, node.args, strict=True)))
        for node in nodes
        if isinstance(node, Load) and flow.is_inlined(node.tensor)
        for element in held[node.tensor]
        if flow.is_inlined(element.tensor)
    )
    return {element for element in found if isinstance(element, Load)}


def _is_too_often(flow: Dataflow, product: Tensor, reads: int) -> bool:
    most = 1 if flow.is_heavy(product) and not flow.is_shallow(product) else MOST_REPEATS
    return reads > most * flow.size(product.numel)


def _is_scrambled(flow: Dataflow, element: Load) -> bool:
    """Whether each operand had an axis of its own, and no longer has where the product is read at this index."""
    total, step = flow.products[element.tensor], flow.defined[element.tensor]
    return _each_has_its_own(total, step, step.axes) and not _each_has_its_own(total, step, element.args)


def _each_has_its_own(total: Reduce, step: Definition, index: Iterable[Expr]) -> bool:
    digits = dict(zip(step.axes, map(_digits, index), strict=True))
    operands = [set[Expr]().union(*(digits.get(axis, ()) for axis in side)) for side in sides(total.body, total.axis)]

    def has_its_own(ours: set[Expr], theirs: set[Expr]) -> bool:
        return any(digit not in theirs and digit.free.isdisjoint(theirs) for digit in ours)

    return any(has_its_own(left, right) and has_its_own(right, left) for left in operands for right in operands)


def _digits(index: Expr) -> set[Expr]:
    """The axes on which an index depends, or their even quotients and rests, which a nest makes axes of their own."""
    return {part for atom in linear(index).terms for part in ([atom] if _count(atom) else atom.free) if part.free}


def _count(digit: Expr) -> Size | None:
    """How many values it takes, if it is a digit of one axis."""
    if not is_map(digit, "floordiv", "mod") or not isinstance(divisor := digit.args[1], Const):
        return digit.size if isinstance(digit, Axis) else None
    whole = _count(digit.args[0])
    quotient = whole and exact_quotient(whole, divisor.value)
    return quotient and (quotient if is_map(digit, "floordiv") else divisor.value)


def _is_cheaper_whole(flow: Dataflow, element: Load) -> bool:
    product = element.tensor
    depth, operands = flow.size(flow.products[product].axis.size), sum(map(flow.volume, flow.operands(product)))
    whole = LAUNCH + READ_ELEMENT * operands + flow.size(product.numel) * (STORED_ELEMENT + ON_TENSOR_CORES * depth)
    return whole < flow.volume(element) * depth
