"""Chains of matrix products: which product may stay inside the next, and where the others are stored."""

from collections.abc import Iterator

from nautilus.ir.algebra import Definition
from nautilus.ir.expr import Tensor
from nautilus.schedules.dataflow import THINNEST, Dataflow

WIDEST_RESULT = 576  # a product whose result is wider must compute its operand again for each tile of it
MOST_PRODUCTS = 12  # that one definition may gather, as a residual stream does


def cut_between_products(flow: Dataflow) -> None:
    """A product stays inside another where that is cheapest, but only in one operand, and never three deep."""

    def width(outer: Tensor) -> int:
        return flow.size(outer.shape[-1]) if outer.shape else 1

    def length(product: Tensor) -> int:
        return flow.size(flow.products[product].axis.size)

    def may_nest(inner: Tensor, outer: Tensor) -> bool:
        return width(outer) <= WIDEST_RESULT or length(outer) <= THINNEST or flow.is_expansive(inner)

    def cut(pairs: list[tuple[Tensor, Tensor]]) -> None:
        # The latest product first: what is stored for it often parts the earlier ones from the outer product too.
        for inner, outer in sorted(pairs, key=lambda pair: -place[pair[0]]):
            if _operand_holding(flow, inner, outer):
                flow.stored.add(flow.end_of_epilogue(inner))

    place = {tensor: n for n, tensor in enumerate(flow.products)}
    pairs = list(_chains(flow))
    cut([pair for pair in pairs if not may_nest(*pair)])
    # The shorter a product's sum, the more of its cost is in storing it.
    pairs.sort(key=lambda pair: (length(pair[0]), -flow.size(pair[0].numel) / max(width(pair[1]), 1)))
    inners, hosts, refused = set[Tensor](), dict[Tensor, Tensor](), list[tuple[Tensor, Tensor]]()
    for inner, outer in pairs:
        if operand := _operand_holding(flow, inner, outer):
            if inner in hosts or outer in inners or hosts.setdefault(outer, operand) != operand:
                refused.append((inner, outer))
            else:
                inners.add(inner)
    cut(refused)


def _chains(flow: Dataflow) -> Iterator[tuple[Tensor, Tensor]]:
    """Each product with the products that it reads, through unstored definitions."""
    behind: dict[Tensor, set[Tensor]] = {}
    for step, reads in zip(flow.steps, flow.reads, strict=True):
        if isinstance(step, Definition):
            found = set().union(*(behind[tensor] for tensor in reads if flow.is_inlined(tensor)))
            if step.tensor in flow.products:
                yield from ((inner, step.tensor) for inner in sorted(found, key=lambda tensor: tensor.name))
                found = {step.tensor}
            elif len(found) > MOST_PRODUCTS:
                flow.stored.add(step.tensor)
            behind[step.tensor] = found


def _operand_holding(flow: Dataflow, inner: Tensor, outer: Tensor) -> Tensor | None:
    """The tensor that `outer` reads and in which `inner` would be written out, if nothing stored lies between them."""
    seen = set[Tensor]()
    for operand in flow.defined[outer].reads:
        waiting = [operand]
        while waiting:
            tensor = waiting.pop()
            if tensor in seen or not flow.is_inlined(tensor):
                continue
            if tensor == inner:
                return operand
            seen.add(tensor)
            waiting += [] if tensor in flow.products else flow.defined[tensor].reads
    return None
