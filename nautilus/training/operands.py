"""The terms that the backward pass computes for each element of a tile, brought to their cheapest form.

Masks go outermost, where the scheduler reads loop bounds from them. Common factors are multiplied once. A normaliser
joins the exponent. Whatever is the same along a row or a column becomes a small tensor of its own.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from nautilus.ir import affine
from nautilus.ir.algebra import Definition, Step, axes_of
from nautilus.ir.build import Rewriter, apply, cast, const, load, reduce, substitute, where, widen
from nautilus.ir.expr import Axis, Const, Expr, Load, Map, Reduce, Tensor, is_const, is_map, reduces, tensors_read, walk
from nautilus.ir.ops import LOG2_E
from nautilus.schedules.canonical import canonical
from nautilus.schedules.products import is_contraction, stored_value
from nautilus.training.expansive import EXPANSION
from nautilus.training.joint import Joint
from nautilus.training.laws import relying_on
from nautilus.training.monomials import Monomial


@dataclass(frozen=True)
class _Exponent:
    """(`term` − `peak`)·`scale` − `offset`, where `peak` reads a maximum and `offset` is constant along its rows."""

    term: Expr
    peak: Load
    scale: float = 1.0
    offset: Expr | None = None


class _Tidier:
    def __init__(self, joint: Joint) -> None:
        self._joint = joint
        totals = {
            t: step for t, step in joint.definitions.items() if t in joint.sinks and isinstance(step.body, Reduce)
        }
        self._peaks = {tensor for tensor, step in totals.items() if getattr(step.body, "op", "") == "max"}
        self._normalisers: dict[Tensor, Tensor] = {}  # for a maximum, the sum of the exponentials that it steadies
        for tensor, step in totals.items():
            found = self._exponent(step.body.args[0]) if getattr(step.body, "op", "") == "sum" else None
            if found and found.offset is None and found.peak.tensor.shape == tensor.shape:
                self._normalisers.setdefault(found.peak.tensor, tensor)
        self.hoisted: dict[Expr, Definition] = {}

    def __call__(self, step: Definition) -> Definition:
        total = step.body
        if not (isinstance(total, Reduce) and total.op == "sum" and total.dtype.is_floating_point):
            return step

        def operand(side: Expr) -> Expr:
            if isinstance(stored_value(side), Load):
                return side
            return self._hoisting(self._tidied(side, side).expr(side.dtype, scale_last=True), step)

        product = is_contraction(total) and is_map(total.body, "mul")
        body = total.body.with_args(tuple(map(operand, total.body.args))) if product else operand(total.body)
        return replace(step, body=reduce("sum", total.axis, body, total.operands))

    def _exponent(self, power: Expr) -> _Exponent | None:
        return self._centred(power.args[0]) if is_map(power, "exp") else None

    def _centred(self, value: Expr) -> _Exponent | None:
        if not is_map(value, "sub", "mul"):
            return None
        first, last = value.args
        if is_map(value, "sub") and isinstance(last, Load) and last.tensor in self._peaks:
            return _Exponent(first, last)
        inner = self._centred(first)
        if inner is None or inner.offset is not None:
            return None
        if is_map(value, "mul"):
            return (
                replace(inner, scale=inner.scale * last.value) if isinstance(last, Const) and last.value > 0 else None
            )
        return replace(inner, offset=last) if last.free <= inner.peak.free else None

    def _tidied(self, term: Expr, whole: Expr, times: Monomial | None = None) -> Monomial:
        result = Monomial.of(term) if times is None else (Monomial.of(term) * times).cancelled()
        spare: list[Expr] = []
        for power in result.above:
            if exponent := self._exponent(power):
                result, normaliser = self._folded(result.without(Monomial(above=(power,))), exponent, whole)
                spare += normaliser
        above = []
        for factor in result.above:
            if is_map(factor, "add", "sub") and reduces(factor):
                times, spare = Monomial(above=tuple(spare)) if spare else None, []
                factor = factor.with_args(tuple(self._tidied(s, whole, times).expr(factor.dtype) for s in factor.args))
            above.append(factor)
        return replace(result, above=(*above, *spare))

    def _folded(self, rest: Monomial, exponent: _Exponent, whole: Expr) -> tuple[Monomial, list[Expr]]:
        """`rest` times the exponential with its normaliser inside, and the normaliser if no divisor was there to take.

        The maximum and the logarithm stay two numbers. Their sum would lose the second once the first is large.
        """
        peak: Expr = exponent.peak
        offset, spare = exponent.offset, []
        if offset is None and (tensor := self._normalisers.get(exponent.peak.tensor)) in tensors_read(whole):
            assert tensor is not None
            relying_on("divisor_to_exponent")
            normaliser = widen(Load(tensor, peak.args))
            spare = [] if normaliser in rest.below else [normaliser]
            rest, offset = rest.without(Monomial(below=(normaliser,))), apply("log", normaliser)
        for guard in rest.guards:
            # A row whose maximum is −∞ has only such terms, so a maximum of +∞ in its place makes each power 0.
            if is_map(guard, "ne") and is_const(guard.args[1], -math.inf) and guard.args[0] is peak * exponent.scale:
                rest, peak = rest.without(Monomial(guards=(guard,))), where(guard, peak, math.inf)
                offset = offset and where(guard, offset, 0)
        relying_on("base_two")
        power, unit = ("exp2", LOG2_E) if peak.dtype == torch.float32 else ("exp", 1.0)
        value = (exponent.term - peak) * (exponent.scale * unit)
        return Monomial(above=(apply(power, value - offset * unit if offset else value),)) * rest, spare

    def _hoisting(self, term: Expr, sink: Definition) -> Expr:
        def points(node: Expr) -> int:
            return self._joint.bucket.volume(node.free)

        def hoisted(node: Expr) -> Expr | None:
            if isinstance(node, Reduce | Load):
                return node
            if is_map(node, "eq") and all(map(_is_place, node.args)):
                return apply("eq", *(rewrite(cast(side, torch.int32)) for side in node.args))
            computed = isinstance(stored_value(node), Map) and (
                node.dtype.is_floating_point or node.dtype == torch.int32
            )
            if not computed or reduces(node) or not tensors_read(node) or EXPANSION * points(node) > points(term):
                return None
            axes = _index_for(node)
            shape = [axis.size if isinstance(axis, Axis) else 1 for axis in axes]
            value = substitute(
                node, {a: own for a, own in zip(axes, axes_of(shape), strict=True) if isinstance(a, Axis)}
            )
            if value not in self.hoisted:
                name = self._joint.fresh(f"{tensors_read(node)[0].name}_term")
                tensor = Tensor.dense(name, shape, node.dtype)
                self.hoisted[value] = Definition(tensor, value, sink.origin)
            return load(self.hoisted[value].tensor, axes)

        rewrite = Rewriter(hoisted)
        return rewrite(term)


def _index_for(node: Expr) -> Sequence[Expr]:
    """The index of a tensor that holds `node`. It has the shape of what it is made from, and so shares a kernel."""
    for source in (source for source in walk(node) if isinstance(source, Load) and source.free == node.free):
        running = [index for index in source.args if index.free]
        if len(running) == len(node.free) and set(running) == node.free:
            return [index if index.free else const(0) for index in source.args]
    return canonical(node)[1]


def _is_place(index: Expr) -> bool:
    return (isinstance(index, Axis) or is_map(index, "checked")) and affine.within(index, 2**31 - 1)


def tidy_operands(joint: Joint) -> Joint:
    tidier = _Tidier(joint)
    forward, backward = list(joint.forward), list[Step]()
    before = {*joint.inputs, *(tensor for step in forward for tensor in step.writes)}
    for step in joint.backward:
        if isinstance(step, Definition) and step.tensor in joint.sinks:
            known = len(tidier.hoisted)
            step = tidier(step)
            for small in list(tidier.hoisted.values())[known:]:
                if before.issuperset(small.reads):
                    ready = (place for place, made in enumerate(forward) if set(made.writes) & set(small.reads))
                    forward.insert(max(ready, default=-1) + 1, small)
                else:
                    backward.append(small)
        backward.append(step)
    return joint.with_steps(forward, backward)
