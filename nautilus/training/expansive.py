"""Expansive tensors, which are far larger than what they are made from, and writing them out where they are read."""

import math
from collections.abc import Iterator
from dataclasses import replace

import sympy
import torch

from nautilus.ir.algebra import Call, Definition, Program, Step
from nautilus.ir.build import Rewriter, const, load, reduce, where
from nautilus.ir.expr import (
    Const,
    Expr,
    Load,
    Reduce,
    Tensor,
    is_const,
    is_map,
    outside_reductions,
    reduces,
    tensors_read,
    walk,
)
from nautilus.ir.ops import holds_exactly
from nautilus.ir.sizes import Size
from nautilus.schedules.copies import cut_compared_copies
from nautilus.schedules.dataflow import Dataflow
from nautilus.schedules.inlining import Inliner
from nautilus.schedules.products import is_contraction, stored_value
from nautilus.schedules.rereading import cut_scrambled_products
from nautilus.training.joint import Joint
from nautilus.training.laws import relying_on

EXPANSION = 4  # how many times larger than each of its sources an expansive tensor is
LONG = 4096  # what a symbolic length is taken to reach, since one choice serves every length
MOST_NODES = 160


def is_copy(step: Definition) -> bool:
    """Whether the tensor holds exactly the values of another, in any order."""
    source = stored_value(step.body)
    if not isinstance(source, Load) or tensors_read(*source.args):
        return False
    return holds_exactly(step.tensor.dtype, source.dtype)


def unrounded(value: Expr) -> Expr:
    """`value` without an outermost rounding to a narrower float."""
    if is_map(value, "cast") and is_map(narrow := value.args[0], "cast") and narrow.dtype.is_floating_point:
        return narrow.args[0] if narrow.args[0].dtype == value.dtype and narrow.dtype.itemsize == 2 else value
    return value


def compared_for_equality(step: Step) -> list[Tensor]:
    """The gradient of a maximum finds its place in this way, which needs the very bits of the forward pass."""
    nodes = walk(step.body) if isinstance(step, Definition) else ()
    tests = (node.args for node in nodes if is_map(node, "eq") and node.args[0].dtype.is_floating_point)
    return tensors_read(*(side for sides in tests if not any(isinstance(s, Const) for s in sides) for side in sides))


class Expansion:
    """`inline` writes out the `expansive` tensors, each with the products or pairings at its root, and the free ones.

    Free are copies, broadcasts and functions of indices. No `barred` tensor is expansive.
    """

    def __init__(self, joint: Joint, barred: frozenset[Tensor]) -> None:
        self.joint, self.inline = joint, Inliner()
        self.expansive: dict[Tensor, frozenset[Tensor]] = {}
        self.in_the_way: set[Tensor] = set()  # roots of the operands of a product that is expansive itself
        self._given = {*joint.inputs, *(t for step in joint.steps if isinstance(step, Call) for t in step.writes)}
        for step in joint.steps:
            if not isinstance(step, Definition) or step.tensor not in joint.definitions:
                continue
            tensor, body = step.tensor, self.inline(step.body)
            roots = frozenset[Tensor]().union(*(self.expansive.get(t, ()) for t in step.reads))
            if sum(1 for _ in walk(body)) > MOST_NODES:
                continue
            if not roots and self._is_free(step, body):
                self.inline.bodies[tensor] = replace(step, body=body)
            elif tensor not in barred and tensor not in joint.materialised and self._expands(step, body, roots):
                self.expansive[tensor] = roots or frozenset({tensor})
                # The casts of a gradient are autograd's, and an intermediate may stay wider than eager keeps it.
                self.inline.bodies[tensor] = replace(
                    step, body=unrounded(body) if tensor in joint.of_tangents else body
                )

    def _is_free(self, step: Definition, body: Expr) -> bool:
        return not reduces(body) and (is_copy(step) or (self._outgrows(step.tensor, body) and not _pairs(body)))

    def _expands(self, step: Definition, body: Expr, roots: frozenset[Tensor]) -> bool:
        if not reduces(step.body):
            if not roots:
                return self._outgrows(step.tensor, body)
            size = self._size(step.tensor.numel, body)
            return all(size + (source in self._given) > volume for source, volume in self._volumes(body))
        outermost = [node for node in outside_reductions(body) if isinstance(node, Reduce)]
        if any(reduces(node.body) for node in outermost):
            if self._outgrows(step.tensor, step.body):
                self.in_the_way |= roots
            return False
        return (bool(roots) or all(map(is_contraction, outermost))) and self._outgrows(step.tensor, body)

    def _outgrows(self, tensor: Tensor, body: Expr) -> bool:
        return all(self._size(tensor.numel, body) > EXPANSION * volume for _, volume in self._volumes(body))

    def _volumes(self, body: Expr) -> Iterator[tuple[Tensor, int]]:
        for node in walk(body):
            if isinstance(node, Load):
                points = math.prod(self._size(axis.size, body) for axis in node.free)
                yield node.tensor, min(points, self._size(node.tensor.numel, body))

    def _size(self, size: Size, body: Expr) -> int:
        if isinstance(size, int):
            return size
        summed = sympy.Mul(*(node.axis.size for node in walk(body) if isinstance(node, Reduce))).free_symbols
        hints = self.joint.bucket.hints.items()
        return int(size.xreplace({symbol: hint if symbol in summed else max(hint, LONG) for symbol, hint in hints}))


