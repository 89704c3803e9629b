"""The shape and strides of the products among the sinks.

Autograd may fold their batch axes into one, and writes some of them transposed. Here each gets its batch axes back,
then the rows of its computed operand, then the columns of its loaded one. Products of one operand then line up.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from nautilus.ir.algebra import Definition, Step, Update, View, axes_of
from nautilus.ir.build import Rewriter, const, substitute
from nautilus.ir.expr import Axis, Const, Expr, Load, Reduce, Tensor, is_map, walk
from nautilus.ir.sizes import exact_quotient, normal
from nautilus.schedules.products import is_contraction, stored_value
from nautilus.training.expansive import unrounded
from nautilus.training.joint import Joint

Moved = tuple[Definition, tuple[Expr, ...]]  # a definition, and where in it each element of another one lies


def orient_products(joint: Joint) -> Joint:
    return _Mover(_Mover(joint).moved(_unfolded)).moved(_rows_first)


class _Mover:
    """Gives products new homes, and has every reader follow."""

    def __init__(self, joint: Joint) -> None:
        self._joint = joint
        self._backward = {tensor for step in joint.backward for tensor in step.writes}
        self._readers: dict[Tensor, list[Step]] = defaultdict(list)
        for step in joint.steps:
            for tensor in step.reads:
                self._readers[tensor].append(step)
        self._homes: dict[Tensor, Expr] = {}
        self._follow = Rewriter(after=self._at_home)

    def moved(self, move: Callable[[Definition], Moved]) -> Joint:
        sinks: list[Tensor] = []

        def change(step: Step) -> list[Step]:
            if not isinstance(step, Definition):
                return [step]
            if step.tensor in self._homes:  # a copy that its source has become
                return []
            step = replace(step, body=self._follow(step.body))
            if step.tensor not in self._joint.sinks or not _sides(step.body):
                return [step]
            step = self._in_place_of_copies(step)
            (new, index), old = move(step), step.tensor
            as_declared = old in self._joint.materialised or any(isinstance(s, Update) for s in self._readers[old])
            home = new.tensor if as_declared or new.tensor.strides[-1] == 1 else _dense(new.tensor)
            if home != old or index != step.axes:
                home = replace(home, name=self._joint.fresh(f"{old.name}_rows"))
            self._homes[old] = Load(home, index)
            sinks.append(home)
            return [replace(new, tensor=home), *([View(old, home)] if as_declared and home != old else [])]

        return self._joint.mapped(change, sinks)

    def _at_home(self, node: Expr) -> Expr:
        if isinstance(node, Load) and node.tensor in self._homes:
            return substitute(self._homes[node.tensor], dict(zip(axes_of(node.tensor.shape), node.args, strict=True)))
        return node

    def _in_place_of_copies(self, step: Definition) -> Definition:
        """If all that reads a product only narrows it or permutes its axes, the product is stored as that copy."""
        while step.tensor not in self._joint.materialised and len(self._readers[step.tensor]) == 1:
            (copy,) = self._readers[step.tensor]
            if not isinstance(copy, Definition) or copy.tensor not in self._joint.definitions:
                break
            source = _copied(copy)
            if source is None or (copy.tensor in self._backward) != (step.tensor in self._backward):
                break
            step = replace(step, tensor=copy.tensor, body=step.at(source.args))
        return step


def _dense(tensor: Tensor) -> Tensor:
    return Tensor.dense(tensor.name, tensor.shape, tensor.dtype)


def _copied(step: Definition) -> Load | None:
    """The load that `step` is, if it takes each element once and rounds no more than storing it does."""
    source, tensor = stored_value(unrounded(step.body)), step.tensor
    if unrounded(step.body) is not step.body and step.body.args[0].dtype != tensor.dtype:
        return None
    if not isinstance(source, Load) or source.tensor.numel != tensor.numel or not tensor.dtype.is_floating_point:
        return None
    permutes = set(source.args) - {const(0)} == {axis for axis in step.axes if axis.size != 1}
    return source if permutes and tensor.dtype.itemsize <= source.dtype.itemsize else None


def _sides(body: Expr) -> tuple[Expr, Expr] | None:
    """The computed and the loaded operand, if `body` is a matrix product of two such."""
    if isinstance(body, Reduce) and is_contraction(body) and is_map(body.body, "mul"):
        computed, loaded = sorted(body.body.args, key=lambda side: isinstance(stored_value(side), Load))
        if isinstance(stored_value(loaded), Load) and loaded.free - computed.free:
            return computed, loaded
    return None


def _unfolded(step: Definition) -> Moved:
    """With each batch axis that the body takes apart again as two."""
    computed, loaded = _sides(step.body) or (step.body, step.body)
    for node in walk(step.body):
        if is_map(node, "mod") and isinstance(axis := node.args[0], Axis) and isinstance(node.args[1], Const):
            inner, old = node.args[1].value, step.tensor
            if (
                axis in step.axes
                and axis in computed.free & loaded.free
                and (outer := exact_quotient(axis.size, inner))
            ):
                dim = step.axes.index(axis)
                shape = (*old.shape[:dim], outer, inner, *old.shape[dim + 1 :])
                strides = (*old.strides[:dim], normal(old.strides[dim] * inner), *old.strides[dim:])
                new = axes_of(shape)
                body = step.at((*new[:dim], new[dim] * inner + new[dim + 1], *new[dim + 2 :]))
                result, index = _unfolded(replace(step, tensor=replace(old, shape=shape, strides=strides), body=body))
                parts = dict(
                    zip(new, (*step.axes[:dim], axis // inner, axis % inner, *step.axes[dim + 1 :]), strict=True)
                )
                return result, tuple(substitute(at, parts) for at in index)
    return step, step.axes


def _rows_first(step: Definition) -> Moved:
    old, (computed, loaded) = step.tensor, _sides(step.body) or (step.body, step.body)

    def rank(dim: int) -> tuple[bool, ...]:
        return tuple(old.shape[dim] != 1 and step.axes[dim] not in side.free for side in (computed, loaded))

    order = sorted(range(len(old.shape)), key=rank)
    new = replace(old, shape=tuple(old.shape[d] for d in order), strides=tuple(old.strides[d] for d in order))
    index = tuple(step.axes[dim] for dim in order)
    body = substitute(step.body.with_args((computed * loaded,)), dict(zip(index, axes_of(new.shape), strict=True)))
    return replace(step, tensor=new, body=body), index
