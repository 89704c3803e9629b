"""Products that are stored because of how they are read: too often, or in an order that suits no tile."""

import math
from collections import Counter
from collections.abc import Iterable

from nautilus.ir.algebra import Definition
from nautilus.ir.build import substitute
from nautilus.ir.expr import Expr, Load, Reduce, Tensor, outside_reductions, tensors_read, walk
from nautilus.schedules.dataflow import Dataflow
from nautilus.schedules.digits import digits_of
from nautilus.schedules.products import sides

MOST_REPEATS = 3  # of a product that waits for memory
WIDEST_TILE, FULL_WIDTH = 256, 96  # from the second on, a tile keeps the tensor cores busy
DEPTH_OF_A_PASS, SLOWER_IN_FLOAT32 = 512, 4  # a 16-bit product so deep takes as long as writing and reading its result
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
    """A product is stored if it is read through windows, by narrow groups, or with its rows and columns mixed up."""
    held: dict[Tensor, set[Load]] = {}
    grouped: dict[Tensor, set[Tensor]] = {}  # the products of which it reduces narrow groups
    for tensor, step in flow.defined.items():
        outside = _elements(flow, held, outside_reductions(step.body))
        reduced = {element for element in _elements(flow, held, walk(step.body)) if not element.free <= {*step.axes}}
        behind = set[Tensor]().union(*(grouped[source] for source in step.reads if flow.is_inlined(source)))
        awkward = {e.tensor for e in outside if e.tensor in behind}
        awkward |= {e.tensor for e in reduced if _is_too_often(flow, e.tensor, flow.volume(e))}
        awkward |= {e.tensor for e in outside | reduced if _is_scrambled(flow, e) and _is_cheaper_whole(flow, e)}
        for product in sorted(awkward, key=flow.places.__getitem__):
            end = flow.end_of_epilogue(product)
            flow.stored.add(end if flow.places[end] < flow.places[tensor] else product)
        if tensor in flow.products:
            held[tensor], grouped[tensor] = {Load(tensor, step.axes)}, set()
        else:
            held[tensor] = outside
            grouped[tensor] = behind | {e.tensor for e in reduced if _narrows_tiles(flow, e, step)}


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


def _narrows_tiles(flow: Dataflow, element: Load, step: Definition) -> bool:
    """Whether tiles as wide as the groups that `step` reduces would lose more than a pass over the product takes."""
    product = flow.products[element.tensor]
    parts = (index.free.difference(step.axes) for index in element.args if not index.free.isdisjoint(step.axes))
    width = min((math.prod(flow.size(axis.size) for axis in part) for part in parts if part), default=FULL_WIDTH)
    depth = flow.size(product.axis.size) * (1 if product.operands else SLOWER_IN_FLOAT32)
    return flow.is_heavy(element.tensor) and depth * (FULL_WIDTH - width) > DEPTH_OF_A_PASS * width


def _is_scrambled(flow: Dataflow, element: Load) -> bool:
    """Whether each operand had an axis of its own, and no longer has where the product is read at this index."""
    total, step = flow.products[element.tensor], flow.defined[element.tensor]
    return _each_has_its_own(total, step, step.axes) and not _each_has_its_own(total, step, element.args)


def _each_has_its_own(total: Reduce, step: Definition, index: Iterable[Expr]) -> bool:
    digits = dict(zip(step.axes, map(digits_of, index), strict=True))
    operands = [set[Expr]().union(*(digits.get(axis, ()) for axis in side)) for side in sides(total.body, total.axis)]

    def has_its_own(ours: set[Expr], theirs: set[Expr]) -> bool:
        return any(digit not in theirs and digit.free.isdisjoint(theirs) for digit in ours)

    return any(has_its_own(left, right) and has_its_own(right, left) for left in operands for right in operands)


def _is_cheaper_whole(flow: Dataflow, element: Load) -> bool:
    product = element.tensor
    depth, operands = flow.size(flow.products[product].axis.size), sum(map(flow.volume, flow.operands(product)))
    whole = LAUNCH + READ_ELEMENT * operands + flow.size(product.numel) * (STORED_ELEMENT + ON_TENSOR_CORES * depth)
    return whole < flow.volume(element) * depth