def _pairs(body: Expr) -> bool:
    """Whether the body joins real numbers that run along different axes, as a table of distances does."""
    spans = [node.free for node in walk(body) if isinstance(node, Load) and node.dtype.is_floating_point]
    return any(a - b and b - a for a in spans for b in spans)


def expansion_of(joint: Joint, barred: frozenset[Tensor] = frozenset()) -> Expansion:
    found = Expansion(joint, barred)
    return expansion_of(joint, barred | found.in_the_way) if found.in_the_way - barred else found


def write_out(joint: Joint, for_good: bool = True) -> Joint:
    """`joint` with no expansive tensor left. Unless it is `for_good`, the result is only reasoned about."""
    expansion, peaks = expansion_of(joint, _needed_whole(joint) if for_good else frozenset()), _Peaks(joint)
    sinks: set[Tensor] = set()

    def written(step: Step) -> Iterator[Step]:
        if not isinstance(step, Definition) or step.tensor not in joint.definitions:
            yield step
        elif step.tensor in expansion.expansive or expansion.expansive.keys().isdisjoint(step.reads):
            broadcasts = any(t in expansion.inline.bodies and not is_copy(joint.definitions[t]) for t in step.reads)
            row_sum = isinstance(step.body, Reduce) and not is_contraction(step.body)
            yield replace(step, body=expansion.inline(step.body)) if broadcasts and row_sum else step
        else:
            first, *rest = peaks.unscaled(replace(step, body=expansion.inline(step.body)))
            size = joint.bucket.typical
            if reduces(step.body) or any(size(tensor.numel) > size(step.tensor.numel) for tensor in step.reads):
                sinks.add(first.tensor)
            yield from (first, *rest)

    return _with_wide_exponents(joint.mapped(written, sinks))


def _needed_whole(joint: Joint) -> frozenset[Tensor]:
    """What is compared with its own elements, and products that are read in an order that suits no tile."""
    flow = Dataflow(Program("joint", (), (), (), joint.bucket), list(joint.steps))
    flow.stored.update(product for product in flow.products if not flow.is_expansive(product))
    before = set(flow.stored)
    cut_compared_copies(flow)
    cut_scrambled_products(flow)
    return frozenset(flow.stored - before).union(*map(compared_for_equality, joint.backward))


