"""Products that are stored because of how they are read: too often, or in an order that suits no tile."""

from collections import Counter
from collections.abc import Iterable

from nautilus.ir.algebra import Definition
from nautilus.ir.expr import Expr, Load, Reduce, Tensor, outside_reductions, reduces, tensors_read, walk
from nautilus.schedules.dataflow import Dataflow
from nautilus.schedules.digits import digits_of, points_read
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
        is_long = _is_long_pass(flow, step)
        sources = flow.inlined_in(step)
        earlier = set[Tensor]().union(*(passed[source] for source in sources))
        passed[tensor] = earlier.union(*(tensors_read(*held[source]) for source in sources if is_long))
        held[tensor] = flow.elements(held, outside_reductions(step.body))
        elements = flow.size(tensor.numel)
        for element in flow.elements(held, walk(step.body)) if reduces(step.body) else ():
            if element.tensor in earlier and _width(flow, element, step) and _passes_worth(flow, element.tensor) > 1:
                flow.stored.add(flow.end_of_epilogue(element.tensor))  # no tile serves both whole rows and windows
        for product, reads in Counter(node.tensor for node in held[tensor]).items():
            # A pass shares its tiles with a later one that reads the same elements, but not with one over halves.
            apart = (reads > 1 or tensor in flow.stored) and reads * elements >= flow.size(product.numel)
            reads += apart and product in passed[tensor]
            if flow.volume(flow.products[product].body) > elements and _is_too_often(flow, product, reads * elements):
                flow.stored.add(flow.end_of_epilogue(product))


def cut_passed_windows(flow: Dataflow) -> None:
    """A sum over windows is stored if a pass over it is followed by another reading, as under a normalisation."""
    held: dict[Tensor, set[Tensor]] = {}
    passed: dict[Tensor, set[Tensor]] = {}
    for tensor, step in flow.defined.items():
        sources = flow.inlined_in(step)
        again, before = (set[Tensor]().union(*(found[source] for source in sources)) for found in (held, passed))
        for window in sorted(again & before, key=flow.places.__getitem__):
            flow.stored.add(flow.end_of_epilogue(window))
        again, before = again - before, before - again
        # A tile of a product serves a short pass too. Terms that are written out would stand twice.
        spent = {w for w in again if _is_long_pass(flow, step) or (reduces(step.body) and w not in flow.products)}
        held[tensor], passed[tensor] = {tensor} if flow.slides(tensor) else again - spent, before | spent


def _is_long_pass(flow: Dataflow, step: Definition) -> bool:
    return any(isinstance(node, Reduce) and flow.size(node.axis.size) > WIDEST_TILE for node in walk(step.body))


def cut_scrambled_products(flow: Dataflow) -> None:
    """A product is stored if it is read through windows, by narrow groups, or with its rows and columns mixed up."""
    held: dict[Tensor, set[Load]] = {}
    grouped: dict[Tensor, set[Tensor]] = {}  # the products of which it reduces narrow groups
    for tensor, step in flow.defined.items():
        outside = flow.elements(held, outside_reductions(step.body))
        reduced = {element for element in flow.elements(held, walk(step.body)) if not element.free <= {*step.axes}}
        behind = set[Tensor]().union(*(grouped[source] for source in flow.inlined_in(step)))
        awkward = {e.tensor for e in outside if e.tensor in behind}
        awkward |= {e.tensor for e in reduced if _is_too_often(flow, e.tensor, points_read(e, e.free, flow.bucket))}
        awkward |= {e.tensor for e in outside | reduced if _is_scrambled(flow, e) and _is_cheaper_whole(flow, e)}
        for product in sorted(awkward, key=flow.places.__getitem__):
            end = flow.end_of_epilogue(product)
            flow.stored.add(end if flow.places[end] < flow.places[tensor] else product)
        if tensor in flow.products:
            held[tensor], grouped[tensor] = {Load(tensor, step.axes)}, set()
        else:
            held[tensor] = outside
            grouped[tensor] = behind | {e.tensor for e in reduced if _narrows_tiles(flow, e, step)}


def _is_too_often(flow: Dataflow, product: Tensor, reads: int) -> bool:
    is_costly = (flow.is_heavy(product) and not flow.is_shallow(product)) or flow.slides(product)
    most = 1 if is_costly else MOST_REPEATS
    return reads > most * flow.size(product.numel)


def _width(flow: Dataflow, element: Load, step: Definition) -> int:
    """Of the groups within one of a product's axes that `step` reduces, or 0 if there are none."""
    parts = (index.free.difference(step.axes) for index in element.args if not index.free.isdisjoint(step.axes))
    return min((flow.bucket.volume(part) for part in parts if part), default=0)


def _passes_worth(flow: Dataflow, product: Tensor) -> float:
    """Its time, over that of writing and reading its result."""
    total = flow.products[product]
    return flow.size(total.axis.size) / DEPTH_OF_A_PASS * (1 if total.operands else SLOWER_IN_FLOAT32)


def _narrows_tiles(flow: Dataflow, element: Load, step: Definition) -> bool:
    """Whether tiles as wide as the groups that `step` reduces would lose more than a pass over the product takes."""
    product, width = element.tensor, _width(flow, element, step)
    if not width or not flow.is_heavy(product) or flow.is_expansive(product):
        return False
    # In float32, only a product that stands alone is put together from narrower parts.
    slowdown = FULL_WIDTH / width if flow.products[product].operands else 2
    return _passes_worth(flow, product) * (slowdown - 1) > 1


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