class _Peaks:
    """Maxima are kept unscaled and wide, so that the largest term less its maximum is exactly 0 in both passes."""

    def __init__(self, joint: Joint) -> None:
        self._joint = joint
        self._found: dict[Tensor, tuple[Tensor, float]] = {}
        self._rewrite = Rewriter(self._centred)

    def unscaled(self, step: Definition) -> list[Definition]:
        body = self._rewrite(step.body)
        if not (isinstance(body, Reduce) and body.op == "max" and body.dtype.is_floating_point):
            return [replace(step, body=body)]
        term, scale = _peeled(body.body)
        peak = Tensor.dense(self._joint.fresh(f"{step.tensor.name}_unscaled"), step.tensor.shape, body.dtype)
        self._found[step.tensor] = peak, scale
        scaled = replace(step, body=load(peak, (const(0) if a.size == 1 else a for a in step.axes)) * scale)
        return [replace(step, tensor=peak, body=reduce("max", body.axis, term)), scaled]

    def _peak(self, node: Expr) -> tuple[Expr, float] | None:
        source = stored_value(node)
        if not isinstance(source, Load) or source.tensor not in self._found:
            return None
        peak, scale = self._found[source.tensor]
        return (Load(peak, source.args), scale) if peak.dtype == node.dtype else None

    def _centred(self, node: Expr) -> Expr | None:
        if is_map(node, "sub") and (peak := self._peak(node.args[1])):
            term, scale = _peeled(self._rewrite(node.args[0]))
            if scale == peak[1]:
                relying_on("scale_past_difference", "scale_past_extreme", "scale_past_select", "bias_to_mask")
                return (term - peak[0]) * scale
        return peak[0] * peak[1] if (peak := self._peak(node)) else None


def _peeled(term: Expr) -> tuple[Expr, float]:
    """x and a positive constant k, such that `term` is x·k."""
    if is_map(term, "mul", "div"):
        for rest, number in (term.args, term.args[::-1])[: 2 if is_map(term, "mul") else 1]:
            if isinstance(number, Const) and 2**-40 < number.value < 2**40:
                inner, scale = _peeled(rest)
                return inner, scale * number.value if is_map(term, "mul") else scale / number.value
    if is_map(term, "add"):
        for rest, bias in (term.args, term.args[::-1]):
            if is_map(bias, "where") and {getattr(arg, "value", 1) for arg in bias.args[1:]} == {0, -math.inf}:
                return _peeled(where(bias.args[0], *(rest if is_const(arg, 0) else arg for arg in bias.args[1:])))
    if is_map(term, "where") and len(kept := [arg for arg in term.args[1:] if not isinstance(arg, Const)]) == 1:
        inner, scale = _peeled(kept[0])
        fill = next(arg.value for arg in term.args[1:] if isinstance(arg, Const))
        if math.isinf(fill) or abs(fill / scale) < torch.finfo(term.dtype).max:
            branches = (inner if arg is kept[0] else const(fill / scale, term.dtype) for arg in term.args[1:])
            return where(term.args[0], *branches), scale
    return term, 1.0


def _with_wide_exponents(joint: Joint) -> Joint:
    """No schedule may store in 16 bits a product under an exponential: it must agree with the saved statistics."""
    bodies = [step.body for step in joint.steps if isinstance(step, Definition) and step.tensor in joint.sinks]
    exponents = (node for node in walk(*bodies) if is_map(node, "exp", "exp2"))
    operands = {frozenset(tensors_read(node)) for node in walk(*exponents) if _is_exact_product(node)}

    def wide(node: Expr) -> Expr:
        if isinstance(node, Reduce) and _is_exact_product(node) and frozenset(tensors_read(node)) in operands:
            return reduce("sum", node.axis, node.body)
        return node

    widen = Rewriter(after=wide)
    return joint.mapped(
        lambda step: [
            replace(step, body=widen(step.body))
            if isinstance(step, Definition) and step.tensor in joint.sinks
            else step
        ]
    )


def _is_exact_product(node: Expr) -> bool:
    """Whether both operands of a product are stored in the type that it would round them to."""
    if not (isinstance(node, Reduce) and node.operands and is_map(node.body, "mul")):
        return False
    return all(isinstance(side, Load) and side.dtype == node.operands for side in map(stored_value, node.body.args))
